// The tiles that the two main loops of stream.cuh share.
#pragma once

#include "common/wide_range.cuh"
#include "contrastive/problem.cuh"

namespace fused::contrastive::stream {

// In the streaming kernels, a panel is 64 columns of x or y.
constexpr int kPanels = FUSED_D / kBox;
constexpr int kHeight = 128;           // rows of x in a tile
constexpr int kLength = FUSED_LENGTH;  // rows of y in a tile
static_assert(kFormat != Format::kTf32);
static_assert(!kSplit || kPanels <= 2, "each panel of float32 needs an accumulator");

template <typename Pass>
constexpr Order kOrderOf = FUSED_SYMMETRIC ? Order::kSymmetric : Pass::kTransposed ? Order::kSwapped : Order::kPlain;

using Logits = Fragment<1, kLength>;
using Sums = Fragment<1, FUSED_D>;

// A stage of y in shared memory is indexed by [plane, panel, row].
constexpr int kPanelBytesY = kLength * kBoxRowBytes, kPlaneBytesY = kPanels * kPanelBytesY;
constexpr int kStageBytes = kPlanes * kPlaneBytesY;

// The first tile of y in a part, when `tiles` tiles are divided evenly among gridDim.y parts.
__device__ __forceinline__ int first_tile(unsigned part, unsigned tiles) {
  return part * (tiles / gridDim.y) + min(part, tiles % gridDim.y);
}

// A tile of weights (see stream.cuh), rounded to planes for the tensor cores. With kUnbounded, an infinity goes
// into the low plane only, as in operand.cuh's store_chunk.
template <bool kUnbounded>
struct Weights {
  uint32_t planes[kPlanes][kLength / 4];

  __device__ __forceinline__ explicit Weights(const Logits& tile) {
#pragma unroll
    for (int i = 0; i < kLength / 4; ++i) {
      const float first = tile.slab[0][2 * i], second = tile.slab[0][2 * i + 1];
      planes[0][i] = kSplit && kUnbounded ? pack_finite_pair(first, second) : pack_pair<Element>(first, second);
      if constexpr (kSplit) planes[1][i] = pack_remainders(first, second, planes[0][i]);
      // Keeps the rounding ahead of the point at which a Hopper warpgroup takes its turn at the tensor cores.
      asm volatile("" : "+r"(planes[0][i])::"memory");
      if constexpr (kSplit) asm volatile("" : "+r"(planes[1][i])::"memory");
    }
  }
};

// sums += weights y, for y in the format of wide_range.cuh.
__device__ __forceinline__ void add_wide_product(Sums& sums, const Logits& weights, uint32_t y) {
#pragma unroll
  for (int k = 0; k < kLength / 16; ++k) {
    add_wide_step<true>(sums.slab[0], weights.slab[0] + 8 * k, {y, kPlaneBytesY, kPanelBytesY}, k);
  }
}

}  // namespace fused::contrastive::stream
