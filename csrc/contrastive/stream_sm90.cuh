// The Hopper main loop of stream.cuh: TMA into a ring of stages, and wgmma.
//
// x stays in shared memory. The two warpgroups take turns at the tensor cores, so that one's exponentials overlap
// the other's MMAs. The tensor cores are the bottleneck, except with one plane and FUSED_D = 64, where the
// exponentials are.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "contrastive/stream_tiles.cuh"

namespace fused::contrastive::stream {

static_assert(kHeight == kConsumers * kBox);

// x has the same layout in shared memory as a stage of y.
constexpr int kPanelBytesX = kHeight * kBoxRowBytes, kPlaneBytesX = kPanels * kPanelBytesX;
constexpr int kBytesX = kPlanes * kPlaneBytesX;
constexpr int kStages = std::min(4, (kHopperSharedBytes - 2 * kSwizzleBytes - kBytesX) / kStageBytes);
constexpr int kSharedBytes = kBytesX + kStages * kStageBytes + 2 * kSwizzleBytes;

struct Maps {
  CUtensorMap x, y;
};

template <int kRows>
__device__ __forceinline__ void load_rows(uint32_t target, const CUtensorMap& map, int row, Barrier full) {
#pragma unroll
  for (int i = 0; i < kPlanes * kPanels; ++i) {
    load_box(target + i * kRows * kBoxRowBytes, map, i / kPanels, row, i % kPanels * kBox, full);
  }
}

// Starts x y^T for two planes, in Order::kSymmetric. The registers hold only two accumulator tiles, so the two
// small products are completed and added before the large one starts.
__device__ __forceinline__ void start_symmetric_planes(Logits& logits, Logits& second, SharedOperand<false> x,
                                                       SharedOperand<false> y) {
  const auto multiply = [&](Logits& sums, int panel, int x_plane, int y_plane, bool add) {
#pragma unroll
    for (int k = 0; k < kBox / 16; ++k) {
      wgmma<Element>(sums.slab[0], x.plus(panel * kPanelBytesX + x_plane * kPlaneBytesX).step(k),
                     y.plus(panel * kPanelBytesY + y_plane * kPlaneBytesY).step(k), add || k);
    }
  };
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    multiply(logits, panel, 1, 0, panel), multiply(second, panel, 0, 1, panel);
  wgmma_commit();
  wgmma_wait<0>();
  logits.pin(), second.pin();
  logits.for_each([&](int r, int c, float& product) { product += second.at(r, c); });
  logits.pin();
  wgmma_begin();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) multiply(panel ? second : logits, panel, 0, 0, !panel);
}

// Starts x y^T. With two planes, the contribution of the second panel is accumulated in `second`.
template <Order kOrder>
__device__ __forceinline__ void start_logits(Logits& logits, Logits& second, uint32_t x_address, uint32_t y_address) {
  const auto x = SharedOperand<false>::at(x_address), y = SharedOperand<false>::at(y_address);
  wgmma_begin();
  if constexpr (kSplit && kOrder == Order::kSymmetric) {
    start_symmetric_planes(logits, second, x, y);
  } else {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto own_x = x.plus(panel * kPanelBytesX), own_y = y.plus(panel * kPanelBytesY);
      if constexpr (kSplit) {
        wgmma_planes<kOrder == Order::kSwapped>((panel ? second : logits).slab[0], own_x, own_x.plus(kPlaneBytesX),
                                                own_y, own_y.plus(kPlaneBytesY));
      } else {
#pragma unroll
        for (int k = 0; k < kBox / 16; ++k) wgmma<Element>(logits.slab[0], own_x.step(k), own_y.step(k), panel || k);
      }
    }
  }
  wgmma_commit();
}

// Starts sums += weights y. With two planes it overwrites `sums` instead, and computes the small products first.
template <bool kUnbounded>
__device__ __forceinline__ void start_product(Sums& sums, const Weights<kUnbounded>& weights, uint32_t y_address) {
  const auto y = SharedOperand<true>::at(y_address, kPanelBytesY);
  wgmma_begin();
#pragma unroll
  for (int term = kSplit ? 0 : 2; term < 3; ++term) {
#pragma unroll
    for (int k = 0; k < kLength / 16; ++k) {
      wgmma<Element>(sums.slab[0], weights.planes[term == 0] + 4 * k, y.plus(term == 1 ? kPlaneBytesY : 0).step(k),
                     !kSplit || term || k);
    }
  }
  wgmma_commit();
}

__device__ __forceinline__ void release(Barrier empty) {
  if (Place::lane() == 0) empty.arrive();
}

