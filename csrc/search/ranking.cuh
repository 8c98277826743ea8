// The best k of a stream of numbers, and the lowest indices among equal ones.
#pragma once

#include "common/numeric.cuh"

namespace fused::search {

// A number's place in the order, above its index. The smaller rank is the better.
using Rank = unsigned long long;

constexpr Rank kNoRank = ~Rank(0);

// As in torch, NaN is greater than all numbers, and the two zeros are equal.
__device__ __forceinline__ Rank rank_of(float number, int index, bool largest) {
  const uint32_t bits = __float_as_uint(__fadd_rn(number, 0.f));
  const uint32_t order = number != number ? ~0u : bits ^ (bits >> 31 ? ~0u : 1u << 31);
  return Rank(largest ? ~order : order) << 32 | uint32_t(index);
}

__device__ __forceinline__ int index_in(Rank rank) { return int(rank); }

__device__ __forceinline__ float number_in(Rank rank, bool largest) {
  const uint32_t order = largest ? ~uint32_t(rank >> 32) : uint32_t(rank >> 32);
  return __uint_as_float(order ^ (order >> 31 ? 1u << 31 : ~0u));
}

// Collects distinct ranks in shared memory, and drops all but the best k whenever it has many. Every
// thread of the block takes part in every call, and there must be at least kBins of them.
class Ranking {
 public:
  static constexpr int kAtOnce = 4;  // the ranks that a thread offers in one call
  static constexpr int kMostK = 8192;
  static constexpr int kBins = 256;

  // So many ranks are held before some are dropped. With an offer of 512 threads they fill 96 KiB at most.
  __host__ __device__ static int limit(int k) { return min(max(2 * k, 256), 10240); }
  static int shared_bytes(int k, int threads) { return (limit(k) + kAtOnce * threads) * sizeof(Rank); }

  // It starts with `count` ranks that an earlier `store` has left.
  __device__ __forceinline__ Ranking(Rank* room, int k, const Rank* stored, int count)
      : ranks_(room), k_(k), bound_(count ? stored[k] : kNoRank - 1) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) ranks_[i] = stored[i];
    if (threadIdx.x == 0) held() = count;
    __syncthreads();
  }

  // No rank above it can be among the best.
  __device__ __forceinline__ Rank bound() const { return bound_; }

  // rank(i) gives each of this thread's ranks. It is not asked unless some `may_pass` the bound.
  template <typename Ranks>
  __device__ __forceinline__ void offer(bool may_pass, Ranks rank) {
    int slot = -1;
    if (may_pass) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const Rank own = rank(i); own <= bound_) ranks_[slot = atomicAdd(&held(), 1)] = own;
      }
    }
    if (__syncthreads_or(slot >= limit(k_))) keep_the_best();
  }

  // Writes the best k in any order, or all if there are fewer. `list` has room for k + 1.
  __device__ __forceinline__ void store(Rank* list) {
    keep_the_best();
    for (int i = threadIdx.x; i < held(); i += blockDim.x) list[i] = ranks_[i];
    if (threadIdx.x == 0) list[k_] = bound_;
  }

  // The best k in order, by a bitonic sort. There must be so many.
  __device__ __forceinline__ const Rank* sorted() {
    keep_the_best();
    const int size = 1 << (32 - __clz(k_ - 1));
    for (int i = k_ + threadIdx.x; i < size; i += blockDim.x) ranks_[i] = kNoRank;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
      for (int gap = run / 2; gap; gap /= 2) {
        for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
          const int low = 2 * pair - (pair & (gap - 1));
          const Rank x = ranks_[low], y = ranks_[low + gap];
          if ((x > y) == !(low & run)) ranks_[low] = y, ranks_[low + gap] = x;
        }
        __syncthreads();
      }
    }
    return ranks_;
  }

 private:
  Rank* ranks_;
  int k_;
  Rank bound_;

  __device__ __forceinline__ static int& held() {
    __shared__ int count;
    return count;
  }

  __device__ __forceinline__ void keep_the_best() {
    const int count = held();
    if (count <= k_) return;
    bound_ = bound_of_the_best(count);
    if (threadIdx.x == 0) held() = 0;
    for (int first = 0; first < count; first += blockDim.x) {
      const Rank rank = first + threadIdx.x < count ? ranks_[first + threadIdx.x] : kNoRank;
      __syncthreads();
      if (rank <= bound_) ranks_[atomicAdd(&held(), 1)] = rank;
    }
    __syncthreads();
  }

  // A radix selection. It finds one byte of the bound in each round, until exactly k ranks lie within it.
  __device__ __forceinline__ Rank bound_of_the_best(int count) const {
    constexpr int kOwnBins = kBins / kWarp;
    __shared__ Vector<int, kOwnBins> bins[kWarp];
    const int lane = threadIdx.x % kWarp;
    Rank prefix = 0;
    for (int shift = 56, wanted = k_;; shift -= 8) {
      if (threadIdx.x < kBins) reinterpret_cast<int*>(bins)[threadIdx.x] = 0;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const Rank rest = (ranks_[i] ^ prefix) >> shift;
        if (rest < kBins) atomicAdd(reinterpret_cast<int*>(bins) + rest, 1);
      }
      __syncthreads();
      const auto own = bins[lane];  // Each warp finds the bin by itself.
      __syncthreads();
      int sum = 0;
#pragma unroll
      for (const int size : own.at) sum += size;
      int reached = sum;
#pragma unroll
      for (int step = 1; step < kWarp; step *= 2) {
        const int below = __shfl_up_sync(kFullWarp, reached, step);
        reached += lane >= step ? below : 0;
      }
      reached -= sum;
      int full_bins = 0, in_full_bins = 0;
      bool is_exact = false;
#pragma unroll
      for (const int size : own.at) {
        reached += size;
        if (reached < wanted) ++full_bins, in_full_bins += size;
        is_exact |= reached == wanted;
      }
      prefix |= Rank(__reduce_add_sync(kFullWarp, full_bins)) << shift;
      wanted -= __reduce_add_sync(kFullWarp, in_full_bins);
      if (__any_sync(kFullWarp, is_exact) || shift == 0) return prefix | ((Rank(1) << shift) - 1);
    }
  }
};

}  // namespace fused::search
