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

// (x + bias) * scale + shift, of which any vector may be absent.
struct Affine {
  const T* bias;
  const float* scale;
  const float* shift;

  __device__ __forceinline__ Line operator[](int64_t channel) const {
    Line line{scale ? scale[channel] : 1.f, shift ? shift[channel] : 0.f};
    if (bias) line.offset += float(bias[channel]) * line.slope;
    return line;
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
