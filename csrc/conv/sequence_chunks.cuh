// How the threads of sequence_walk.cuh read and write a "chunk" of kSteps time steps, in either layout.
//
// Each thread filters kChannels channels. With channels last, it also loads and stores ("moves") those same elements.
// With time innermost (planar), that would not coalesce. Adjacent lanes then move adjacent time steps of one channel,
// and the warp transposes ("turns") each chunk in shared memory on its way to and from the filter.
//
// Macros: those of geometry.cuh, CHANNELS_LAST, CHANNELS, STEPS, and RAGGED (the sequences are planar, and the number
// of channels is not a multiple of the warp size).
#pragma once

#include "conv/packed.cuh"

namespace fused {

constexpr bool kChannelsLast = FUSED_CHANNELS_LAST;
constexpr int kChannels = FUSED_CHANNELS, kSteps = FUSED_STEPS;
constexpr int kThreads = 128;
static_assert(kChannelsLast || (kChannels == 1 && kWarp % kSteps == 0));

// A [batch, channels, time] tensor. `stride` is the time stride with channels last, and otherwise the channel stride.
// The remaining stride is 1.
struct Sequences {
  T* data;
  int64_t batch_stride, stride, length;
};

using Chunk = float[kSteps][kChannels];

// Calls visit(i, c) for each element of a chunk.
template <typename Visit>
__device__ __forceinline__ void for_each_element(Visit visit) {
#pragma unroll
  for (int k = 0; k < kSteps * kChannels; ++k) visit(k / kChannels, k % kChannels);
}

struct Loaded {
  Packed<kChannels> at[kSteps];
};

// Loads and stores one thread's chunks. For planar sequences, all lanes of a warp must call it together.
struct Mover {
  static constexpr int kRuns = kWarp / kSteps;

  int64_t batch;
  int channel, channels;  // this thread's first channel, which may be out of range, and the total number

  // The time of the i-th element that this thread moves, in a chunk that begins at time `first`.
  __device__ __forceinline__ static int time(int first, int i) { return first + (kChannelsLast ? i : lane() % kSteps); }

  // Elements outside the tensor get arbitrary values, which the caller must mask.
  __device__ __forceinline__ Loaded load(const Sequences& from, int first) const {
    const auto inside = [&](int step) { return max(min(step, int(from.length) - 1), 0); };
    const T* corner = origin(from, inside(time(first, 0)));
    Loaded found = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (has_channel(i)) found.at[i].load(moved(corner, from, kChannelsLast ? inside(first + i) : i * kRuns));
    }
    return found;
  }

  __device__ __forceinline__ void add(const Sequences& from, int first, Chunk& to) const {
    const Loaded found = load(from, first);
    for_each_element([&](int i, int c) { to[i][c] += found.at[i][c]; });
  }

  // Prefetches the next chunk into L2. Each lane requests a different part of it.
  __device__ __forceinline__ void prefetch(const Sequences& from, int first) const {
    const int step = first + (kChannelsLast ? kSteps + lane() % kSteps : 2 * kSteps - 1);
    if (!within(step, from.length) || channel >= channels) return;
    const T* row = moved(from.data + batch * from.batch_stride, from, kChannelsLast ? step : channel);
    prefetch_into_l2(row + (kChannelsLast ? channel : step));
  }

  __device__ __forceinline__ void store(const Sequences& to, int first, const Chunk& values) const {
    T* corner = origin(to, time(first, 0));
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (within(time(first, i), to.length) && has_channel(i)) {
        store_rounded<kChannels>(moved(corner, to, kChannelsLast ? first + i : i * kRuns), values[i]);
      }
    }
  }

  // Transposes a chunk from the elements that this thread moves to those that it filters (kToFilter), or back.
  template <bool kToFilter>
  __device__ __forceinline__ static void turn(Chunk& values) {
    if constexpr (!kChannelsLast) {
      __shared__ float tiles[kThreads / kWarp][kWarp][kSteps + 1];
      const auto place = [&](bool is_filtered, int i) -> float& {
        return tiles[threadIdx.x / kWarp][is_filtered ? lane() : i * kRuns + lane() / kSteps]
                    [is_filtered ? i : lane() % kSteps];
      };
      __syncwarp();
      for_each_element([&](int i, int) { place(!kToFilter, i) = values[i][0]; });
      __syncwarp();
      for_each_element([&](int i, int) { values[i][0] = place(kToFilter, i); });
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ int first_moved_channel() const {
    return kChannelsLast ? channel : channel - lane() + lane() / kSteps;
  }
  __device__ __forceinline__ bool has_channel(int i) const {
    return !FUSED_RAGGED || first_moved_channel() < channels - i * kRuns;
  }

  // The base address of a chunk: this thread's elements lie whole strides from it. Without `pin_in_register`, the
  // address of each element would occupy two registers throughout the loop.
  __device__ __forceinline__ T* origin(const Sequences& tensor, int step) const {
    T* start = tensor.data + batch * tensor.batch_stride;
    T* found = kChannelsLast ? start + channel : moved(start, tensor, first_moved_channel()) + step;
    pin_in_register(found);
    return found;
  }

  template <typename Pointer>
  __device__ __forceinline__ static Pointer moved(Pointer from, const Sequences& tensor, int strides) {
    return (Pointer)((const char*)from + int64_t(strides) * (int(tensor.stride) * int(sizeof(T))));
  }
};

}  // namespace fused
