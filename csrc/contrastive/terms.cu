// The first kernels of backward. They turn the saved sums and the upstream gradients into the terms of
// logit_gradient.cuh, with one thread per row or column.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/operand.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

constexpr int kThreads = 256;

// The upstream gradients of a row's logsumexp, of the logit at its label, and of the sum of its logits.
struct RowUpstream {
  float softmax, picked, total;
};

// The upstream gradients of forward's results. A negative `smoothing` means that `rows` is the gradient of the
// rows' logsumexp. Otherwise `rows` is the gradient of a cross-entropy, and counts as 1 if it is absent.
struct Upstream {
  Sequence<float> rows, columns, picked;
  Real smoothing;
  const float* mean_factor;  // the weight of each row's loss in a reduced cross-entropy, or null
  int64_t symmetric;         // if set, the cross-entropy of column i is added to that of row i, and both have label i

  __device__ __forceinline__ float of_loss(int64_t i) const {
    return rows.get(i, 1) * (mean_factor ? *mean_factor : 1);
  }
  __device__ __forceinline__ bool has_columns() const { return symmetric || columns.data; }
  __device__ __forceinline__ float of_column(int64_t j) const { return symmetric ? of_loss(j) : columns.get(j); }

  __device__ __forceinline__ RowUpstream of_row(const LogitsArguments& problem, int64_t i) const {
    const float smoothed = float(smoothing);
    if (smoothed < 0) return {rows.get(i), picked.get(i), 0};
    const float loss = problem.label(i) >= 0 ? of_loss(i) : 0;
    if (symmetric) return {loss, -2 * loss, 0};
    return {loss, loss * (smoothed - 1), smoothed > 0 ? loss * -smoothed / problem.n : 0};
  }
};

// How far the geometric mean of the upstream gradients may be below the largest one, in powers of two, before
// float32 needs the wide-range format.
constexpr int kUpstreamGap = 16 + kSpareBits;

// float16 has little range, and a loss scale may give the gradients any magnitude. This kernel finds the
// dequantisation scale that maps an upper bound on |dz| to the top of float16's range. If `lopsided` is not null,
// it also sets that flag when a few rows have such large gradients that the others would keep too few bits.
__global__ void find_dequant_scale_kernel(const __grid_constant__ LogitsArguments problem, Upstream upstream,
                                          float* dequant_scale, int* lopsided) {
  float rows = 0, columns = 0;
  Exponents exponents{};
  const auto note = [&](float& largest, float bound) {
    const int exponent = exponent_of(bound);
    if (exponent) largest = fmaxf(largest, fabsf(bound));  // an infinity must not determine the scale
    exponents.add_line(exponent), exponents.sum += exponent, exponents.count += exponent > 0;
  };
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < problem.m; i += blockDim.x) {
    const RowUpstream row = upstream.of_row(problem, i);
    note(rows, fabsf(row.softmax) + fabsf(row.picked) + fabsf(row.total));
  }
#pragma unroll 4
  for (int64_t j = threadIdx.x; j < (upstream.has_columns() ? problem.n : 0); j += blockDim.x) {
    note(columns, upstream.of_column(j));
  }
  const float bound = block_max(rows) + block_max(columns);
  if (threadIdx.x == 0) *dequant_scale = dequant_scale_for(bound);
  if (!lopsided) return;
  exponents = exponents.across_block();
  if (threadIdx.x == 0) *lopsided = exponents.has_mean_below_largest_by(kUpstreamGap);
}

// The factor of a row or column (see Factors). It is NaN outside the bounds within which both the factor and the
// exponential that it multiplies keep enough range.
__device__ __forceinline__ float factor_of(float finite_max, float weight, float reference) {
  const float factor = weight * exp_logit(reference - finite_max);
  const bool is_normal = weight == 0 || (fabsf(factor) > 0x1p-120f && fabsf(factor) < 0x1p120f);
  return fabsf(reference - finite_max) * (kLog2e / kBaseChange) <= 60 && is_normal ? factor : NAN;
}

// Also writes the gradient of each row's logsumexp to `weights`, if given.
__global__ void prepare_terms_kernel(const __grid_constant__ LogitsArguments problem, const RowState* row_states,
                                     const ExpSum* column_states, Upstream upstream, Terms terms, float* weights,
                                     int64_t padded_m, int64_t padded_n) {
  const int64_t i = thread_index();
  const float quant_scale = float(1 / or_one(terms.dequant_scale));
  const Factors& factors = terms.factors;
  if (i < padded_n) {
    float finite_max = FLT_MAX, weight = 0;
    if (i < problem.n) finite_max = column_states[i].finite_max;
    if (i < problem.n && upstream.has_columns()) weight = upstream.of_column(i) * quant_scale / column_states[i].sum;
    terms.columns[i / 2].softmax[i % 2] = {upstream.has_columns() ? finite_max : FLT_MAX, weight};
    if (factors.reference) {
      const float factor = i < problem.n ? factor_of(finite_max, weight, *factors.reference) : 0;
      factors.columns[i] = __any_sync(kFullWarp, isnan(factor)) ? NAN : factor;
    }
  }
  if (i >= padded_m) return;
  const int label = problem.label(i), excluded = problem.exclusion(i);
  terms.rows[i / 2].marks[i % 2] = {label, excluded};
  terms.rows[i / 2].softmax[i % 2] = {FLT_MAX, 0};
  if (i >= problem.m) return;

  const RowState row = row_states[i];
  const RowUpstream own = upstream.of_row(problem, i);
  float weight = 0, at_label = 0;
  if (upstream.rows.data || upstream.smoothing >= 0) {
    weight = own.softmax * quant_scale / row.sum;
    terms.rows[i / 2].softmax[i % 2] = {row.finite_max, weight};
    at_label = own.softmax * (exp_logit(row.picked - row.finite_max) / row.sum);
  }
  if (upstream.has_columns() && label >= 0) {
    const ExpSum column = column_states[label];
    at_label += upstream.of_column(label) * (exp_logit(row.picked - column.finite_max) / column.sum);
  }
  at_label = (at_label + own.picked + own.total) * LogitMap(problem).slope(row.picked, true);
  terms.at_label[i] = label >= 0 && label != excluded ? at_label * quant_scale : 0;
  if (terms.totals) terms.totals[i] = own.total * quant_scale;
  if (factors.reference) factors.rows[i] = factor_of(row.finite_max, weight, *factors.reference);
  if (weights) weights[i] = own.softmax;
}

FUSED_DEFINE(prepare_terms, cudaStream_t stream, LogitsArguments problem, const RowState* rows, const ExpSum* columns,
             Upstream upstream, Terms terms, float* weights, int64_t padded_m, int64_t padded_n, int* lopsided) {
  if (terms.dequant_scale)
    find_dequant_scale_kernel<<<1, 1024, 0, stream>>>(problem, upstream, terms.dequant_scale, lopsided);
  prepare_terms_kernel<<<ceil_div(std::max(padded_m, padded_n), kThreads), kThreads, 0, stream>>>(
      problem, rows, columns, upstream, terms, weights, padded_m, padded_n);
}

}  // namespace fused::contrastive
