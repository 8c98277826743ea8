// A depthwise filter over time, with the pointwise work on both its sides, forward and backward:
//
//   signal = before(inputs), and zero beyond their ends
//   out[t] = after(bias + sum over k of taps[k] * signal[t - left + k], gate[t])
//
// A thread walks along a segment of time, with the taps and the last steps of the signal in registers.
// Backward computes the sums again, so nothing is stored for it, and all gradients take one pass.
// Bound by memory for a few taps, and by multiply-adds for tens of them.
//
// Macros: those of sequence_chunks.cuh, FORWARD_BLOCKS and BACKWARD_BLOCKS (per SM). generated.cuh
// defines `before::Formula` and `after::Formula`, kInputs, kGated and kBackwardNeedsSums.
#include "common/formula.cuh"
#include "conv/sequence_chunks.cuh"
#include "generated.cuh"

namespace fused {

struct Filter {
  Sequences inputs[2], gate;
  const T *taps, *bias;  // [channels, kTaps], and [channels] or null
  int64_t batch, channels, left;
};

// A step goes by the newest element of the signal that it reads. Each segment has `steps`, a multiple of kSteps.
struct Segments {
  int64_t first, steps, count;
};

struct Gradients {
  Sequences inputs[2], gate;
  float* partials;  // [batch, segments, the taps and then the bias, channels]
};

constexpr int whole_chunks(int steps) { return ceil_div(steps, kSteps) * kSteps; }

__host__ __device__ inline int threads_of_a_segment(const Filter& filter) {
  return kChannelsLast ? filter.channels / kChannels : ceil_div(filter.channels, kWarp) * kWarp;
}

// What both passes do: they keep a window on the signal, and apply the taps to it.
struct Walk {
  const Filter& filter;
  Mover mover;
  int64_t segment;  // among those of the whole batch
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

  __device__ __forceinline__ bool exists() const { return mover.batch < filter.batch; }

  // The time of the result that a step completes.
  __device__ __forceinline__ int result_time(int step) const { return step + int(filter.left) - (kTaps - 1); }

  __device__ __forceinline__ void load_inputs(Loaded (&to)[2], int step) const {
    to[0] = mover.load(filter.inputs[0], step);
    to[1] = kInputs == 2 ? mover.load(filter.inputs[1], step) : Loaded{};
  }

  __device__ __forceinline__ Loaded load_gate(int step) const { return kGated ? mover.load(filter.gate, result_time(step)) : Loaded{}; }

  __device__ __forceinline__ void advance(int step) {
    Loaded inputs[2];
    load_inputs(inputs, step);
#pragma unroll
    for (int n = 0; n < kInputs; ++n) mover.prefetch(filter.inputs[n], step);
    if (kGated) mover.prefetch(filter.gate, result_time(step));
    Chunk signal;
    for_each_element([&](int i, int c) {
      const float x[] = {inputs[0].at[i][c], inputs[1].at[i][c]}, value = before::Formula::value(x);
      keep(signal[i][c] = within(Mover::time(step, i), filter.inputs[0].length) ? value : 0.f);
    });
    Mover::turn<true>(signal);
#pragma unroll
    for (int k = 0; k < (kTaps - 1) * kChannels; ++k) window[k / kChannels][k % kChannels] = window[k / kChannels + kSteps][k % kChannels];
    for_each_element([&](int i, int c) { window[kTaps - 1 + i][c] = signal[i][c]; });
  }

