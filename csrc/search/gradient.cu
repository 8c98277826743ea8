// The gradient of one operand of a few chosen scores: for each of its rows, a weighted sum of some
// rows of the other operand.
//
// A block takes up to 256 columns of a row, and its groups of lanes share the terms. They are added
// in a fixed order. It is bound by L2, or by memory if the other operand does not fit there.
#include "contrastive/operand.cuh"

namespace fused::search {

using contrastive::Strided;
using contrastive::T;

constexpr int kThreads = 128;
constexpr int kLoads = 4;  // that a thread has in flight

// For a's gradient, row i has the terms of row i here. For b's, `order` lists the positions by
// their columns, and row j has those from starts[j] to starts[j + 1].
struct Chosen {
  const float* weights;    // [rows of a, k], whose rows lie `stride` apart
  const int64_t* columns;  // the same
  int64_t k, stride;
  const int64_t *order, *starts;
};

__global__ __launch_bounds__(kThreads) void gradient_kernel(Chosen chosen, Strided other, int64_t d, T* out, int lanes) {
  __shared__ Vector<float, 8> of_threads[kThreads];
  const int64_t row = blockIdx.x, left = 8 * (blockIdx.y * lanes + threadIdx.x % lanes);
  const int64_t first = chosen.order ? chosen.starts[row] : row * chosen.k;
  const int64_t end = chosen.order ? chosen.starts[row + 1] : first + chosen.k;
  const int groups = kThreads / lanes;
  Vector<float, 8> sums{};
  for (int64_t term = first + threadIdx.x / lanes; term < end && left < d; term += kLoads * groups) {
    float weights[kLoads];
    int rows[kLoads];
    Vector<T, 8> values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t own = min(term + i * groups, end - 1);
      const unsigned position = chosen.order ? chosen.order[own] : own;
      const unsigned of_a = chosen.order ? position / unsigned(chosen.k) : row;
      const unsigned at = position + of_a * unsigned(chosen.stride - chosen.k);
      weights[i] = chosen.weights[at];
      rows[i] = chosen.order ? of_a : int(chosen.columns[at]);
    }
    if (other.is_vectorised() && left + 8 <= d) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = load_vector<8>(other.data + rows[i] * other.row_stride + left);
    } else {
#pragma unroll
      for (int i = 0; i < 8 * kLoads; ++i) values[i / 8].at[i % 8] = T(other.at(rows[i / 8], min(left + i % 8, d - 1)));
    }
#pragma unroll
    for (int i = 0; i < 8 * kLoads; ++i) {
      if (term + i / 8 * groups < end) sums.at[i % 8] = fmaf(weights[i / 8], float(values[i / 8].at[i % 8]), sums.at[i % 8]);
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
FUSED_DEFINE(add_chosen_rows, cudaStream_t stream, Chosen chosen, Strided other, int64_t rows, int64_t d, T* out) {
  const int lanes = contrastive::lanes_for(ceil_div(d, 8));
  gradient_kernel<<<dim3(rows, ceil_div(d, 8 * lanes)), kThreads, 0, stream>>>(chosen, other, d, out, lanes);
}

}  // namespace fused::search
