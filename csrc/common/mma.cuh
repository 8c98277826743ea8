// Loads and multiplies boxes (tile.cuh) on any GPU from sm_80 on, with cp.async, ldmatrix and mma.sync.
#pragma once

#include "tile.cuh"

namespace fused::sm80 {

constexpr int kBlockThreads = 2 * kWarpGroup;

// Starts copying the box whose first element is at (top, left) into shared memory. All threads of the block must
// call it. Elements outside the matrix become zero.
__device__ __forceinline__ void copy_box(uint32_t box, const Matrix& matrix, int plane, int top, int left) {
  constexpr int kRowsAtOnce = kBlockThreads / 8;
  const int chunk = threadIdx.x % 8, within = threadIdx.x / 8, column = left + chunk * 8;
  const int row_bytes = 2 * max(0, min(8, int(matrix.columns) - column));
  const uint16_t* data = static_cast<const uint16_t*>(matrix.data);
  const uint16_t* own = data + plane * matrix.plane_stride + (top + within) * matrix.stride + column;
#pragma unroll
  for (int first = 0; first < kBox; first += kRowsAtOnce) {
    const int bytes = top + within + first < int(matrix.rows) ? row_bytes : 0;
    copy_async(box + swizzled(within, chunk) + first * kBoxRowBytes, bytes ? own + first * matrix.stride : data, bytes);
  }
}

// sums += a b^T over one box of b. `a` is a Panel, and `sums` are 64 columns of a Fragment's slab.
template <typename T, bool kTransposeB>
__device__ __forceinline__ void add_box(float* sums, const uint32_t* a, uint32_t box) {
#pragma unroll
  for (int k = 0; k < kBox / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kBox / 16; ++n) {
      uint32_t b[4];
      load_square<kTransposeB, false>(b, box, n, k);
      mma_16x8<T>(sums + 8 * n, a + 4 * k, b), mma_16x8<T>(sums + 8 * n + 4, a + 4 * k, b + 2);
    }
  }
}

// Like add_box, for operands in two planes, but it passes each element of the product to take(i, term). Tensor
// cores truncate when they accumulate, so each box is summed from zero, and the small products (low x high) are
// summed separately from the large one (high x high).
template <bool kTransposeB, Order kOrder = Order::kPlain, typename Take>
__device__ __forceinline__ void multiply_planes(const uint32_t* a, const uint32_t* a_low, uint32_t box,
                                                uint32_t plane_bytes, Take take) {
  constexpr bool kSwapped = kOrder == Order::kSwapped, kSymmetric = kOrder == Order::kSymmetric;
  constexpr int kSquares = 2;  // 16 x 16 squares of b at a time, so that eight accumulations are in flight
#pragma unroll
  for (int first = 0; first < kBox / 16; first += kSquares) {
    float large[8 * kSquares] = {}, small[8 * kSquares] = {}, apart[8 * kSquares] = {};
#pragma unroll
    for (int k = 0; k < kBox / 16; ++k) {
      uint32_t b[2][kSquares][4];
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i) {
        load_square<kTransposeB, false>(b[i % 2][i / 2], box + i % 2 * plane_bytes, first + i / 2, k);
      }
#pragma unroll
      for (int term = 0; term < 3; ++term) {
        const bool a_is_low = term == 2 * kSwapped, b_is_low = term == 2 * !kSwapped;
        float* sums = term == 1 ? large : kSymmetric && term == 2 ? apart : small;
#pragma unroll
        for (int i = 0; i < 2 * kSquares; ++i) {
          mma_16x8<float16>(sums + 4 * i, (a_is_low ? a_low : a) + 4 * k, b[b_is_low][i / 2] + i % 2 * 2);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kSquares; ++i)
      take(8 * first + i, large[i] + (kSymmetric ? small[i] + apart[i] : small[i]));
  }
}

}  // namespace fused::sm80
