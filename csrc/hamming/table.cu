// A program may count the bits of a byte with a lookup table whose contents are known only on the device. These kernels
// return at once if it is indeed a popcount table. Otherwise they recompute the results, slowly, as sums of the table's
// values: a block for each query, a thread for each entry.
//
// Macro: OUT (the integer type in which the program sums).
#include "format.cuh"

namespace fused {

using Out = FUSED_OUT;

constexpr int kThreads = 256;  // one thread checks each of the table's 256 values

struct Operands {
  const int64_t* table;
  Codes<uint8_t> queries, entries;

  // The number of queries to recompute: all or none. The whole block must call this.
  __device__ int64_t pending() const {
    return __syncthreads_or(table[threadIdx.x] != __popc(threadIdx.x)) ? queries.batches * queries.rows : 0;
  }

  __device__ Out sum(int64_t query, int64_t entry) const {
    const int64_t batch = query / queries.rows;
    const uint8_t *a = queries.row(batch, query % queries.rows), *b = entries.row(batch, entry);
    uint64_t total = 0;
    for (int64_t i = 0; i < queries.length; ++i) total += table[a[i * queries.step] ^ b[i * entries.step]];
    return Out(total);
  }

  int blocks() const { return std::min<int64_t>(queries.batches * queries.rows, 4 * multiprocessor_count()); }
};

__global__ void __launch_bounds__(kThreads) hamming_sum_table(Operands operands, Out* matrix) {
  const int64_t columns = operands.entries.rows, pending = operands.pending();
  for (int64_t query = blockIdx.x; query < pending; query += gridDim.x) {
    for (int64_t entry = threadIdx.x; entry < columns; entry += kThreads)
      matrix[query * columns + entry] = operands.sum(query, entry);
  }
}

// A sum may take all 64 bits, which leaves no room for an index in a rank. So each of the k results takes its own pass.
__global__ void __launch_bounds__(kThreads)
    hamming_search_table(Operands operands, int64_t* sums, int64_t* indices, int64_t k, bool largest) {
  struct Found {
    int64_t cost, index;

    __device__ bool operator<(Found other) const {
      return cost < other.cost || (cost == other.cost && index < other.index);
    }
  };
  __shared__ Found of_threads[kThreads];
  const int64_t pending = operands.pending(), flip = -int64_t(largest);
  for (int64_t query = blockIdx.x; query < pending; query += gridDim.x) {
    Found last{INT64_MIN, -1};
    for (int64_t place = query * k; place < (query + 1) * k; ++place) {
      Found next{INT64_MAX, INT64_MAX};
      for (int64_t entry = threadIdx.x; entry < operands.entries.rows; entry += kThreads) {
        if (const Found own{operands.sum(query, entry) ^ flip, entry}; last < own && own < next) next = own;
      }
      __syncthreads();
      of_threads[threadIdx.x] = next;
      __syncthreads();
      for (const Found other : of_threads) next = other < next ? other : next;
      if (threadIdx.x == 0) sums[place] = next.cost ^ flip, indices[place] = next.index;
      last = next;
    }
  }
}

FUSED_DEFINE(redo_matrix, cudaStream_t stream, Operands operands, Out* matrix) {
  hamming_sum_table<<<operands.blocks(), kThreads, 0, stream>>>(operands, matrix);
}

FUSED_DEFINE(redo_search, cudaStream_t stream, Operands operands, int64_t* sums, int64_t* indices, int64_t k,
             int64_t largest) {
  hamming_search_table<<<operands.blocks(), kThreads, 0, stream>>>(operands, sums, indices, k, largest);
}

}  // namespace fused
