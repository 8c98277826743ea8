// Runs all the sweeps of a formula (sweeps.cuh) over a block of rows of the scores, which cuBLAS has stored.
//
// Each row goes to one thread block, or on Hopper to a cluster of them. A thread block caches as much of its part of
// the row as fits in shared memory, and rereads only the rest from global memory in each sweep. The last sweep stores
// the matrices, which may overwrite the scores. The kernel is memory-bound, or compute-bound once the formula takes
// more than about 40 instructions per pair.
//
// Macros: T (the scores' type), CLUSTER (the most thread blocks per row), THREADS (per thread block), SHARED (the most
// bytes that a thread block caches), ROUNDED (how many of the matrices, from the first on, have the scores' type; the
// others are float32).
#include "pairs/sweeps.cuh"

namespace fused::pairs {

using T = FUSED_T;

constexpr int kThreads = FUSED_THREADS;
constexpr int kChunk = 16 / sizeof(T);  // a chunk is this many columns, which a thread processes at once
constexpr int kAhead = 4 * kThreads;    // the distance of the prefetch into L2, in chunks

// A block of rows. The scores and the matrices all have the same row stride, which is a multiple of kChunk.
struct Block {
  int64_t first_row, rows, stride;
  const T* scores[kScores];
  void* matrices[kMostMatrices];
  // Thread blocks per row; the chunks that each of them processes; and the most chunks that each caches.
  int64_t cluster, chunks_each, capacity;
};

// A block of threads may write to another's shared memory only once that one has started.
__device__ __forceinline__ void announce_start() {
#if FUSED_CLUSTER > 1
  __cluster_barrier_arrive_relaxed();
#endif
}

// Merges the states of all the threads of a row, so that each ends up with the same result. Each warp writes its states
// to the shared memory of every thread block in the cluster.
template <typename Sweep>
__device__ __forceinline__ void merge_row(States<Sweep>& states, int cluster, [[maybe_unused]] bool is_first) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ State of_warps[Sweep::kStates][FUSED_CLUSTER * kWarps];
  const int lane = threadIdx.x % kWarp;
#if FUSED_CLUSTER > 1
  if (is_first) __cluster_barrier_wait();
#endif
  Sweep::for_each_state([&](auto kind, int number) {
    const State own = kind.across(states.at[number], kWarp);
    State* slot = &of_warps[number][blockIdx.x * kWarps + threadIdx.x / kWarp];
#if FUSED_CLUSTER > 1
    if (lane < cluster) *static_cast<State*>(__cluster_map_shared_rank(slot, lane)) = own;
#else
    if (lane == 0) *slot = own;
#endif
  });
#if FUSED_CLUSTER > 1
  __cluster_barrier_arrive(), __cluster_barrier_wait();
#else
  __syncthreads();
#endif
  Sweep::for_each_state([&](auto kind, int number) {
    State whole = lane < cluster * kWarps ? of_warps[number][lane] : kind.empty();
    for (int warp = lane + kWarp; warp < cluster * kWarps; warp += kWarp)
      whole = kind.merge(whole, of_warps[number][warp]);
    states.at[number] = kind.across(whole, kWarp);
  });
}

template <typename Item>
__device__ __forceinline__ void store_chunk(void* matrix, int64_t offset, const float (&values)[kChunk]) {
  if constexpr (sizeof(Item) == 2) {
    Vector<uint32_t, kChunk / 2> pairs;
#pragma unroll
    for (int k = 0; k < kChunk / 2; ++k) pairs.at[k] = pack_pair<Item>(values[2 * k], values[2 * k + 1]);
    store_vector(reinterpret_cast<uint32_t*>(static_cast<Item*>(matrix) + offset), pairs);
  } else {
    Vector<float, kChunk> copy;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) copy.at[k] = values[k];
    store_vector(static_cast<float*>(matrix) + offset, copy);
  }
}

// One thread's chunks of a row. The chunks from `first_cached` on are cached in shared memory. A thread reads only the
// cached chunks that it copied there itself.
struct ThreadChunks {
  struct Chunks {
    Vector<uint32_t, 4> words[kScores];

    __device__ __forceinline__ float at(int score, int k) const {
      const uint32_t word = words[score].at[k * 4 / kChunk];
      if constexpr (std::is_same_v<T, float16>) return float(__ushort_as_half(k % 2 ? word >> 16 : word));
      return __uint_as_float(sizeof(T) == 4 ? word : k % 2 ? word & 0xffff0000 : word << 16);
    }
  };

  const Block& block;
  int64_t row, offset;  // the row's index, and its offset in elements, within `block`
  int first, first_cached, end;

  __device__ __forceinline__ ThreadChunks(const Block& block, int64_t row, int columns)
      : block(block), row(row), offset(row * block.stride) {
    const int start = blockIdx.x * int(block.chunks_each);
    first = start + threadIdx.x, end = min(start + int(block.chunks_each), int(ceil_div(columns, kChunk)));
    first_cached = max(start, end - int(block.capacity));
    for (int chunk = first + (first_cached - start) / kThreads * kThreads; chunk < end; chunk += kThreads) {
#pragma unroll
      for (int s = 0; s < kScores; ++s) {
        if (chunk >= first_cached) copy_async(shared_address(cached(s, chunk)), stored(s, chunk), 16);
      }
    }
    copy_commit();
  }

