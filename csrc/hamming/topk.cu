// The two steps of a top-k that compute distances. The selection in ranking/select.cu runs after each.
//
// `scan`, which takes most of the time, stores the best distance in each group of adjacent entries. `measure`
// recomputes all distances in the groups that were selected.
//
// Macros: those of sweep.cuh; LARGEST (the largest distances are the best, rather than the smallest).
#include "ranking/rank.cuh"
#include "sweep.cuh"

namespace fused {

constexpr bool kLargest = FUSED_LARGEST;
constexpr int kLeastGroupBits = 5;
constexpr int kThreads = 128;

struct Groups {
  float* bests;  // [batches, rows, stride]
  int64_t stride;
  int64_t depth;  // a group has 2^(kLeastGroupBits + depth) entries
};

template <typename Engine>
struct KeepGroupBests {
  static constexpr int kRun = 2;
  static constexpr bool kLowIsBetter = kLargest == Engine::kCountsMatches;
  static constexpr int kWorst = kLowIsBetter ? kMaxDistance : 0;

  const Groups& groups;
  const Pairs& pairs;
  const Place place;
  int best[Engine::kRows];

  __device__ __forceinline__ KeepGroupBests(const Groups& groups, const Pairs& pairs, Place place)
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
    float* bests = groups.bests + (place.batch * pairs.rows + place.row) * groups.stride + group;
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
      int x = better(best[r], best[r], __shfl_xor_sync(kFullWarp, best[r], 1));
      x = better(x, x, __shfl_xor_sync(kFullWarp, x, 2));
      if (writes && place.row + 8 * r < pairs.rows)
        bests[8 * r * groups.stride] = Engine::kCountsMatches ? pairs.padded_length() - x : x;
      best[r] = kWorst;
    }
  }

  __device__ __forceinline__ void finish() {}
};

__device__ __forceinline__ int distance_between(const uint4* a, const uint4* b, Format format, int words) {
  int sum = 0;
  if (kWords || format.one_hot) {
    const auto count = [](uint32_t x, uint32_t y) { return __popc(kWords ? x ^ y : x & y); };
#pragma unroll 4
    for (int i = 0; i < format.pitch(words) / 4; ++i) {
      const uint4 x = __ldg(a + i), y = __ldg(b + i);
      sum += count(x.x, y.x) + count(x.y, y.y) + count(x.z, y.z) + count(x.w, y.w);
    }
    return kWords ? sum : 32 * words - sum;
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

__global__ void __launch_bounds__(kThreads)
    hamming_measure(Pairs pairs, ChosenGroups groups, float* distances, int count) {
  const unsigned at = thread_index(), query = at / count, columns = pairs.columns;
  if (query >= pairs.batches * pairs.rows) return;
  const Format format = format_of(pairs);
  const int pitch = format.pitch(pairs.words);
  const unsigned entry =
      query / unsigned(pairs.rows) * columns + min(unsigned(groups.index_at(query, at % count)), columns - 1);
  const auto row = [=](const uint32_t* rows, unsigned number) {
    return reinterpret_cast<const uint4*>(rows + number * pitch);
  };
  distances[at] = distance_between(row(pairs.queries, query), row(pairs.entries, entry), format, pairs.words);
}

FUSED_DEFINE(scan, cudaStream_t stream, Pairs pairs, Groups groups) {
  sweep<KeepGroupBests>(stream, groups, pairs, groups.depth);
}

// `distances` receives `count` values for each query. There must be fewer than 2^31 in all.
FUSED_DEFINE(measure, cudaStream_t stream, Pairs pairs, ChosenGroups groups, float* distances, int64_t count) {
  hamming_measure<<<ceil_div(pairs.batches * pairs.rows * count, kThreads), kThreads, 0, stream>>>(
      pairs, groups, distances, count);
}

}  // namespace fused
