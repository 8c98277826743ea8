// The operands of a box formula: boxes, weights and scalars, each with its own type and width.
#pragma once

#include <tuple>

#include "common/formula.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"

namespace fused {

// Each row has `Lanes` elements, which the formula finds in its array from `Slot` on. A table has
// any number, of which the formula gets the one whose number is in `IndexSlot`. The caller checks that.
template <typename T, int Lanes, int Slot, bool Trained, int IndexSlot>
struct Operand {
  using Type = T;
  static constexpr int kLanes = Lanes, kSlot = Slot, kIndexSlot = IndexSlot;
  static constexpr bool kTrained = Trained;
  static constexpr int kVector = Lanes % 4 == 0 ? 4 : Lanes % 2 == 0 ? 2 : 1;
};

}  // namespace fused

// Formula; Operands, a std::tuple of Operand; and prepare<side>(x), which computes what depends on a
// pair's row alone, or on its column, into the slots from kPrepared[side] to kPrepared[side + 1].
#include "generated.cuh"

namespace fused {

constexpr int kOperands = std::tuple_size_v<Operands>;
constexpr int kSlots = kPrepared[2];

// Calls `visit(number, operand)` for each operand.
template <int N = 0, typename Visit>
__host__ __device__ __forceinline__ void for_each_operand(Visit visit) {
  if constexpr (N < kOperands) {
    visit(N, std::tuple_element_t<N, Operands>{});
    for_each_operand<N + 1>(visit);
  }
}

struct Sources {
  const void* data[kOperands];
  int64_t lane_stride[kOperands], lanes[kOperands];

  // Whether every row of every operand can be read as whole vectors.
  template <int N>
  bool allow_vectors(const Layout<N>& layout) const {
    bool allowed = true;
    for_each_operand([&](int n, auto operand) {
      using O = decltype(operand);
      allowed &= (O::kLanes == 1 || lane_stride[n] == 1) && layout.steps_by(n, O::kVector) &&
                 is_aligned(data[n], O::kVector * sizeof(typename O::Type));
    });
    return allowed;
  }

  // Reads one row of operand `n` into the formula's array.
  template <bool Vectors, typename O>
  __device__ __forceinline__ void load_operand(int n, O, int64_t offset, float* x) const {
    constexpr int V = Vectors ? O::kVector : 1;
    const auto* row = static_cast<const typename O::Type*>(data[n]) + offset;
    if constexpr (O::kIndexSlot >= 0) row += min(unsigned(x[O::kIndexSlot]), unsigned(lanes[n]) - 1) * lane_stride[n];
#pragma unroll
    for (int lane = 0; lane < O::kLanes; lane += V) {
      const auto part = load_vector<V>(row + lane * (Vectors ? 1 : lane_stride[n]));
#pragma unroll
      for (int i = 0; i < V; ++i) x[O::kSlot + lane + i] = float(part.at[i]);
    }
  }

  template <bool Vectors, int N>
  __device__ __forceinline__ void load(const int64_t (&offset)[N], float* x) const {
#pragma unroll
    for (const bool tables : {false, true}) {
      for_each_operand([&](int n, auto operand) {
        if ((operand.kIndexSlot >= 0) == tables) load_operand<Vectors>(n, operand, offset[n], x);
      });
    }
  }
};

// Where each operand's gradient goes; null unless it is trained.
struct Gradients {
  void* data[kOperands];
};

// Runs `compute(division)` with the quick division, and again if that was out of its range.
template <typename Compute>
__device__ __forceinline__ void with_division(Compute compute) {
  math::QuickDivide quick;
  compute(quick);
  if (!quick.in_range) compute(math::CarefulDivide{});
}

}  // namespace fused
