// A gate's generated formula, bound to its constants. Its two inputs are called the sides, and its results the gates.
#pragma once

#include "common/entry.cuh"
#include "common/formula.cuh"
#include "common/numeric.cuh"
#include "generated.cuh"  // Formula, and kConstants

namespace fused {

// The extra arguments of a gate's backward pass when a projection follows the gate. The matrices are contiguous.
template <typename T>
struct Projected {
  T* gates;                  // receives the recomputed gates; null unless the projection's weight requires grad
  const uint8_t* keep_mask;  // the mask of a dropout before the projection, or null
  Real scale;                // what the dropout multiplies the kept gates by
  const T* bypass;           // an additional gradient of the gates that bypasses the dropout, or null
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

  // Returns both sides' gradients, and the gates after dropout. factor(i) is what dropout multiplied gate i by.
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
