// The tensors and the window of a two-dimensional convolution.
//
// Macros: T (the type), ROWS and COLUMNS (the filter's size), STRIDE_Y, STRIDE_X, DILATION_Y,
// DILATION_X, PADDED (whether any tap can fall outside the image).
#pragma once

#include "common/entry.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"

namespace fused {

using T = FUSED_T;

constexpr int kRows = FUSED_ROWS, kColumns = FUSED_COLUMNS, kTaps = kRows * kColumns;
constexpr int kStrideY = FUSED_STRIDE_Y, kStrideX = FUSED_STRIDE_X;
constexpr int kDilationY = FUSED_DILATION_Y, kDilationX = FUSED_DILATION_X;
constexpr bool kPadded = FUSED_PADDED;

// Images as (image, channel, y, x), or filters as (output channel, input channel, row, column).
struct Tensor4 {
  T* data;
  int64_t size[4];
  int64_t stride[4];
};

struct Padding {
  int64_t y, x;
};

// Numbers the pixels of all images in a batch.
struct Pixels {
  Divisor width, height;
  int64_t count;

  struct Position {
    int64_t image;
    int y, x;
  };

  explicit Pixels(const Tensor4& t)
      : width(t.size[3]), height(t.size[2]), count(t.size[0] * t.size[2] * t.size[3]) {}

  __device__ __forceinline__ Position operator[](int64_t number) const {
    const int x = width.divide(number), y = height.divide(number);
    return {number, y, x};
  }
};

__device__ __forceinline__ bool within(int position, int64_t size) {
  return unsigned(position) < unsigned(size);
}

}  // namespace fused
