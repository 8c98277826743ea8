// The states (accumulators) of the reductions along a row that fused_backend/ops/pairs/reductions.py defines.
//
// Each kind of state is a struct. `empty` returns the state before any column, `add` accumulates some columns in
// ascending order, and `merge` combines two states. `across` combines the states of each aligned group of lanes, with
// bitwise the same result in all of them.
#pragma once

#include <cfloat>
#include <climits>

#include "common/formula.cuh"
#include "common/ptx.cuh"

namespace fused::pairs {

// The storage for any kind of state. Each column contributes two numbers to it, an entry and a weight. A column past
// the end of the row is given the kind's `kAbsent` as its entry, and the weight 0.
struct alignas(8) State {
  float first, second;
};

struct Sum {
  static constexpr float kAbsent = 0;

  __device__ __forceinline__ static State empty() { return {}; }
  __device__ __forceinline__ static State merge(State x, State y) { return {x.first + y.first}; }
  __device__ __forceinline__ static State across(State state, int lanes) { return {warp_sum(state.first, lanes)}; }
  __device__ __forceinline__ static float value(State state) { return state.first; }

  template <int N>
  __device__ __forceinline__ static void add(State& state, const float (&entries)[N], const float (&)[N],
                                             const int (&)[N]) {
    float sum = entries[0];
#pragma unroll
    for (int k = 1; k < N; ++k) sum += entries[k];
    state.first += sum;
  }
};

// Online softmax: the running maximum, clamped to a finite value, and the weighted sum of exp(entry - maximum).
struct ExpSum {
  static constexpr float kAbsent = -INFINITY;

  __device__ __forceinline__ static State empty() { return {-FLT_MAX, 0}; }
  __device__ __forceinline__ static float value(State state) { return state.first; }
  __device__ __forceinline__ static float sum(State state) { return state.second; }

  __device__ __forceinline__ static State merge(State x, State y) {
    const float finite_max = fmaxf(x.first, y.first);
    return {finite_max, x.second * math::exp(x.first - finite_max) + y.second * math::exp(y.first - finite_max)};
  }

  __device__ __forceinline__ static State across(State state, int lanes) {
    const float finite_max = max_across(state.first, 1, lanes);
    return {finite_max, warp_sum(math::mul(state.second, math::exp(state.first - finite_max)), lanes)};
  }

  template <int N>
  __device__ __forceinline__ static void add(State& state, const float (&entries)[N], const float (&weights)[N],
                                             const int (&)[N]) {
    float finite_max = state.first;
#pragma unroll
    for (const float entry : entries) finite_max = fmaxf(finite_max, entry);
    finite_max = fminf(finite_max, FLT_MAX);
    float sum = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) sum = fmaf(math::exp(entries[k] - finite_max), weights[k], sum);
    state = {finite_max, fmaf(state.second, math::exp(state.first - finite_max), sum)};
  }
};

// The greatest entry and its column. As in torch, NaN is the greatest, and the first of equals wins.
struct Best {
  static constexpr float kAbsent = -INFINITY;

  __device__ __forceinline__ static State empty() { return {-INFINITY, __int_as_float(0)}; }
  __device__ __forceinline__ static float value(State state) { return state.first; }
  __device__ __forceinline__ static int column(State state) { return __float_as_int(state.second); }
  __device__ __forceinline__ static bool beats(float x, float y) { return !(x <= y) && y == y; }

  __device__ __forceinline__ static State merge(State x, State y) {
    return beats(y.first, x.first) || (!beats(x.first, y.first) && column(y) < column(x)) ? y : x;
  }

  __device__ __forceinline__ static State across(State state, int lanes) {
#pragma unroll
    for (int step = 1; step < lanes; step *= 2) {
      state =
          merge(state, {__shfl_xor_sync(kFullWarp, state.first, step), __shfl_xor_sync(kFullWarp, state.second, step)});
    }
    return state;
  }

  // A branch for NaN would save a comparison, but makes a streamed search 4% slower on an H100.
  template <int N>
  __device__ __forceinline__ static void add(State& state, const float (&entries)[N], const float (&)[N],
                                             const int (&columns)[N]) {
    float best = state.first;
    int at = column(state);
#pragma unroll
    for (int k = 0; k < N; ++k) at = beats(entries[k], best) ? columns[k] : at, best = math::maximum(best, entries[k]);
    state = {best, __int_as_float(at)};
  }
};

}  // namespace fused::pairs
