// A formula over all pairs of boxes: the matrix of its values, or partial sums of them.
//
// Writing the matrix is memory-bound, and summing it is compute-bound. pairs.cuh has the tiling.
#include "boxes/pairs.cuh"

namespace fused {

// With `Wide`, a thread stores its kColumns values as one vector. The number of columns must then be a multiple of
// kColumns.
template <bool Wide>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_values(Out* __restrict__ out, const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  if (Schedule::task() >= schedule.tasks) return;
  Walk<Wide> walk(p, schedule);
  Out* target = out + (walk.image * p.rows + walk.first_row) * p.columns + walk.first_column;
  walk.for_each_row([&](int) {
    float values[kColumns];
    walk.evaluate(values);
    Vector<Out, kColumns> rounded;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      rounded.at[c] = Out(values[c]);
      if (!Wide && walk.has_column(c)) target[c * kWarp] = rounded.at[c];
    }
    if (Wide && walk.has_column(0)) store_vector(target, rounded);
    target += p.columns;
  });
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    pair_sums(float* __restrict__ sums, const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  if (Schedule::task() >= schedule.tasks) return;
  Walk<false> walk(p, schedule);
  float by_column[kColumns] = {}, sum = 0.f;
  walk.for_each_row([&](int) {
    float values[kColumns];
    walk.evaluate(values);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) by_column[c] += values[c];
  });
#pragma unroll
  for (int c = 0; c < kColumns; ++c) sum += walk.has_column(c) ? by_column[c] : 0.f;
  sum = warp_sum(sum);
  if (walk.lane() == 0) sums[Schedule::task()] = sum;
}

FUSED_DEFINE(values, cudaStream_t stream, Out* out, Pairs p) {
  const Schedule schedule(p);
  const auto kernel = p.columns % kColumns ? pair_values<false> : pair_values<true>;
  kernel<<<schedule.blocks(), kThreads, 0, stream>>>(out, p, schedule);
}

// Writes a partial sum for each image, chunk of rows and tile of columns.
FUSED_DEFINE(sums, cudaStream_t stream, float* out, Pairs p) {
  const Schedule schedule(p);
  pair_sums<<<schedule.blocks(), kThreads, 0, stream>>>(out, p, schedule);
}

}  // namespace fused
