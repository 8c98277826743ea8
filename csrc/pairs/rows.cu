// All the sweeps of a formula (sweeps.cuh) over a block of scores that cuBLAS has stored.
//
// A row goes to one block of threads, or on Hopper to a cluster of them. Each keeps its share of the
// row in shared memory, so that the scores are read once however many sweeps there are; a share that
// does not fit is read again in each. The last sweep stores the matrices, perhaps over the scores.
// Bound by memory, or with more than about 40 instructions for each pair by those.
//
// Macros: T (the scores' type), CLUSTERS, THREADS, BLOCKS (per SM), ROUNDED (how many of the
// matrices have the scores' type; the others are float32).
#include <cooperative_groups.h>

#include "pairs/sweeps.cuh"

namespace fused::pairs {

using T = FUSED_T;

constexpr int kThreads = FUSED_THREADS;
constexpr int kChunk = 16 / sizeof(T);  // the columns that a thread takes at once
constexpr int kMostShared = 98304;      // bytes, which every GPU from sm_80 on gives a block

// All its matrices have one stride, which is a multiple of kChunk.
struct Block {
  int64_t first_row, rows, stride;
  const T* scores[kScores];
  void* matrices[kMostMatrices];
  int64_t cluster, capacity;  // blocks of threads for each row, and the chunks that one can keep
};

__device__ __forceinline__ void sync_row() {
#if FUSED_CLUSTERS
  cooperative_groups::this_cluster().sync();
#else
  __syncthreads();
#endif
}

// Afterwards every thread of the row has the same states.
template <typename Sweep>
__device__ __forceinline__ void merge_row(States<Sweep>& states, int cluster) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ State of_warps[Sweep::kStates][kWarps];
  const int lane = threadIdx.x % kWarp;
  Sweep::for_each_state([&](auto kind, int number) {
    const State own = merged_across<decltype(kind)>(states.at[number], kWarp);
    if (lane == 0) of_warps[number][threadIdx.x / kWarp] = own;
  });
  sync_row();
  Sweep::for_each_state([&](auto kind, int number) {
    State whole = kind.empty();
    for (int warp = lane; warp < cluster * kWarps; warp += kWarp) {
      const State* other = &of_warps[number][warp % kWarps];
#if FUSED_CLUSTERS
      other = cooperative_groups::this_cluster().map_shared_rank(other, warp / kWarps);
#endif
      whole = kind.merge(whole, *other);
    }
    whole = merged_across<decltype(kind)>(whole, kWarp);
    states.at[number] = {__shfl_sync(kFullWarp, whole.first, 0), __shfl_sync(kFullWarp, whole.second, 0)};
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

// A thread reads only the chunks of shared memory that it has loaded itself.
template <typename Sweep>
__device__ __forceinline__ void sweep(const Sources& x, const Block& block, Results& results, bool is_first) {
  extern __shared__ uint4 kept[];
  const int n = x.width, cluster = block.cluster, capacity = block.capacity;
  const int chunks = ceil_div(n, kChunk), share = (chunks + cluster - 1) / cluster;
  const int first = blockIdx.x % cluster * share, end = min(first + share, chunks);
  const int64_t own_row = blockIdx.x / cluster, i = block.first_row + own_row, row_offset = own_row * block.stride;
  const auto load = [&](int start) {
    for (int chunk = start + threadIdx.x; chunk < min(start + capacity, end); chunk += kThreads) {
#pragma unroll
      for (int s = 0; s < kScores; ++s) {
        copy_async(shared_address(kept + s * capacity + chunk - start), block.scores[s] + row_offset + chunk * kChunk, 16);
      }
    }
    copy_commit();
  };
  if (is_first || share > capacity) load(first);
  const auto scalars = Sweep::scalars(x);
  const auto row = Sweep::row(x, results, i);
  States<Sweep> states;

  const auto take = [&](int chunk, int slot, auto is_whole) {
    Vector<T, kChunk> stored[kScores];
#pragma unroll
    for (int s = 0; s < kScores; ++s) stored[s] = load_vector<kChunk>(reinterpret_cast<const T*>(kept + s * capacity + slot));
    int columns[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k) columns[k] = is_whole ? chunk * kChunk + k : min(chunk * kChunk + k, n - 1);
    const auto exists = [&](int k) { return is_whole || chunk * kChunk + k < n; };
    const auto terms = [&](int k, float* out) {
      float scores[kScores];
#pragma unroll
      for (int s = 0; s < kScores; ++s) scores[s] = float(stored[s].at[k]);
      Sweep::terms(x, scalars, row, Sweep::column(x, columns[k]), i, columns[k], scores, out);
    };
    float matrices[Sweep::kMatrices + 1][kChunk];
    states.add(columns, exists, terms, matrices);
#pragma unroll
    for (int m = 0; m < Sweep::kMatrices; ++m) {
      if (m < FUSED_ROUNDED) store_chunk<T>(block.matrices[m], row_offset + chunk * kChunk, matrices[m]);
      else store_chunk<float>(block.matrices[m], row_offset + chunk * kChunk, matrices[m]);
    }
  };
  for (int start = first; start < end; start += capacity) {
    if (start > first) load(start);
    copy_wait<0>();
    const int stop = min(start + capacity, end), whole = min(stop, n / kChunk);
    int chunk = start + threadIdx.x;
#pragma unroll 1
    for (; chunk < whole; chunk += kThreads) take(chunk, chunk - start, std::true_type{});
    if (chunk < stop) take(chunk, chunk - start, std::false_type{});
  }
  if constexpr (Sweep::kStates > 0) {
    merge_row(states, cluster);
    Sweep::finish(states.at, results);
  }
}

template <typename... Sweeps>
__global__ __launch_bounds__(kThreads, FUSED_BLOCKS) void rows_kernel(const __grid_constant__ Sources x,
                                                                      const __grid_constant__ Block block,
                                                                      const __grid_constant__ Targets out,
                                                                      List<Sweeps...>) {
  Results results;
  [[maybe_unused]] int number = 0;
  (sweep<Sweeps>(x, block, results, number++ == 0), ...);
  const int cluster = block.cluster;
  if (threadIdx.x == 0 && blockIdx.x % cluster == 0) write_row(x, results, block.first_row + blockIdx.x / cluster, out);
  if (cluster > 1 && (0 + ... + Sweeps::kStates) > 0) sync_row();  // the others may still read this block's states
}

template <typename... Sweeps>
void launch(cudaStream_t stream, const Sources& x, const Block& block, const Targets& out, List<Sweeps...> sweeps) {
  check(cudaFuncSetAttribute(rows_kernel<Sweeps...>, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostShared));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(block.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(block.rows * block.cluster), dim3(kThreads), 16 * kScores * size_t(block.capacity),
                                  stream, &cluster, block.cluster > 1};
  check(cudaLaunchKernelEx(&config, rows_kernel<Sweeps...>, x, block, out, sweeps));
}

FUSED_DEFINE(sweep_rows, cudaStream_t stream, Sources x, Block block, Targets out) {
  launch(stream, x, block, out, AllSweeps{});
}

}  // namespace fused::pairs
