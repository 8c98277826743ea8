// The operands of a box formula: boxes, weights and scalars, each with its own type and width.
//
// An operand's lanes are the elements along its last dimension, such as the four coordinates of a box. They are
// unrelated to the lanes of a warp. The formula reads its inputs from one array of floats, whose elements are its
// slots.
#pragma once

#include <tuple>

#include "common/formula.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"

namespace fused {

// Each row of the operand has `Lanes` elements, which are loaded into the slots from `Slot` on. `Trained` means that it
// requires grad. An operand with `IndexSlot` >= 0 is a lookup table, such as class scores. Its rows may have any
// length, and only the element whose index is in slot `IndexSlot` is loaded. The caller checks that index's range.
template <typename T, int Lanes, int Slot, bool Trained, int IndexSlot>
struct Operand {
  using Type = T;
  static constexpr int kLanes = Lanes, kSlot = Slot, kIndexSlot = IndexSlot;
  static constexpr bool kTrained = Trained;
  static constexpr int kVector = Lanes % 4 == 0 ? 4 : Lanes % 2 == 0 ? 2 : 1;
};

}  // namespace fused

// The generated header defines Formula; Operands, a std::tuple of Operand; and prepare<side>(x). That function computes
// the subexpressions that depend only on a pair's row (side 0) or only on its column (side 1), into the slots from
// kPrepared[side] up to kPrepared[side + 1].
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

// Where each operand's gradient goes; null unless the operand requires grad.
struct Gradients {
  void* data[kOperands];
};

// Runs `compute(division)` with QuickDivide, and again with CarefulDivide if a division was outside the former's range.
template <typename Compute>
__device__ __forceinline__ void with_division(Compute compute) {
  math::QuickDivide quick;
  compute(quick);
  if (!quick.in_range) compute(math::CarefulDivide{});
}

}  // namespace fused
