// The gradients of a formula over all pairs of boxes, as partial sums in a fixed order. pairs.cuh
// has the tiling.
//
// A column's gradient is accumulated in registers over a chunk of rows, and a row's is summed across the warp. The
// kernel is compute-bound. Each gradient is float32, of the shape
//   (chunk, image, column, lane)        for an operand that varies along the columns alone,
//   (image, row, column, lane)          for one that varies along both axes,
//   (column tile, image, row, lane)     for any other.
#include "boxes/pairs.cuh"

namespace fused {

__global__ void __launch_bounds__(kThreads, 1)
    pair_gradients(Gradients gradients, const Out* __restrict__ upstream, float divisor, int64_t images,
                   const __grid_constant__ Pairs p, const __grid_constant__ Schedule schedule) {
  if (Schedule::task() >= schedule.tasks) return;
  Walk<false> walk(p, schedule);
  // Calls `visit(n, target, slot, lanes)` for each lane of each operand that requires grad.
  const auto for_each_trained = [&](auto visit) {
    for_each_operand([&](int n, auto operand) {
      using O = decltype(operand);
      if constexpr (O::kTrained) {
#pragma unroll
        for (int lane = 0; lane < O::kLanes; ++lane)
          visit(n, static_cast<float*>(gradients.data[n]) + lane, O::kSlot + lane, O::kLanes);
      }
    });
  };
  const float scale = 1.f / divisor;
  float by_column[kColumns][kSlots] = {};
  walk.for_each_row([&](int r) {
    const int64_t row = walk.first_row + r;
    const Out* grads = upstream + walk.offset[kOperands] + row * p.row_stride[kOperands];
    float grad[kColumns], dx[kColumns][kSlots] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) grad[c] = scale * float(grads[walk.clamped(c) * p.column_stride[kOperands]]);
    with_division([&](auto&& div) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) Formula::gradient(walk.x[c], grad[c], dx[c], div);
    });
    for_each_trained([&](int n, float* target, int slot, int lanes) {
      float sum = 0.f;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (!walk.along_columns(n)) sum += walk.has_column(c) ? dx[c][slot] : 0.f;
        else if (!walk.along_rows(n)) by_column[c][slot] += dx[c][slot];
        else if (walk.has_column(c))
          target[((walk.image * p.rows + row) * p.columns + walk.column(c)) * lanes] = dx[c][slot];
      }
      if (walk.along_columns(n)) return;
      sum = warp_sum(sum);
      if (walk.lane() == 0) target[((walk.tile * images + walk.image) * p.rows + row) * lanes] = sum;
    });
  });
  for_each_trained([&](int n, float* target, int slot, int lanes) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (walk.along_columns(n) && !walk.along_rows(n) && walk.has_column(c))
        target[((walk.chunk * images + walk.image) * p.columns + walk.column(c)) * lanes] = by_column[c][slot];
    }
  });
}

FUSED_DEFINE(backward, cudaStream_t stream, Gradients gradients, const Out* upstream, int64_t divisor, Pairs p) {
  const Schedule schedule(p);
  pair_gradients<<<schedule.blocks(), kThreads, 0, stream>>>(
      gradients, upstream, divisor, p.batch.count(), p, schedule);
}

}  // namespace fused
