// A formula over the boxes of each row: its values, their sum, or all its gradients in one pass.
//
// The kernels are memory-bound. A thread holds a row's boxes in registers, and reads each with one access where the
// strides allow. A sum is accumulated in a fixed order: by thread, by block, then in one last block.
//
// Macro: OUT (the result's type). generated.cuh holds the Formula and its Operands.
#include "boxes/operands.cuh"
#include "common/entry.cuh"

namespace fused {

using Out = FUSED_OUT;
using RowIndexer = Indexer<kOperands>;

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 2;

template <bool Vectors>
__device__ __forceinline__ void load_row(const Sources& sources, const RowIndexer& indexer,
                                         int64_t row, float (&x)[kSlots]) {
  int64_t offset[kOperands];
  indexer.offsets(row, offset);
  sources.load<Vectors>(offset, x);
}

template <bool Vectors>
__global__ void __launch_bounds__(kThreads)
    box_values(Out* __restrict__ out, Sources sources, RowIndexer indexer, int64_t rows) {
  if (thread_index() >= rows) return;
  float x[kSlots];
  load_row<Vectors>(sources, indexer, thread_index(), x);
  float value;
  with_division([&](auto&& div) { value = Formula::value(x, div); });
  out[thread_index()] = Out(value);
}

// A grid of one block writes the result; a larger one writes a partial sum for each block.
template <bool Vectors>
__global__ void __launch_bounds__(kThreads)
    box_sum(Out* out, float* partials, Sources sources, RowIndexer indexer, int64_t rows,
            float divisor) {
  const int64_t step = int64_t(gridDim.x) * kThreads;
  float sum = 0.f;
  for (int64_t row = thread_index(); row < rows; row += kRowsInFlight * step) {
    float x[kRowsInFlight][kSlots];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      load_row<Vectors>(sources, indexer, row + i * step < rows ? row + i * step : row, x[i]);
    float values[kRowsInFlight];
    with_division([&](auto&& div) {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) values[i] = Formula::value(x[i], div);
    });
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) sum += row + i * step < rows ? values[i] : 0.f;
  }
  sum = block_sum(sum);
  if (threadIdx.x > 0) return;
  if (gridDim.x == 1) *out = Out(sum / divisor);
  else partials[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(1024)
    box_total(Out* out, const float* partials, int count, float divisor) {
  float sum = 0.f;
  for (int i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *out = Out(sum / divisor);
}

// Gradients are dense, with a row for each row of the result.
// The last tensor of the indexer is the upstream gradient.
template <bool Vectors>
__global__ void __launch_bounds__(kThreads)
    box_gradients(Gradients gradients, const Out* __restrict__ upstream, Sources sources,
                  Indexer<kOperands + 1> indexer, int64_t rows, float divisor) {
  const int64_t row = thread_index();
  if (row >= rows) return;
  int64_t offset[kOperands + 1];
  indexer.offsets(row, offset);
  float x[kSlots], dx[kSlots] = {};
  sources.load<Vectors>(offset, x);
  const float grad = float(upstream[offset[kOperands]]) / divisor;
  with_division([&](auto&& div) { Formula::gradient(x, grad, dx, div); });
  for_each_operand([&](int n, auto operand) {
    using O = decltype(operand);
    using T = typename O::Type;
    if constexpr (O::kTrained) {
#pragma unroll
      for (int lane = 0; lane < O::kLanes; lane += O::kVector) {
        Vector<T, O::kVector> part;
#pragma unroll
        for (int i = 0; i < O::kVector; ++i) part.at[i] = T(dx[O::kSlot + lane + i]);
        store_vector(static_cast<T*>(gradients.data[n]) + row * O::kLanes + lane, part);
      }
    }
  });
}

FUSED_DEFINE(values, cudaStream_t stream, Out* out, Sources sources, Layout<kOperands> layout) {
  const auto kernel = sources.allow_vectors(layout) ? box_values<true> : box_values<false>;
  kernel<<<ceil_div(layout.count(), kThreads), kThreads, 0, stream>>>(out, sources, Indexer(layout),
                                                                      layout.count());
}

// `partials` has room for `max_blocks` sums, and is not used if that is one.
FUSED_DEFINE(sum, cudaStream_t stream, Out* out, float* partials, Sources sources, Layout<kOperands> layout,
             int64_t max_blocks, int64_t divisor) {
  const auto kernel = sources.allow_vectors(layout) ? box_sum<true> : box_sum<false>;
  const int blocks = std::min(max_blocks, ceil_div(layout.count(), kThreads * kRowsInFlight));
  kernel<<<blocks, kThreads, 0, stream>>>(out, partials, sources, Indexer(layout), layout.count(),
                                          divisor);
  if (blocks > 1) box_total<<<1, 1024, 0, stream>>>(out, partials, blocks, divisor);
}

FUSED_DEFINE(backward, cudaStream_t stream, Gradients gradients, const Out* upstream, Sources sources,
             Layout<kOperands + 1> layout, int64_t divisor) {
  const auto kernel = sources.allow_vectors(layout) ? box_gradients<true> : box_gradients<false>;
  kernel<<<ceil_div(layout.count(), kThreads), kThreads, 0, stream>>>(
      gradients, upstream, sources, Indexer(layout), layout.count(), divisor);
}

}  // namespace fused
