// Top-k selection from a stream of numbers, by one thread block. The lowest indices win among equal numbers.
#pragma once

#include "common/entry.cuh"
#include "ranking/rank.cuh"

namespace fused {

// Collects ranks, which must be distinct, in shared memory, and drops all but the best k whenever their count exceeds
// `limit(k)`. Every thread of the block must take part in every call.
class Ranking {
 public:
  static constexpr int kAtOnce = 4;  // the ranks that a thread offers in one call
  static constexpr int kMostK = 8192, kMostThreads = 512;

  // How many ranks may be held before the worst are dropped. With those of one more `offer`, they take at most 96 KiB.
  __host__ __device__ static int limit(int k) { return min(max(2 * k, 256), 10240); }

  // Returns the bytes of dynamic shared memory (`room`) that a launch needs. It also raises the kernel's limit on that
  // memory to the most that any launch can need.
  template <typename Kernel>
  static int reserve(Kernel kernel, int k, int threads) {
    const auto bytes = [](int k, int threads) { return int((limit(k) + kAtOnce * threads) * sizeof(Rank)); };
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes(kMostK, kMostThreads)));
    return bytes(k, threads);
  }

  // Resumes from `count` ranks that an earlier `store` wrote to `stored`, or starts empty.
  __device__ __forceinline__ Ranking(Rank* room, int k, const Rank* stored = nullptr, int count = 0)
      : ranks_(room), k_(k), bound_(count ? stored[k] : kNoRank - 1) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) ranks_[i] = stored[i];
    if (threadIdx.x == 0) held() = count;
    __syncthreads();
  }

  // No rank above this bound can be among the best k.
  __device__ __forceinline__ Rank bound() const { return bound_; }

  // Adds those of this thread's kAtOnce ranks that are within the bound. rank(i) computes the i-th, and is called only
  // if `may_pass` says that one of them might be.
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

  // Writes the best k ranks in any order, or all of them if there are fewer. `list[k]` receives the bound.
  __device__ __forceinline__ void store(Rank* list) {
    keep_the_best();
    for (int i = threadIdx.x; i < held(); i += blockDim.x) list[i] = ranks_[i];
    if (threadIdx.x == 0) list[k_] = bound_;
  }

  // Calls write(place, rank) for the best k ranks. At least k must have been offered. They are sorted by rank, or with
  // `by_index` by index, in a bitonic network that does two steps between barriers.
  template <typename Write>
  __device__ __forceinline__ void sort(bool by_index, Write write) {
    keep_the_best();
    const auto turned = [=](Rank rank) { return by_index ? rank << 32 | rank >> 32 : rank; };
    const int size = 1 << (32 - __clz(k_ - 1));
    for (int i = threadIdx.x; i < size; i += blockDim.x) ranks_[i] = i < k_ ? turned(ranks_[i]) : kNoRank;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
      int gap = run;
      for (; gap >= 4; gap /= 4) exchange<4>(size, run, gap / 4);
      if (gap == 2) exchange<2>(size, run, 1);
    }
    for (int i = threadIdx.x; i < k_; i += blockDim.x) write(i, turned(in_sort(i)));
    __syncthreads();
  }

 private:
  static constexpr int kBins = 256;

  Rank* ranks_;
  int k_;
  Rank bound_;

  // Swizzles the positions, so that those which a warp accesses in one step lie in different shared-memory banks.
  __device__ __forceinline__ Rank& in_sort(int place) { return ranks_[place ^ (place >> 4 & 3) * 5]; }

  // One bitonic merge step, or two if kCount is 4: each thread compares and swaps kCount ranks that lie `gap` apart.
  template <int kCount>
  __device__ __forceinline__ void exchange(int size, int run, int gap) {
    for (int task = threadIdx.x; task < size / kCount; task += blockDim.x) {
      const int first = (task & -gap) * kCount + (task & (gap - 1));
      Rank own[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) own[i] = in_sort(first + i * gap);
#pragma unroll
      for (int step = kCount / 2; step; step /= 2) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Rank x = own[i], y = own[i | step];
          if ((x > y) == !(first & run)) own[i] = y, own[i | step] = x;
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) in_sort(first + i * gap) = own[i];
    }
    __syncthreads();
  }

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

  // The bits in which any two ranks differ.
  __device__ __forceinline__ Rank varying_bits(int count) const {
    __shared__ Rank of_warps[kWarp];
    Rank bits = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) bits |= ranks_[i] ^ ranks_[0];
    const auto of_all_lanes = [](Rank x) {
      return rank_of(__reduce_or_sync(kFullWarp, order_in(x)), __reduce_or_sync(kFullWarp, uint32_t(x)));
    };
    bits = of_all_lanes(bits);
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = bits;
    __syncthreads();
    return of_all_lanes(threadIdx.x % kWarp < blockDim.x / kWarp ? of_warps[threadIdx.x % kWarp] : 0);
  }

  // Radix selection. Each round fixes eight more bits of the bound, until exactly k ranks are at or below it.
  __device__ __forceinline__ Rank bound_of_the_best(int count) const {
    constexpr int kOwnBins = kBins / kWarp;
    __shared__ Vector<int, kOwnBins> bins[kWarp];
    const int lane = threadIdx.x % kWarp;
    Rank open = varying_bits(count), prefix = ranks_[0] & ~open;
    for (int wanted = k_;;) {
      const int shift = max(56 - __clzll(open), 0);
      const Rank below = (Rank(1) << shift) - 1;
      if (threadIdx.x < kWarp) bins[lane] = {};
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
      int reached = warp_prefix_sum(sum) - sum;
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
      if (__any_sync(kFullWarp, is_exact) || !(open &= below)) return prefix | below;
    }
  }
};

}  // namespace fused