template <typename Pass>
__device__ __forceinline__ void consume(const typename Pass::Params& params, uint32_t x, uint32_t stages,
                                        Barrier x_full, Ring<kStages> ring, int first, int end, int group) {
  // With one plane, wgmma accumulates straight into `sums` across tiles. One turn at the tensor cores then covers a
  // tile's second GEMM together with the next tile's first.
  constexpr bool kChained = Pass::kMultiplies && !kSplit;
  const Turns turns{group};
  Place place{int(blockIdx.x) * kHeight + group * kBox, 0, int(blockIdx.y)};
  Pass pass(params, place);
  Sums sums{};
  if constexpr (kChained) sums.pin();
  Barrier previous{};
  turns.open();
  x_full.wait(0);
  if (kChained) turns.take();
#pragma unroll 1
  for (int tile = first; tile < end; ++tile, ring.advance()) {
    const uint32_t y = stages + ring.stage * kStageBytes;
    place.left = tile * kLength;
    Logits logits, second;
    ring.wait_until_full();
    if (!kChained) turns.take();
    start_logits<kOrderOf<Pass>>(logits, second, x + group * kBoxBytes, y);
    turns.pass();
    pass.prepare(place);
    wgmma_wait<0>();
    logits.pin();
    if constexpr (kChained) sums.pin();
    if (kChained && tile > first) release(previous);
    if (!Pass::kMultiplies) release(ring.empty());
    if constexpr (kSplit && kPanels == 2) {
      second.pin();
      logits.for_each([&](int r, int c, float& product) { product += second.at(r, c); });
    }
    pass.transform(logits, place, sums);
    if constexpr (Pass::kMultiplies) {
      const Weights<Pass::kUnbounded> weights(logits);
      if constexpr (kChained) {
        sums.pin();
        turns.take();
        start_product(sums, weights, y);
        previous = ring.empty();
      } else {
        Sums own;
        turns.take();
        start_product(own, weights, y);
        turns.pass();
        wgmma_wait<0>();
        own.pin();
        release(ring.empty());
        sums.for_each([&](int r, int c, float& sum) {
          if constexpr (Pass::kUnbounded) sum = fmaf(own.at(r, c), pass.dequant_scale(r), sum);
          else sum += own.at(r, c);
        });
      }
    }
  }
  if constexpr (kChained) {
    turns.pass();
    wgmma_wait<0>();
    sums.pin();
  }
  place.left = 0;
  pass.finish(sums, place);
  turns.close();
}

// Like `consume`, for operands in the format of wide_range.cuh. Each warp multiplies by itself with mma.sync, so
// the warpgroups do not take turns.
template <typename Pass>
__device__ __forceinline__ void consume_wide(const typename Pass::Params& params, uint32_t x, uint32_t stages,
                                             Barrier x_full, Ring<kStages> ring, int first, int end, int group) {
  Place place{int(blockIdx.x) * kHeight + group * kBox, 0, int(blockIdx.y)};
  Pass pass(params, place);
  Sums sums{};
  x_full.wait(0);
#pragma unroll 1
  for (int tile = first; tile < end; ++tile, ring.advance()) {
    const uint32_t y = stages + ring.stage * kStageBytes;
    place.left = tile * kLength;
    Logits logits{};
    pass.prepare(place);
    ring.wait_until_full();
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      add_wide_box<false, false, kOrderOf<Pass>>(logits.slab[0],
                                                 {x + group * kBoxBytes + panel * kPanelBytesX, kPlaneBytesX},
                                                 {y + panel * kPanelBytesY, kPlaneBytesY});
    }
    pass.transform(logits, place, sums);
    if constexpr (Pass::kMultiplies) add_wide_product(sums, logits, y);
    __syncwarp();
    release(ring.empty());
  }
  place.left = 0;
  pass.finish(sums, place);
}

template <typename Pass>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void stream_kernel(
    const __grid_constant__ Maps maps, int tiles, const __grid_constant__ typename Pass::Params params,
    const int* only_if) {
  if (only_if && !*only_if) return;
  extern __shared__ char shared[];
  const uint32_t x = first_box(shared), stages = x + kBytesX;
  Ring<kStages> ring{stages + kStages * kStageBytes};
  const Barrier x_full{ring.barriers + ring.kBytes};
  if (threadIdx.x == 0) {
    x_full.init(1);
    ring.init(kConsumers * kWarpGroup / kWarp);
  }
  __syncthreads();

  const int first = first_tile(blockIdx.y, tiles), end = first_tile(blockIdx.y + 1, tiles);
  const int group = warpgroup_index();
  if (group == kConsumers) {
    become_producer();
    if (threadIdx.x % kWarpGroup == 0) {
      x_full.arrive_expecting(kBytesX);
      load_rows<kHeight>(x, maps.x, blockIdx.x * kHeight, x_full);
#pragma unroll 1
      for (int tile = first; tile < end; ++tile, ring.advance()) {
        ring.start_filling(kStageBytes);
        load_rows<kLength>(stages + ring.stage * kStageBytes, maps.y, tile * kLength, ring.full());
      }
    }
  } else {
    become_consumer();
    if constexpr (kSplit) {
      const bool wide_range = is_set(params.problem.wide_range);
      if (wide_range) return consume_wide<Pass>(params, x, stages, x_full, ring, first, end, group);
    }
    consume<Pass>(params, x, stages, x_full, ring, first, end, group);
  }
}

template <typename Pass>
void launch(cudaStream_t stream, const Matrix& x, const Matrix& y, int64_t parts,
            const typename Pass::Params& params, const int* only_if = nullptr) {
  check(cudaFuncSetAttribute(stream_kernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  Maps maps;
  map_matrix(&maps.x, x, kPlanes, kHeight);
  map_matrix(&maps.y, y, kPlanes, kLength);
  const dim3 grid(ceil_div(x.rows, kHeight), parts);
  stream_kernel<Pass><<<grid, kSpecialisedThreads, kSharedBytes, stream>>>(
      maps, ceil_div(y.rows, kLength), params, only_if);
}

}  // namespace fused::contrastive::stream
