// Selects the best k numbers of each row of a matrix (ranking.cuh). The columns may come in pieces, one per launch.
//
// Each block processes one row. Once it has a bound on the k-th best, few numbers pass that, so it is memory-bound.
#include "ranking/ranking.cuh"

namespace fused {

constexpr int kMostThreads = Ranking::kMostThreads;
constexpr int kOffers = 4;  // a thread issues the loads for this many calls of `offer` at once

// One piece of the matrix. The number at a position has the index `first + groups.index_at(row, position)`. Numbers
// whose index is `end` or more are ignored.
struct Candidates {
  const float* numbers;
  int64_t rows, count, stride;
  ChosenGroups groups;
  int64_t first, end;
};

// `lists`, of shape [rows, k + 1], carries each row's best ranks from one piece to the next, and has `held` of them so
// far. If `indices` is not null, the sorted result is written to `numbers` and `indices` instead.
struct Selection {
  int64_t k, largest;
  Rank* lists;
  int64_t held;
  float* numbers;
  int64_t* indices;
  int64_t by_index;
};

__global__ __launch_bounds__(kMostThreads, 2) void select_kernel(Candidates given, Selection out) {
  constexpr int kAtOnce = Ranking::kAtOnce;
  extern __shared__ Rank room[];
  const int64_t row = blockIdx.x;
  const int k = out.k, count = given.count, threads = blockDim.x;
  const float* numbers = given.numbers + row * given.stride;
  const float sign = out.largest ? 1 : -1;
  Ranking ranking(room, k, out.lists + row * (k + 1), out.held);

  const auto rank_at = [&](int position, float number) {
    if (position >= count) return kNoRank;
    const unsigned index = unsigned(given.first) + given.groups.index_at(row, position);
    return index < given.end ? rank_of(number, index, out.largest) : kNoRank;
  };
  for (int first = 0; first < count; first += kOffers * kAtOnce * threads) {
    const auto position = [&](int i) { return first + i * threads + int(threadIdx.x); };
    float loaded[kOffers * kAtOnce];
#pragma unroll
    for (int i = 0; i < kOffers * kAtOnce; ++i) loaded[i] = position(i) < count ? numbers[position(i)] : 0;
#pragma unroll
    for (int offer = 0; offer < kOffers * kAtOnce; offer += kAtOnce) {
      if (first + offer * threads >= count) break;
      const float least = sign * number_in(ranking.bound(), out.largest);
      bool may_pass = false;  // If a number or the bound is NaN, the exact comparison of ranks decides.
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) may_pass |= !(sign * loaded[offer + i] < least);
      ranking.offer(may_pass, [&](int i) { return rank_at(position(offer + i), loaded[offer + i]); });
    }
  }
  if (!out.indices) return ranking.store(out.lists + row * (k + 1));
  ranking.sort(out.by_index, [&](int place, Rank rank) {
    out.numbers[row * k + place] = number_in(rank, out.largest);
    out.indices[row * k + place] = index_in(rank);
  });
}

// Every warp of a block repeats the fixed work for its row. So short rows get few warps, if there are enough rows to
// fill the GPU.
FUSED_DEFINE(select_best, cudaStream_t stream, Candidates given, Selection out) {
  const int64_t wanted = std::max(ceil_div(given.count, kOffers * Ranking::kAtOnce), out.k);
  const int64_t room = std::max<int64_t>(1024 * multiprocessor_count() / given.rows, out.k);
  int threads = kWarp;
  while (threads < kMostThreads && threads < std::max(std::min(wanted, room), std::min<int64_t>(wanted / 2, 256)))
    threads *= 2;
  select_kernel<<<given.rows, threads, Ranking::reserve(select_kernel, out.k, threads), stream>>>(given, out);
}

}  // namespace fused
