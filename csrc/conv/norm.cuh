// The arithmetic of a batch norm in training, for a thread's channels. The norm and its activation are expressed as the
// prologue of stage.cuh.
#pragma once

#include "conv/norm_walk.cuh"
#include "conv/stage.cuh"

namespace fused {

struct Lines {
  ChannelAffine of[kOwn];

  __device__ __forceinline__ Lines(const Affine& norm, int channel) {
#pragma unroll
    for (int c = 0; c < kOwn; ++c) of[c] = norm[channel + c];
  }

  __device__ __forceinline__ const ChannelAffine& operator[](int element) const { return of[element % kOwn]; }
};

// Computes the gradient of the norm's input from the upstream gradient of the activation's result. With g the gradient
// of the norm's result, it is (g - offset - tilt * (x - mean)) * slope. `offset` is the part that flows through the
// batch mean, and `tilt` the part that flows through the batch variance.
class InputGradient {
 public:
  __device__ __forceinline__ InputGradient(const Affine& norm, const float* totals, const Tensor4& in, int channel)
      : lines_(norm, channel) {
    const float inverse_count = 1.f / float(in.size[0] * in.size[2] * in.size[3]);
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      offset_[c] = totals[channel + c] * inverse_count;
      tilt_[c] = totals[in.size[1] + channel + c] * inverse_count / (norm.variance[channel + c] + float(norm.eps));
    }
  }

  __device__ __forceinline__ float operator()(int k, float x, float upstream) const {
    const float own = prologue_gradient(x, lines_[k], upstream) - offset_[k % kOwn];
    return fmaf(-tilt_[k % kOwn], x + lines_[k].before, own) * lines_[k].slope;
  }

 private:
  Lines lines_;
  float offset_[kOwn], tilt_[kOwn];
};

}  // namespace fused
