// The interface between the pair kernels and the code that fused_backend/ops/pairs/emit.py generates for a formula.
// A pair (i, j) is row i of a with row j of b. Its score is their dot product, and the scores form an M x N matrix. A
// sweep is one traversal of every row of that matrix. It computes the reductions that depend only on the results of
// earlier sweeps. A state is the accumulator of a reduction (states.cuh). A sweep may also output "matrices", which
// have one value for each pair, such as the gradient of the scores. Each generated sweep is a struct with:
//
//   Scalars scalars(x), Row row(x, results, i), Column column(x, j)   precompute what does not depend on the pair
//   void terms(x, scalars, row, column, i, j, scores, out)   writes each state's entry and weight, then the matrices
//   void unmarked_terms(...)                                 the same as `terms`, for a column that is not marked
//   bool has_mark(row, first, count)                         whether any of `count` columns from `first` on is marked
//   kStates, kMatrices, for_each_state(visit)                the counts; calls visit(kind, number) for each state
//   void finish(states, results)                             writes the reductions' values into `results`
//
// A column is marked in a row if the formula tests for its index, as it does for the row's label. Nearly all columns
// are unmarked and skip those tests. If kOnlyMarks is set, unmarked columns add nothing to any state.
#pragma once

#include "common/entry.cuh"
#include "pairs/states.cuh"

namespace fused::pairs {

// A number, a vector or a matrix that the formula reads.
struct Source {
  const void* data;
  int64_t offset, row_stride, column_stride;

  template <typename Item>
  __device__ __forceinline__ auto at(int64_t row, int64_t column) const {
    const Item item = static_cast<const Item*>(data)[offset + row * row_stride + column * column_stride];
    return std::conditional_t<std::is_integral_v<Item>, int64_t, float>(item);
  }
};

// Division that is accurate to two units in the last place, for a divisor below 2^126. It repeats the steps of
// __fdividef, whose final multiplication the compiler would contract with a following addition into an FMA. Then z / t
// would not cancel exactly against its row maximum, and for a z of -1e30 the exponential of the difference would be
// infinite or zero.
struct DividePairs {
  __device__ __forceinline__ float operator()(float a, float b) const {
    if (fabsf(b) < FLT_MIN) a = math::mul(a, 0x1p24f), b = math::mul(b, 0x1p24f);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    return math::mul(a, inverse);
  }
};

template <typename Index>
__device__ __forceinline__ bool is_among(Index column, int first, int count) {
  using Unsigned = std::make_unsigned_t<Index>;
  return Unsigned(column) - Unsigned(first) < Unsigned(count);
}

template <typename... Sweeps>
struct List {};

}  // namespace fused::pairs

#define FUSED_GENERATED __device__ __forceinline__ static
#include "generated.cuh"

namespace fused::pairs {

// Besides the sweeps, generated.cuh defines `AllSweeps`, kScores (the number of scores of each pair), kMostMatrices,
// `Sources` (x: the inputs other than scores), `Results` (the reductions of one row), `Targets` (the output vectors),
// and `write_row(x, results, i, out)`, which stores row i's outputs.

template <typename Sweep, bool kIsUnmarked, typename... Arguments>
__device__ __forceinline__ void terms_of(const Arguments&... arguments) {
  if constexpr (kIsUnmarked) Sweep::unmarked_terms(arguments...);
  else Sweep::terms(arguments...);
}

template <typename Sweep>
struct States {
  State at[Sweep::kStates + 1];

  __device__ __forceinline__ States() {
    Sweep::for_each_state([&](auto kind, int number) { at[number] = kind.empty(); });
  }

  // Accumulates N pairs into the states, and writes their values to `matrices`. terms(k, out) computes the terms of the
  // k-th pair. A pair for which exists(k) is false adds nothing, and is zero in the matrices.
  template <int N, typename Exists, typename Terms>
  __device__ __forceinline__ void add(const int (&columns)[N], Exists exists, Terms terms,
                                      float (&matrices)[Sweep::kMatrices + 1][N]) {
    float entries[Sweep::kStates + 1][N], weights[Sweep::kStates + 1][N];
#pragma unroll
    for (int k = 0; k < N; ++k) {
      float own[2 * Sweep::kStates + Sweep::kMatrices + 1];
      terms(k, own);
      Sweep::for_each_state([&](auto kind, int number) {
        entries[number][k] = exists(k) ? own[2 * number] : decltype(kind)::kAbsent;
        weights[number][k] = exists(k) ? own[2 * number + 1] : 0;
      });
#pragma unroll
      for (int m = 0; m < Sweep::kMatrices; ++m) matrices[m][k] = exists(k) ? own[2 * Sweep::kStates + m] : 0;
    }
    Sweep::for_each_state(
        [&](auto kind, int number) { kind.add(at[number], entries[number], weights[number], columns); });
  }
};

}  // namespace fused::pairs
