// A gate's generated formula, bound to its constants.
#pragma once

#include "common/formula.cuh"
#include "generated.cuh"  // Formula, and kConstants

namespace fused {

class Gate {
 public:
  __device__ __forceinline__ explicit Gate(const float* constants) {
#pragma unroll
    for (int i = 2; i < 2 + kConstants; ++i) x[i] = __ldg(constants + i - 2);
  }

  __device__ __forceinline__ float value(float first, float second) {
    x[0] = first, x[1] = second;
    return Formula::value(x);
  }

  __device__ __forceinline__ float2 gradient(float first, float second, float upstream) {
    x[0] = first, x[1] = second;
    float dx[2] = {};
    Formula::gradient(x, upstream, dx);
    return {dx[0], dx[1]};
  }

 private:
  float x[2 + kConstants];
};

}  // namespace fused
