// How the threads of sequence_walk.cuh read and write kSteps steps of time, in either layout.
//
// A thread filters kChannels channels of its own. With channels last, it also loads and stores those.
// Otherwise the lanes of a warp move runs of neighbouring steps, and a chunk is turned in shared
// memory on its way to and from the filter.
//
// Macros: those of geometry.cuh, CHANNELS_LAST, CHANNELS, STEPS, RAGGED (the last warp of
// planar sequences lacks some channels).
#pragma once

#include "conv/packed.cuh"

namespace fused {

constexpr bool kChannelsLast = FUSED_CHANNELS_LAST;
constexpr int kChannels = FUSED_CHANNELS, kSteps = FUSED_STEPS;
constexpr int kThreads = 128;
static_assert(kChannelsLast || (kChannels == 1 && kWarp % kSteps == 0));

// [batch, channels, time]. `stride` is that of time if channels are last, and else that of the channels. The other
// is 1.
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

// Whole warps must use it, unless channels are last.
struct Mover {
  static constexpr int kRuns = kWarp / kSteps;

  int64_t batch;
  int channel, channels;  // this thread's first one, which may not exist, and their number

  // That of the i-th element that this thread moves, in a chunk that begins at `first`.
  __device__ __forceinline__ static int time(int first, int i) { return first + (kChannelsLast ? i : lane() % kSteps); }

  // What lies beyond the tensor's edges is arbitrary.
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

  // The lanes share the work of asking for a later chunk.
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

  // From the elements that this thread moves to those that it filters, or back.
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

  // From here, the elements of a chunk lie whole strides apart. Without `keep`, each would hold two registers
  // throughout.
  __device__ __forceinline__ T* origin(const Sequences& tensor, int step) const {
    T* start = tensor.data + batch * tensor.batch_stride;
    T* found = kChannelsLast ? start + channel : moved(start, tensor, first_moved_channel()) + step;
    keep(found);
    return found;
  }

  template <typename Pointer>
  __device__ __forceinline__ static Pointer moved(Pointer from, const Sequences& tensor, int strides) {
    return (Pointer)((const char*)from + int64_t(strides) * (int(tensor.stride) * int(sizeof(T))));
  }
};

}  // namespace fused
