// Computes all gradients of a depthwise filter over time (sequence_walk.cuh) in one pass. It recomputes the filter's
// sums where it needs them, so forward saves only its inputs. A variable named `of_x` holds the gradient of x.
#include "conv/sequence_walk.cuh"

namespace fused {

struct Gradients {
  Sequences inputs[2], gate;
  float* partials;  // [sequences, segments, the taps and then the bias, channels]
};

// Each step also completes the gradient of the oldest signal element in its window, kTaps - 1 steps back.
__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_sequence_gradient(const __grid_constant__ Filter filter, Segments segments, Sequences upstream,
                           const __grid_constant__ Gradients out) {
  Walk walk(filter, segments);
  if (walk.mover.batch >= segments.sequences) return;
  Mover& mover = walk.mover;
  float of_taps[kTaps + 1][kChannels] = {}, of_window[kTaps + 1][kChannels] = {};
  const int start = walk.begin - whole_chunks((kTaps - 1) * (1 + kBackwardNeedsSums));
#pragma unroll 1
  for (int step = start;; step += kSteps) {
    if (step == walk.end) step = start, mover.batch += segments.sequences;
    if (mover.batch >= filter.batch) break;
    const int time = walk.result_time(step), oldest = step - (kTaps - 1);
    const bool is_own = step >= walk.begin;
    const Loaded given = mover.load(upstream, time), gate = walk.load_gate(step);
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
      for (int k = 0; k < kTaps; ++k)
        of_window[k][c] = fmaf(walk.taps[k][c], of_sums[i][c], k + 1 < kTaps ? of_window[k + 1][c] : 0.f);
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

    Loaded inputs[2];
    walk.load_inputs(inputs, oldest);  // The compiler drops these loads if the derivative of `before` is constant.
    Mover::turn<false>(of_signal);
    Chunk of_inputs[2];
    for_each_element([&](int i, int c) {
      const float x[] = {inputs[0].at[i][c], inputs[1].at[i][c]};
      float dx[2] = {};
      before::Formula::gradient(x, of_signal[i][c], dx);
      of_inputs[0][i][c] = dx[0], of_inputs[1][i][c] = dx[1];
    });
#pragma unroll
    for (int n = 0; n < kInputs; ++n) {
      if (FUSED_ADDS) mover.add(out.inputs[n], oldest, of_inputs[n]);
      mover.store(out.inputs[n], oldest, of_inputs[n]);
    }
  }
  if (mover.channel >= mover.channels) return;
#pragma unroll
  for (int k = 0; k < (kTaps + 1) * kChannels; ++k) {
    out.partials[(walk.segment * (kTaps + 1) + k / kChannels) * mover.channels + mover.channel + k % kChannels] =
        of_taps[k / kChannels][k % kChannels];
  }
}

FUSED_DEFINE(sequence_gradients, cudaStream_t stream, Filter filter, Segments segments, Sequences upstream,
             Gradients out) {
  conv_sequence_gradient<<<blocks_for(filter, segments), kThreads, 0, stream>>>(filter, segments, upstream, out);
}

}  // namespace fused
