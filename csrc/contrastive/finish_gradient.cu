// The last kernels of backward. `finish_gradient` adds up the split-K parts of a float32 GEMM result, scales the sum
// and rounds it once, with a group of lanes per row. It is memory-bound.
#include "contrastive/operand.cuh"

namespace fused::contrastive {

constexpr int kThreads = 256;

// A gradient that has not yet been multiplied by the logits' factor and scale. Row i is weights[i] * (the sum of
// its parts) * both dequantisation scales. If `at_label` is given, dz at the row's label
// (at_label[i] * `*label_dequant`) times the label's row of b is added.
struct Unscaled {
  const float* sums;  // [parts, rows, width]
  int64_t parts, rows, width;
  const float *first_dequant, *second_dequant;
  const float *weights, *at_label, *label_dequant;
  LiveRows live;  // the sums of the other rows were never written, and count as zero
  Strided b;
};

template <int kWidth>
__device__ __forceinline__ Vector<float, kWidth> piece_of(const Strided& matrix, int64_t row, int64_t column) {
  if constexpr (kWidth == 1) {
    return {matrix.at(row, column)};
  } else {
    return matrix.chunk(row, column, column + kWidth);
  }
}

// Also writes dots[i], the contribution of row i of the operand `x` to the gradient of the scale.
template <typename Out, int kWidth>
__global__ void finish_gradient_kernel(const __grid_constant__ LogitsArguments problem, Unscaled in, Strided x,
                                       int lanes, Out* out, float* dots) {
  const int64_t row = thread_index() / lanes;
  const double dequant_scale = or_one(in.first_dequant) * or_one(in.second_dequant);
  float dot = 0;
  if (row < in.rows) {
    const float multiplier = float(dequant_scale * problem.multiplier()), weight = in.weights ? in.weights[row] : 1;
    const int64_t parts = row < in.live.of(in.rows) ? in.parts : 0;
    const int label = in.at_label ? problem.label(row) : -1;
    const float at_label = label >= 0 ? in.at_label[row] * float(or_one(in.label_dequant)) : 0;
#pragma unroll 2
    for (int64_t column = threadIdx.x % lanes * kWidth; column < problem.d; column += lanes * kWidth) {
      Vector<float, kWidth> labelled{}, own{};
      if (label >= 0) labelled = piece_of<kWidth>(in.b, label, column);
      if (dots) own = piece_of<kWidth>(x, row, column);
      float sums[kWidth] = {};
      for (int64_t part = 0; part < parts; ++part) {
        const auto values = load_vector<kWidth>(in.sums + (part * in.rows + row) * in.width + column);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] += values.at[i];
      }
      Vector<Out, kWidth> rounded;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = fmaf(at_label, labelled.at[i], sums[i] * weight);
        dot = fmaf(value, own.at[i], dot);
        rounded.at[i] = Out(value * multiplier);
      }
      if (out) store_vector(out + row * problem.d + column, rounded);
    }
  }
  dot = warp_sum(dot, lanes);
  if (dots && row < in.rows && threadIdx.x % lanes == 0) dots[row] = float(dot * dequant_scale * problem.factor);
}

// Runs as a single block.
__global__ void add_dots_kernel(const float* dots, int64_t count, float* out) {
  const double sum = block_sum(count, [&](int64_t i) { return dots[i]; });
  if (threadIdx.x == 0) *out = float(sum);
}

FUSED_DEFINE(add_dots, cudaStream_t stream, const float* dots, int64_t count, float* out) {
  add_dots_kernel<<<1, 1024, 0, stream>>>(dots, count, out);
}

template <typename Out>
void finish_gradient(cudaStream_t stream, LogitsArguments problem, Unscaled in, Strided x, Out* out, float* dots) {
  const bool wide = problem.d % 8 == 0;
  const int lanes = lanes_for(wide ? problem.d / 8 : problem.d);
  const auto kernel = wide ? finish_gradient_kernel<Out, 8> : finish_gradient_kernel<Out, 1>;
  kernel<<<ceil_div(in.rows * lanes, kThreads), kThreads, 0, stream>>>(problem, in, x, lanes, out, dots);
}

}  // namespace fused::contrastive

FUSED_ENTRY(finish_gradient, fused::contrastive::finish_gradient<fused::contrastive::T>)
FUSED_ENTRY(finish_gradient_float32, fused::contrastive::finish_gradient<float>)