  // For the elements that this thread moves.
  __device__ __forceinline__ void sum(Chunk& sums) const {
    for_each_element([&](int i, int c) {
      sums[i][c] = bias[c];
#pragma unroll
      for (int k = 0; k < kTaps; ++k) sums[i][c] = fmaf(taps[k][c], window[i + k][c], sums[i][c]);
    });
    Mover::turn<false>(sums);
  }
};

__global__ void __launch_bounds__(kThreads, FUSED_FORWARD_BLOCKS) conv_sequence(const __grid_constant__ Filter filter, Segments segments, Sequences out) {
  Walk walk(filter, segments);
  if (!walk.exists()) return;
#pragma unroll 1
  for (int step = walk.begin - whole_chunks(kTaps - 1); step < walk.end; step += kSteps) {
    const Loaded gate = walk.load_gate(step);
    walk.advance(step);
    if (step < walk.begin) continue;
    Chunk values;
    walk.sum(values);
    for_each_element([&](int i, int c) {
      const float x[] = {values[i][c], gate.at[i][c]};
      values[i][c] = after::Formula::value(x);
    });
    walk.mover.store(out, walk.result_time(step), values);
  }
}

// A step also completes the gradient of the oldest element that it reads.
__global__ void __launch_bounds__(kThreads, FUSED_BACKWARD_BLOCKS) conv_sequence_gradient(const __grid_constant__ Filter filter, Segments segments,
                                                                                 Sequences upstream, const __grid_constant__ Gradients out) {
  Walk walk(filter, segments);
  if (!walk.exists()) return;
  const Mover& mover = walk.mover;
  float of_taps[kTaps + 1][kChannels] = {}, of_window[kTaps + 1][kChannels] = {};
#pragma unroll 1
  for (int step = walk.begin - whole_chunks((kTaps - 1) * (1 + kBackwardNeedsSums)); step < walk.end; step += kSteps) {
    const int time = walk.result_time(step), oldest = step - (kTaps - 1);
    const bool is_own = step >= walk.begin;
    const Loaded given = mover.load(upstream, time), gate = walk.load_gate(step);
    Loaded inputs[2];
    walk.load_inputs(inputs, oldest);  // The compiler drops these loads unless `before` has a slope that varies.
    mover.prefetch(upstream, time);
    walk.advance(step);

    Chunk sums = {}, of_sums, of_gate;
    if (kBackwardNeedsSums) walk.sum(sums);
    for_each_element([&](int i, int c) {
      const float x[] = {sums[i][c], gate.at[i][c]};
      float dx[2] = {};
      after::Formula::gradient(x, given.at[i][c], dx);
      of_sums[i][c] = within(Mover::time(time, i), upstream.length) ? dx[0] : 0.f, of_gate[i][c] = dx[1];
    });
    if (kGated && is_own) mover.store(out.gate, time, of_gate);
    Mover::turn<true>(of_sums);

    Chunk of_signal;
    for_each_element([&](int i, int c) {
#pragma unroll
      for (int k = 0; k < kTaps; ++k) of_window[k][c] = fmaf(walk.taps[k][c], of_sums[i][c], k + 1 < kTaps ? of_window[k + 1][c] : 0.f);
      of_signal[i][c] = of_window[0][c];
    });
    if (!is_own) continue;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (!within(time + i, upstream.length)) continue;  // Zero times an infinite signal would be NaN.
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        of_taps[kTaps][c] += of_sums[i][c];
#pragma unroll
        for (int k = 0; k < kTaps; ++k) of_taps[k][c] = fmaf(of_sums[i][c], walk.window[i + k][c], of_taps[k][c]);
      }
    }

    Mover::turn<false>(of_signal);
    Chunk of_inputs[2];
    for_each_element([&](int i, int c) {
      const float x[] = {inputs[0].at[i][c], inputs[1].at[i][c]};
      float dx[2] = {};
      before::Formula::gradient(x, of_signal[i][c], dx);
      of_inputs[0][i][c] = dx[0], of_inputs[1][i][c] = dx[1];
    });
#pragma unroll
    for (int n = 0; n < kInputs; ++n) mover.store(out.inputs[n], oldest, of_inputs[n]);
  }
  if (mover.channel >= mover.channels) return;
#pragma unroll
  for (int k = 0; k < (kTaps + 1) * kChannels; ++k) {
    out.partials[(walk.segment * (kTaps + 1) + k / kChannels) * mover.channels + mover.channel + k % kChannels] = of_taps[k / kChannels][k % kChannels];
  }
}

inline int64_t blocks_for(const Filter& filter, Segments segments) {
  return ceil_div(filter.batch * segments.count * threads_of_a_segment(filter), kThreads);
}

FUSED_DEFINE(filter_sequences, cudaStream_t stream, Filter filter, Segments segments, Sequences out) {
  conv_sequence<<<blocks_for(filter, segments), kThreads, 0, stream>>>(filter, segments, out);
}

FUSED_DEFINE(sequence_gradients, cudaStream_t stream, Filter filter, Segments segments, Sequences upstream, Gradients out) {
  conv_sequence_gradient<<<blocks_for(filter, segments), kThreads, 0, stream>>>(filter, segments, upstream, out);
}

}  // namespace fused
