// The maximum of a formula in each row and in each column of all pairs, and its position.
//
// No matrix is stored, so the kernel is compute-bound. Comparisons are the limit, since they run at half the rate of
// multiplications. Warps that work on the same row or column merge their results by an atomic minimum of ranks. A rank
// packs a value and its index into 64 bits (ranking/rank.cuh).
//
// Macros: those of pairs.cuh; ROWS and COLUMNS (for each: 0 if it is not wanted, 1 for its maximum,
// 2 for the position too); BAND (the values are zero outside a band of diagonals); TIES (it also
// marks each column in which some row has its maximum).
#include <cooperative_groups.h>

#include "boxes/pairs.cuh"
#include "ranking/rank.cuh"

namespace fused {

// The results along one axis, with an element for each row or for each column. Where warps merge their results,
// `positions` holds ranks until `unpack` has run.
struct Best {
  Out* values;
  Rank* positions;
};

// A band of diagonals: the pairs with low <= column - row <= high.
struct Band {
  int64_t low, high;
};

// Maps a float's bits to a signed integer that sorts as the floats do. The NaN that max.NaN returns sorts highest. The
// function is its own inverse.
__device__ __forceinline__ int ordered(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// One warp's pass over its chunk of rows and its tile of columns.
template <bool Swapped>
__device__ __forceinline__ void sweep(Best of_rows, Best of_columns, Band band, const Pairs& p,
                                      const Schedule& schedule) {
  constexpr int kForRows = Swapped ? FUSED_COLUMNS : FUSED_ROWS, kForColumns = Swapped ? FUSED_ROWS : FUSED_COLUMNS;
  // With a band, the tiles that overlap it most have the most work, and are scheduled first.
  Walk<true, Swapped> walk(p, schedule,
                           FUSED_BAND ? schedule.by_columns(band.low + band.high > 0) : schedule.by_rows());
  // Lane i buffers the warp's result for the i-th of 32 rows, so that all 32 are merged into global memory at once.
  __shared__ int2 findings[kWarps][kWarp];
  auto& found = findings[threadIdx.x / kWarp];
  int begin = 0, end = walk.rows(), inside[kColumns][2];
  const auto row_at = [&](int64_t row) {
    return int(min(max(row - walk.first_row, int64_t(0)), int64_t(walk.rows())));
  };
  // Skip the rows in which the whole tile lies outside the band. They hold only zeros, so the first such row before the
  // band and the first one after it stand for all the others.
  if (FUSED_BAND && kForRows == 0) {
    begin = row_at(walk.tile * kWarpColumns - band.high);
    end = row_at((walk.tile + 1) * kWarpColumns - band.low + 1), end = min(max(end, begin + 1), walk.rows());
  }
  float top[kColumns];
  int top_row[kColumns] = {};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    top[c] = begin ? 0 : -INFINITY;
    inside[c][0] = row_at(walk.clamped(c) - band.high),
    inside[c][1] = row_at(walk.clamped(c) - band.low + 1) - inside[c][0];
  }

  walk.for_each_row(begin, end, [&](int r) {
    float values[kColumns], greatest = 0.f;
    walk.evaluate(values);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (FUSED_BAND && unsigned(r - inside[c][0]) >= unsigned(inside[c][1])) values[c] = 0;
      // Compare the values after rounding them to Out. Adding zero turns -0 into +0, so that the two tie, and gives all
      // NaNs the same bits.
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
      if ((r % kWarp == kWarp - 1 || r == end - 1) && walk.lane() <= r % kWarp) {
        const int2 own = found[walk.lane()];
        const Rank rank = rank_of(__int_as_float(ordered(own.x)), int(walk.tile) * kWarpColumns + own.y, true);
        merge_into(of_rows.positions + walk.image * p.rows + walk.first_row + r / kWarp * kWarp + walk.lane(), rank);
      }
    }
  });

#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (kForColumns == 0 || !walk.has_column(c)) continue;
    const int64_t at = walk.image * p.columns + walk.column(c);
    if (p.chunk_rows < p.rows) {
      merge_into(of_columns.positions + at, rank_of(top[c], walk.first_row + top_row[c], true));
    } else {
      of_columns.values[at] = Out(top[c]);
      if (kForColumns == 2) of_columns.positions[at] = top_row[c];
    }
  }
}

