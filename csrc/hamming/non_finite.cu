// `torch.cdist(p=0)` gives NaN where a difference is NaN, which cannot be told from the packed rows. These kernels
// return at once unless packing met a NaN or an infinity. Otherwise they recompute the results, slowly, from the
// original operands: a block for each query, a thread for each entry.
//
// Macros: T (the elements' type), OUT (the distances' type).
#include "format.cuh"
#include "ranking/ranking.cuh"

namespace fused {

using T = FUSED_T;
using Out = FUSED_OUT;

constexpr int kThreads = 256;
constexpr int kNan = -1;  // the integer distance that stands for NaN

struct Operands {
  const Alphabet* alphabet;
  Codes<T> queries, entries;

  // The number of queries to recompute: all or none.
  __device__ int64_t pending() const { return alphabet->non_finite ? queries.batches * queries.rows : 0; }

  __device__ int distance(int64_t query, int64_t entry) const {
    const int64_t batch = query / queries.rows;
    const T *a = queries.row(batch, query % queries.rows), *b = entries.row(batch, entry);
    int sum = 0;
    for (int64_t i = 0; i < queries.length; ++i) {
      const T x = a[i * queries.step], y = b[i * entries.step], gap = x - y;
      if (!(gap == gap)) return kNan;
      sum += !(x == y);
    }
    return sum;
  }

  int blocks() const { return std::min<int64_t>(queries.batches * queries.rows, 4 * multiprocessor_count()); }
};

__global__ void __launch_bounds__(kThreads) hamming_redo_matrix(Operands operands, Out* matrix) {
  const int64_t columns = operands.entries.rows;
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    for (int64_t entry = threadIdx.x; entry < columns; entry += kThreads) {
      if (operands.distance(query, entry) == kNan) matrix[query * columns + entry] = Out(nanf(""));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    hamming_redo_count(Operands operands, int64_t* counts, const int64_t* low, const int64_t* high) {
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    int64_t count = 0;
    for (int64_t entry = threadIdx.x; entry < operands.entries.rows; entry += kThreads) {
      const int distance = operands.distance(query, entry);
      count += distance != kNan && *low <= distance && distance <= *high;
    }
    count = block_sum(count);
    if (threadIdx.x == 0) counts[query] = count;
  }
}

// NaN normally ranks as the largest distance. With `nan_wins` it also wins a search for the smallest, as in `min`.
struct Search {
  Out* distances;
  int64_t* indices;
  int64_t k, largest, nan_wins, by_index;
};

__global__ void __launch_bounds__(kThreads) hamming_redo_search(Operands operands, Search search) {
  extern __shared__ Rank room[];
  const float sign = search.nan_wins && !search.largest ? -1 : 1;
  const bool largest = search.nan_wins || search.largest;
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    Ranking ranking(room, search.k);
    for (int64_t start = 0; start < operands.entries.rows; start += Ranking::kAtOnce * kThreads) {
      ranking.offer(true, [&](int i) {
        const int64_t entry = start + i * kThreads + threadIdx.x;
        if (entry >= operands.entries.rows) return kNoRank;
        const int distance = operands.distance(query, entry);
        return rank_of(distance == kNan ? NAN : sign * distance, entry, largest);
      });
    }
    ranking.sort(search.by_index, [&](int place, Rank rank) {
      search.distances[query * search.k + place] = Out(fabsf(number_in(rank, largest)));
      search.indices[query * search.k + place] = index_in(rank);
    });
  }
}

FUSED_DEFINE(redo_matrix, cudaStream_t stream, Operands operands, Out* matrix) {
  hamming_redo_matrix<<<operands.blocks(), kThreads, 0, stream>>>(operands, matrix);
}

FUSED_DEFINE(redo_count, cudaStream_t stream, Operands operands, int64_t* counts, const int64_t* low,
             const int64_t* high) {
  hamming_redo_count<<<operands.blocks(), kThreads, 0, stream>>>(operands, counts, low, high);
}

FUSED_DEFINE(redo_search, cudaStream_t stream, Operands operands, Search search) {
  hamming_redo_search<<<operands.blocks(), kThreads,
                        Ranking::reserve(hamming_redo_search, search.k, kThreads), stream>>>(operands, search);
}

}  // namespace fused
