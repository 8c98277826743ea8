// The Hopper main loop of gemm.cuh: persistent blocks, TMA into a ring of stages, and wgmma.
//
// One producer thread loads, and two consumer warpgroups multiply. The blocks of a cluster compute vertically
// adjacent tiles, and each loads a part of b's tile and multicasts it to all. The loop is compute-bound on the
// tensor cores.
//
// Template options:
// - kAlternate: the warpgroups take whole tiles in turn (ping-pong), so that one's epilogue overlaps the other's
//   MMAs. Without it, they work together on a tile of twice the height.
// - kPaired: the right half of a tile holds the same columns of a second product, a second^T.
// - kSkips: the kernel shortens the schedule to the rows that `GemmJob::live` says are needed.
// - Format::kTf32: a stage holds only one plane, so a step in the wide-range format takes two stages.
// - kStaticBytes: the bytes of shared memory that are left for the epilogue's own use.
#pragma once

#include <climits>

#include "gemm.cuh"
#include "tma.cuh"
#include "wgmma.cuh"
#include "wide_range.cuh"

namespace fused::sm90 {

struct GemmMaps {
  CUtensorMap a, b, second, out[2];
  const int* wide_range;
  LiveRows live;
};

// Stores an epilogue's results with TMA. Each warp stages its panels in two buffers of its own, so a store needs no
// barrier across warps. Four buffers, at the price of one pipeline stage, gained under 1% at an inner dimension of
// 768 on an H100.
struct Output {
  static constexpr int kPanelBytes = 16 * kBoxRowBytes, kGroupBytes = 4 * 2 * kPanelBytes;

  const CUtensorMap* maps;
  uint32_t staging;
  int group;
  bool wide_range;
  int buffer = 0;
  bool adds = false;  // if set, `store` adds to the output matrix and does not overwrite it

  // This lane's address for moving the i-th 16 columns of a panel to or from its registers.
  __device__ __forceinline__ static uint32_t square_row(uint32_t panel, int i) {
    return panel + swizzled(Place::lane() % 16, 2 * i + Place::lane() / 16);
  }

  __device__ __forceinline__ void store(const Panel& panel, int plane, int row, int column, int matrix = 0) {
    const int lane = Place::lane();
    const uint32_t address = staging + (Place::warp() * 2 + buffer) * kPanelBytes;
    buffer ^= 1;
    if (lane == 0) wait_for_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) store_matrices(square_row(address, i), panel + 4 * i);
    fence_for_copy_engine();
    __syncwarp();
    if (lane == 0 && adds) add_box(address, maps[matrix], plane, row, column);
    if (lane == 0 && !adds) store_box(address, maps[matrix], plane, row, column);
  }

  __device__ __forceinline__ void drain() const {
    if (Place::lane() == 0) wait_for_stores<0>();
  }

  __device__ __forceinline__ void* scratch() const { return __cvta_shared_to_generic(staging); }
  __device__ __forceinline__ void sync() const { barrier_sync(3 + group, kWarpGroup); }
};

// An epilogue derives from this if its `finish` only sets the tile aside, and the work is done in kPieces later
// calls of `take(piece, output)`. Without kAlternate, the main loop overlaps those calls with the next tile's MMAs.
struct InPieces : NeedsRegisters {};

// Tracks the `take` calls that an InPieces epilogue still has to make. It does nothing for other epilogues.
template <typename Epilogue, bool = std::is_base_of_v<InPieces, Epilogue>>
struct Backlog {
  __device__ __forceinline__ void refill() {}
  __device__ __forceinline__ void take_pieces(Epilogue&, Output&, int = 1, int = 1) {}
};

template <typename Epilogue>
struct Backlog<Epilogue, true> {
  int piece = Epilogue::kPieces;

  __device__ __forceinline__ void refill() { piece = 0; }

  // Calls `take` until the fraction parts / whole of the pieces is done.
  __device__ __forceinline__ void take_pieces(Epilogue& epilogue, Output& output, int parts = 1, int whole = 1) {
#pragma unroll 1
    for (; piece * whole < parts * Epilogue::kPieces; ++piece) epilogue.take(piece, output);
  }
};

