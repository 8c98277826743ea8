// Counts, for each query, the entries whose distance lies between two bounds.
//
// This is a sink of sweep.cuh, which has the tiling. The kernel is compute-bound, by the engine.
#include "sweep.cuh"

namespace fused {

struct Tally {
  unsigned long long* counts;  // [batches, rows], zeros at first
  const int64_t *low, *high;   // inclusive bounds
};

template <typename Engine>
struct CountWithin {
  static constexpr int kRun = 2;

  const Tally& tally;
  const Pairs& pairs;
  const Place place;
  int first;  // a pair counts if its sum lies in [first, first + width)
  unsigned width;
  int count[Engine::kRows] = {};

  __device__ __forceinline__ CountWithin(const Tally& tally, const Pairs& pairs, Place place)
      : tally(tally), pairs(pairs), place(place) {
    const int64_t length = pairs.padded_length();
    const int low = min(max(*tally.low, int64_t(0)), length + 1), high = min(max(*tally.high, int64_t(-1)), length);
    first = Engine::kCountsMatches ? length - high : low;
    width = max(high - low + 1, 0);
  }

  __device__ __forceinline__ void take(const int (&sum)[Engine::kRows][kColumns], int column, int) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const unsigned limit = column + column_of<kRun>(c, place.quarter) < int(pairs.columns) ? width : 0;
#pragma unroll
      for (int r = 0; r < Engine::kRows; ++r) {
        asm("{ .reg .pred in; setp.lt.u32 in, %1, %2; @in add.s32 %0, %0, 1; }"
            : "+r"(count[r])
            : "r"(sum[r][c] - first), "r"(limit));
      }
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int r = 0; r < Engine::kRows; ++r) {
      const int total = warp_sum(count[r], 4), row = place.row + 8 * r;
      if (place.quarter == 0 && row < pairs.rows && total) {
        atomicAdd(tally.counts + place.batch * pairs.rows + row, static_cast<unsigned long long>(total));
      }
    }
  }
};

FUSED_DEFINE(count, cudaStream_t stream, Pairs pairs, Tally tally) { sweep<CountWithin>(stream, tally, pairs); }

}  // namespace fused
