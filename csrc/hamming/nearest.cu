// Finds the nearest (or farthest) entry of each query. The lowest index wins a tie. This is a sink of sweep.cuh, which
// has the tiling. The kernel is compute-bound, by the engine.
//
// For each of its queries, a lane tracks the minimum of cost * 2^15 + position, where the position numbers the entries
// that this lane sees. That takes a multiply-add and a minimum for each pair. Blocks combine their results by an atomic
// minimum of ranks (ranking/rank.cuh).
#include "ranking/rank.cuh"
#include "sweep.cuh"

namespace fused {

constexpr int kPositions = kMaxTiles * kColumns;
static_assert(int64_t(kMaxDistance + 1) * kPositions - 1 <= INT32_MAX);

// Converts a distance to its cost, for which lower is better, or a cost back to the distance.
__device__ __forceinline__ int flip_if(bool largest, int x) { return largest ? kMaxDistance - x : x; }

struct Best {
  Rank* ranks;  // [batches, rows], with all bits set at first
  int64_t largest;
};

template <typename Engine>
struct KeepBest {
  static constexpr int kRun = 2;

  const Best& best;
  const Pairs& pairs;
  const Place place;
  int least[Engine::kRows];

  __device__ __forceinline__ KeepBest(const Best& best, const Pairs& pairs, Place place)
      : best(best), pairs(pairs), place(place) {
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) least[r] = INT32_MAX;
  }

  __device__ __forceinline__ void take(const int (&sum)[Engine::kRows][kColumns], int, int tile) {
    const int slope = bool(best.largest) == Engine::kCountsMatches ? kPositions : -kPositions;
    const int start = flip_if(best.largest, Engine::kCountsMatches ? pairs.padded_length() : 0) * kPositions;
#pragma unroll
    for (int c = 0; c < kColumns; c += 2) {
      const int offset = start + tile * kColumns + c;
#pragma unroll
      for (int r = 0; r < Engine::kRows; ++r) {
        least[r] = __vimin3_s32(least[r], sum[r][c] * slope + offset, sum[r][c + 1] * slope + (offset + 1));
      }
    }
  }

  // The sweep pads its tiles with copies of the last entry. They have higher indices, and so lose the tie with it.
  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
      const int position = unsigned(least[r]) % kPositions, row = place.row + 8 * r;
      const int column = piece_column(place.first_tile + position / kColumns, place.piece, 0) +
                         column_of<kRun>(position % kColumns, place.quarter);
      Rank rank = rank_of(unsigned(least[r]) / kPositions, int(pairs.first_column) + column);
      rank = across_lanes(rank, 1, 4, [](Rank x, Rank y) { return min(x, y); });
      if (place.quarter == 0 && row < pairs.rows) atomicMin(best.ranks + place.batch * pairs.rows + row, rank);
    }
  }
};

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    hamming_split_ranks(int64_t* distances, int64_t* ranks, int64_t count, bool largest) {
  const int64_t i = thread_index();
  if (i >= count) return;
  distances[i] = flip_if(largest, order_in(ranks[i]));
  ranks[i] = index_in(ranks[i]);
}

// This is called once for each piece of the entries. `indices` holds ranks until the call with `is_last` splits them.
FUSED_DEFINE(search, cudaStream_t stream, Pairs pairs, int64_t* distances, int64_t* indices, int64_t largest,
             int64_t is_last) {
  const int64_t count = pairs.batches * pairs.rows;
  if (pairs.first_column == 0) check(cudaMemsetAsync(indices, 0xff, count * sizeof(Rank), stream));
  sweep<KeepBest>(stream, Best{reinterpret_cast<Rank*>(indices), largest}, pairs);
  if (is_last)
    hamming_split_ranks<<<ceil_div(count, kThreads), kThreads, 0, stream>>>(distances, indices, count, largest);
}

}  // namespace fused
