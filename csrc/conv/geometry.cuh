// The tensors and the window (filter size, stride, dilation and padding) of a two-dimensional convolution.
//
// Throughout this folder, a "tap" is one position of the filter, a "plane" is one channel of one image, and "planar"
// means the NCHW layout, as opposed to channels-last.
//
// Macros: T (the element type), ROWS and COLUMNS (the filter's size), STRIDE_Y, STRIDE_X, DILATION_Y, DILATION_X, and
// BORDER (the padding mode, as the name of a `Border`).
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
// A "folded" border maps each padded position to a pixel of the image, so every tap reads real data.
constexpr bool kReflectsOrReplicates = kBorder == Border::reflect || kBorder == Border::replicate;

// Images as (image, channel, y, x), or filters as (output channel, input channel, row, column).
struct Tensor4 {
  T* data;
  int64_t size[4];
  int64_t stride[4];
};

// The padding above and to the left, in pixels. The padding on the other two sides follows from the result's size.
struct Padding {
  int64_t y, x;
};

// Maps a flat index over all pixels of a batch to its image, row and column.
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

// Maps a position in the padding to the pixel that it reflects or replicates, which always lies inside the image. With
// any other border, the position is returned unchanged.
__device__ __forceinline__ int unpadded(int position, int size) {
  if constexpr (kBorder == Border::reflect)
    position = position < size ? abs(position) : 2 * (size - 1) - position;
  return kReflectsOrReplicates ? min(max(position, 0), size - 1) : position;
}

}  // namespace fused
