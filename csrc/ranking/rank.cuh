// The sort key that all searches use, whether over dot products, Hamming distances or boxes.
#pragma once

#include "common/numeric.cuh"

namespace fused {

// A rank packs a number and its index into one key. The high 32 bits hold the number's "order", an unsigned integer
// that sorts as the numbers do, best first. The low 32 bits hold the index. A smaller rank is better, so ranks can be
// merged by a minimum in any order, and the lowest index wins among equal numbers.
using Rank = unsigned long long;

constexpr Rank kNoRank = ~Rank(0);

// As in torch, NaN is greater than all numbers, and the two zeros are equal.
__device__ __forceinline__ uint32_t order_of(float number, bool largest) {
  const uint32_t bits = __float_as_uint(__fadd_rn(number, 0.f));
  const uint32_t order = number != number ? ~0u : bits ^ (bits >> 31 ? ~0u : 1u << 31);
  return largest ? ~order : order;
}

__device__ __forceinline__ Rank rank_of(uint32_t order, int index) { return Rank(order) << 32 | uint32_t(index); }
__device__ __forceinline__ Rank rank_of(float number, int index, bool largest) {
  return rank_of(order_of(number, largest), index);
}

__device__ __forceinline__ uint32_t order_in(Rank rank) { return rank >> 32; }
__device__ __forceinline__ int index_in(Rank rank) { return int(rank); }

__device__ __forceinline__ float number_in(Rank rank, bool largest) {
  const uint32_t order = largest ? ~order_in(rank) : order_in(rank);
  return __uint_as_float(order ^ (order >> 31 ? 1u << 31 : ~0u));
}

// Replaces `*best` atomically if `rank` is better. `*best` must be initialised to kNoRank (all bits set).
__device__ __forceinline__ void merge_into(Rank* best, Rank rank) {
  if (rank < *static_cast<volatile Rank*>(best)) atomicMin(best, rank);
}

// The groups that were selected in each row. A group is 2^depth adjacent indices. `index_at` maps a position in the
// row's concatenated groups to its index. If `ranks` is null, each position is its own index.
struct ChosenGroups {
  const Rank* ranks;  // [rows, stride]; the index in each rank is the number of a group
  int64_t stride, depth;

  __device__ __forceinline__ int index_at(int64_t row, int position) const {
    return ranks ? index_in(ranks[row * stride + (position >> depth)]) << depth | (position & ((1 << depth) - 1))
                 : position;
  }
};

}  // namespace fused