  // Calls take(chunk, its scores, whether it is plain) for each chunk, in ascending order. A chunk is plain if all its
  // columns are in bounds and none is marked. The other chunks are rare, so cached and uncached ones share one copy of
  // the code. With kSkipsPlain, the plain chunks are skipped.
  template <bool kSkipsPlain, typename IsPlain, typename Take>
  __device__ __forceinline__ void for_each(IsPlain is_plain, Take take) const {
#pragma unroll 1
    for (int chunk = first; chunk < end; chunk += kThreads) {
      if (kSkipsPlain && is_plain(chunk)) continue;
      if (!kSkipsPlain && chunk < first_cached) {
        Chunks next = load(chunk, false);
#pragma unroll 1
        for (; chunk < first_cached && is_plain(chunk); chunk += kThreads) {
          const Chunks own = next;
          if (chunk + kThreads < first_cached) next = load(chunk + kThreads, false);
#pragma unroll
          for (int s = 0; s < kScores; ++s) {
            if (chunk + kAhead < first_cached) prefetch_into_l2(stored(s, chunk + kAhead));
          }
          take(chunk, own, std::true_type{});
        }
      }
      if (chunk >= first_cached) copy_wait<0>();
      if (!kSkipsPlain && chunk >= first_cached) {
#pragma unroll 1
        for (; chunk < end && is_plain(chunk); chunk += kThreads) take(chunk, load(chunk, true), std::true_type{});
      }
      if (chunk < end) take(chunk, load(chunk, chunk >= first_cached), std::false_type{});
    }
    copy_wait<0>();
  }

 private:
  __device__ __forceinline__ const uint32_t* stored(int score, int chunk) const {
    return reinterpret_cast<const uint32_t*>(block.scores[score] + offset) + 4 * int64_t(chunk);
  }

  __device__ __forceinline__ const uint32_t* cached(int score, int chunk) const {
    extern __shared__ uint4 chunks[];
    return reinterpret_cast<const uint32_t*>(chunks + (score * int(block.capacity) + chunk - first_cached));
  }

  __device__ __forceinline__ Chunks load(int chunk, bool is_cached) const {
    Chunks found;
#pragma unroll
    for (int s = 0; s < kScores; ++s)
      found.words[s] = is_cached ? load_vector<4>(cached(s, chunk)) : load_vector<4>(stored(s, chunk));
    return found;
  }
};

template <typename Sweep>
__device__ __forceinline__ void sweep(const Sources& x, const ThreadChunks& own_chunks, Results& results,
                                      bool is_first) {
  const Block& block = own_chunks.block;
  const int n = x.width;
  const int64_t i = block.first_row + own_chunks.row;
  const auto scalars = Sweep::scalars(x);
  const auto row = Sweep::row(x, results, i);
  States<Sweep> states;
  const auto is_plain = [&](int chunk) { return chunk < n / kChunk && !Sweep::has_mark(row, chunk * kChunk, kChunk); };
  own_chunks.for_each<Sweep::kOnlyMarks>(is_plain, [&](int chunk, const ThreadChunks::Chunks& stored, auto plain) {
    constexpr bool kPlain = decltype(plain)::value;
    int columns[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k) columns[k] = kPlain ? chunk * kChunk + k : min(chunk * kChunk + k, n - 1);
    const auto exists = [&](int k) { return kPlain || chunk * kChunk + k < n; };
    const auto terms = [&](int k, float* out) {
      float scores[kScores];
#pragma unroll
      for (int s = 0; s < kScores; ++s) scores[s] = stored.at(s, k);
      terms_of<Sweep, kPlain>(x, scalars, row, Sweep::column(x, columns[k]), i, columns[k], scores, out);
    };
    float matrices[Sweep::kMatrices + 1][kChunk];
    states.add(columns, exists, terms, matrices);
#pragma unroll
    for (int m = 0; m < Sweep::kMatrices; ++m) {
      if (m < FUSED_ROUNDED) store_chunk<T>(block.matrices[m], own_chunks.offset + chunk * kChunk, matrices[m]);
      else store_chunk<float>(block.matrices[m], own_chunks.offset + chunk * kChunk, matrices[m]);
    }
  });
  if constexpr (Sweep::kStates > 0) {
    merge_row(states, block.cluster, is_first);
    Sweep::finish(states.at, results);
  }
}

// blockIdx.x is the thread block's rank in its cluster. blockIdx.y and blockIdx.z together give the row.
template <typename... Sweeps>
__global__ __launch_bounds__(kThreads, 1024 / kThreads) void rows_kernel(
    const __grid_constant__ Sources x, const __grid_constant__ Block block, const __grid_constant__ Targets out,
    List<Sweeps...>) {
  const int64_t row = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
  if (row >= block.rows) return;
  if ((0 + ... + Sweeps::kStates) > 0) announce_start();
  Results results;
  if constexpr (sizeof...(Sweeps) > 0) {
    const ThreadChunks own_chunks(block, row, x.width);
    int number = 0;  // only the last sweep may lack states
    (sweep<Sweeps>(x, own_chunks, results, number++ == 0), ...);
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) write_row(x, results, block.first_row + row, out);
}

template <typename... Sweeps>
void launch(cudaStream_t stream, const Sources& x, const Block& block, const Targets& out, List<Sweeps...> sweeps) {
  check(cudaFuncSetAttribute(rows_kernel<Sweeps...>, cudaFuncAttributeMaxDynamicSharedMemorySize, FUSED_SHARED));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(block.cluster), 1, 1};
  const int64_t layers = ceil_div(block.rows, 65535);
  const cudaLaunchConfig_t config{dim3(block.cluster, ceil_div(block.rows, layers), layers), dim3(kThreads),
                                  16 * kScores * size_t(block.capacity), stream, &cluster, FUSED_CLUSTER > 1};
  check(cudaLaunchKernelEx(&config, rows_kernel<Sweeps...>, x, block, out, sweeps));
}

FUSED_DEFINE(sweep_rows, cudaStream_t stream, Sources x, Block block, Targets out) {
  launch(stream, x, block, out, AllSweeps{});
}

}  // namespace fused::pairs
