// A top-k along the rows of all pairs. This file has the two steps that evaluate the formula, and the selection in
// ranking/select.cu runs after each.
//
// `scan` stores the best value in each group of 32 adjacent columns, and is compute-bound. `measure` recomputes, bit
// for bit, all values in the groups that were selected.
//
// Macros: those of pairs.cuh; LARGEST (the largest values are the best, rather than the smallest).
#include "boxes/pairs.cuh"
#include "ranking/rank.cuh"

namespace fused {

constexpr int kGroupDepth = 5, kGroupLanes = (1 << kGroupDepth) / kColumns;

// As in torch, NaN is greater than all numbers.
__device__ __forceinline__ float better(float x, float y) { return FUSED_LARGEST ? math::maximum(x, y) : fminf(x, y); }

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_groups(float* __restrict__ bests, const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  if (Schedule::task() >= schedule.tasks) return;
  Walk<true> walk(p, schedule, schedule.by_columns());
  const int64_t groups = ceil_div(p.columns, 1 << kGroupDepth);
  float* target = bests + (walk.image * p.rows + walk.first_row) * groups + (walk.first_column >> kGroupDepth);
  walk.for_each_row([&](int) {
    float values[kColumns];
    walk.evaluate(values);
#pragma unroll
    for (int c = 1; c < kColumns; ++c) values[0] = better(values[0], values[c]);
    const float best = across_lanes(values[0], 1, kGroupLanes, better);
    if (walk.lane() % kGroupLanes == 0 && walk.has_column(0)) *target = float(Out(best));
    target += groups;
  });
}

__global__ void __launch_bounds__(kThreads)
    pair_measures(float* __restrict__ numbers, int64_t total, Divisor count, Divisor rows, ChosenGroups groups,
                  const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  int64_t image = thread_index();
  if (image >= total) return;
  const int position = count.divide(image);
  const int64_t row_of_all = image, row = rows.divide(image);
  const int64_t column = min(int64_t(groups.index_at(row_of_all, position)), p.columns - 1);
  int64_t offset[kOperands + 1];
  schedule.batch.offsets(image, offset);
#pragma unroll
  for (int n = 0; n < kOperands; ++n) offset[n] += row * p.row_stride[n] + column * p.column_stride[n];
  float x[kSlots], value;
  p.sources.load<false>(offset, x);
  prepare<0>(x), prepare<1>(x);
  with_division([&](auto&& div) { value = Formula::value(x, div); });
  numbers[thread_index()] = float(Out(value));
}

FUSED_DEFINE(scan, cudaStream_t stream, float* bests, Pairs p) {
  const Schedule schedule(p);
  pair_groups<<<schedule.blocks(), kThreads, 0, stream>>>(bests, p, schedule);
}

// `numbers` receives `count` values for each row.
FUSED_DEFINE(measure, cudaStream_t stream, float* numbers, int64_t count, ChosenGroups groups, Pairs p) {
  const int64_t total = p.batch.count() * p.rows * count;
  pair_measures<<<ceil_div(total, kThreads), kThreads, 0, stream>>>(
      numbers, total, Divisor(count), Divisor(p.rows), groups, p, Schedule(p));
}

}  // namespace fused