// A second pass, once the row maxima are known. It marks each column in which some row reaches its maximum. The marks
// must have been cleared.
template <bool Swapped>
__device__ __forceinline__ void mark_ties(const Out* maxima, bool* marks, const Pairs& p, const Schedule& schedule) {
  if (Schedule::task() >= schedule.tasks) return;
  Walk<true, Swapped> walk(p, schedule);
  bool ties[kColumns] = {};
  walk.for_each_row([&](int r) {
    const float best = float(maxima[walk.image * p.rows + walk.first_row + r]);
    float values[kColumns];
    walk.evaluate(values);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) ties[c] |= float(Out(values[c])) == best;
  });
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (ties[c] && walk.has_column(c)) marks[walk.image * p.columns + walk.column(c)] = true;
  }
}

// The buffers that several warps write, and that must therefore be cleared first: the ranks of `rows` rows and of
// `columns` columns, and the marks of ties.
struct Merged {
  Best of_rows, of_columns;
  bool* marks;
  int64_t rows, columns, mark_count;

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for (int64_t at = thread_index(); at < rows + columns; at += int64_t(gridDim.x) * blockDim.x) {
      at < rows ? visit(of_rows, at) : visit(of_columns, at - rows);
    }
  }

  __device__ __forceinline__ void clear() const {
    for_each([](Best best, int64_t at) { best.positions[at] = kNoRank; });
    for (int64_t at = thread_index(); at < mark_count; at += int64_t(gridDim.x) * blockDim.x) marks[at] = false;
  }

  __device__ __forceinline__ void unpack() const {
    for_each([](Best best, int64_t at) {
      const Rank rank = __ldcg(best.positions + at);
      best.values[at] = Out(number_in(rank, true)), best.positions[at] = index_in(rank);
    });
  }
};

__global__ void __launch_bounds__(kThreads) clear_ranks(Merged merged) { merged.clear(); }
__global__ void __launch_bounds__(kThreads) unpack_ranks(Merged merged) { merged.unpack(); }

template <bool Swapped>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_ties(Merged merged, const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  if (FUSED_TIES) mark_ties<Swapped>(merged.of_rows.values, merged.marks, p, schedule);
}

// `is_cooperative` means that the whole grid is resident at once, in a cooperative launch. The kernel then also does
// the work of the three kernels above, whose launch overhead would exceed its own run time.
template <bool Swapped>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_best(Merged merged, bool is_cooperative, Band band, const __grid_constant__ Pairs p,
              const __grid_constant__ Schedule schedule) {
  const auto grid = cooperative_groups::this_grid();
  if (is_cooperative) merged.clear(), grid.sync();
  if (Schedule::task() < schedule.tasks) sweep<Swapped>(merged.of_rows, merged.of_columns, band, p, schedule);
  if (is_cooperative) grid.sync(), merged.unpack();
  if (is_cooperative && FUSED_TIES) grid.sync(), mark_ties<Swapped>(merged.of_rows.values, merged.marks, p, schedule);
}

// The threads run along the columns of `p`, which are the formula's rows if `swapped`.
FUSED_DEFINE(best, cudaStream_t stream, Best of_rows, Best of_columns, bool* marks, int64_t swapped, Band band,
             Pairs p) {
  const int64_t rows = of_rows.values ? p.batch.count() * p.rows : 0;
  const int64_t columns = of_columns.values && p.chunks() > 1 ? p.batch.count() * p.columns : 0;
  const Merged merged{of_rows, of_columns, marks, rows, columns, marks ? p.batch.count() * p.columns : 0};
  const Schedule schedule(p);
  const auto kernel = swapped ? pair_best<true> : pair_best<false>;
  // The number of blocks that are sure to fit on one SM. The launch bounds leave enough registers for kResidentBlocks,
  // and with at most 16 slots every GPU has enough shared memory for them too.
  constexpr int kResident = kStagedSlots <= 16 ? kResidentBlocks : 1;
  const bool is_cooperative = rows + columns && schedule.blocks() <= unsigned(kResident * multiprocessor_count());
  const int64_t blocks = is_cooperative ? 0 : ceil_div(std::max(rows + columns, merged.mark_count), kThreads);
  cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = is_cooperative;
  const cudaLaunchConfig_t config{dim3(schedule.blocks()), dim3(kThreads), 0, stream, &cooperative, 1};
  if (blocks) clear_ranks<<<blocks, kThreads, 0, stream>>>(merged);
  check(cudaLaunchKernelEx(&config, kernel, merged, is_cooperative, band, p, schedule));
  if (blocks) unpack_ranks<<<blocks, kThreads, 0, stream>>>(merged);
  const auto marking = swapped ? pair_ties<true> : pair_ties<false>;
  if (blocks && FUSED_TIES) marking<<<schedule.blocks(), kThreads, 0, stream>>>(merged, p, schedule);
}

}  // namespace fused
