// The gradients of a depthwise convolution's filters and bias, in either layout.
//
// A thread walks down its strips (see strip.cuh). It holds the latest rows of the upstream gradient in registers, and
// multiplies each input row with all of them. It has one accumulator for each tap in a "band" of BAND filter rows; the
// bands of a larger filter go to different blocks. The strips are likewise divided among `slices` blocks. A block adds
// up the sums of its threads, and a second kernel those of the slices, both in a fixed order. Like depthwise.cu, it is
// memory-bound for small filters and compute-bound for large ones.
//
// Macros: those of strip.cuh, BAND, and
//   LANES   the number of adjacent threads (a "team") that take different channels of the same strip
//   RAGGED  whether the last strip of a row is narrower than WIDTH
//   BLOCKS  blocks per SM
#include "conv/stage.cuh"
#include "conv/strip.cuh"

namespace fused {

constexpr int kBand = FUSED_BAND, kBands = ceil_div(kRows, kBand), kLanes = FUSED_LANES;
constexpr int kTeams = kThreads / kLanes;
constexpr int kOpen = ceil_div(kBand, kStrideY), kSpan = (kWidth - 1) * kStrideX + kColumns;
constexpr int kSums = kBand * kColumns + 1;  // the last one is the bias's
static_assert(!kReflectsOrReplicates && kWarp % kLanes == 0);

using InputReader = RowReader<kSpan, kLeft, kWidth * kStrideX>;
using UpstreamReader = RowReader<kWidth, 0, kWidth>;
using Sums = float[kSums][kChannels];

struct FilterGradientArguments {
  Tensor4 filter, upstream, in;  // `filter`, `bias` and `partials` are outputs
  Affine before;
  T* bias;
  float* partials;  // dense (slice, tap or bias, channel)
  int64_t top, segment_rows, slices;
};

struct Strips {
  Divisor across, down;
  int64_t count;
  int channel_groups;
};

__device__ __forceinline__ void add_segment(Sums& sums, const FilterGradientArguments& p, int64_t image, int channel,
                                            int left, int segment, int band, const ChannelAffine (&before)[kChannels]) {
  const Phase phase(p.upstream, p.in, p.top, segment % kDilationY, false);
  const int top = phase.top - band * kBand;
  int first_row = segment / kDilationY * p.segment_rows;
  int rows = min(p.segment_rows, phase.result.size[2] - first_row), pixels = pixels_from(left, p.upstream.size[3]);
  if (kDilationY * kDilationX > 1 && min(rows, pixels) <= 0) return;
  pin_in_register(rows), pin_in_register(pixels), pin_in_register(first_row);
  const int origin = first_row * kStrideY - top;
  int limit = max(min(origin + (rows - 1) * kStrideY + kBand, int(phase.source.size[2])), 0);
  pin_in_register(limit);
  const InputReader input(phase.source, image, channel, left * kStrideX);
  const UpstreamReader upstream(phase.result, image, channel, left);
  InputReader::Row next_input[kStrideY];
  UpstreamReader::Row next_upstream;
  const auto prefetch = [&](int step) {
    if (step < rows) upstream.prefetch(first_row + step);
#pragma unroll
    for (int read = 0; read < kStrideY; ++read)
      if (const int y = origin + step * kStrideY + read; within(y, limit)) input.prefetch(y);
  };
  const auto fetch = [&](int step) {
    if (step < rows) upstream.load(next_upstream, first_row + step);
#pragma unroll
    for (int read = 0; read < kStrideY; ++read) {
      const int y = origin + step * kStrideY + read;
      if (within(y, limit)) input.load(next_input[read], y);
    }
    prefetch(step + kPrefetch);
  };
  fetch(0);
  for (int step = 1; step < kPrefetch; ++step) prefetch(step);

  float recent[kOpen][kWidth][kChannels] = {};  // the upstream gradient, by age
#pragma unroll 1  // unrolling avoids the register moves below, but was no faster
  for (int step = 0; step < rows + kOpen - 1; ++step) {
    float x[kStrideY][kSpan][kChannels];
    const int has_upstream = mask_of(step < rows);
    int has_input[kStrideY];
#pragma unroll
    for (int read = 0; read < kStrideY; ++read)
      has_input[read] = mask_of(within(origin + step * kStrideY + read, limit));
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int pixel = 0; pixel < kWidth; ++pixel) {
#pragma unroll
        for (int age = kOpen - 1; age > 0; --age) recent[age][pixel][c] = recent[age - 1][pixel][c];
        pin_in_register(recent[0][pixel][c] = next_upstream.at(pixel, c, has_upstream));
        sums[kSums - 1][c] += recent[0][pixel][c];
      }
#pragma unroll
      for (int j = 0; j < kStrideY * kSpan; ++j) {
        const int read = j / kSpan, pixel = j % kSpan;
        const float value = prologue(next_input[read].at(pixel, c, kHasPrologue ? -1 : has_input[read]), before[c]);
        pin_in_register(x[read][pixel][c] = !kHasPrologue || input.inside(pixel) ? value : 0.f);
      }
    }
    fetch(step + 1);

