// A depthwise convolution, or (TRANSPOSED) the gradient of its input, in either layout.
//
// A thread walks down its strip (see strip.cuh). It reads each input row once, and adds its contribution to the
// accumulators of all the result rows that depend on it, which are called "open". The oldest open row is then complete,
// and is written. Accumulators and filters stay in registers, and the next row is loaded meanwhile, so there is no
// shared memory and no barrier. The kernel is memory-bound up to 5x5, and compute-bound beyond.
//
// Next to a batch norm in training (SUMS), each thread also writes partial sums for the norm. Forward sums the moments
// of the result. TRANSPOSED backpropagates through the prologue's activation, and sums that gradient as `GradientSums`.
//
// Macros: those of strip.cuh, TRANSPOSED, SUMS, and
//   RESIDENT   the whole filter stays in registers; otherwise its taps are loaded again for each row
//   SEPARABLE  the filter is given as a row, which is applied first, and a column
//   BLOCKS     blocks per SM
#include "conv/channel_sums.cuh"
#include "conv/stage.cuh"
#include "conv/strip.cuh"

namespace fused {

constexpr bool kTransposed = FUSED_TRANSPOSED, kResident = FUSED_RESIDENT;
constexpr bool kSeparable = FUSED_SEPARABLE, kSums = FUSED_SUMS;
static_assert(!kTransposed || kSums == kHasPrologue);
static_assert(kChannels == 1 || (kResident && !kSeparable));
static_assert(!kSeparable || (kResident && !kTransposed));
static_assert(!kTransposed || kWidth % kStrideX == 0);

// Each step reads kRead rows and writes kWritten rows. kOpen result rows have accumulators at any time.
constexpr int kRead = kTransposed ? 1 : kStrideY, kWritten = kTransposed ? kStrideY : 1;
constexpr int kOpen = kTransposed ? std::max(kRows, kStrideY) : ceil_div(kRows, kStrideY);

constexpr int floor_div(int a, int b) { return (a - (a % b + b) % b) / b; }
constexpr int kLead = kTransposed ? floor_div(kColumns - 1 - kLeft, kStrideX) : kLeft;
constexpr int kSpan = kTransposed ? std::max((kWidth - 1 + kLeft) / kStrideX + kLead + 1, 1)
                                  : (kWidth - 1) * kStrideX + kColumns;
using Reader = RowReader<kSpan, kLead + kTransposed * (kColumns - 1) * (kDilationX - 1),
                         kTransposed ? kWidth / kStrideX : kWidth * kStrideX>;

// The filter row that connects row `read` of this step with the open row `open`, or at least kRows if none does.
__device__ constexpr int filter_row(int read, int open) {
  return kTransposed ? open : (kOpen - 1 - open) * kStrideY + read;
}

// The pixel of the span that filter column `column` multiplies for pixel `pixel` of the strip, or -1 if there is none.
__device__ constexpr int tapped(int pixel, int column) {
  if (!kTransposed) return pixel * kStrideX + column;
  const int spread = pixel + kLeft - column;
  return spread % kStrideX ? -1 : spread / kStrideX + kLead;
}

struct DepthwiseArguments {
  Tensor4 out, in, filter;  // with channels last, a filter that is not RESIDENT must be channels-last too
  Affine before, after;
  const T* column;  // the column of a separable filter; `filter` is then its row
  // The top padding, and the number of result rows in a segment.
  int64_t top, segment_rows;
  const T* normalised;  // with TRANSPOSED and SUMS: the prologue's input, with the shape and layout of `out`
  ChannelSums sums;
};

struct Strips {
  Divisor channels, across, down;
  int64_t count;
  int multiplier;  // output channels for each input channel
  int store_width;
};

template <int kStoreWidth>
__device__ __forceinline__ void store_pixels(T* target, const float* values, int count) {
#pragma unroll
  for (int x = 0; x < kWidth; x += kStoreWidth)
    if (x < count) store_rounded<kStoreWidth>(target + x, values + x);
}

constexpr int kWidestStore = std::min<int>(kWidth & -kWidth, 16 / sizeof(T));

__device__ __forceinline__ void store_row(T* target, const float (&values)[kWidth][kChannels], int count, int pitch,
                                          int store_width) {
  if constexpr (kChannelsLast || kDilationX > 1) {
#pragma unroll
    for (int x = 0; x < kWidth; ++x)
      if (x < count) store_rounded<kChannels>(target + x * kDilationX * pitch, values[x]);
  } else {
    float pixels[kWidth];
#pragma unroll
    for (int x = 0; x < kWidth; ++x) pixels[x] = values[x][0];
    if (kVector > 1) store_pixels<kWidestStore>(target, pixels, kWidestStore < kWidth ? count : kWidth);
    else if (store_width == kWidestStore) store_pixels<kWidestStore>(target, pixels, count);
    else if (store_width > 1) store_pixels<std::min(kWidestStore, 2)>(target, pixels, count);
    else store_pixels<1>(target, pixels, count);
  }
}

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS) conv_depthwise(DepthwiseArguments p, Strips strips) {
  int64_t image = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (image >= strips.count) return;
  int channel = kChannelsLast ? strips.channels.divide(image) * kChannels : 0;
  const int strip = strips.across.divide(image), left = strip_left(strip);
  const int segment = strips.down.divide(image), first_row = segment / kDilationY * p.segment_rows;
  if (!kChannelsLast) channel = strips.channels.divide(image);
  const Phase phase(p.out, p.in, p.top, segment % kDilationY, kTransposed);
  const int end_row = min(first_row + p.segment_rows, phase.result.size[2]);
  const int top = phase.top, height = phase.source.size[2];
  const int source_channel = kChannelsLast ? channel : channel / strips.multiplier;

  const int above = kReflectsOrReplicates ? 0 : min(top / kStrideY, kOpen - 1);  // steps that would only read zeros
  const int first_step =
      kTransposed ? max(first_row + top - kOpen + kStrideY, 0) / kStrideY : max(first_row, above);
  const int last_step = kTransposed ? (end_row - 1 + top) / kStrideY : end_row + kOpen - 2;
  const int reach = kTransposed ? last_step + 1 : (end_row - 1) * kStrideY - top + kRows;
  const int limit = kReflectsOrReplicates ? reach : max(min(reach, height), 0);
  const auto row_of = [&](int step, int read) { return (kTransposed ? step : step * kStrideY - top) + read; };
  const auto exists = [&](int y) { return kReflectsOrReplicates ? y < limit : within(y, limit); };

  const Reader reader(phase.source, image, source_channel, kTransposed ? left / kStrideX : left * kStrideX);
  const int end_of_prefetch = max(min(limit, height), 0);
  const auto prefetch = [&](int y) {
    if (within(y, end_of_prefetch)) reader.prefetch(y);
  };
  Reader::Row next[kRead];
  const auto fetch = [&](int step) {
#pragma unroll
    for (int read = 0; read < kRead; ++read) {
      if (exists(row_of(step, read))) reader.load(next[read], unpadded(row_of(step, read), height));
      prefetch(row_of(step, read) + kPrefetch);
    }
  };
  fetch(first_step);
  for (int y = kRead; y < kPrefetch; ++y) prefetch(row_of(first_step, y));

  const T* filter = p.filter.data + channel * p.filter.stride[0];
  float taps[kSeparable ? kColumns + kRows : kTaps][kChannels];
  // Loads the number-th vector of kChannels consecutive weights. A filter's taps are consecutive in memory, so with
  // several channels this vector is not one tap of each channel, and the index arithmetic below sorts it out.
  const auto load_taps = [&](const T* first, int number, int first_tap = 0) {
    Packed<kChannels> packed;
    packed.load(first + number * (kResident ? kChannels : pixel_pitch(p.out)));
#pragma unroll
    for (int c = 0, at = number * kChannels; c < kChannels; ++c, ++at) {
      pin_in_register(taps[first_tap + at % kTaps][at / kTaps] = packed[c]);
    }
  };
  if constexpr (kResident) {
#pragma unroll
    for (int i = 0; i < (kSeparable ? kColumns : kTaps); ++i) load_taps(filter, i);
  }
  if constexpr (kSeparable) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) load_taps(p.column + channel * kRows, i, kColumns);
  }
  ChannelAffine before[kChannels], after[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    before[c] = kHasPrologue ? p.before[source_channel + c] : ChannelAffine{};
    after[c] = kTransposed ? ChannelAffine{} : p.after[channel + c];
  }

  const int pitch = pixel_pitch(p.out), row_pitch = phase.result.stride[2], pixels = pixels_from(left, p.out.size[3]);
  T* target = phase.result.data + image * p.out.stride[0] + channel * p.out.stride[1] + left * pitch;
  pin_in_register(target);
  float sums[kOpen][kWidth][kChannels] = {};
  // Drops the accumulators of the rows that were written, moves the others up, and clears those of the new rows.
  const auto age = [&] {
#pragma unroll
    for (int j = 0; j < kOpen * kWidth * kChannels; ++j) {
      const int open = j / (kWidth * kChannels), pixel = j / kChannels % kWidth, c = j % kChannels;
      sums[open][pixel][c] = open + kWritten < kOpen ? sums[(open + kWritten) % kOpen][pixel][c] : 0.f;
    }
  };
  const auto add_row = [&](float(&to)[kWidth][kChannels], const float(&x)[kSpan][kChannels], int row) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int tap = row * kColumns + column;
      if constexpr (!kResident) load_taps(filter, tap);
