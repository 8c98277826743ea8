// A gate's generated formula, bound to its constants.
#pragma once

#include "common/entry.cuh"
#include "common/formula.cuh"
#include "common/numeric.cuh"
#include "generated.cuh"  // Formula, and kConstants

namespace fused {

// What the backward pass of a gate needs if a projection follows it. Its matrices are contiguous.
template <typename T>
struct Projected {
  T* gates;             // null unless that projection is trained
  const uint8_t* keep_mask;  // by a dropout before it, or null
  Real scale;           // of the gates that are kept
  const T* bypass;      // a further gradient of the gates, which does not pass that dropout, or null
};

template <typename First, typename Second, typename Out, int V>
struct Backward {
  Vector<First, V> first;
  Vector<Second, V> second;
  Vector<Out, V> gates;
};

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

  // Both sides' gradients, and the gates themselves. factor(i) is what dropout has multiplied a gate by.
  template <typename First, typename Second, typename Out, int V, typename Factor>
  __device__ __forceinline__ auto backward(Vector<First, V> first, Vector<Second, V> second, Vector<Out, V> upstream,
                                           Factor factor, const Vector<Out, V>* bypass = nullptr) {
    Backward<First, Second, Out, V> found;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      found.gates.at[i] = Out(value(float(first.at[i]), float(second.at[i])) * factor(i));
      float dx[2] = {};
      const float dropped = float(upstream.at[i]) * factor(i);
      Formula::gradient(x, bypass ? dropped + float(bypass->at[i]) : dropped, dx);
      found.first.at[i] = First(dx[0]), found.second.at[i] = Second(dx[1]);
    }
    return found;
  }

 private:
  float x[2 + kConstants];
};

}  // namespace fused
