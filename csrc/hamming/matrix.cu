// A sink of sweep.cuh that stores the distances of all pairs, 16 bytes at a time from each lane. The kernel is bound by
// these stores, unless the rows are long or need many bit planes.
//
// Macro: OUT (the distances' type).
#include "sweep.cuh"

namespace fused {

using Out = FUSED_OUT;

struct Matrix {
  Out* data;
  int64_t batch_stride, row_stride;
};

template <typename Engine>
struct Store {
  static constexpr int kRun = 16 / sizeof(Out);

  const Matrix& matrix;
  const Pairs& pairs;
  const Place place;

  __device__ __forceinline__ void take(const int (&sum)[Engine::kRows][kColumns], int column, int) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(matrix.data) % 32 == 0 &&
                            (matrix.batch_stride | matrix.row_stride) % (2 * kRun) == 0;
    if (is_aligned && column + 32 <= int(pairs.columns)) {
      store_runs(sum, column);
    } else {
      store_through_shared(sum, column);
    }
  }

  __device__ __forceinline__ Out distance(int sum) const {
    return Out(Engine::kCountsMatches ? pairs.padded_length() - sum : sum);
  }

  __device__ __forceinline__ Out* row_at(int row) const {
    return matrix.data + place.batch * matrix.batch_stride + row * matrix.row_stride;
  }

  __device__ __forceinline__ void store_runs(const int (&sum)[Engine::kRows][kColumns], int column) const {
    Out* row = row_at(place.row) + column;
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r, row += 8 * matrix.row_stride) {
      if (place.row + 8 * r >= int(pairs.rows)) break;
#pragma unroll
      for (int c = 0; c < kColumns; c += kRun) {
        Vector<Out, kRun> run;
#pragma unroll
        for (int i = 0; i < kRun; ++i) run.at[i] = distance(sum[r][c + i]);
        uint4 bits;
        memcpy(&bits, &run, sizeof(bits));
        __stcs(reinterpret_cast<uint4*>(row + column_of<kRun>(c, place.quarter)), bits);
      }
    }
  }

  // If rows are not aligned to 32-byte sectors, a whole warp stores each row, so that few sectors are written
  // partially. For 4096 x 4097 on an H100 this takes 77 us, against 171 us if each lane stores its own distances.
  __device__ __forceinline__ void store_through_shared(const int (&sum)[Engine::kRows][kColumns], int column) const {
    __shared__ __align__(8) int buffers[kSweepThreads / kWarp][8][kWarp + 8];
    auto& buffer = buffers[threadIdx.x / kWarp];
    const int lane = threadIdx.x % kWarp, first_row = place.row - lane / 4;
    const int rows = column + lane < int(pairs.columns) ? int(pairs.rows) - first_row : 0;
    Out* target = row_at(first_row) + column + lane;
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
      __syncwarp();
#pragma unroll
      for (int c = 0; c < kColumns; c += 2) {
        *reinterpret_cast<int2*>(&buffer[lane / 4][column_of<kRun>(c, place.quarter)]) = {sum[r][c], sum[r][c + 1]};
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i, target += matrix.row_stride) {
        if (8 * r + i < rows) *target = distance(buffer[i][lane]);
      }
    }
  }

  __device__ __forceinline__ void finish() {}
};

FUSED_DEFINE(store, cudaStream_t stream, Pairs pairs, Matrix matrix) { sweep<Store>(stream, matrix, pairs); }

}  // namespace fused
