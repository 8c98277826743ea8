// Backward for a loss whose gradients were formed during forward: multiplies them by the upstream gradient and by
// `mean_factor`. A zero stays zero even if those are not finite (see `scaled_gradient` in reference.py). The output may
// be the same buffer as the input.
//
// A thread moves eight elements. The kernel is memory-bound.
#include "contrastive/problem.cuh"

namespace fused::contrastive {

constexpr int kThreads = 256, kEach = 8;

template <typename In>
__global__ void rescale_kernel(const In* values, int64_t count, const float* upstream, const float* mean_factor,
                               T* out) {
  const int64_t first = thread_index() * kEach;
  const float factor = *upstream * *mean_factor;
  const auto scaled = [=](float value) { return T(value == 0 && !isfinite(factor) ? 0 : value * factor); };
  if (first + kEach <= count && reinterpret_cast<uintptr_t>(values) % 16 == 0) {
    const auto own = load_vector<kEach>(values + first);
    Vector<T, kEach> rounded;
#pragma unroll
    for (int i = 0; i < kEach; ++i) rounded.at[i] = scaled(float(own.at[i]));
    store_vector(out + first, rounded);
  } else {
    for (int64_t i = first; i < min(first + kEach, count); ++i) out[i] = scaled(float(values[i]));
  }
}

template <typename In>
void rescale(cudaStream_t stream, const In* values, int64_t count, const float* upstream, const float* mean_factor,
             T* out) {
  if (count) {
    rescale_kernel<<<ceil_div(count, kThreads * kEach), kThreads, 0, stream>>>(
        values, count, upstream, mean_factor, out);
  }
}

}  // namespace fused::contrastive

FUSED_ENTRY(rescale, fused::contrastive::rescale<fused::contrastive::T>)
FUSED_ENTRY(rescale_float32, fused::contrastive::rescale<float>)
