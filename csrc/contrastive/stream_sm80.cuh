// The portable main loop of stream.cuh: cp.async into three stages, and mma.sync.
//
// x stays in registers. The two warpgroups reach the block's barrier at points half a tile apart, so that one's
// exponentials overlap the other's MMAs. Every warp reads all of y's tile, so with one plane the loop is bound by
// shared-memory bandwidth. It fits in the 99 KB of shared memory of sm_86 and sm_89.
#pragma once

#include "common/mma.cuh"
#include "contrastive/stream_tiles.cuh"

namespace fused::contrastive::stream {

constexpr int kStages = 3, kSharedBytes = kStages * kStageBytes;
static_assert(kSharedBytes <= 99 * 1024);

// Loads this thread's i-th 32-bit word of the warp's rows of x. The words are ordered as in consecutive Panels.
__device__ __forceinline__ uint32_t word_of(const Matrix& x, Place place, int plane, int i) {
  const int row = place.row(i % 2), column = i / 2 * 8 + Place::lane() % 4 * 2;
  if (row >= x.rows || column >= x.columns) return 0;
  const uint16_t* pair = static_cast<const uint16_t*>(x.data) + plane * x.plane_stride + row * x.stride + column;
  return column + 1 < x.columns ? *reinterpret_cast<const uint32_t*>(pair) : *pair;
}

// logits += x y^T, for operands in the format of wide_range.cuh.
template <Order kOrder>
__device__ __forceinline__ void add_wide_logits(Logits& logits, const Matrix& x, Place place, uint32_t y) {
#pragma unroll 1
  for (int k = 0; k < FUSED_D / 16; ++k) {
    float square[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = join_halves(word_of(x, place, 0, 4 * k + i), word_of(x, place, 1, 4 * k + i));
      square[2 * i] = pair.x, square[2 * i + 1] = pair.y;
    }
    add_wide_step<false, kOrder>(logits.slab[0], square, {y + k / 4 * kPanelBytesY, kPlaneBytesY}, k % 4);
  }
}

// Multiplies `a` by each box of y. With one plane, the result is accumulated in the slab `sums`. With two, add(i,
// term) is called for element i of the slab. With kOverRows, the inner dimension is y's rows.
template <bool kOverRows, Order kOrder, int kWords, typename Add>
__device__ __forceinline__ void multiply(float* sums, const uint32_t (&a)[kPlanes][kWords], uint32_t y, Add add) {
#pragma unroll
  for (int inner = 0; inner < kWords / 16; ++inner) {
#pragma unroll
    for (int outer = 0; outer < (kOverRows ? kPanels : kLength / kBox); ++outer) {
      const uint32_t box = y + (kOverRows ? outer : inner) * kPanelBytesY + (kOverRows ? inner : outer) * kBoxBytes;
      if constexpr (kSplit) {
        sm80::multiply_planes<kOverRows, kOrder>(a[0] + 16 * inner, a[1] + 16 * inner, box, kPlaneBytesY,
                                                 [&](int i, float element) { add(32 * outer + i, element); });
      } else {
        sm80::add_box<Element, kOverRows>(sums + 32 * outer, a[0] + 16 * inner, box);
      }
    }
  }
}

template <typename Pass>
__global__ __launch_bounds__(sm80::kBlockThreads) void stream_kernel(
    const __grid_constant__ Matrix x, const __grid_constant__ Matrix y, int tiles,
    const __grid_constant__ typename Pass::Params params, const int* only_if) {
  if (only_if && !*only_if) return;
  extern __shared__ __align__(128) char stage_memory[];
  const int first = first_tile(blockIdx.y, tiles), end = first_tile(blockIdx.y + 1, tiles);
  const int group = threadIdx.x / kWarpGroup;
  const auto stage = [&](unsigned tile) { return shared_address(stage_memory) + tile % kStages * kStageBytes; };
  const auto load = [&](int tile) {
#pragma unroll
    for (int i = 0; i < kPlanes * kPanels; ++i) {
#pragma unroll
      for (int row = 0; row < kLength; row += kBox) {
        sm80::copy_box(stage(tile) + i * kPanelBytesY + row * kBoxRowBytes, y, i / kPanels, tile * kLength + row,
                       i % kPanels * kBox);
      }
    }
    copy_commit();
  };
  // Waits until `tile` has arrived and no warp still reads the stage that the next tile needs, and then starts
  // loading the next tile.
  const auto wait_for = [&](int tile) {
    copy_wait<0>();
    barrier_sync(1, sm80::kBlockThreads);
    if (tile + 1 < end) load(tile + 1);
  };
  load(first);
  Place place{int(blockIdx.x) * kHeight + group * kBox, 0, int(blockIdx.y)};
  uint32_t own[kPlanes][FUSED_D / 4];
#pragma unroll
  for (int i = 0; i < kPlanes * FUSED_D / 4; ++i)
    own[i % kPlanes][i / kPlanes] = word_of(x, place, i % kPlanes, i / kPlanes);
  Pass pass(params, place);
  const bool wide_range = kSplit && is_set(params.problem.wide_range);
  Sums sums{};
  wait_for(first);
#pragma unroll 1
  for (int tile = first; tile < end; ++tile) {
    place.left = tile * kLength;
    pass.prepare(place);
    Logits logits{};
    if (wide_range) {
      add_wide_logits<kOrderOf<Pass>>(logits, x, place, stage(tile));
    } else {
      multiply<false, kOrderOf<Pass>>(logits.slab[0], own, stage(tile),
                                      [&](int i, float term) { logits.slab[0][i] += term; });
    }
    if (group == 1) wait_for(tile + 1);
    pass.transform(logits, place, sums);
    if constexpr (Pass::kMultiplies) {
      if (wide_range) {
        add_wide_product(sums, logits, stage(tile));
      } else {
        multiply<true, Order::kPlain>(
            sums.slab[0], Weights<Pass::kUnbounded>(logits).planes, stage(tile), [&](int i, float term) {
              if constexpr (Pass::kUnbounded)
                sums.slab[0][i] = fmaf(term, pass.dequant_scale(i / 2 % 2), sums.slab[0][i]);
              else
                sums.slab[0][i] += term;
            });
      }
    }
    if (group == 0) wait_for(tile + 1);
  }
  place.left = 0;
  pass.finish(sums, place);
}

template <typename Pass>
void launch(cudaStream_t stream, const Matrix& x, const Matrix& y, int64_t parts,
            const typename Pass::Params& params, const int* only_if = nullptr) {
  check(cudaFuncSetAttribute(stream_kernel<Pass>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const dim3 grid(ceil_div(x.rows, kHeight), parts);
  stream_kernel<Pass><<<grid, sm80::kBlockThreads, kSharedBytes, stream>>>(
      x, y, ceil_div(y.rows, kLength), params, only_if);
}

}  // namespace fused::contrastive::stream
