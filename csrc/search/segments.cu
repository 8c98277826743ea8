// The best entry in each segment of adjacent columns, and the first of equal ones.
//
// The epilogue of the product leaves a winner for each part of a segment that lies in its tile, and a
// small kernel merges those. It is bound by the tensor cores, unless the operands are narrow.
#include "search/entries.cuh"

namespace fused::search {

constexpr int kShortestSegment = 8;  // so that at most one ends among the columns that a quad takes at once
constexpr int kThreads = 256;

struct alignas(16) Winner {
  float entry, score;
  int column;  // negative, until there is one

  __device__ __forceinline__ static Winner none() { return {kWorst, 0, -1}; }
  __device__ __forceinline__ static bool beats(float x, float y) { return kLargest ? !(x <= y) && y == y : !(x >= y) && y == y; }

  __device__ __forceinline__ void take_later(Winner other) {
    if (column < 0 || beats(other.entry, entry)) *this = other;
  }

  __device__ __forceinline__ void merge(Winner other) {
    const bool is_first = !beats(entry, other.entry) && other.column < column;
    if (other.column >= 0 && (column < 0 || beats(other.entry, entry) || is_first)) *this = other;
  }
};

struct Segments {
  Winner* winners;  // [rows, count, parts]
  int64_t count, length, parts;

  __device__ __forceinline__ int first_tile(int segment) const { return segment * int(length) / GemmTile::kWidth; }
  __device__ __forceinline__ Winner* of(int row, int segment) const { return winners + (row * count + segment) * parts; }
};

struct KeepWinners : TileEntries {
  struct Params {
    Inputs inputs;
    Segments segments;
  };

  static constexpr int kRows = GemmTile::kRows;

  const Segments& segments;

  __device__ __forceinline__ explicit KeepWinners(const Params& params) : TileEntries(params.inputs), segments(params.segments) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output&) {
    const int length = segments.length;
    int segment = place.left / length, end = (segment + 1) * length - place.left;  // within the tile
    Winner winners[kRows];
#pragma unroll
    for (Winner& winner : winners) winner = Winner::none();
#pragma unroll
    for (int c = 0; c < GemmTile::kColumns; c += 2) {
      Winner two[kRows][2];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        for_each_row(tile, place, c + k, [&](int r, float score, float entry) { two[r][k] = {entry, score, place.column(c + k)}; });
      }
      const auto take = [&](auto counts) {
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i) {
          if (counts(place.column(c + i % 2) - place.left)) winners[i / 2].take_later(two[i / 2][i % 2]);
        }
      };
      if (__builtin_expect(end >= Place::column_step(c) + 8, 1)) {
        take([](int) { return true; });
      } else {
        take([&](int column) { return column < end; });
        store(winners, place, segment++);
        take([&](int column) { return column >= end; });
        end += length;
      }
    }
    store(winners, place, segment);
  }

  // Those of the quad, which then starts afresh.
  __device__ __forceinline__ void store(Winner (&winners)[kRows], Place place, int segment) const {
    Winner own = Winner::none();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int step = 1; step < 4; step *= 2) {
        const auto theirs = [&](auto x) { return __shfl_xor_sync(kFullWarp, x, step); };
        winners[r].merge({theirs(winners[r].entry), theirs(winners[r].score), theirs(winners[r].column)});
      }
      if (r == Place::lane() % 4) own = winners[r];
      winners[r] = Winner::none();
    }
    const int r = Place::lane() % 4, part = place.left / GemmTile::kWidth - segments.first_tile(segment);
    if (r < kRows && place.row(r) < inputs.m && segment < segments.count) segments.of(place.row(r), segment)[part] = own;
  }
};

struct Bests {
  float* numbers;    // [rows, stride]
  int64_t* columns;  // the same
  int64_t stride, are_scores;
};

__global__ __launch_bounds__(kThreads) void merge_kernel(Segments segments, int rows, int64_t first_column, Bests out) {
  const unsigned at = thread_index(), row = at / unsigned(segments.count), segment = at - row * unsigned(segments.count);
  if (row >= rows) return;
  const int parts = ((segment + 1) * int(segments.length) - 1) / GemmTile::kWidth - segments.first_tile(segment) + 1;
  Winner best = Winner::none();
  for (int part = 0; part < parts; ++part) best.take_later(segments.of(row, segment)[part]);
  out.numbers[row * out.stride + segment] = out.are_scores ? best.score : best.entry;
  out.columns[row * out.stride + segment] = first_column + best.column;
}

// b holds whole segments.
FUSED_DEFINE(search_segments, cudaStream_t stream, Problem problem, Operand a, Operand b, Sources x, Corner corner, Segments segments, Bests out) {
  if (segments.length < kShortestSegment) throw cudaErrorInvalidValue;
  multiply<KeepWinners>(stream, problem, a, b, x, corner, segments);
  merge_kernel<<<ceil_div(problem.m * segments.count, kThreads), kThreads, 0, stream>>>(segments, problem.m, corner.column, out);
}

}  // namespace fused::search
