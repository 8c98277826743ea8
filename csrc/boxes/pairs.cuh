// The loop over all pairs that the kernels of pairs.cu, best.cu, top.cu and pair_gradients.cu share.
//
// Each element of the batch, called an image, has its own matrix of pairs. A warp's task is one tile of that matrix's
// columns and one chunk of its rows. Each thread holds the boxes of its columns in registers, and the rows' boxes are
// broadcast from shared memory. What depends on one box alone (its area, say) is computed once for that box.
//
// Macros: OUT (the result's type); WIDTH (the number of columns in a tile); ALONG_ROWS and ALONG_COLUMNS (bit n is set
// if operand n varies along that axis, which a table does along both). generated.cuh holds the Formula and its
// Operands.
#pragma once

#include "boxes/operands.cuh"
#include "common/entry.cuh"

namespace fused {

using Out = FUSED_OUT;

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kWarpColumns = FUSED_WIDTH, kColumns = kWarpColumns / kWarp;
// The blocks per SM that the launch bounds ask for. Without this bound, the compiler recomputes areas in the loop to
// stay within 64 registers.
constexpr int kResidentBlocks = 4;
constexpr int kStagedSlots = (kSlots + 3) / 4 * 4;
constexpr int kStagedRows = kStagedSlots <= 64 ? kWarp : kWarp / 2;

// The operands and sizes of a launch. The strides and the layout have one more entry after the operands', for the
// upstream gradient if there is one.
struct Pairs {
  Sources sources;
  int64_t rows, columns, chunk_rows;
  int64_t row_stride[kOperands + 1], column_stride[kOperands + 1];
  Layout<kOperands + 1> batch;

  __host__ __device__ int64_t chunks() const { return ceil_div(rows, chunk_rows); }
  __host__ __device__ int64_t column_tiles() const { return ceil_div(columns, kWarpColumns); }
};

struct Task {
  int64_t image, chunk, tile;
};

struct Schedule {
  Indexer<kOperands + 1> batch;
  Divisor column_tiles, chunks, strips;  // `strips` counts the chunks of all images together
  int64_t tasks;

  explicit Schedule(const Pairs& p)
      : batch(p.batch), column_tiles(p.column_tiles()), chunks(p.chunks()), strips(p.batch.count() * p.chunks()),
        tasks(p.batch.count() * p.chunks() * p.column_tiles()) {}

  unsigned blocks() const { return ceil_div(tasks, kWarps); }
  __device__ __forceinline__ static int64_t task() {
    return int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  }

  // Neighbouring warps take the tiles of one chunk of rows.
  __device__ __forceinline__ Task by_rows() const {
    int64_t image = task();
    const int64_t tile = column_tiles.divide(image), chunk = chunks.divide(image);
    return {image, chunk, tile};
  }

  // Neighbouring warps take the chunks of one tile, and so share its columns in L1. `backwards` reverses the tiles.
  __device__ __forceinline__ Task by_columns(bool backwards = false) const {
    int64_t tile = task(), image = strips.divide(tile);
    const int64_t chunk = chunks.divide(image);
    return {image, chunk, backwards ? column_tiles.value - 1 - tile : tile};
  }
};

// Iterates over the pairs of one warp's task. With `Adjacent` a thread takes neighbouring columns, and otherwise every
// 32nd. With `Swapped`, `Pairs` is transposed: its rows are the columns that the macros refer to, and vice versa.
template <bool Adjacent, bool Swapped = false>
struct Walk {
  using Slots = float[kColumns][kSlots];

  const Pairs& p;
  int64_t image, chunk, tile, first_row, first_column;
  int64_t offset[kOperands + 1];  // where this image starts in each tensor, in elements
  Slots x;

  __device__ __forceinline__ static bool along_rows(int n) {
    return (Swapped ? FUSED_ALONG_COLUMNS : FUSED_ALONG_ROWS) >> n & 1;
  }
  __device__ __forceinline__ static bool along_columns(int n) {
    return (Swapped ? FUSED_ALONG_ROWS : FUSED_ALONG_COLUMNS) >> n & 1;
  }
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }

  __device__ __forceinline__ Walk(const Pairs& p, const Schedule& schedule) : Walk(p, schedule, schedule.by_rows()) {}

