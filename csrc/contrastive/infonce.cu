// The whole InfoNCE loss in one call and three kernels, because at small sizes it is CPU-bound.
//
// The first kernel normalises the queries and negatives straight into the tensor cores' format, and computes the
// positive logits. The second reduces the negative logits: it is stream.cuh's forward if FUSED_D is defined, and
// otherwise statistics.cuh's GEMM. The third merges the parts of each row, and its last block to finish computes
// the mean.
#include "contrastive/operand.cuh"

#ifdef FUSED_D
#include "contrastive/stream.cuh"
#else
#include "contrastive/statistics.cuh"
#endif

namespace fused::contrastive {

constexpr int kThreads = 256;

struct Triples {
  Strided query, positive, negatives;
};

// Each group of `lanes` lanes handles either a query with its positive, or a negative.
__global__ __launch_bounds__(kThreads) void normalise_kernel(Triples in, int64_t d, int lanes, float eps,
                                                             float positive_eps, float inverse_temperature, Matrix a,
                                                             Matrix b, float* own_logits, unsigned* finished) {
  const int64_t index = thread_index() / lanes;
  const bool is_query = index < a.rows;
  const Strided source = is_query ? in.query : in.negatives;
  const Matrix out = is_query ? a : b;
  const int64_t row = is_query ? index : index - a.rows, first = threadIdx.x % lanes * 8;
  const int64_t end = row < out.rows ? out.columns : 0;
  float squares = 0, positive_squares = 0;
  for (int64_t column = first; column < end; column += lanes * 8) {
    const auto x = source.chunk(row, column, d);
#pragma unroll
    for (const float value : x.at) squares = fmaf(value, value, squares);
    if (!is_query) continue;
    const auto y = in.positive.chunk(row, column, d);
#pragma unroll
    for (const float value : y.at) positive_squares = fmaf(value, value, positive_squares);
  }
  const float norm = sqrtf(warp_sum(squares, lanes)), positive_norm = sqrtf(warp_sum(positive_squares, lanes));
  const float factor = (kSplit ? kHeadroom : 1.f) / fmaxf(norm, eps);
  // As in eager, the cosine is a product of unit vectors, which are zero where a norm overflows.
  const float x_factor = 1 / fmaxf(norm, positive_eps), y_factor = 1 / fmaxf(positive_norm, positive_eps);
  float cosine = 0;
  for (int64_t column = first; column < end; column += lanes * 8) {
    const auto x = source.chunk(row, column, d);
    store_chunk(out, row, column, x, factor);
    if (!is_query) continue;
    const auto y = in.positive.chunk(row, column, d);
#pragma unroll
    for (int i = 0; i < 8; ++i) cosine = fmaf(x.at[i] * x_factor, y.at[i] * y_factor, cosine);
  }
  cosine = warp_sum(cosine, lanes);
  if (is_query && first == 0) own_logits[row] = cosine * inverse_temperature * kBaseChange;
  if (blockIdx.x == 0 && threadIdx.x == 0) *finished = 0;
}

// Replaces the positive logits of rows [first, first + count) by their losses.
__global__ __launch_bounds__(kMergeThreads) void loss_kernel(RowParts parts, int64_t first, int64_t count, int64_t m,
                                                             float* losses, unsigned* finished, float* mean) {
  const int64_t row = thread_index();
  ExpSum whole = merge_sums(parts.sums, parts.parts, count, row);
  if (threadIdx.y == 0 && row < count) {
    const float own = losses[first + row];
    whole.add(ExpSum::of(own));
    losses[first + row] = whole.log_over(own);
  }
  if (first + count < m) return;

  __shared__ double warps[kMergeThreads / kWarp];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(thread == 0 && atomicAdd(finished, 1) == gridDim.x - 1)) return;
  __threadfence();
  double sum = 0;
#pragma unroll 4
  for (int64_t i = thread; i < m; i += kMergeThreads) sum += __ldcg(losses + i);
  sum = warp_sum(sum);
  if (thread % kWarp == 0) warps[thread / kWarp] = sum;
  __syncthreads();
  if (thread >= kWarp) return;
  sum = warp_sum(thread < kMergeThreads / kWarp ? warps[thread] : 0.0);
  if (thread == 0) *mean = float(sum / m);
}

// `a` and `b` are workspace for the normalised queries and negatives. `sums` is workspace for the partial sums, of
// shape [parts, block_rows].
FUSED_DEFINE(infonce, cudaStream_t queue, Triples in, int64_t d, double temperature, double eps, double positive_eps,
             Matrix a, Matrix b, int64_t block_rows, int64_t parts, ExpSum* sums, float* losses, unsigned* finished,
             float* mean) {
  const int lanes = lanes_for(a.columns / 8);
  normalise_kernel<<<ceil_div((a.rows + b.rows) * lanes, kThreads), kThreads, 0, queue>>>(
      in, d, lanes, eps, positive_eps, 1 / temperature, a, b, losses, finished);

  LogitsArguments problem{a.rows, b.rows, d};
  const double factor = 1 / temperature / (kSplit ? kHeadroom * kHeadroom : 1);
  std::memcpy(&problem.factor, &factor, sizeof factor);
  const RowParts found{parts, sums};
  const dim3 block = merge_block(parts);
  for (int64_t first = 0; first < a.rows; first += block_rows) {
    problem.m = std::min(block_rows, a.rows - first);
    const Matrix rows = a.slice(first, problem.m);
#ifdef FUSED_D
    stream::launch<stream::Forward<false>>(queue, rows, b, parts, {problem, nullptr, nullptr, found});
#else
    Gemm<>::launch<Statistics<false>>(queue, {rows, b}, {problem, nullptr, nullptr, {{}, problem.m, found}});
#endif
    loss_kernel<<<ceil_div(problem.m, block.x), block, 0, queue>>>(
        found, first, problem.m, a.rows, losses, finished, mean);
  }
}

}  // namespace fused::contrastive
