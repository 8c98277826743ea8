// The k nearest (or farthest) entries of each query, and the first of them at a tie.
//
// The sweep, which bounds the time, keeps only the least cost in each group of adjacent entries.
// The best k entries lie in the best k groups, whatever the order of the data, so a block for each
// query then picks those groups and measures their entries again.
//
// Macro: LARGEST.
#include "ranking.cuh"
#include "sweep.cuh"

namespace fused {

constexpr bool kLargest = FUSED_LARGEST;
constexpr int kCostsAtOnce = 8;
constexpr int kLeastGroupBits = 5;

struct Groups {
  uint16_t* costs;  // [batches, rows, pitch]
  int64_t pitch;    // a multiple of kCostsAtOnce
  int64_t depth;    // a group has 2^(kLeastGroupBits + depth) entries
};

template <typename Engine>
struct KeepGroupCosts {
  static constexpr int kRun = 2;
  static constexpr bool kLowIsBetter = kLargest == Engine::kCountsMatches;
  static constexpr int kWorst = kLowIsBetter ? kMaxDistance : 0;

  const Groups& groups;
  const Pairs& pairs;
  const Place place;
  int best[Engine::kRows];

  __device__ __forceinline__ KeepGroupCosts(const Groups& groups, const Pairs& pairs, Place place)
      : groups(groups), pairs(pairs), place(place) {
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) best[r] = kWorst;
  }

  __device__ __forceinline__ static int better(int x, int y, int z) {
    return kLowIsBetter ? __vimin3_s32(x, y, z) : __vimax3_s32(x, y, z);
  }

  __device__ __forceinline__ void take(const int (&sum)[Engine::kRows][kColumns], int column, int tile) {
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; c += 2) best[r] = better(best[r], sum[r][c], sum[r][c + 1]);
    }
    const int depth = groups.depth;
    if ((tile + 1) & ((1 << depth) - 1)) return;
    const int group = column >> (kLeastGroupBits + depth);
    const bool writes = place.quarter == 0 && group << (kLeastGroupBits + depth) < pairs.columns;
    uint16_t* costs = groups.costs + (place.batch * pairs.rows + place.row) * groups.pitch + group;
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
      int x = better(best[r], best[r], __shfl_xor_sync(kFullWarp, best[r], 1));
      x = better(x, x, __shfl_xor_sync(kFullWarp, x, 2));
      if (writes && place.row + 8 * r < pairs.rows) {
        costs[8 * r * groups.pitch] = flip_if(kLargest, Engine::kCountsMatches ? pairs.padded_length() - x : x);
      }
      best[r] = kWorst;
    }
  }

  __device__ __forceinline__ void finish() {}
};

__device__ __forceinline__ int distance_between(const uint4* a, const uint4* b, Format format, int words) {
  int sum = 0;
  if (format.one_hot) {
#pragma unroll 4
    for (int i = 0; i < format.pitch(words) / 4; ++i) {
      const uint4 x = __ldg(a + i), y = __ldg(b + i);
      sum += __popc(x.x & y.x) + __popc(x.y & y.y) + __popc(x.z & y.z) + __popc(x.w & y.w);
    }
    return 32 * words - sum;
  }
  uint32_t differs = 0;
#pragma unroll 4
  for (int i = 0, planes_seen = 0; i < format.planes / 4 * words; ++i) {
    const uint4 x = __ldg(a + i), y = __ldg(b + i);
    differs |= (x.x ^ y.x) | (x.y ^ y.y) | (x.z ^ y.z) | (x.w ^ y.w);
    if ((planes_seen += 4) == format.planes) sum += __popc(differs), differs = 0, planes_seen = 0;
  }
  return sum;
}

// `distances` and `indices` hold the best k of the earlier entries, if there were any, by index.
__global__ void __launch_bounds__(kRankingThreads)
    hamming_select(int64_t* distances, int64_t* indices, int k, Groups groups, Pairs pairs) {
  __shared__ Ranking::Shared best_groups, best_entries;
  const int query = blockIdx.x, columns = pairs.columns, shift = kLeastGroupBits + groups.depth;
  distances += int64_t(query) * k, indices += int64_t(query) * k;

  Ranking entries(best_entries, k);
  if (pairs.first_column > 0) {
    entries.offer(threadIdx.x < k ? rank_of(flip_if(kLargest, distances[threadIdx.x]), indices[threadIdx.x]) : kNoRank);
    entries.settle();
  }

  // A group goes by its first entry, so that its rank is no worse than that of any of its entries.
  Ranking chosen(best_groups, k, entries.bound);
  const int group_count = ((columns - 1) >> shift) + 1;
  for (int start = 0; start < group_count; start += kCostsAtOnce * kRankingThreads) {
    const int first = start + kCostsAtOnce * threadIdx.x;
    uint4 costs = {};
    if (first < group_count) costs = __ldg(reinterpret_cast<const uint4*>(groups.costs + query * groups.pitch + first));
#pragma unroll 1
    for (int i = 0; i < kCostsAtOnce; ++i) {
      const uint32_t two = i < 4 ? (i < 2 ? costs.x : costs.y) : (i < 6 ? costs.z : costs.w);
      const int64_t column = pairs.first_column + (int64_t(first + i) << shift);
      chosen.offer(first + i < group_count ? rank_of(two >> i % 2 * 16 & 0xffff, column) : kNoRank);
    }
  }
  const int chosen_count = chosen.settle();
  if (chosen_count == 0) return;
  if (chosen_count == k) entries.bound = min(entries.bound, chosen.bound + (1 << shift));

  const Format format = format_of(pairs.alphabet);
  const int pitch = format.pitch(pairs.words);
  const auto own = reinterpret_cast<const uint4*>(pairs.queries + query * pitch);
  const uint32_t* others = pairs.entries + query / int(pairs.rows) * columns * pitch;
  for (int start = 0; start < chosen_count << shift; start += kRankingThreads) {
    const int i = start + threadIdx.x;
    Rank rank = kNoRank;
    if (i >> shift < chosen_count && best_groups.ranks[i >> shift] < entries.bound) {
      const int64_t index = index_in(best_groups.ranks[i >> shift]) + (i & ((1 << shift) - 1));
      if (const int column = index - pairs.first_column; column < columns) {
        const auto other = reinterpret_cast<const uint4*>(others + column * pitch);
        rank = rank_of(flip_if(kLargest, distance_between(own, other, format, pairs.words)), index);
      }
    }
    entries.offer(rank);
  }
  if (const int count = entries.settle(); threadIdx.x < count) {
    const int place = entries.place_by_index(threadIdx.x, count);
    distances[place] = flip_if(kLargest, cost_in(best_entries.ranks[threadIdx.x]));
    indices[place] = index_in(best_entries.ranks[threadIdx.x]);
  }
}

// The first entries must number at least k.
FUSED_DEFINE(search, cudaStream_t stream, Pairs pairs, Groups groups, int64_t* distances, int64_t* indices, int64_t k) {
  sweep<KeepGroupCosts>(stream, groups, pairs, groups.depth);
  hamming_select<<<pairs.batches * pairs.rows, kRankingThreads, 0, stream>>>(distances, indices, k, groups, pairs);
}

}  // namespace fused