#pragma unroll
      for (int k = 0; k < kWidth * kChannels; ++k) {
        const int pixel = k / kChannels, c = k % kChannels, from = tapped(pixel, column);
        if (from >= 0) to[pixel][c] += taps[tap][c] * x[from][c];
      }
    }
  };
  const auto written_row = [&](int step, int open) {
    return kTransposed ? step * kStrideY - top + open : step - (kOpen - 1);
  };
  Moments moments[kChannels];
  GradientSums gradient_sums[kChannels];
  Packed<kChannels> normalised[kWritten][kWidth] = {};
  const auto load_normalised = [&](int step) {
#pragma unroll
    for (int open = 0; open < kWritten; ++open) {
      const int y = written_row(step, open);
      const T* source = p.normalised + (target - p.out.data) + int64_t(y) * row_pitch;
      if (y + kPrefetch >= first_row && y + kPrefetch < end_row && threadIdx.x % kWidth < pixels) {
        prefetch_into_l2(source + kPrefetch * row_pitch + threadIdx.x % kWidth * kDilationX * pitch);
      }
#pragma unroll
      for (int x = 0; x < kWidth; ++x) {
        if (y >= first_row && y < end_row && x < pixels) normalised[open][x].load(source + x * kDilationX * pitch);
      }
    }
  };
  const auto write = [&](int step) {
#pragma unroll
    for (int open = 0; open < kWritten; ++open) {
      const int y = written_row(step, open);
      if (y < first_row || y >= end_row) continue;
      float values[kWidth][kChannels];
#pragma unroll
      for (int k = 0; k < kWidth * kChannels; ++k) {
        const int pixel = k / kChannels, c = k % kChannels;
        float& value = values[pixel][c] = kTransposed ? sums[open][pixel][c] : epilogue(sums[open][pixel][c], after[c]);
        if constexpr (kSums && kTransposed) {
          const float input = normalised[open][pixel][c];
          value = prologue_gradient(input, before[c], value);
          if (pixel < pixels) gradient_sums[c].add(value, input + before[c].before);
        } else if constexpr (kSums) {
          const float twice[] = {value, value}, stored = rounded_pair(twice)[0];  // faster than a single conversion
          if (pixel == 0 && y == first_row) moments[c].pivot = stored;
          if (pixel < pixels) moments[c].add(stored);
        }
      }
      store_row(target + int64_t(y) * row_pitch, values, pixels, pitch, strips.store_width);
    }
  };

  float x[kRead][kSpan][kChannels];
  const auto unpack_and_fetch = [&](int step) {
    int masks[kRead];
#pragma unroll
    for (int read = 0; read < kRead; ++read) masks[read] = mask_of(exists(row_of(step, read)));
#pragma unroll
    for (int j = 0; j < kRead * kSpan * kChannels; ++j) {
      const int read = j / (kSpan * kChannels), pixel = j / kChannels % kSpan, c = j % kChannels;
      if constexpr (kHasPrologue && !kTransposed) {
        const float value = prologue(next[read].at(pixel, c, -1), before[c]);
        x[read][pixel][c] = masks[read] && reader.inside(pixel) ? value : 0.f;
      } else {
        x[read][pixel][c] = next[read].at(pixel, c, masks[read]);
      }
      pin_in_register(x[read][pixel][c]);
    }
    fetch(step + 1);
  };

  // The loads must come last in the loop's body. Anywhere else, the compiler delays them until after the multiply-adds.
  int step = first_step;
  unpack_and_fetch(step);
