// The gradient of a or of b, where only the few scores that a search chose have an upstream gradient. Each row of it is
// a weighted sum of some rows of the other operand.
//
// A block computes up to 256 columns of one row, and splits the terms of the sum among groups of lanes. The terms are
// added in a fixed order. The kernel is bound by L2, or memory-bound if the other operand does not fit in L2.
#include "common/layout.cuh"
#include "contrastive/operand.cuh"
#include "search/chosen.cuh"

namespace fused::search {

using contrastive::Strided;
using contrastive::T;

constexpr int kThreads = 128;
constexpr int kLoads = 4;  // the loads that each thread has in flight

// Computes b's gradient if `sorted.terms` is not null, and otherwise a's. Short sums are bound by the latency of their
// loads, so the launch bounds ask for high occupancy.
template <bool kInVectors>
__global__ __launch_bounds__(kThreads, kInVectors ? 10 : 1) void gradient_kernel(Chosen chosen, ByColumns sorted,
                                                                                 Strided other, int64_t d, T* out,
                                                                                 int lanes) {
  __shared__ Vector<float, 8> of_threads[kThreads];
  const int64_t row = blockIdx.x, left = 8 * (blockIdx.y * lanes + threadIdx.x % lanes);
  const int first = sorted.terms ? sorted.begins[row] : row * chosen.k;
  const int end = sorted.terms ? sorted.ends[row] : first + chosen.k;
  const int groups = kThreads / lanes;
  Vector<float, 8> sums{};
  for (unsigned term = first + threadIdx.x / lanes; term < end && left < d; term += kLoads * groups) {
    float weights[kLoads];
    int rows[kLoads];
    Vector<T, 8> values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int own = min(term + i * groups, unsigned(end) - 1);
      const Term found = sorted.terms ? sorted.terms[own] : Term{int(chosen.columns[own]), chosen.weights[own]};
      weights[i] = found.weight, rows[i] = found.row;
    }
    if constexpr (kInVectors) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = load_vector<8>(other.data + rows[i] * other.row_stride + left);
    } else {
#pragma unroll
      for (int i = 0; i < 8 * kLoads; ++i) values[i / 8].at[i % 8] = T(other.at(rows[i / 8], min(left + i % 8, d - 1)));
    }
#pragma unroll
    for (int i = 0; i < 8 * kLoads; ++i) {
      if (term + i / 8 * groups < end)
        sums.at[i % 8] = fmaf(weights[i / 8], float(values[i / 8].at[i % 8]), sums.at[i % 8]);
    }
  }
  of_threads[threadIdx.x] = sums;
  __syncthreads();
  for (int own = threadIdx.x; own < 8 * lanes; own += kThreads) {
    float sum = 0;
    for (int group = 0; group < groups; ++group) sum += of_threads[group * lanes + own / 8].at[own % 8];
    if (const int64_t column = 8 * blockIdx.y * lanes + own; column < d) out[row * d + column] = T(sum);
  }
}

// `out` is contiguous.
FUSED_DEFINE(add_chosen_rows, cudaStream_t stream, Chosen chosen, ByColumns sorted, Strided other, int64_t rows,
             int64_t d, T* out) {
  const int lanes = contrastive::lanes_for(ceil_div(d, 8));
  const bool in_vectors =
      d % 8 == 0 && other.column_stride == 1 && other.row_stride % 8 == 0 && is_aligned(other.data, 16);
  const auto kernel = in_vectors ? gradient_kernel<true> : gradient_kernel<false>;
  kernel<<<dim3(rows, ceil_div(d, 8 * lanes)), kThreads, 0, stream>>>(chosen, sorted, other, d, out, lanes);
}

}  // namespace fused::search
