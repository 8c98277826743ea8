// Hopper's copy engine (TMA), its barriers, and the producer and consumer warpgroups around it. Needs sm_90a.
#pragma once

#include <cuda.h>

#include "entry.cuh"
#include "tile.cuh"

namespace fused {

// Builds the tensor map of a Matrix, with boxes of `box_rows` rows and 64 columns. Loads outside the matrix give
// zeros, and stores outside it are dropped.
inline void map_matrix(CUtensorMap* map, const Matrix& matrix, int planes, int box_rows = kBox,
                       CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16) {
  static const auto encode = [] {  // looked up at run time, so that the library does not link to the driver
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) throw cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows), cuuint64_t(planes)};
  const cuuint64_t strides[] = {cuuint64_t(2 * matrix.stride),
                                cuuint64_t(2 * (planes > 1 ? matrix.plane_stride : matrix.rows * matrix.stride))};
  const cuuint32_t box[] = {kBox, cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  const CUresult status = encode(map, type, 3, matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw cudaErrorInvalidValue;
}

// An mbarrier in shared memory.
struct Barrier {
  uint32_t address;

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives at the same barrier of block `rank` in the cluster.
  __device__ __forceinline__ void arrive_at(int rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(rank)
        : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ __forceinline__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(address), "r"(parity)
        : "memory");
  }
};

// A position in a ring of stages, each with a barrier for "full" and one for "empty".
template <int kStages>
struct Ring {
  static constexpr int kBytes = 16 * kStages;

  uint32_t barriers;
  int stage = 0, parity = 0;

  __device__ __forceinline__ Barrier full() const { return {barriers + 16 * stage}; }
  __device__ __forceinline__ Barrier empty() const { return {barriers + 16 * stage + 8}; }

  // One thread must call this, before the block or the cluster synchronises.
  __device__ __forceinline__ void init(int readers) {
    for (int i = 0; i < kStages; ++i) {
      Barrier{barriers + 16 * i}.init(1);
      Barrier{barriers + 16 * i + 8}.init(readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void start_filling(int bytes) const {
    empty().wait(parity ^ 1);
    full().arrive_expecting(bytes);
  }

  __device__ __forceinline__ void wait_until_full() const { full().wait(parity); }

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip(int steps) {
    parity ^= (stage + steps) / kStages & 1;
    stage = (stage + steps) % kStages;
  }
};

// Loads a box and, if kBlocks > 1, multicasts it to the same address in that many blocks of the cluster. In each
// block, the `full` barrier counts the bytes as they arrive.
template <int kBlocks = 1>
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, int plane, int row, int column,
                                         Barrier full) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(plane),
        "r"(full.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(plane),
        "r"(full.address), "h"(uint16_t((1 << kBlocks) - 1))
        : "memory");
  }
}

__device__ __forceinline__ void store_box(uint32_t source, const CUtensorMap& map, int plane, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(source), "l"(&map), "r"(column), "r"(row), "r"(plane)
      : "memory");
}

// Like store_box, but adds the box to global memory, in the element type of the tensor map.
__device__ __forceinline__ void add_box(uint32_t source, const CUtensorMap& map, int plane, int row, int column) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(source), "l"(&map), "r"(column), "r"(row), "r"(plane)
      : "memory");
}

// Waits until all but the last kPending stores of this thread have read their shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ __forceinline__ void fence_for_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The reverse of load_matrices.
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A block has two consumer warpgroups, which compute, followed by one producer warpgroup, which loads and gives
// most of its registers to the consumers.
constexpr int kConsumers = 2;
constexpr int kSpecialisedThreads = (kConsumers + 1) * kWarpGroup;
constexpr int kHopperSharedBytes = 227 * 1024;

// The shuffle tells the compiler that the index is uniform across the warp.
__device__ __forceinline__ int warpgroup_index() { return __shfl_sync(kFullWarp, threadIdx.x / kWarpGroup, 0); }
__device__ __forceinline__ void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
__device__ __forceinline__ void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// Lets the two consumers take turns at the tensor cores, so that one does other work while the other's MMAs run.
// take() waits for this warpgroup's turn, and pass() gives the turn to the other. Both warpgroups must take the
// same number of turns. Uses named barriers 1 and 2.
struct Turns {
  int group;

  __device__ __forceinline__ void take() const { barrier_sync(1 + group, kConsumers * kWarpGroup); }
  __device__ __forceinline__ void pass() const { barrier_arrive(2 - group, kConsumers * kWarpGroup); }
  __device__ __forceinline__ void open() const { if (group == 1) pass(); }
  __device__ __forceinline__ void close() const { if (group == 0) take(); }
};

}  // namespace fused
