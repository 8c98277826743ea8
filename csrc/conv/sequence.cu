// The forward pass of a depthwise filter over time: see sequence_walk.cuh.
#include "conv/sequence_walk.cuh"

namespace fused {

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_sequence(const __grid_constant__ Filter filter, Segments segments, Sequences out) {
  Walk walk(filter, segments);
  if (walk.mover.batch >= segments.sequences) return;
#pragma unroll 1
  for (int step = walk.begin - whole_chunks(kTaps - 1); step < walk.end; step += kSteps) {
    const Loaded gate = walk.load_gate(step);
    walk.advance(step);
    if (step < walk.begin) continue;
    Chunk values;
    walk.sum(values);
    if (FUSED_ADDS) walk.mover.add(out, walk.result_time(step), values);
    for_each_element([&](int i, int c) {
      const float x[] = {values[i][c], gate.at[i][c]};
      values[i][c] = after::Formula::value(x);
    });
    walk.mover.store(out, walk.result_time(step), values);
  }
}

FUSED_DEFINE(filter_sequences, cudaStream_t stream, Filter filter, Segments segments, Sequences out) {
  conv_sequence<<<blocks_for(filter, segments), kThreads, 0, stream>>>(filter, segments, out);
}

}  // namespace fused
