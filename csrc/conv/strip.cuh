// How the depthwise kernels divide up and read their images. A "strip" is a vertical band of an image, WIDTH pixels
// wide and CHANNELS channels deep. It is cut into "segments" of consecutive rows, and a thread walks down one segment.
// Adjacent threads take what is adjacent in memory: the next channels with CHANNELS_LAST, and otherwise the next strip.
// L1 serves the overlap between strips. With a dilation, the pixels and the rows of a strip lie one dilation apart, so
// the strips interleave.
//
// Macros: those of geometry.cuh, CHANNELS_LAST, WIDTH, and
//   CHANNELS  a thread's channels, which is 1 for planar images
//   LEFT      the left padding, in pixels
//   VECTOR    the pixels per load, for planar images
//   PITCH     with channels last, the number of channels, or 0 if that is only given at launch
// All tensors are dense, and aligned to 16 bytes.
#pragma once

#include "conv/packed.cuh"

namespace fused {

constexpr bool kChannelsLast = FUSED_CHANNELS_LAST;
constexpr int kChannels = FUSED_CHANNELS, kWidth = FUSED_WIDTH, kLeft = FUSED_LEFT;
constexpr int kVector = FUSED_VECTOR;
// How many rows ahead of the loads to prefetch into L2. On an H200, prefetching took a strided 3x3 layer from 290 us to
// 240 us. Distances from 2 to 8 rows did equally well, and loading further ahead into registers did not.
constexpr int kPrefetch = 4;
constexpr int kThreads = 128;  // per block
static_assert(kChannelsLast ? kVector == 1 : kChannels == 1);
static_assert(kVector == 1 || !kReflectsOrReplicates);
static_assert(kDilationY * kDilationX == 1 || (kVector == 1 && kStrideY * kStrideX == 1 && !kReflectsOrReplicates));

// These three give the number of strips across an image, the first column of a strip, and the number of pixels from
// that column to the right edge (in steps of the dilation, and not capped at kWidth).
inline int64_t strips_across(int64_t width) { return kDilationX * ceil_div(width, kDilationX * kWidth); }
__device__ __forceinline__ int strip_left(int strip) {
  return strip / kDilationX * (kDilationX * kWidth) + strip % kDilationX;
}
__device__ __forceinline__ int pixels_from(int left, int width) { return (width - left + kDilationX - 1) / kDilationX; }

inline int64_t segments_down(int64_t height, int64_t rows) { return kDilationY * ceil_div(height, kDilationY * rows); }

// Views of every kDilationY-th row of the result, starting at row `phase`, and of the source rows that those read. On
// these views the layer has no vertical dilation, and `top` is its top padding.
struct Phase {
  Tensor4 result, source;
  int top;

  __device__ __forceinline__ Phase(const Tensor4& whole_result, const Tensor4& whole_source, int whole_top, int phase,
                                   bool is_transposed)
      : result(rows_from(whole_result, phase)) {
    top = (is_transposed ? whole_top + phase : whole_top - phase + kDilationY - 1) / kDilationY;
    source = rows_from(whole_source, phase + (is_transposed ? 1 : -1) * (whole_top - top * kDilationY));
  }

  __device__ __forceinline__ static Tensor4 rows_from(Tensor4 images, int first) {
    images.data += first * images.stride[2];
    images.size[2] = (int(images.size[2]) - first + kDilationY - 1) / kDilationY, images.stride[2] *= kDilationY;
    return images;
  }
};

// A row that does not exist is read as zeros through a mask. If its registers were cleared instead,
// the compiler would move what it loads between registers, and so wait for each load at once.
__device__ __forceinline__ int mask_of(bool exists) {
  int mask = -int(exists);
  pin_in_register(mask);
  return mask;
}

// The distance in elements from one pixel to the next, or from one tap to the next in a channels-last filter.
__device__ __forceinline__ int pixel_pitch(const Tensor4& images) {
  return !kChannelsLast ? 1 : FUSED_PITCH ? FUSED_PITCH : images.size[1];
}

// Loads a strip's "span", the kSpan pixels of a row that it reads, in vectors ("pieces") of kVector pixels. The span
// starts kLead pixels before `origin`, which is a multiple of kVector. The next strip's origin is kOwn pixels further
// on.
template <int kSpan, int kLead, int kOwn>
class RowReader {
  static constexpr int kSkipped = (-kLead % kVector + kVector) % kVector;
  static constexpr int kPieces = ceil_div(kSkipped + kSpan, kVector);

 public:
  // One row of the span. It starts as zeros, and pixels outside the image are never loaded, so they stay zero.
  struct Row {
    Packed<kChannels * kVector> pieces[kPieces] = {};

    __device__ __forceinline__ float at(int pixel, int channel, int mask) const {
      return pieces[(kSkipped + pixel) / kVector].masked((kSkipped + pixel) % kVector + channel, mask);
    }
  };

  __device__ __forceinline__ RowReader(const Tensor4& tensor, int64_t image, int channel, int origin)
      : row_pitch_(tensor.stride[2]) {
    const int first = origin - kLead - kSkipped, pitch = pixel_pitch(tensor);
    source_ = tensor.data + image * tensor.stride[0] + channel * tensor.stride[1];
    if (!kReflectsOrReplicates) source_ += first * pitch;
    // `own_` is the offset of the one pixel per row that this thread prefetches. With channels last, several lanes read
    // the same sector, so one prefetch from each lane covers all the pixels of the strip.
    const int own = min(origin + (kChannelsLast ? int(threadIdx.x % kOwn) * kDilationX : 0), int(tensor.size[3]) - 1);
    own_ = (own - (kReflectsOrReplicates ? 0 : first)) * pitch;
    pin_in_register(source_), pin_in_register(own_);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      inside_[i / 32] |= int(within(first + i * kVector * kDilationX, tensor.size[3])) << i % 32;
      offset_[i] = (kReflectsOrReplicates ? unpadded(first + i, tensor.size[3]) : i * kVector * kDilationX) * pitch;
      if (kReflectsOrReplicates) pin_in_register(offset_[i]);
    }
    for (int& bits : inside_) pin_in_register(bits);
  }

  __device__ __forceinline__ bool inside(int pixel) const { return has((kSkipped + pixel) / kVector); }

  __device__ __forceinline__ void load(Row& row, int y) const {
    const T* source = source_ + int64_t(y) * row_pitch_;
    pin_in_register(source);
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      if (has(i)) row.pieces[i].load(source + offset_[i]);
  }

  __device__ __forceinline__ void prefetch(int y) const {
    prefetch_into_l2(source_ + (int64_t(y) * row_pitch_ + own_));
  }

 private:
  __device__ __forceinline__ bool has(int piece) const {
    return kReflectsOrReplicates || inside_[piece / 32] & 1u << piece % 32;
  }

  const T* source_;
  int row_pitch_, own_, offset_[kPieces], inside_[ceil_div(kPieces, 32)] = {};
};

}  // namespace fused