template <typename Gemm, typename Epilogue>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void gemm_kernel(
    const __grid_constant__ GemmMaps maps, const GemmSchedule schedule,
    const __grid_constant__ typename Epilogue::Params params) {
  if (!Epilogue::is_needed(params)) return;
  if constexpr (Gemm::kSkips) {
    const int rows = maps.live.of(INT_MAX);
    if (rows > 0) Gemm::template run<Epilogue>(maps, Gemm::cut(schedule, rows), params);
  } else {
    Gemm::template run<Epilogue>(maps, schedule, params);
  }
}

template <typename T, Format kFormat, typename TileType, bool kAlternate, int kCluster, bool kTransposeA = false,
          bool kTransposeB = false, bool kPaired = false, bool kSkipsRows = false, int kStaticBytes = 0>
struct Gemm {
  using Tile = TileType;

  static constexpr bool kSkips = kSkipsRows;
  static constexpr int kPlanes = kFormat == Format::kFloat32 ? 2 : 1;  // in a stage
  static constexpr int kStoredPlanes = kFormat == Format::k16Bit ? 1 : 2;
  static constexpr int kHeight = Tile::kHeight * (kAlternate ? 1 : kConsumers);
  static constexpr int kBoxesA = kHeight / kBox, kBoxesB = Tile::kWidth / kBox;
  static constexpr int kWidth = Tile::kWidth / (1 + kPaired);  // the columns of the result that a tile covers
  static constexpr int kPlaneBytes = (kBoxesA + kBoxesB) * kBoxBytes, kStageBytes = kPlanes * kPlaneBytes;
  static constexpr int kOtherBytes = kConsumers * Output::kGroupBytes + 2 * kSwizzleBytes;
  static constexpr int kStages = (kHopperSharedBytes - kOtherBytes - kStaticBytes) / kStageBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes + kOtherBytes;
  static_assert(kStages >= 3);
  static_assert(kPlanes == 1 || (Tile::kSlabs == 1 && !kAlternate), "planes need a second accumulator");

  using Stages = Ring<kStages>;
  using Work = GemmSchedule::Work;

  template <typename Epilogue>
  static void launch(cudaStream_t stream, const GemmJob& job, const typename Epilogue::Params& params) {
    const auto kernel = gemm_kernel<Gemm, Epilogue>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    GemmMaps maps{};
    maps.wide_range = job.wide_range, maps.live = job.live;
    constexpr auto kType =
        std::is_same_v<T, bfloat16> ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    map_matrix(&maps.a, job.a, kStoredPlanes);
    map_matrix(&maps.b, job.b, kStoredPlanes);
    if (kPaired) map_matrix(&maps.second, job.second, kStoredPlanes);
    if (job.out.data) map_matrix(&maps.out[0], job.out, kStoredPlanes, 16, kType);
    if (job.sides.data) map_matrix(&maps.out[1], job.sides, 2, 16);
    const auto schedule = GemmSchedule::of<kTransposeA, kTransposeB>(job, kHeight * kCluster, kWidth);
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {kCluster, 1, 1};
    const int clusters = std::min(schedule.size(), multiprocessor_count() / kCluster);
    const cudaLaunchConfig_t config{dim3(clusters * kCluster), dim3(kSpecialisedThreads), kSharedBytes, stream,
                                    &cluster, kCluster > 1};
    check(cudaLaunchKernelEx(&config, kernel, maps, schedule, params));
  }

  // Shortens the schedule to the first `live_rows` rows of `a` as it is stored. If `a` is transposed, those rows
  // are the inner dimension, and the job must not use split-K.
  __device__ __forceinline__ static GemmSchedule cut(const GemmSchedule& whole, int live_rows) {
    const int rows = whole.tile_rows, steps = whole.all_steps();
    if (kTransposeA) return whole.cut_to(rows, min(steps, (live_rows - 1) / kBox + 1));
    return whole.cut_to(min(rows, (live_rows - 1) / (kHeight * kCluster) + 1), steps);
  }

