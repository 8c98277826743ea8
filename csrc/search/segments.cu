// Finds the best entry (the "winner") in each segment of adjacent columns. The first of equal entries wins.
//
// The GEMM's epilogue stores a winner for each part of a segment that lies in its tile, and a small kernel merges
// those. The search is compute-bound on the tensor cores, unless the operands are narrow.
//
// Macros: SCORES (return the winners' raw scores instead of their entries), TIES (also count the entries that equal
// each winner).
#include "ranking/rank.cuh"
#include "search/entries.cuh"

namespace fused::search {

// The least length of a segment. At most one segment then ends within the 8 columns that a quad (4 lanes) processes at
// once.
constexpr int kShortestSegment = 8;
constexpr int kThreads = 256;
constexpr bool kScores = FUSED_SCORES, kTies = FUSED_TIES;

// Maps an entry to a key, of which the greatest wins. NaN is the greatest key. -0 becomes +0, so that equal keys have
// equal bits.
__device__ __forceinline__ float key_of(float entry) { return __fadd_rn(kLargest ? entry : -entry, 0.f); }
__device__ __forceinline__ bool differ(float x, float y) { return __float_as_int(x) != __float_as_int(y); }

struct alignas(16) Winner {
  Rank rank;
  float score;
  int ties;
};

// Tracks, without branches, the best key so far in each of a thread's rows, and the first column that had it.
struct Race {
  static constexpr int kRows = GemmTile::kRows;

  float keys[kRows], scores[kRows];
  int steps[kRows];  // the winner's column, as an offset from the thread's first column
  int ties[kRows] = {};
  bool is_empty = true;

  __device__ __forceinline__ Race() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) keys[r] = -INFINITY, scores[r] = 0, steps[r] = 2 * GemmTile::kWidth;
  }

  __device__ __forceinline__ void take(const float (&its_keys)[kRows], const float (&its_scores)[kRows], int step,
                                       bool counts) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float raised = math::maximum(keys[r], counts ? its_keys[r] : -INFINITY);
      const bool wins = counts & (is_empty | differ(raised, keys[r]));
      keys[r] = raised, scores[r] = wins ? its_scores[r] : scores[r], steps[r] = wins ? step : steps[r];
      ties[r] = (wins ? 0 : ties[r]) + (counts & (its_keys[r] == raised));
    }
    is_empty &= !counts;
  }
};

struct Segments {
  Winner* winners;  // [rows, count, parts], with fewer than 2^31 elements in all
  int64_t count, length, parts;

  __device__ __forceinline__ int first_tile(int segment) const { return segment * int(length) / GemmTile::kWidth; }
  __device__ __forceinline__ Winner* of(int row, int segment) const {
    return winners + (row * int(count) + segment) * int(parts);
  }
};

struct KeepWinners : TileEntries {
  struct Params {
    Inputs inputs;
    Segments segments;
  };

  static constexpr int kRows = GemmTile::kRows;

  const Segments& segments;

  __device__ __forceinline__ explicit KeepWinners(const Params& params)
      : TileEntries(params.inputs), segments(params.segments) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output&) {
    const int segment = place.left / int(segments.length), end = (segment + 1) * int(segments.length) - place.left;
    if (end >= GemmTile::kWidth) run<false>(tile, place, segment, end);
    else run<true>(tile, place, segment, end);
  }

  // The tile begins inside `segment`, which ends `end` columns after the tile's left edge.
  template <bool kHasBoundaries>
  __device__ __forceinline__ void run(GemmTile& tile, Place place, int segment, int end) const {
    Race race;
#pragma unroll
    for (int c = 0; c < GemmTile::kColumns; c += 2) {
      float keys[2][kRows], scores[2][kRows];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        for_each_row(tile, place, c + k,
                     [&](int r, float score, float entry) { keys[k][r] = key_of(entry), scores[k][r] = score; });
      }
      const auto take = [&](auto counts) {
#pragma unroll
        for (int k = 0; k < 2; ++k)
          race.take(keys[k], scores[k], Place::column_step(c + k), counts(place.column(c + k) - place.left));
      };
      if (!kHasBoundaries || __builtin_expect(end >= Place::column_step(c) + 8, 1)) {
        take([](int) { return true; });
      } else {
        take([&](int column) { return column < end; });
        store(race, place, segment++);
        race = {};
        take([&](int column) { return column >= end; });
        end += int(segments.length);
      }
    }
    store(race, place, segment);
  }

  // Finds each row's winner among the four lanes of its quad. The lane that holds the winner stores it.
  __device__ __forceinline__ void store(const Race& race, Place place, int segment) const {
    const int part = place.left / GemmTile::kWidth - segments.first_tile(segment);
    Winner own[kRows];
    bool has_won[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float best = across_lanes(race.keys[r], 1, 4, [](float x, float y) { return math::maximum(x, y); });
      const bool has_lost = differ(race.keys[r], best);
      const int column = has_lost ? INT_MAX : place.column(0) + race.steps[r];
      has_won[r] = column == across_lanes(column, 1, 4, [](int x, int y) { return min(x, y); });
      own[r] = {rank_of(best, column, true), kScores ? race.scores[r] : 0,
                kTies ? warp_sum(has_lost ? 0 : race.ties[r], 4) : 0};
    }
    if (segment >= int(segments.count)) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (has_won[r] & (place.row(r) < int(inputs.m))) segments.of(place.row(r), segment)[part] = own[r];
    }
  }
};

struct Bests {
  float* numbers;    // [rows, stride]
  int64_t* columns;  // [rows, stride]
  float2* ties;      // [rows, stride]: the best entry, and how many entries equal it
  int64_t stride;
};

__global__ __launch_bounds__(kThreads) void merge_kernel(Segments segments, int rows, int64_t first_column, Bests out) {
  const unsigned at = thread_index(), row = at / unsigned(segments.count),
                 segment = at - row * unsigned(segments.count);
  if (row >= rows) return;
  const int parts = ((segment + 1) * int(segments.length) - 1) / GemmTile::kWidth - segments.first_tile(segment) + 1;
  Winner best = segments.of(row, segment)[0];
  for (int part = 1; part < parts; ++part) {
    const Winner later = segments.of(row, segment)[part];
    if (order_in(later.rank) == order_in(best.rank)) best.ties += later.ties;
    else if (later.rank < best.rank) best = later;
  }
  const float key = number_in(best.rank, true), entry = kLargest ? key : -key;
  out.numbers[row * out.stride + segment] = kScores ? best.score : entry;
  out.columns[row * out.stride + segment] = first_column + index_in(best.rank);
  if (kTies) out.ties[row * out.stride + segment] = {entry, float(best.ties)};
}

// The rows of b must make up whole segments.
FUSED_DEFINE(search_segments, cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Sources x,
             Corner corner, Segments segments, Bests out) {
  if (segments.length < kShortestSegment) throw cudaErrorInvalidValue;
  multiply<KeepWinners>(stream, problem, a, b, x, corner, segments);
  merge_kernel<<<ceil_div(problem.m * segments.count, kThreads), kThreads, 0, stream>>>(segments, problem.m,
                                                                                        corner.column, out);
}

}  // namespace fused::search
