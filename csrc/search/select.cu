// The best k numbers of each row of a matrix, which may come in several pieces (ranking.cuh).
//
// A block takes a row. Once it knows a bound, few numbers pass it, and memory sets the pace.
#include "common/entry.cuh"
#include "search/ranking.cuh"

namespace fused::search {

constexpr int kMostThreads = 512;
constexpr int kOffers = 4;  // whose loads a thread has in flight together

// A piece of the matrix.
struct Candidates {
  const float* numbers;
  int64_t rows, count, stride;
  int64_t first;  // how many numbers of each row the earlier pieces had
};

// What a number's index is. With `groups`, a row holds those of some groups of 2^depth adjacent indices.
struct Numbering {
  const Rank* groups;  // [rows, stride]
  int64_t stride, depth, end;
};

// The pieces hand `lists` on, of shape [rows, k + 1]. With `indices`, the result is sorted into those.
struct Selection {
  int64_t k, largest;
  Rank* lists;
  float* numbers;
  int64_t* indices;
};

__global__ __launch_bounds__(kMostThreads, 2) void select_kernel(Candidates given, Numbering numbering, Selection out) {
  constexpr int kAtOnce = Ranking::kAtOnce;
  extern __shared__ Rank room[];
  const int64_t row = blockIdx.x;
  const int k = out.k, count = given.count, depth = numbering.depth, threads = blockDim.x;
  const float* numbers = given.numbers + row * given.stride;
  const float sign = out.largest ? 1 : -1;
  const Rank* groups = numbering.groups + row * numbering.stride;
  Ranking ranking(room, k, out.lists + row * (k + 1), min(given.first, out.k));

  const auto rank_at = [&](int position, float number) {
    if (position >= count) return kNoRank;
    const int index = numbering.groups ? index_in(groups[position >> depth]) << depth | (position & ((1 << depth) - 1))
                                       : int(given.first) + position;
    return index < numbering.end ? rank_of(number, index, out.largest) : kNoRank;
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
  const Rank* best = ranking.sorted();
  for (int i = threadIdx.x; i < k; i += blockDim.x) {
    out.numbers[row * k + i] = number_in(best[i], out.largest);
    out.indices[row * k + i] = index_in(best[i]);
  }
}

FUSED_DEFINE(select_best, cudaStream_t stream, Candidates given, Numbering numbering, Selection out) {
  const bool fills_the_gpu = given.rows >= 4 * multiprocessor_count() && out.k <= Ranking::kBins;
  const int threads = fills_the_gpu ? Ranking::kBins : kMostThreads;
  check(cudaFuncSetAttribute(select_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Ranking::shared_bytes(Ranking::kMostK, kMostThreads)));
  select_kernel<<<given.rows, threads, Ranking::shared_bytes(out.k, threads), stream>>>(given, numbering, out);
}

}  // namespace fused::search
