// The code that the forward and backward kernels of a depthwise filter over time have in common. Together with the
// pointwise formulas before and after the filter, the op computes:
//
//   signal = before(inputs), and zero beyond their ends
//   out[t] = after(bias + sum over k of taps[k] * signal[t - left + k], gate[t])
//
// Time is cut into segments. A thread walks along one, with the taps and the latest steps of the signal in registers.
// Both kernels are memory-bound for a few taps, and compute-bound for tens of taps.
//
// Macros: those of sequence_chunks.cuh, BLOCKS (blocks per SM), and ADDS. A long filter takes several launches, each
// with some of the taps. ADDS makes a launch add to the result, or to the inputs' gradients, that the earlier ones
// wrote. generated.cuh defines `before::Formula`, `after::Formula`, kInputs, kGated and kBackwardNeedsSums (whether the
// gradient of `after` depends on the filter's sum).
#pragma once

#include "common/formula.cuh"
#include "conv/sequence_chunks.cuh"
#include "generated.cuh"

namespace fused {

struct Filter {
  Sequences inputs[2], gate;
  const T *taps, *bias;  // [channels, kTaps], and [channels] or null
  int64_t batch, channels, left;
};

// How time is divided among threads. A step is numbered by the time of the newest signal element that it reads. From
// step `first` on, each sequence has `count` segments of `steps` steps, which is a multiple of kSteps. The grid covers
// `sequences` sequences of the batch at once; in backward, its threads then loop over the remaining ones.
struct Segments {
  int64_t first, steps, count, sequences;
};

constexpr int whole_chunks(int steps) { return ceil_div(steps, kSteps) * kSteps; }

__host__ __device__ inline int threads_of_a_segment(const Filter& filter) {
  return kChannelsLast ? filter.channels / kChannels : ceil_div(filter.channels, kWarp) * kWarp;
}

// Holds a sliding window of the signal in registers, and applies the taps to it.
struct Walk {
  const Filter& filter;
  Mover mover;
  int64_t segment;  // counted over all the sequences that the grid covers at once
  int begin, end;
  float taps[kTaps][kChannels], bias[kChannels];
  float window[kTaps - 1 + kSteps][kChannels] = {};

  __device__ __forceinline__ Walk(const Filter& filter, Segments segments) : filter(filter) {
    const int threads = threads_of_a_segment(filter);
    segment = thread_index() / threads;
    mover = {segment / segments.count, int(thread_index() - segment * threads) * kChannels, int(filter.channels)};
    begin = segments.first + (segment - mover.batch * segments.count) * segments.steps, end = begin + segments.steps;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const int64_t channel = min(mover.channel + c, mover.channels - 1);
      bias[c] = filter.bias ? float(filter.bias[channel]) : 0.f;
#pragma unroll
      for (int k = 0; k < kTaps; ++k) taps[k][c] = float(filter.taps[channel * kTaps + k]);
    }
  }

  // The time of the result that a step completes.
  __device__ __forceinline__ int result_time(int step) const { return step + int(filter.left) - (kTaps - 1); }

  __device__ __forceinline__ void load_inputs(Loaded (&to)[2], int step) const {
    to[0] = mover.load(filter.inputs[0], step);
    to[1] = kInputs == 2 ? mover.load(filter.inputs[1], step) : Loaded{};
  }

  __device__ __forceinline__ Loaded load_gate(int step) const {
    return kGated ? mover.load(filter.gate, result_time(step)) : Loaded{};
  }

  __device__ __forceinline__ void advance(int step) {
    Loaded inputs[2];
    load_inputs(inputs, step);
#pragma unroll
    for (int n = 0; n < kInputs; ++n) mover.prefetch(filter.inputs[n], step);
    if (kGated) mover.prefetch(filter.gate, result_time(step));
    Chunk signal;
    for_each_element([&](int i, int c) {
      const float x[] = {inputs[0].at[i][c], inputs[1].at[i][c]}, value = before::Formula::value(x);
      pin_in_register(signal[i][c] = within(Mover::time(step, i), filter.inputs[0].length) ? value : 0.f);
    });
    Mover::turn<true>(signal);
#pragma unroll
    for (int k = 0; k < (kTaps - 1) * kChannels; ++k)
      window[k / kChannels][k % kChannels] = window[k / kChannels + kSteps][k % kChannels];
    for_each_element([&](int i, int c) { window[kTaps - 1 + i][c] = signal[i][c]; });
  }

  // Applies the bias and the taps, and returns the sums of the elements that this thread moves (see `Mover::turn`).
  __device__ __forceinline__ void sum(Chunk& sums) const {
    for_each_element([&](int i, int c) {
      sums[i][c] = bias[c];
#pragma unroll
      for (int k = 0; k < kTaps; ++k) sums[i][c] = fmaf(taps[k][c], window[i + k][c], sums[i][c]);
    });
    Mover::turn<false>(sums);
  }
};

inline int64_t blocks_for(const Filter& filter, Segments segments) {
  return ceil_div(segments.sequences * segments.count * threads_of_a_segment(filter), kThreads);
}

}  // namespace fused
