// The main loop for narrow operands, on Hopper: logits live in registers alone.
//
// A block keeps 128 rows of x in shared memory, and streams a part of y past them. For each tile of
// y, a warpgroup forms x y^T for its 64 rows, hands that to a Pass, and may multiply what the Pass
// made of it with the same tile of y. The two warpgroups take turns at the tensor cores, so that
// one's exponentials run under the other's products. It is bound by the tensor cores, or with one
// plane and FUSED_D = 64 by the exponentials.
//
// A Pass has `Params`, `kMultiplies`, `kTransposed` (x is b, not a), `kUnbounded` (the weights may have
// any size, and may be infinite), and:
//
//   Pass(const Params&, Place)
//   void prepare(Place)                             while a tile's products run
//   void transform(Logits&, Place, Sums&)           products in, weights out; may rescale the sums
//   float unit(int r)                               if kUnbounded, with two planes: what row r was divided by
//   void finish(Sums&, Place)
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "common/wide_range.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive::stream {

constexpr int kPanels = FUSED_D / kBox;
constexpr int kHeight = 128;           // rows of x in a tile
constexpr int kLength = FUSED_LENGTH;  // rows of y in a tile
static_assert(kHeight == kConsumers * kBox && kFormat != Format::kTf32);
static_assert(!kSplit || kPanels <= 2, "each panel of float32 needs an accumulator");

using Logits = Fragment<1, kLength>;
using Sums = Fragment<1, FUSED_D>;

// Shared memory holds [plane, panel of 64 columns, row] of x, and of each stage of y.
constexpr int kPanelBytesX = kHeight * kBoxRowBytes, kPlaneBytesX = kPanels * kPanelBytesX;
constexpr int kPanelBytesY = kLength * kBoxRowBytes, kPlaneBytesY = kPanels * kPanelBytesY;
constexpr int kBytesX = kPlanes * kPlaneBytesX, kStageBytes = kPlanes * kPlaneBytesY;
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

// Starts x y^T. With two planes, `second` gets the second panel's share.
template <bool kTransposed>
__device__ __forceinline__ void start_logits(Logits& logits, Logits& second, uint32_t x_address, uint32_t y_address) {
  const auto x = SharedOperand<false>::at(x_address), y = SharedOperand<false>::at(y_address);
  wgmma_begin();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const auto own_x = x.plus(panel * kPanelBytesX), own_y = y.plus(panel * kPanelBytesY);
    if constexpr (kSplit) {
      wgmma_planes<kTransposed>((panel ? second : logits).slab[0], own_x, own_x.plus(kPlaneBytesX), own_y,
                                own_y.plus(kPlaneBytesY));
    } else {
#pragma unroll
      for (int k = 0; k < kBox / 16; ++k) wgmma<Element>(logits.slab[0], own_x.step(k), own_y.step(k), panel || k);
    }
  }
  wgmma_commit();
}

// A tile of weights, rounded for the tensor cores. An infinity goes into the low plane, as in operand.cuh.
template <bool kUnbounded>
struct Weights {
  uint32_t planes[kPlanes][kLength / 4];

  __device__ __forceinline__ explicit Weights(const Logits& tile) {
#pragma unroll
    for (int i = 0; i < kLength / 4; ++i) {
      const float first = tile.slab[0][2 * i], second = tile.slab[0][2 * i + 1];
      const auto bounded = [](float x) { return kSplit && kUnbounded ? fminf(fmaxf(x, -65504.f), 65504.f) : x; };
      planes[0][i] = pack_pair<Element>(bounded(first), bounded(second));
      if constexpr (kSplit) planes[1][i] = pack_remainders(first, second, planes[0][i]);
      asm volatile("" : "+r"(planes[0][i])::"memory");  // rounded before the turn is taken
      if constexpr (kSplit) asm volatile("" : "+r"(planes[1][i])::"memory");
    }
  }

  // Starts sums += weights y. With two planes it overwrites the sums, small products first.
  __device__ __forceinline__ void start_product(Sums& sums, uint32_t y_address) const {
    const auto y = SharedOperand<true>::at(y_address, kPanelBytesY);
    wgmma_begin();
#pragma unroll
    for (int term = kSplit ? 0 : 2; term < 3; ++term) {
#pragma unroll
      for (int k = 0; k < kLength / 16; ++k) {
        wgmma<Element>(sums.slab[0], planes[term == 0] + 4 * k, y.plus(term == 1 ? kPlaneBytesY : 0).step(k),
                       !kSplit || term || k);
      }
    }
    wgmma_commit();
  }
};

__device__ __forceinline__ void release(Barrier empty) {
  if (Place::lane() == 0) empty.arrive();
}

