// The wide-range format, for float32 matrices whose magnitudes are too far apart for two planes of float16.
//
// The two planes then hold the upper and the lower 16 bits of each float32, so they are loaded through shared
// memory as usual. Each warp joins the halves, splits each number into a high and a low TF32 part, and computes
// three products with mma.sync. That keeps float32's range and 22 bits of precision. The splitting is the
// bottleneck. With Format::kTf32, each number is rounded to TF32 once, and there is one product.
#pragma once

#include "tile.cuh"

namespace fused {

// Finite elements must be smaller than this in magnitude, so that clamping to it changes only infinities.
constexpr float kWideRangeLimit = 0x1p91f;

struct Tf32Parts {
  uint32_t high, low;  // the tensor cores ignore the last 13 bits

  // An infinity goes into the low part only. That part is multiplied only by the other operand's high part, so the
  // infinity never meets a low part, which could be zero or have the opposite sign.
  template <Format kFormat>
  __device__ __forceinline__ static Tf32Parts of(float x) {
    if constexpr (kFormat == Format::kTf32) return {round_to_tf32(x), 0};
    const float bounded = fminf(fmaxf(x, -kWideRangeLimit), kWideRangeLimit);
    const uint32_t high = (__float_as_uint(bounded) + 0x1000) & ~0x1fffu;
    return {high, __float_as_uint(x - __uint_as_float(high))};
  }
};

// Calls load_square for both planes, which are `plane_bytes` apart, and joins the halves. That gives eight floats,
// in pairs of adjacent elements.
template <bool kTransposed, bool kOuterFirst>
__device__ __forceinline__ void load_wide_square(float (&to)[8], uint32_t box, uint32_t plane_bytes, int outer,
                                                 int inner) {
  uint32_t upper[4], lower[4];
  load_square<kTransposed, kOuterFirst>(upper, box, outer, inner);
  load_square<kTransposed, kOuterFirst>(lower, box + plane_bytes, outer, inner);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = join_halves(upper[i], lower[i]);
    to[2 * i] = pair.x, to[2 * i + 1] = pair.y;
  }
}

// An operand in shared memory. It has one box per 64 elements of its outer dimension, `box_distance` bytes apart.
struct WideBoxes {
  uint32_t address, plane_bytes, box_distance = kBoxBytes;
};

// sums += a b^T over the k-th 16 elements of the inner dimension. `a` is 16 columns of a Fragment's slab.
template <bool kTransposeB, Order kOrder = Order::kPlain, Format kFormat = Format::kFloat32, int kSums>
__device__ __forceinline__ void add_wide_step(float (&sums)[kSums], const float* a, WideBoxes b, int k) {
  constexpr bool kSwapped = kOrder == Order::kSwapped, kSymmetric = kOrder == Order::kSymmetric;
  Tf32Parts left[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) left[i] = Tf32Parts::of<kFormat>(a[i]);
#pragma unroll
  for (int n = 0; n < kSums / 8; ++n) {
    float square[8];
    load_wide_square<kTransposeB, false>(square, b.address + n / 4 * b.box_distance, b.plane_bytes, n % 4, k);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      // Tensor cores truncate when they accumulate, so each step is summed from zero, small products first.
      float own[4] = {}, apart[4] = {};
#pragma unroll
      for (int term = kFormat == Format::kTf32 ? 2 : 0; term < 3; ++term) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          // The TF32 MMA expects lane t of a quad to hold inner indices t and t + 4. It is given two adjacent
          // elements instead, which is valid because both operands are permuted alike.
          const auto x = [&](int i) { return term == kSwapped ? left[4 * half + i].low : left[4 * half + i].high; };
          const auto y = [&](int i) {
            const Tf32Parts parts = Tf32Parts::of<kFormat>(square[4 * side + 2 * half + i]);
            return term == !kSwapped ? parts.low : parts.high;
          };
          mma_tf32_16x8(kSymmetric && term == 1 ? apart : own, {x(0), x(2), x(1), x(3)}, {y(0), y(1)});
        }
#pragma unroll
        for (int i = 0; i < 4 * (kSymmetric && term == 1); ++i) own[i] += apart[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[8 * n + 4 * side + i] += own[i];
    }
  }
}

// sums += a b^T over one box of the inner dimension, for this warp's 16 rows of `a`.
template <bool kTransposeA, bool kTransposeB, Order kOrder = Order::kPlain, Format kFormat = Format::kFloat32,
          int kSums>
__device__ __forceinline__ void add_wide_box(float (&sums)[kSums], WideBoxes a, WideBoxes b) {
#pragma unroll 1
  for (int k = 0; k < kBox / 16; ++k) {
    float square[8];
    load_wide_square<kTransposeA, true>(square, a.address, a.plane_bytes, Place::warp(), k);
    add_wide_step<kTransposeB, kOrder, kFormat>(sums, square, b, k);
  }
}

}  // namespace fused
