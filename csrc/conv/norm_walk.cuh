// How the kernels of a batch norm traverse dense images. A thread always works on the same channels, and loads one
// vector after another. A vector holds adjacent channels with CHANNELS_LAST, and otherwise adjacent pixels.
//
// Macros: those of geometry.cuh, CHANNELS_LAST, VECTOR (elements per vector), BLOCKS (blocks per SM).
#pragma once

#include "conv/channel_sums.cuh"
#include "conv/packed.cuh"

namespace fused {

constexpr bool kChannelsLast = FUSED_CHANNELS_LAST;
constexpr int kVector = FUSED_VECTOR, kOwn = kChannelsLast ? kVector : 1;  // kOwn: channels per thread
constexpr int kThreads = 256;

// How the work is divided. A block consists of "teams" of `lanes` threads, and the threads of a team take different
// channels. `slices` blocks work on the same channels, and their teams divide the pixels among themselves.
struct Partition {
  int64_t lanes, slices;
};

// Maps the number of one of a channel's `count` vectors to its offset in memory, in elements.
struct Images {
  Divisor vectors;  // per channel of one image
  int64_t count, channels;

  explicit Images(const Tensor4& t)
      : vectors(t.size[2] * t.size[3] / (kChannelsLast ? 1 : kVector)),
        count(t.size[0] * vectors.value),
        channels(t.size[1]) {}

  __device__ __forceinline__ int64_t offset(int64_t number, int channel) const {
    if constexpr (kChannelsLast) return number * channels + channel;
    const int64_t within = vectors.divide(number);
    return ((number * channels + channel) * vectors.value + within) * kVector;
  }
};

inline int64_t blocks_for(const Tensor4& images, Partition partition) {
  return ceil_div(images.size[1], kOwn * partition.lanes) * partition.slices;
}

class Walk {
 public:
  int channel;  // This thread's first channel, or 0 if the thread is idle.

  __device__ __forceinline__ Walk(Partition partition, int channels)
      : lanes_(partition.lanes), teams_(kThreads / lanes_) {
    const int groups = gridDim.x / int(partition.slices);
    slice_ = blockIdx.x / groups, team_ = threadIdx.x / lanes_, step_ = partition.slices * teams_;
    channel = (blockIdx.x % groups * lanes_ + threadIdx.x % lanes_) * kOwn;
    is_idle_ = team_ >= teams_ || channel >= channels;
    if (is_idle_) channel = 0;
  }

  // Calls use(number, load(number)) for this thread's vectors, with kBatch loads in flight. Consecutive passes run in
  // opposite directions (kBackwards), so that each begins with the data that the previous one left in L2.
  template <int kBatch, bool kBackwards, typename Load, typename Use>
  __device__ __forceinline__ void for_each(int64_t count, Load load, Use use) const {
    const auto number = [&](int64_t i) { return kBackwards ? count - 1 - i : i; };
    int64_t i = is_idle_ ? count : int64_t(slice_) * teams_ + team_;
#pragma unroll 1
    for (; kBatch > 1 && i + (kBatch - 1) * step_ < count; i += kBatch * step_) {
      decltype(load(i)) loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) loaded[k] = load(number(i + k * step_));
#pragma unroll
      for (int k = 0; k < kBatch; ++k) use(number(i + k * step_), loaded[k]);
    }
#pragma unroll 1
    for (; i < count; i += step_) use(number(i), load(number(i)));
  }

  // Sums partial(c) over the block's teams, for each channel, and writes the block's partial sums to `sums`.
  template <typename Partial>
  __device__ __forceinline__ void write_partial_sums(const ChannelSums& sums, Partial partial) const {
    __shared__ double2 of_threads[kOwn][kThreads];
#pragma unroll
    for (int c = 0; c < kOwn; ++c) of_threads[c][threadIdx.x] = partial(c);
    for (int left = teams_; left > 1; left = (left + 1) / 2) {
      const int half = (left + 1) / 2;
      __syncthreads();
      if (team_ + half >= left) continue;
#pragma unroll
      for (int c = 0; c < kOwn; ++c) {
        const double2 other = of_threads[c][threadIdx.x + half * lanes_];
        of_threads[c][threadIdx.x].x += other.x, of_threads[c][threadIdx.x].y += other.y;
      }
    }
    if (team_ > 0 || is_idle_) return;
#pragma unroll
    for (int c = 0; c < kOwn; ++c) sums.partials[slice_ * sums.channels + channel + c] = of_threads[c][threadIdx.x];
  }

 private:
  int lanes_, teams_, slice_, team_;
  int64_t step_;
  bool is_idle_;
};

using Elements = Packed<kVector>;

__device__ __forceinline__ Elements elements_at(const T* source) {
  Elements found;
  found.load(source);
  return found;
}

}  // namespace fused
