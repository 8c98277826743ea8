// A "stage" is the pointwise work that is fused before a convolution (the prologue) or after it (the epilogue): an
// affine map for each channel, and then an activation.
//
// generated.cuh defines `before::Formula`, `after::Formula` and `kHasPrologue`.
#pragma once

#include "common/formula.cuh"
#include "conv/geometry.cuh"
#include "generated.cuh"

namespace fused {

// One channel's affine map, (x + before) * slope + after. The two shifts are stored separately: if they were merged, an
// infinite slope would give NaN, and a large mean would not cancel accurately.
struct ChannelAffine {
  float before, slope, after;

  __device__ __forceinline__ float operator()(float x) const { return fmaf(x + before, slope, after); }

  // Folds `before` into `after`, unless the merged shift is not finite. This adds a rounding error of `before * slope`.
  __device__ __forceinline__ ChannelAffine merged() const {
    const float both = fmaf(before, slope, after);
    return isfinite(both) ? ChannelAffine{0, slope, both} : *this;
  }
};

// The per-channel vectors of (x + bias - mean) / sqrt(variance + eps) * scale + shift. Any of them may be null.
struct Affine {
  const T* bias;
  const float *scale, *shift, *mean, *variance;
  Real eps;

  __device__ __forceinline__ ChannelAffine operator[](int64_t channel) const {
    // All loads come before any use, so that they are in flight together.
    const float factor = scale ? scale[channel] : 1.f, offset = shift ? shift[channel] : 0.f;
    const float centre = mean ? mean[channel] : 0.f, spread = variance ? variance[channel] : 1.f;
    const T own = bias ? bias[channel] : T(0.f);
    const float slope = variance ? factor * rsqrtf(spread + float(eps)) : factor;
    return {float(own) - centre, slope, offset};
  }
};

__device__ __forceinline__ float prologue(float x, ChannelAffine line) {
  if constexpr (!kHasPrologue) return x;
  x = line(x);
  return before::Formula::value(&x);
}

// Backpropagates through the prologue's activation only: returns the gradient with respect to line(x).
__device__ __forceinline__ float prologue_gradient(float x, ChannelAffine line, float upstream) {
  float gradient = 0;
  x = line(x);
  before::Formula::gradient(&x, upstream, &gradient);
  return gradient;
}

__device__ __forceinline__ float activation(float x) { return after::Formula::value(&x); }
__device__ __forceinline__ float epilogue(float sum, ChannelAffine line) { return activation(line(sum)); }

}  // namespace fused