template <typename Pass>
__device__ __forceinline__ void consume(const typename Pass::Params& params, uint32_t x, uint32_t stages,
                                        Barrier x_full, Ring<kStages> ring, int first, int end, int group) {
  // With one plane the sums stay on the tensor cores, and a turn is one tile's second product
  // together with the next tile's first.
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
    start_logits<Pass::kTransposed>(logits, second, x + group * kBoxBytes, y);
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
        weights.start_product(sums, y);
        previous = ring.empty();
      } else {
        Sums own;
        turns.take();
        weights.start_product(own, y);
        turns.pass();
        wgmma_wait<0>();
        own.pin();
        release(ring.empty());
        sums.for_each([&](int r, int c, float& sum) {
          if constexpr (Pass::kUnbounded) sum = fmaf(own.at(r, c), pass.unit(r), sum);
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

// The same for planes as wide_range.cuh has them. Each warp multiplies by itself, so there are no turns.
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
      add_wide_box<false, false, Pass::kTransposed>(logits.slab[0],
                                                    {x + group * kBoxBytes + panel * kPanelBytesX, kPlaneBytesX},
                                                    {y + panel * kPanelBytesY, kPlaneBytesY});
    }
    pass.transform(logits, place, sums);
    if constexpr (Pass::kMultiplies) {
#pragma unroll
      for (int k = 0; k < kLength / 16; ++k) {
        add_wide_step<true>(sums.slab[0], logits.slab[0] + 8 * k, {y, kPlaneBytesY, kPanelBytesY}, k);
      }
    }
    __syncwarp();
    release(ring.empty());
  }
  place.left = 0;
  pass.finish(sums, place);
}

template <typename Pass>
__global__ __launch_bounds__(kSpecialisedThreads, 1) void stream_kernel(
    const __grid_constant__ Maps maps, int tiles, const __grid_constant__ typename Pass::Params params) {
  extern __shared__ char shared[];
  const uint32_t x = first_box(shared), stages = x + kBytesX;
  Ring<kStages> ring{stages + kStages * kStageBytes};
  const Barrier x_full{ring.barriers + ring.kBytes};
  if (threadIdx.x == 0) {
    x_full.init(1);
    ring.init(kConsumers * kWarpGroup / kWarp);
  }
  __syncthreads();

  const unsigned each = tiles / gridDim.y, longer = tiles % gridDim.y;
  const int first = blockIdx.y * each + min(blockIdx.y, longer), end = first + each + (blockIdx.y < longer);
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

// Cuts y into `parts`, of which none may be empty.
template <typename Pass>
void launch(cudaStream_t stream, const Matrix& x, const Matrix& y, int64_t parts,
            const typename Pass::Params& params) {
  check(cudaFuncSetAttribute(stream_kernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  Maps maps;
  map_matrix(&maps.x, x, kPlanes, kHeight);
  map_matrix(&maps.y, y, kPlanes, kLength);
  const dim3 grid(ceil_div(x.rows, kHeight), parts);
  stream_kernel<Pass><<<grid, kSpecialisedThreads, kSharedBytes, stream>>>(maps, ceil_div(y.rows, kLength), params);
}

// The rows' softmax. With kExpects also exp(z - top) @ b, which is a's gradient but for a factor
// in each row, so that backward need not form the logits again for it. The label's term is left
// out, to be added in float32.
template <bool kExpects>
struct Forward {
  static constexpr bool kMultiplies = kExpects, kTransposed = false, kUnbounded = false;

  struct Params {
    Problem problem;
    const float *a_unit, *b_unit;
    RowParts rows;
    float* products;
    int64_t width;
  };

  const Params& params;
  LogitMap map;
  RowSoftmax<Logits> rows;

  __device__ __forceinline__ Forward(const Params& params, Place place)
      : params(params), map(params.problem, params.a_unit, params.b_unit) {
    rows.start(params.problem, params.problem.entries(place.lane_row(Logits::kSlabs)));
  }

  __device__ __forceinline__ void prepare(Place place) {
    if (kBias) prefetch(params.problem.bias + place.left + Place::lane() * (kLength / kWarp));
  }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums& sums) {
    map.apply(tile, place, params.problem);
    rows.mask(tile, place, params.problem, params.rows.picked);
    float shrink[2];
    rows.raise(tile, shrink);
    rows.accumulate(tile, [](int, int, float& x, float power) { x = power * kHeadroom; });
    if constexpr (kExpects) {
      rows.labels.overwrite(tile, place, [](int) { return 0.f; });
      if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) {
        sums.for_each([&](int r, int, float& sum) { sum *= shrink[r]; });
      }
    }
  }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    rows.write(params.rows, place.part, place, params.problem.m);
    if constexpr (kExpects) store_sums(sums, place, params.products, params.problem.m, params.width, false);
  }
};

}  // namespace fused::contrastive::stream
