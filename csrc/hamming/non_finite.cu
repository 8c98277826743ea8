// `torch.cdist(p=0)` gives NaN where a difference is NaN, which packed rows cannot tell. These
// kernels return at once unless packing met a NaN or an infinity. Otherwise they write the results
// again, slowly, from the operands themselves: a block for each query, a thread for each entry.
//
// Macros: T (the elements' type), OUT (that of stored distances).
#include "format.cuh"
#include "ranking.cuh"

namespace fused {

using T = FUSED_T;
using Out = FUSED_OUT;

constexpr int kNan = -1;  // as a distance

struct Operands {
  const Alphabet* alphabet;
  Codes<T> queries, entries;

  // How many queries are to be done again.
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

__global__ void __launch_bounds__(kRankingThreads) hamming_redo_matrix(Operands operands, Out* matrix) {
  const int64_t columns = operands.entries.rows;
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    for (int64_t entry = threadIdx.x; entry < columns; entry += kRankingThreads) {
      if (operands.distance(query, entry) == kNan) matrix[query * columns + entry] = Out(nanf(""));
    }
  }
}

__global__ void __launch_bounds__(kRankingThreads)
    hamming_redo_count(Operands operands, int64_t* counts, const int64_t* low, const int64_t* high) {
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    int64_t count = 0;
    for (int64_t entry = threadIdx.x; entry < operands.entries.rows; entry += kRankingThreads) {
      const int distance = operands.distance(query, entry);
      count += distance != kNan && *low <= distance && distance <= *high;
    }
    count = block_sum(count);
    if (threadIdx.x == 0) counts[query] = count;
  }
}

__global__ void __launch_bounds__(kRankingThreads)
    hamming_redo_search(Operands operands, int64_t* distances, int64_t* indices, int k, bool largest, bool nan_wins) {
  __shared__ Ranking::Shared best;
  const int nan_cost = nan_wins ? 0 : kMaxDistance + 2;  // the others' costs are raised by one
  for (int64_t query = blockIdx.x; query < operands.pending(); query += gridDim.x) {
    Ranking ranking(best, k);
    for (int64_t start = 0; start < operands.entries.rows; start += kRankingThreads) {
      Rank rank = kNoRank;
      if (const int64_t entry = start + threadIdx.x; entry < operands.entries.rows) {
        const int distance = operands.distance(query, entry);
        rank = rank_of(distance == kNan ? nan_cost : flip_if(largest, distance) + 1, entry);
      }
      ranking.offer(rank);
    }
    if (const int count = ranking.settle(); threadIdx.x < count) {
      const int64_t at = query * k + ranking.place_by_index(threadIdx.x, count);
      const int cost = cost_in(best.ranks[threadIdx.x]);
      distances[at] = cost == nan_cost ? kNan : flip_if(largest, cost - 1);
      indices[at] = index_in(best.ranks[threadIdx.x]);
    }
  }
}

FUSED_DEFINE(redo_matrix, cudaStream_t stream, Operands operands, Out* matrix) {
  hamming_redo_matrix<<<operands.blocks(), kRankingThreads, 0, stream>>>(operands, matrix);
}

FUSED_DEFINE(redo_count, cudaStream_t stream, Operands operands, int64_t* counts, const int64_t* low,
             const int64_t* high) {
  hamming_redo_count<<<operands.blocks(), kRankingThreads, 0, stream>>>(operands, counts, low, high);
}

FUSED_DEFINE(redo_search, cudaStream_t stream, Operands operands, int64_t* distances, int64_t* indices, int64_t k,
             int64_t largest, int64_t nan_wins) {
  hamming_redo_search<<<operands.blocks(), kRankingThreads, 0, stream>>>(operands, distances, indices, k, largest, nan_wins);
}

}  // namespace fused
