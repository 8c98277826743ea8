// A formula over all pairs, as fused_backend/ops/pairs/emit.py prints it: a list of sweeps along the
// rows. Each completes the reductions that need only those of the sweeps before. A sweep has:
//
//   Scalars scalars(x), Row row(x, results, i), Column column(x, j)   what does not depend on the pair
//   void terms(x, scalars, row, column, i, j, scores, out)            two for each state, then the matrices
//   void unmarked_terms(...)                                          the same, for a column with no mark
//   bool has_mark(row, first, count)                                  whether one of those columns is marked
//   kStates, kMatrices, for_each_state(visit)                         calls visit(kind, number)
//   void finish(states, results)
//
// A marked column is one that the formula tests for, such as the row's label. Nearly all columns skip
// those tests. With kOnlyMarks, the others add nothing to any state.
//
// generated.cuh also defines `AllSweeps`, kScores, kMostMatrices, `Sources` (x), `Results`, `Targets`, and
// `write_row(x, results, i, out)`.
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

// Within two units in the last place, for a divisor below 2^126. These are the steps of __fdividef, whose
// last product would be contracted into an addition that follows. Then z / t would not cancel against
// its row's maximum, and for a z of -1e30 the exponential of what is left would be infinite or zero.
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

  // Takes in N pairs, of which those that do not `exist` count for nothing. terms(k, out) gives the k-th's.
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
    Sweep::for_each_state([&](auto kind, int number) { kind.add(at[number], entries[number], weights[number], columns); });
  }
};

}  // namespace fused::pairs