    // Skip the rows and pixels beyond the segment rather than multiply by zero: zero times an infinite input is NaN.
#pragma unroll
    for (int row = 0; row < kBand; ++row) {
      const int age = row / kStrideY, read = row % kStrideY;
      if (!within(step - age, rows) || !has_input[read]) continue;
#pragma unroll
      for (int pixel = 0; pixel < kWidth; ++pixel) {
        if (FUSED_RAGGED && pixel > 0 && pixel >= pixels) continue;
#pragma unroll
        for (int j = 0; j < kColumns * kChannels; ++j) {
          const int column = j / kChannels, c = j % kChannels;
          sums[row * kColumns + column][c] += recent[age][pixel][c] * x[read][pixel * kStrideX + column][c];
        }
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_depthwise_gradient(FilterGradientArguments p, Strips strips) {
  const int band = blockIdx.x % kBands, group = blockIdx.x / kBands % strips.channel_groups;
  const int64_t slice = blockIdx.x / kBands / strips.channel_groups;
  const int channels = p.in.size[1], first_channel = group * kLanes * kChannels;
  const int own = threadIdx.x % kLanes * kChannels;

  Sums sums = {};
  if (first_channel + own < channels) {
    ChannelAffine before[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) before[c] = kHasPrologue ? p.before[first_channel + own + c] : ChannelAffine{};
    for (int64_t strip = slice * kTeams + threadIdx.x / kLanes; strip < strips.count; strip += p.slices * kTeams) {
      int64_t image = strip;
      const int left = strip_left(strips.across.divide(image)), segment = strips.down.divide(image);
      add_segment(sums, p, image, first_channel + own, left, segment, band, before);
    }
  }

#pragma unroll
  for (int i = 0; i < kSums * kChannels; ++i) {
    float& sum = sums[i / kChannels][i % kChannels];
    sum = across_lanes(sum, kLanes, kWarp, std::plus<>());
  }
  __shared__ float totals[kSums][kLanes * kChannels];
#pragma unroll 1
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (threadIdx.x / kWarp == warp && threadIdx.x % kWarp < kLanes) {
#pragma unroll
      for (int i = 0; i < kSums * kChannels; ++i) {
        float& total = totals[i / kChannels][own + i % kChannels];
        total = (warp ? total : 0.f) + sums[i / kChannels][i % kChannels];
      }
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < kSums * kLanes * kChannels; i += kThreads) {
    const int sum = i / (kLanes * kChannels), c = i % (kLanes * kChannels);
    const bool is_bias = sum == kSums - 1;
    const int tap = is_bias ? kTaps : band * kBand * kColumns + sum;
    if (first_channel + c < channels && (is_bias ? band == 0 : tap < kTaps))
      p.partials[(slice * (kTaps + 1) + tap) * channels + first_channel + c] = totals[sum][c];
  }
}

constexpr int kAdders = 16;  // threads that together add up the slices of one gradient element

__global__ void __launch_bounds__(kAdders* kWarp) conv_depthwise_total(FilterGradientArguments p) {
  __shared__ float parts[kAdders][kWarp];
  const int lane = threadIdx.x % kWarp, adder = threadIdx.x / kWarp;
  const int64_t channels = p.in.size[1], count = (kTaps + 1) * channels;
  const int64_t element = int64_t(blockIdx.x) * kWarp + lane;
  float sum = 0.f;
  if (element < count) {
#pragma unroll 4
    for (int64_t slice = adder; slice < p.slices; slice += kAdders) sum += p.partials[slice * count + element];
  }
  parts[adder][lane] = sum;
  __syncthreads();
  if (adder > 0 || element >= count) return;
  for (int other = 1; other < kAdders; ++other) sum += parts[other][lane];
  const int tap = element / channels, channel = element % channels;
  const int64_t* stride = p.filter.stride;
  if (tap == kTaps) p.bias[channel] = T(sum);
  else p.filter.data[channel * stride[0] + tap / kColumns * stride[2] + tap % kColumns * stride[3]] = T(sum);
}

FUSED_DEFINE(filter_gradient, cudaStream_t stream, FilterGradientArguments p) {
  const int64_t across = strips_across(p.upstream.size[3]), down = segments_down(p.upstream.size[2], p.segment_rows);
  const Strips strips{Divisor(across), Divisor(down), p.in.size[0] * across * down,
                      int(ceil_div(p.in.size[1], kLanes * kChannels))};
  conv_depthwise_gradient<<<kBands * strips.channel_groups * p.slices, kThreads, 0, stream>>>(p, strips);
  conv_depthwise_total<<<ceil_div((kTaps + 1) * p.in.size[1], kWarp), kAdders * kWarp, 0, stream>>>(p);
}

}  // namespace fused
