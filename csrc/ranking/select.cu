// The best k numbers of each row of a matrix, which may come in several pieces (ranking.cuh).
//
// A block takes a row. Once it knows a bound, few numbers pass it, and memory sets the pace.
#include "ranking/ranking.cuh"

namespace fused {

constexpr int kMostThreads = Ranking::kMostThreads;
constexpr int kOffers = 4;  // whose loads a thread has in flight together

// A piece of the matrix. A number's index is `first` plus that of its position in `groups`. Those from `end` on do not count.
struct Candidates {
  const float* numbers;
  int64_t rows, count, stride;
  ChosenGroups groups;
  int64_t first, end;
};

// The pieces hand `lists` on, of shape [rows, k + 1], which hold `held` ranks so far. With `indices`, the
// result is sorted into those instead.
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
      bool may_pass = false;  // A NaN on either side leaves it to the ranks.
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

// Every warp repeats the fixed work of a row. So where the rows fill the GPU, short ones take few warps.
FUSED_DEFINE(select_best, cudaStream_t stream, Candidates given, Selection out) {
  const int64_t wanted = std::max(ceil_div(given.count, kOffers * Ranking::kAtOnce), out.k);
  const int64_t room = std::max<int64_t>(1024 * multiprocessor_count() / given.rows, out.k);
  int threads = kWarp;
  while (threads < kMostThreads && threads < std::max(std::min(wanted, room), std::min<int64_t>(wanted / 2, 256))) threads *= 2;
  select_kernel<<<given.rows, threads, Ranking::reserve(select_kernel, out.k, threads), stream>>>(given, out);
}

}  // namespace fused