  template <typename Epilogue>
  __device__ __forceinline__ static void run(const GemmMaps& maps, const GemmSchedule& schedule,
                                             const typename Epilogue::Params& params) {
    extern __shared__ char shared[];
    const uint32_t stages = first_box(shared);
    const uint32_t staging = stages + kStages * kStageBytes;
    Stages ring{staging + kConsumers * Output::kGroupBytes};
    if (threadIdx.x == 0) ring.init(kCluster * (kAlternate ? 1 : kConsumers) * kWarpGroup / kWarp);
    kCluster > 1 ? cluster_sync() : __syncthreads();

    const int group = warpgroup_index();
    const bool wide_range = kStoredPlanes == 2 && is_set(maps.wide_range);
    const bool takes_two_stages = kFormat == Format::kTf32 && wide_range;
    if (group == kConsumers) {
      become_producer();
      if (threadIdx.x % kWarpGroup == 0) produce(maps, schedule, stages, ring, takes_two_stages);
      __syncwarp();
      if (kCluster > 1) cluster_sync();  // other blocks may still arrive at this block's barriers
    } else {
      become_consumer();
      Output output{maps.out, staging + group * Output::kGroupBytes, group, wide_range};
      if (takes_two_stages) {
        consume<kFormat == Format::kTf32>(Epilogue(params), output, schedule, stages, ring, group);
      } else {
        consume<false>(Epilogue(params), output, schedule, stages, ring, group);
      }
      wait_for_stores<0>();
      if (kCluster > 1) cluster_sync();
    }
  }

 private:
  __device__ __forceinline__ static int rank() { return blockIdx.x % kCluster; }
  __device__ __forceinline__ static int top(const Work& work) { return (work.row * kCluster + rank()) * kHeight; }

  template <bool kTransposed, int kBlocks>
  __device__ __forceinline__ static void load(uint32_t target, const CUtensorMap& map, int plane, int outer, int inner,
                                              Barrier full) {
    load_box<kBlocks>(target, map, plane, kTransposed ? inner : outer, kTransposed ? outer : inner, full);
  }

  __device__ __forceinline__ static void produce(const GemmMaps& maps, const GemmSchedule& schedule, uint32_t stages,
                                                 Stages ring, bool takes_two_stages) {
    for (int index = blockIdx.x / kCluster; index < schedule.size(); index += gridDim.x / kCluster) {
      const Work work = schedule[index];
#pragma unroll 1
      for (int stage = 0; stage < work.steps << takes_two_stages; ++stage, ring.advance()) {
        const int step = work.first_step + (stage >> takes_two_stages);
        ring.start_filling(kStageBytes);
#pragma unroll
        for (int place = 0; place < kPlanes; ++place) {
          const int plane = takes_two_stages ? stage % 2 : place;
          const uint32_t boxes = stages + ring.stage * kStageBytes + place * kPlaneBytes;
#pragma unroll
          for (int i = 0; i < kBoxesA; ++i) {
            load<kTransposeA, 1>(boxes + i * kBoxBytes, maps.a, plane, top(work) + i * kBox, step * kBox, ring.full());
          }
#pragma unroll
          for (int first = 0; first < kBoxesB; first += kCluster) {
            const int i = first + rank();
            if (kBoxesB % kCluster && i >= kBoxesB) break;
            load<kTransposeB, kCluster>(boxes + (kBoxesA + i) * kBoxBytes, i * kBox < kWidth ? maps.b : maps.second,
                                        plane, work.column * kWidth + i * kBox % kWidth, step * kBox, ring.full());
          }
        }
      }
    }
  }