#pragma unroll 1
  for (; row_of(step, 0) < limit; ++step) {
    if (kTransposed && kSums) load_normalised(step);
    age();  // free: each accumulator's first multiply-add writes straight to the register that it moves to
    if constexpr (!kResident) {  // Add a zero that the compiler cannot see, or it hoists the tap loads and spills.
      int zero = step;
      pin_in_register(zero);
      filter += min(zero, 0);
    }
#pragma unroll
    for (int read = 0; read < kRead; ++read) {
      float filtered[kWidth][kChannels] = {};
      if constexpr (kSeparable) add_row(filtered, x[read], 0);
#pragma unroll
      for (int open = 0; open < kOpen; ++open) {
        const int row = filter_row(read, open);
        if (row >= kRows) continue;
        if constexpr (kSeparable) {
#pragma unroll
          for (int k = 0; k < kWidth * kChannels; ++k) {
            const int pixel = k / kChannels, c = k % kChannels;
            sums[open][pixel][c] += taps[kColumns + row][c] * filtered[pixel][c];
          }
        } else {
          add_row(sums[open], x[read], row);
        }
      }
    }
    write(step);
    unpack_and_fetch(step + 1);
  }
#pragma unroll 1
  for (; step <= last_step; ++step) {  // the input rows have run out: write the rows that are still open
    if (kTransposed && kSums) load_normalised(step);
    age();
    write(step);
  }
  if constexpr (kSums) {
    const int64_t part = (image * strips.down.value + segment) * strips.across.value + strip;
    const int count = max(end_row - first_row, 0) * min(pixels, kWidth);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      p.sums.partials[part * p.sums.channels + channel + c] =
          kTransposed ? gradient_sums[c].widened() : moments[c].around_zero(count);
    }
  }
}

FUSED_DEFINE(convolve, cudaStream_t stream, DepthwiseArguments p) {
  const int64_t channels = p.out.size[1] / kChannels, width = p.out.size[3];
  const int64_t across = strips_across(width), down = segments_down(p.out.size[2], p.segment_rows);
  const Strips strips{Divisor(channels), Divisor(across), Divisor(down), p.out.size[0] * channels * across * down,
                      int(p.out.size[1] / p.in.size[1]), int(std::min<int64_t>(width & -width, kWidestStore))};
  conv_depthwise<<<ceil_div(strips.count, kThreads), kThreads, 0, stream>>>(p, strips);
  if (kSums) add_partials(stream, p.sums);
}

}  // namespace fused
