// The end of forward: merges the partial results of each row or column, and computes the outputs.
//
// Threads run along the rows, and several threads divide each row's parts among them. A single block then reduces
// the losses to a mean or sum. The kernels are memory-bound, and at most sizes dominated by launch overhead.
#undef NDEBUG  // a label out of range must stop the program
#include <cassert>

#include "contrastive/softmax.cuh"

namespace fused::contrastive {

// The outputs of merge_rows. Those that are not wanted are null.
struct RowResults {
  float* rows;
  float* picked;
  int64_t* argmax;
  RowState* state;
  Real smoothing;  // the label smoothing of the cross-entropy that `rows` gets; if negative, it gets the logsumexp
  int64_t maxima;  // if set, `rows` gets the maximum in place of the logsumexp
};

__global__ void merge_rows_kernel(const __grid_constant__ LogitsArguments problem, RowParts parts, RowResults out,
                                  int64_t first) {
  const int64_t row = thread_index(), m = problem.m;
  ExpSum whole = merge_sums(parts.sums, parts.parts, m, row);
  double total = 0;
  Rank best = 0;
  if (parts.totals) total = merge_parts(parts.totals, parts.parts, m, row, 0., [](double& x, double y) { x += y; });
  if (parts.best) best = merge_parts(parts.best, parts.parts, m, row, Rank(0), [](Rank& x, Rank y) { x = max(x, y); });
  if (threadIdx.y || row >= m) return;

  const bool labelled = problem.label(row) >= 0;
  if (problem.labels.data) {
    const bool label_is_in_range = labelled || problem.is_ignored(problem.labels.get(row));
    assert(label_is_in_range);
  }
  const float picked = labelled ? parts.picked[row] : 0, smoothing = float(out.smoothing);
  float result = out.maxima ? whole.finite_max / kBaseChange : whole.log_over(0);
  if (smoothing >= 0) {
    if (whole.sum == INFINITY) whole.sum = NAN;  // log_softmax gives NaN here, unlike logsumexp
    result = whole.log_over(picked);
    if (smoothing > 0) {
      const float below_max = float(total - double(whole.finite_max) * problem.n) / problem.n;
      result = (1 - smoothing) * result + smoothing * ExpSum{0, whole.sum}.log_over(below_max);
    }
    if (!labelled) result = 0;
  }
  out.rows[first + row] = result;
  out.state[first + row] = {whole.finite_max, whole.sum, picked};
  if (out.picked) out.picked[first + row] = picked / kBaseChange;
  if (out.argmax) out.argmax[first + row] = column_of(best);
}

__global__ void merge_columns_kernel(const ExpSum* sums, int64_t parts, int64_t n, bool add, bool is_loss,
                                     bool maxima, ExpSum* state, float* out) {
  const int64_t column = thread_index();
  ExpSum whole = merge_sums(sums, parts, n, column);
  if (threadIdx.y || column >= n) return;
  if (add) whole.add(state[column]);
  if (is_loss && whole.sum == INFINITY) whole.sum = NAN;
  state[column] = whole;
  out[column] = maxima ? whole.finite_max / kBaseChange : whole.log_over(0);
}

// Merges the parts of softmax(z) @ b, with a warp per row. `products` is [parts, m, width], and holds exp(z - the
// row's maximum within the part) @ b.
__global__ void merge_expected_kernel(const __grid_constant__ LogitsArguments problem, RowParts parts,
                                      const RowState* state, const float* products, int64_t width,
                                      const float* b_dequant, float* out) {
  const int64_t row = thread_index() / kWarp;
  if (row >= problem.m) return;
  const float dequant_scale = float(or_one(b_dequant)), inverse_sum = 1 / (kHeadroom * state[row].sum),
              finite_max = state[row].finite_max;
  for (int64_t column = 4 * Place::lane(); column < problem.d; column += 4 * kWarp) {
    float sums[4] = {};
#pragma unroll 4
    for (int64_t part = 0; part < parts.parts; ++part) {
      const int64_t at = part * problem.m + row;
      const float weight = exp_logit(parts.sums[at].finite_max - finite_max);
      const auto values = load_vector<4>(products + at * width + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(weight, values.at[i], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < problem.d) out[row * problem.d + column + i] = sums[i] * inverse_sum * dequant_scale;
    }
  }
}

// The cross-entropies of the rows. A symmetric loss also computes those of the columns, from the two states.
struct Losses {
  const float* rows;
  const RowState* row_states;
  const ExpSum* column_states;  // null unless the loss is symmetric
};

// Runs as a single block. As in eager, a mean over no rows is NaN, and its gradients are zero.
__global__ void reduce_losses_kernel(const __grid_constant__ LogitsArguments problem, Losses losses, bool mean,
                                     float* out, float* mean_factor) {
  const auto is_counted = [&](int64_t i) {
    return !problem.is_ignored(problem.labels.data[i * problem.labels.stride]);
  };
  double sum, count = mean ? problem.m : 1;
  if (losses.column_states) {
    sum = block_sum(problem.m, [&](int64_t i) {
      return losses.rows[i] + losses.column_states[i].log_over(losses.row_states[i].picked);
    });
  } else {
    sum = block_sum(problem.m, [&](int64_t i) { return losses.rows[i]; });
    if (mean) count = block_sum(problem.m, is_counted);
  }
  if (threadIdx.x == 0) *out = float(sum / count), *mean_factor = float(1 / max(count, 1.0));
}

FUSED_DEFINE(reduce_losses, cudaStream_t stream, LogitsArguments problem, Losses losses, int64_t mean, float* out,
             float* mean_factor) {
  reduce_losses_kernel<<<1, 1024, 0, stream>>>(problem, losses, mean, out, mean_factor);
}

FUSED_DEFINE(merge_rows, cudaStream_t stream, LogitsArguments problem, int64_t first, int64_t count, RowParts parts,
             RowResults out) {
  const dim3 block = merge_block(parts.parts);
  merge_rows_kernel<<<ceil_div(count, block.x), block, 0, stream>>>(problem.slice(first, count), parts, out, first);
}

FUSED_DEFINE(merge_columns, cudaStream_t stream, const ExpSum* sums, int64_t parts, int64_t n, int64_t add,
             int64_t is_loss, int64_t maxima, ExpSum* state, float* out) {
  const dim3 block = merge_block(parts);
  merge_columns_kernel<<<ceil_div(n, block.x), block, 0, stream>>>(sums, parts, n, add, is_loss, maxima, state, out);
}

FUSED_DEFINE(merge_expected, cudaStream_t stream, LogitsArguments problem, RowParts parts, const RowState* state,
             const float* products, int64_t width, const float* b_dequant, float* out) {
  merge_expected_kernel<<<ceil_div(problem.m, 8), 8 * kWarp, 0, stream>>>(
      problem, parts, state, products, width, b_dequant, out);
}

}  // namespace fused::contrastive
