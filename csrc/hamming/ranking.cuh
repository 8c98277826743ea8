// Orders entries by their distance from a query, and then by their index.
#pragma once

#include "common/numeric.cuh"

namespace fused {

// A cost of 17 bits above an index. The smaller rank is the better.
using Rank = unsigned long long;

constexpr int kIndexBits = 40;
constexpr int kMaxDistance = 0xffff;  // for padded rows too
constexpr Rank kNoRank = ~Rank(0);

__device__ __forceinline__ Rank rank_of(int cost, int64_t index) { return Rank(cost) << kIndexBits | index; }
__device__ __forceinline__ int cost_in(Rank rank) { return rank >> kIndexBits; }
__device__ __forceinline__ int64_t index_in(Rank rank) { return rank & ((Rank(1) << kIndexBits) - 1); }

// From a distance to its cost, and back.
__device__ __forceinline__ int flip_if(bool largest, int x) { return largest ? kMaxDistance - x : x; }

constexpr int kMaxK = 128;
constexpr int kRankingThreads = 256;

// The best k of the distinct ranks that a block offers. Every thread takes part in every call.
class Ranking {
 public:
  static constexpr int kCapacity = 2 * kRankingThreads;

  struct Shared {
    Rank ranks[kCapacity];
    int count;
  };

  Rank bound;  // only ranks below it can still be among the best

  __device__ __forceinline__ Ranking(Shared& shared, int k, Rank bound = kNoRank)
      : bound(bound), shared_(shared), k_(k) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.count = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void offer(Rank rank) {
    static_assert(2 * kMaxK + kRankingThreads <= kCapacity);
    int slot = -1;
    if (rank < bound) shared_.ranks[slot = atomicAdd(&shared_.count, 1)] = rank;
    if (__syncthreads_or(slot >= max(2 * k_, 64))) settle();
  }

  // Keeps the best k alone, in order, and gives their number. A rank's place is found by counting.
  __device__ __forceinline__ int settle() {
    const int count = shared_.count;
    Rank own[2];
    int place[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = threadIdx.x + i * kRankingThreads;
      own[i] = shared_.ranks[slot], place[i] = k_;
      if (slot < count) {
        place[i] = 0;
#pragma unroll 8
        for (int other = 0; other < count; ++other) place[i] += shared_.ranks[other] < own[i];
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (place[i] < k_) shared_.ranks[place[i]] = own[i];
    }
    if (threadIdx.x == 0) shared_.count = min(count, k_);
    __syncthreads();
    if (count >= k_) bound = shared_.ranks[k_ - 1];
    return min(count, k_);
  }

  // After `settle`: where the i-th best stands when they go by index.
  __device__ __forceinline__ int place_by_index(int i, int count) const {
    int place = 0;
    for (int other = 0; other < count; ++other) place += index_in(shared_.ranks[other]) < index_in(shared_.ranks[i]);
    return place;
  }

 private:
  Shared& shared_;
  int k_;
};

}  // namespace fused
