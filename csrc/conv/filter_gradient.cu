// The gradient of a convolution's filters, as partial sums over slices of the batch's pixels.
//
// A block takes CHANNELS output channels, one input channel and up to nine taps. Its threads run
// along the pixels, keep the products' sums in registers, and add them up at the end in a fixed
// order. Bound by loads from L1 and L2.
//
// Macros: those of geometry.cuh, CHANNELS.
#include "conv/geometry.cuh"

namespace fused {

constexpr int kChannels = FUSED_CHANNELS;
constexpr int kThreads = 256;
constexpr int kTapTiles = ceil_div(kTaps, 9), kTileTaps = ceil_div(kTaps, kTapTiles);

struct Problem {
  float* partials;  // dense (slice, output channel, input channel of its group, row, column)
  Tensor4 upstream, in;
  Padding padding;
  int64_t groups, slices;
};

__global__ void __launch_bounds__(kThreads) conv_filter_gradient(Problem p, Pixels pixels) {
  const int depth = p.in.size[1] / p.groups, per_group = p.upstream.size[1] / p.groups;
  const int channel_tiles = ceil_div(per_group, kChannels);
  unsigned block = blockIdx.x;
  const auto next = [&](unsigned count) {
    const int digit = block % count;
    block /= count;
    return digit;
  };
  const int first_tap = next(kTapTiles) * kTileTaps, plane = next(depth);
  const int first_channel = next(channel_tiles) * kChannels, group = next(p.groups);
  const int channels = min(kChannels, per_group - first_channel);
  const int64_t slice = block, slice_pixels = ceil_div(pixels.count, p.slices);
  const int64_t out_channel = int64_t(group) * per_group + first_channel;
  const T* in = p.in.data + (int64_t(group) * depth + plane) * p.in.stride[1];
  const T* upstream = p.upstream.data + out_channel * p.upstream.stride[1];

  float sums[kChannels][kTileTaps] = {};
  const int64_t end = min(pixels.count, (slice + 1) * slice_pixels);
  for (int64_t pixel = slice * slice_pixels + threadIdx.x; pixel < end; pixel += kThreads) {
    const auto at = pixels[pixel];
    const int origin_y = at.y * kStrideY - p.padding.y, origin_x = at.x * kStrideX - p.padding.x;
    const T* window =
        in + at.image * p.in.stride[0] + origin_y * p.in.stride[2] + origin_x * p.in.stride[3];
    float x[kTileTaps];
#pragma unroll
    for (int t = 0; t < kTileTaps; ++t) {
      const int tap = min(first_tap + t, kTaps - 1);
      const int down = tap / kColumns * kDilationY, right = tap % kColumns * kDilationX;
      const bool inside = !kPadded || (within(origin_y + down, p.in.size[2]) &&
                                       within(origin_x + right, p.in.size[3]));
      x[t] = inside ? float(__ldg(window + down * p.in.stride[2] + right * p.in.stride[3])) : 0.f;
    }
    const T* source = upstream + at.image * p.upstream.stride[0] + at.y * p.upstream.stride[2] +
                      at.x * p.upstream.stride[3];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float g = c < channels ? float(__ldg(source + c * p.upstream.stride[1])) : 0.f;
#pragma unroll
      for (int t = 0; t < kTileTaps; ++t) sums[c][t] += g * x[t];
    }
  }

  __shared__ float by_warp[kThreads / kWarp][kChannels * kTileTaps];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
#pragma unroll
    for (int t = 0; t < kTileTaps; ++t) {
      const float sum = warp_sum(sums[c][t]);
      if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp][c * kTileTaps + t] = sum;
    }
  }
  __syncthreads();
  static_assert(kChannels * kTileTaps <= kThreads);
  const int c = threadIdx.x / kTileTaps, tap = first_tap + threadIdx.x % kTileTaps;
  if (c >= channels || tap >= kTaps) return;
  float sum = 0.f;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += by_warp[warp][threadIdx.x];
  p.partials[((slice * p.upstream.size[1] + out_channel + c) * depth + plane) * kTaps + tap] = sum;
}

FUSED_DEFINE(filter_gradient, cudaStream_t stream, Problem p) {
  const int64_t channel_tiles = ceil_div(p.upstream.size[1] / p.groups, kChannels);
  const int64_t blocks = kTapTiles * p.in.size[1] * channel_tiles * p.slices;
  conv_filter_gradient<<<blocks, kThreads, 0, stream>>>(p, Pixels(p.upstream));
}

}  // namespace fused
