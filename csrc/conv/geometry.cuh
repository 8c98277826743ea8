// The tensors and the window of a two-dimensional convolution.
//
// Macros: T (the type), ROWS and COLUMNS (the filter's size), STRIDE_Y, STRIDE_X, DILATION_Y,
// DILATION_X, BORDER (what a tap outside the image reads: a name of `Border`).
#pragma once

#include "common/entry.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"

namespace fused {

using T = FUSED_T;

constexpr int kRows = FUSED_ROWS, kColumns = FUSED_COLUMNS, kTaps = kRows * kColumns;
constexpr int kStrideY = FUSED_STRIDE_Y, kStrideX = FUSED_STRIDE_X;
constexpr int kDilationY = FUSED_DILATION_Y, kDilationX = FUSED_DILATION_X;

enum class Border { none, zeros, reflect, replicate };  // with `none`, no tap falls outside
constexpr Border kBorder = Border::FUSED_BORDER;
constexpr bool kFolded = kBorder == Border::reflect || kBorder == Border::replicate;

// Images as (image, channel, y, x), or filters as (output channel, input channel, row, column).
struct Tensor4 {
  T* data;
  int64_t size[4];
  int64_t stride[4];
};

// Above and to the left. The result's size implies the rest.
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

// The position that a padded one stands for. A folded border keeps any position inside the image.
__device__ __forceinline__ int unpadded(int position, int size) {
  if constexpr (kBorder == Border::reflect)
    position = position < size ? abs(position) : 2 * (size - 1) - position;
  return kFolded ? min(max(position, 0), size - 1) : position;
}

}  // namespace fused