  __device__ __forceinline__ Walk(const Pairs& p, const Schedule& schedule, Task task)
      : p(p), image(task.image), chunk(task.chunk), tile(task.tile) {
    first_row = chunk * p.chunk_rows;
    first_column = tile * kWarpColumns + lane() * (Adjacent ? kColumns : 1);
    schedule.batch.offsets(image, offset);
    load_columns(0, x, [](int n, bool) { return !along_rows(n); });
#pragma unroll
    for (int c = 0; c < kColumns; ++c) prepare<!Swapped>(x[c]);
  }

  __device__ __forceinline__ int column(int c) const { return int(first_column) + c * (Adjacent ? 1 : kWarp); }
  __device__ __forceinline__ bool has_column(int c) const { return column(c) < int(p.columns); }
  // Beyond the edge, a thread works on the last column again.
  __device__ __forceinline__ unsigned clamped(int c) const { return min(column(c), int(p.columns) - 1); }

  __device__ __forceinline__ int rows() const { return min(p.chunk_rows, p.rows - first_row); }

  // Calls `visit(r)` with `x` holding the pairs of row `first_row + r`.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) {
    for_each_row(0, rows(), visit);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_row(int begin, int end, Visit visit) {
    __shared__ __align__(16) float stages[kWarps][kStagedRows][kStagedSlots];
    auto& stage = stages[threadIdx.x / kWarp];
    for (int done = begin; done < end; done += kStagedRows) {
      const int count = min(kStagedRows, end - done);
      __syncwarp();
      if (lane() < count) {
        for_each_operand([&](int n, auto operand) {
          const int64_t at = offset[n] + (first_row + done + lane()) * p.row_stride[n];
          if (!along_columns(n)) p.sources.load_operand<false>(n, operand, at, stage[lane()]);
        });
        prepare<Swapped>(stage[lane()]);
      }
      __syncwarp();
      // Each lane reads a table in a different cache line, which takes long. So tables are read a row ahead.
      Slots ahead;
      look_up(stage[0], first_row + done, ahead);
#pragma unroll 2
      for (int r = 0; r < count; ++r) {
        load_row(stage[r], first_row + done + r, x);
        copy_tables(ahead, x);
        const int next = min(r + 1, count - 1);
        look_up(stage[next], first_row + done + next, ahead);
        visit(done + r);
      }
    }
  }

  __device__ __forceinline__ void evaluate(float (&values)[kColumns]) const {
    with_division([&](auto&& div) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) values[c] = Formula::value(x[c], div);
    });
  }

 private:
  // Loads this thread's columns of the operands n for which wanted(n, is_table) holds.
  template <typename Wanted>
  __device__ __forceinline__ void load_columns(int64_t row, Slots& into, Wanted wanted) const {
    for_each_operand([&](int n, auto operand) {
      if (!wanted(n, operand.kIndexSlot >= 0)) return;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const int64_t at = offset[n] + row * p.row_stride[n] + clamped(c) * p.column_stride[n];
        p.sources.load_operand<false>(n, operand, at, into[c]);
      }
    });
  }

  // Loads all that changes from row to row, except tables. `staged` is the row's box in shared memory.
  __device__ __forceinline__ void load_row(const float* staged, int64_t row, Slots& into) const {
    for_each_operand([&](int n, auto operand) {
      if (!along_columns(n)) broadcast(staged, operand.kSlot, operand.kSlot + operand.kLanes, into);
    });
    constexpr int kFirst = kPrepared[Swapped], kEnd = kPrepared[Swapped + 1];
    broadcast(staged, kFirst, kEnd, into);
    load_columns(row, into, [](int n, bool is_table) { return along_rows(n) && along_columns(n) && !is_table; });
  }

  // Loads a row's elements of the tables. Of the other slots, the compiler keeps only the tables' indices.
  __device__ __forceinline__ void look_up(const float* staged, int64_t row, Slots& into) const {
#pragma unroll
    for (int i = 0; i < kColumns * kSlots; ++i) into[i / kSlots][i % kSlots] = x[i / kSlots][i % kSlots];
    load_row(staged, row, into);
    load_columns(row, into, [](int, bool is_table) { return is_table; });
  }

  __device__ __forceinline__ static void broadcast(const float* staged, int first, int end, Slots& into) {
#pragma unroll
    for (int slot = first; slot < end; ++slot) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) into[c][slot] = staged[slot];
    }
  }

  __device__ __forceinline__ static void copy_tables(const Slots& from, Slots& into) {
    for_each_operand([&](int, auto operand) {
      if (operand.kIndexSlot < 0) return;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) into[c][operand.kSlot] = from[c][operand.kSlot];
    });
  }
};

}  // namespace fused
