// The pointwise work on either side of a convolution: a line for each channel, then an activation.
//
// generated.cuh defines `before::Formula`, `after::Formula` and `kHasPrologue`.
#pragma once

#include "common/formula.cuh"
#include "conv/geometry.cuh"
#include "generated.cuh"

namespace fused {

struct alignas(8) Line {
  float slope, offset;
};

// (x + bias - mean) / sqrt(variance + eps) * scale + shift, of which any vector may be absent.
struct Affine {
  const T* bias;
  const float *scale, *shift, *mean, *variance;
  Real eps;

  __device__ __forceinline__ Line operator[](int64_t channel) const {
    // All loads come before any use, so that they are in flight together.
    const float factor = scale ? scale[channel] : 1.f, offset = shift ? shift[channel] : 0.f;
    const float centre = mean ? mean[channel] : 0.f, spread = variance ? variance[channel] : 1.f;
    const T own = bias ? bias[channel] : T(0.f);
    const float slope = variance ? factor * rsqrtf(spread + float(eps)) : factor;
    return {slope, bias || mean ? fmaf(float(own) - centre, slope, offset) : offset};
  }
};

__device__ __forceinline__ float prologue(float x, Line line) {
  if constexpr (!kHasPrologue) return x;
  x = fmaf(x, line.slope, line.offset);
  return before::Formula::value(&x);
}

__device__ __forceinline__ float epilogue(float sum, Line line) {
  sum = fmaf(sum, line.slope, line.offset);
  return after::Formula::value(&sum);
}

}  // namespace fused
