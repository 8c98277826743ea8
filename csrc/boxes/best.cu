// The greatest value of a formula in each row and in each column of all pairs, and where it lies.
//
// No matrix is stored, so it is bound by arithmetic: by the unit that compares, at half the rate of
// the one that multiplies. Warps combine their findings with an atomic maximum of (value, first
// position), which gives the same result in any order. NaN is the greatest value, as in torch.
//
// Macros: those of pairs.cuh; ROWS and COLUMNS (for each: 0 if it is not wanted, 1 for its maximum,
// 2 for the position too).
#include "boxes/pairs.cuh"

namespace fused {

using Finding = unsigned long long;

// One for each row, or for each column. `positions` holds a Finding until `unpack` has run.
struct Best {
  Out* values;
  Finding* positions;
};

// Signed integers in the order of the floats, with the NaN that max.NaN gives on top. Its own inverse.
__device__ __forceinline__ int ordered(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

__device__ __forceinline__ void offer(Finding* best, int key, int64_t position) {
  const Finding finding = Finding(key ^ 0x80000000u) << 32 | ~unsigned(position);
  if (finding > *static_cast<volatile Finding*>(best)) atomicMax(best, finding);
}

template <bool Swapped>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_best(Best of_rows, Best of_columns, const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  constexpr int kForRows = Swapped ? FUSED_COLUMNS : FUSED_ROWS, kForColumns = Swapped ? FUSED_ROWS : FUSED_COLUMNS;
  if (Schedule::task() >= schedule.tasks) return;
  Walk<true, Swapped> walk(p, schedule);
  float top[kColumns];
  int top_row[kColumns] = {};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) top[c] = -INFINITY;
  // Lane i keeps what the warp has found for the i-th of 32 rows.
  __shared__ int2 findings[kWarps][kWarp];
  auto& found = findings[threadIdx.x / kWarp];
  const int last = min(p.chunk_rows, p.rows - walk.first_row) - 1;

  walk.for_each_row([&](int r) {
    float values[kColumns], greatest = 0.f;
    walk.evaluate(values);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      // Ties are between rounded values, and -0 ties with 0. The sum also makes all NaNs one.
      values[c] = __fadd_rn(float(Out(values[c])), 0.f);
      greatest = c ? math::maximum(greatest, values[c]) : values[c];
      const float raised = math::maximum(top[c], values[c]);
      if (kForColumns == 2 && __float_as_int(raised) != __float_as_int(top[c])) top_row[c] = r;
      top[c] = raised;
    }
    if constexpr (kForRows > 0) {
      const int key = ordered(__float_as_int(greatest)), best = __reduce_max_sync(kFullWarp, key);
      int column = 0;
      if constexpr (kForRows == 2) {
#pragma unroll
        for (int c = kColumns - 1; c >= 0; --c)
          if (__float_as_int(values[c]) == __float_as_int(greatest)) column = c;
        column = __reduce_min_sync(kFullWarp, key == best ? walk.lane() * kColumns + column : kWarpColumns);
      }
      if (walk.lane() == r % kWarp) found[walk.lane()] = {best, column};
      if ((r % kWarp == kWarp - 1 || r == last) && walk.lane() <= r % kWarp) {
        const int64_t row = walk.image * p.rows + walk.first_row + r / kWarp * kWarp + walk.lane();
        offer(of_rows.positions + row, found[walk.lane()].x, walk.tile * kWarpColumns + found[walk.lane()].y);
      }
    }
  });

#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (kForColumns > 0 && walk.has_column(c)) {
      Finding* best = of_columns.positions + walk.image * p.columns + walk.column(c);
      offer(best, ordered(__float_as_int(top[c])), walk.first_row + top_row[c]);
    }
  }
}

__global__ void __launch_bounds__(256) unpack(Best first, int64_t first_count, Best second, int64_t second_count) {
  int64_t at = thread_index();
  if (at >= first_count + second_count) return;
  const Best best = at < first_count ? first : second;
  if (at >= first_count) at -= first_count;
  const Finding finding = best.positions[at];
  best.values[at] = Out(__int_as_float(ordered(finding >> 32 ^ 0x80000000u)));
  best.positions[at] = ~unsigned(finding);
}

// The threads run along the columns of `p`, which are the formula's rows if `swapped`.
FUSED_DEFINE(best, cudaStream_t stream, Best of_rows, Best of_columns, int64_t swapped, Pairs p) {
  const int64_t rows = of_rows.positions ? p.batch.count() * p.rows : 0;
  const int64_t columns = of_columns.positions ? p.batch.count() * p.columns : 0;
  if (rows) check(cudaMemsetAsync(of_rows.positions, 0, rows * sizeof(Finding), stream));
  if (columns) check(cudaMemsetAsync(of_columns.positions, 0, columns * sizeof(Finding), stream));
  const Schedule schedule(p);
  const auto kernel = swapped ? pair_best<true> : pair_best<false>;
  kernel<<<schedule.blocks(), kThreads, 0, stream>>>(of_rows, of_columns, p, schedule);
  unpack<<<ceil_div(rows + columns, 256), 256, 0, stream>>>(of_rows, rows, of_columns, columns);
}

}  // namespace fused
