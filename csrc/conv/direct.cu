// A direct convolution in float32 arithmetic.
//
// A thread accumulates PIXELS pixels of CHANNELS output channels in registers. A warp's pixels are adjacent, so planar
// images are read and written in whole cache lines, and L1 serves the overlap between windows. The filters of a block's
// channels are broadcast from shared memory. With few input channels the kernel is bound by writing the result, and
// otherwise it is compute-bound.
//
// Needs the generated.cuh that stage.cuh describes. Macros: those of geometry.cuh, PIXELS, CHANNELS.
#include "conv/stage.cuh"

namespace fused {

constexpr int kPixels = FUSED_PIXELS, kChannels = FUSED_CHANNELS;
constexpr int kThreads = 128;
// Whether the filters are staged in shared memory. A single channel's filter gains nothing from that, and unstaged it
// may be of any size. kStagedDepth is the number of input channels that are staged at a time.
constexpr bool kStaged = kChannels > 1;
constexpr int kStagedDepth = kStaged ? std::max(1, 2048 / (kTaps * kChannels)) : 1 << 30;
constexpr int kUnrolledRows = kTaps <= 49 ? kRows : 1, kUnrolledColumns = std::min(kColumns, 16);

struct DirectArguments {
  Tensor4 out, in, filter;
  Affine before, after;
  Padding padding;
  int64_t groups;

  // The number of output channels in each group.
  __host__ __device__ int produced() const { return int(filter.size[0]) / int(groups); }

  __device__ float weight(int group, int to, int from, int row, int column) const {
    const int64_t output = group * produced() + to;
    const int64_t* stride = filter.stride;
    return float(filter.data[output * stride[0] + from * stride[1] + row * stride[2] + column * stride[3]]);
  }
};

// `Planar` says that neighbouring pixels of the input are neighbours in memory.
template <bool Planar>
__global__ void __launch_bounds__(kThreads)
    conv_direct(DirectArguments p, Pixels pixels, Divisor channel_tiles, Divisor groups) {
  __shared__ __align__(16) float staged[kStaged ? kStagedDepth * kTaps : 1][kChannels];
  int64_t block = blockIdx.x;
  const int first_channel = channel_tiles.divide(block) * kChannels, group = groups.divide(block);
  const int channels = min(kChannels, p.produced() - first_channel), depth = p.filter.size[1];
  const int64_t first_pixel = block * (kThreads * kPixels) + threadIdx.x;
  const int64_t out_channel = int64_t(group) * p.produced() + first_channel;
  const int64_t step_y = p.in.stride[2], step_x = Planar ? 1 : p.in.stride[3];

  const T* source[kPixels];  // the plane's top left pixel if kReflectsOrReplicates, and otherwise the window's
  int origin_y[kPixels], origin_x[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const auto at = pixels[min(first_pixel + i * kThreads, pixels.count - 1)];
    origin_y[i] = at.y * kStrideY - p.padding.y;
    origin_x[i] = at.x * kStrideX - p.padding.x;
    source[i] = p.in.data + at.image * p.in.stride[0] + int64_t(group) * depth * p.in.stride[1];
    if (!kReflectsOrReplicates) source[i] += origin_y[i] * step_y + origin_x[i] * step_x;
  }

  float sums[kChannels][kPixels] = {};
  for (int done = 0; done < depth; done += kStagedDepth) {
    const int planes = min(kStagedDepth, depth - done);
    if constexpr (kStaged) {
      if (done) __syncthreads();
      for (int i = threadIdx.x; i < planes * kTaps * kChannels; i += kThreads) {
        const int c = i % kChannels, tap = i / kChannels % kTaps, plane = i / (kChannels * kTaps);
        staged[i / kChannels][c] =
            c < channels
                ? p.weight(group, first_channel + c, done + plane, tap / kColumns, tap % kColumns)
                : 0.f;
      }
      __syncthreads();
    }
    for (int plane = 0; plane < planes; ++plane) {
      const ChannelAffine line = kHasPrologue ? p.before[int64_t(group) * depth + done + plane] : ChannelAffine{};
#pragma unroll kUnrolledRows
      for (int row = 0; row < kRows; ++row) {
#pragma unroll kUnrolledColumns
        for (int column = 0; column < kColumns; ++column) {
          float x[kPixels];
#pragma unroll
          for (int i = 0; i < kPixels; ++i) {
            const int at_y = unpadded(origin_y[i] + row * kDilationY, p.in.size[2]);
            const int at_x = unpadded(origin_x[i] + column * kDilationX, p.in.size[3]);
            const bool inside = kBorder != Border::zeros || (within(at_y, p.in.size[2]) && within(at_x, p.in.size[3]));
            const int64_t offset = kReflectsOrReplicates ? at_y * step_y + at_x * step_x
                                           : row * kDilationY * step_y + column * kDilationX * step_x;
            x[i] = inside ? prologue(float(__ldg(source[i] + offset)), line) : 0.f;
          }
#pragma unroll
          for (int c = 0; c < kChannels; ++c) {
            const float w = kStaged ? staged[kStaged * (plane * kTaps + row * kColumns + column)][c]
                                    : p.weight(group, first_channel, plane, row, column);
#pragma unroll
            for (int i = 0; i < kPixels; ++i) sums[c][i] += w * x[i];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kPixels; ++i) source[i] += p.in.stride[1];
    }
  }

#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const ChannelAffine line = p.after[out_channel + min(c, channels - 1)];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) sums[c][i] = epilogue(sums[c][i], line);
  }
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    if (first_pixel + i * kThreads >= pixels.count) break;
    const auto at = pixels[first_pixel + i * kThreads];
    T* target = p.out.data + at.image * p.out.stride[0] + out_channel * p.out.stride[1] +
                at.y * p.out.stride[2] + at.x * p.out.stride[3];
#pragma unroll
    for (int c = 0; c < kChannels; ++c, target += p.out.stride[1])
      if (c < channels) *target = T(sums[c][i]);
  }
}

FUSED_DEFINE(convolve, cudaStream_t stream, DirectArguments p) {
  const Pixels pixels(p.out);
  const int64_t channel_tiles = ceil_div(p.produced(), kChannels);
  const int64_t blocks = ceil_div(pixels.count, kThreads * kPixels) * channel_tiles * p.groups;
  const auto kernel = p.in.stride[3] == 1 ? conv_direct<true> : conv_direct<false>;
  kernel<<<blocks, kThreads, 0, stream>>>(p, pixels, Divisor(channel_tiles), Divisor(p.groups));
}

}  // namespace fused