  template <bool kTakesTwoStages, typename Epilogue>
  __device__ __forceinline__ static void consume(Epilogue epilogue, Output& output, const GemmSchedule& schedule,
                                                 uint32_t stages, Stages ring, int group) {
    const Turns turns{group};
    const int own_rows = kAlternate ? 0 : group * Tile::kHeight;
    const auto a = SharedOperand<kTransposeA>::at(stages + own_rows * kBoxRowBytes);
    const auto b = SharedOperand<kTransposeB>::at(stages + kBoxesA * kBoxBytes);
    const int clusters = gridDim.x / kCluster;
    Backlog<Epilogue> backlog;
    if (kPlanes == 2) turns.open();
    for (int index = blockIdx.x / kCluster, turn = 0; index < schedule.size(); index += clusters, ++turn) {
      const Work work = schedule[index];
      if (kAlternate && turn % kConsumers != group) {
        ring.skip(work.steps << kTakesTwoStages);
        continue;
      }
      const Place place{top(work) + own_rows, work.column * kWidth, work.part};
      epilogue.prepare(place);
      Tile tile;
      if constexpr (kPlanes == 2) {
        tile.for_each([](int, int, float& sum) { sum = 0; });
        if (output.wide_range) {
          multiply_wide(tile, stages + own_rows * kBoxRowBytes, stages + kBoxesA * kBoxBytes, ring, work.steps);
        } else {
          multiply_planes(tile, a, b, ring, work.steps, turns);
        }
      } else if constexpr (kTakesTwoStages) {
        tile.for_each([](int, int, float& sum) { sum = 0; });
        if (kAlternate && turn > 0) turns.take();
        multiply_wide(tile, stages + own_rows * kBoxRowBytes, stages + kBoxesA * kBoxBytes, ring, work.steps);
        if (kAlternate && index + clusters < schedule.size()) turns.pass();
      } else {
        if constexpr (std::is_base_of_v<NeedsRegisters, Epilogue>) tile = {}, tile.pin();
        if (kAlternate && turn > 0) turns.take();
        const Barrier last = start_multiplying(tile, a, b, ring, work.steps, [&](int step) {
          if (!kAlternate) backlog.take_pieces(epilogue, output, step + 1, work.steps);
        });
        if (kAlternate && index + clusters < schedule.size()) turns.pass();
        wgmma_wait<0>();
        tile.pin();
        release(last);
      }
      epilogue.finish(tile, place, output);
      backlog.refill();
      if (kAlternate) backlog.take_pieces(epilogue, output);
    }
    if (!kAlternate) backlog.take_pieces(epilogue, output);
    if (kPlanes == 2) turns.close();
  }

  __device__ __forceinline__ static void release(Barrier empty) {
    if (Place::lane() < kCluster) kCluster > 1 ? empty.arrive_at(Place::lane()) : empty.arrive();
  }

  // Issues the MMAs of all steps, and calls meanwhile(step) while each step runs. It does not wait for the last
  // step, and returns the barrier at which the caller must then release that step's stage.
  template <typename A, typename B, typename Meanwhile>
  __device__ __forceinline__ static Barrier start_multiplying(Tile& tile, A a, B b, Stages& ring, int steps,
                                                              Meanwhile meanwhile) {
    Barrier previous{};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const uint32_t stage = ring.stage * kStageBytes;
      ring.wait_until_full();
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kBox / 16; ++k) {
#pragma unroll
        for (int s = 0; s < Tile::kSlabs; ++s) {
          wgmma<T>(tile.slab[s], a.plus(stage + s * kBoxBytes).step(k), b.plus(stage).step(k), step || k);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(previous);
      previous = ring.empty();
      meanwhile(step);
    }
    return previous;
  }

  template <typename A, typename B>
  __device__ __forceinline__ static void multiply_planes(Tile& tile, A a, B b, Stages& ring, int steps, Turns turns) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const uint32_t high = ring.stage * kStageBytes, low = high + kPlaneBytes;
      Tile box;
      ring.wait_until_full();
      turns.take();
      wgmma_begin();
      wgmma_planes(box.slab[0], a.plus(high), a.plus(low), b.plus(high), b.plus(low));
      wgmma_commit();
      turns.pass();
      wgmma_wait<0>();
      box.pin();
      release(ring.empty());
      tile.for_each([&](int r, int c, float& sum) { sum += box.at(r, c); });
    }
  }

  __device__ __forceinline__ static void multiply_wide(Tile& tile, uint32_t a, uint32_t b, Stages& ring, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const Stages first = ring;
      ring.wait_until_full();
      if (kPlanes == 1) ring.advance(), ring.wait_until_full();
      const uint32_t upper = first.stage * kStageBytes;
      const uint32_t to_lower = kPlanes == 1 ? ring.stage * kStageBytes - upper : kPlaneBytes;  // may wrap around
#pragma unroll
      for (int s = 0; s < Tile::kSlabs; ++s) {
        add_wide_box<kTransposeA, kTransposeB, Order::kPlain, kFormat>(
            tile.slab[s], {a + upper + s * kBoxBytes, to_lower}, {b + upper, to_lower});
      }
      __syncwarp();
      if (kPlanes == 1) release(first.empty());
      release(ring.empty());
    }
  }
};

}  // namespace fused::sm90
