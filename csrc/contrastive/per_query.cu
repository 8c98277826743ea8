// Forward and backward for the case in which each row (query) has its own candidates, so that b is [m, n, d]. No
// element of b is used twice, so the kernels are memory-bound and use no tensor cores.
//
// A block handles one row, and each group of lanes computes the dot product with one candidate. Backward does that
// for kBatch candidates at a time. Its threads then switch to one feature each, and read those candidates again
// from the cache.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/operand.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

constexpr int kThreads = 128;
constexpr int kBatch = 256;

struct Candidates {
  Strided a, b;  // b's rows are the candidates of the first query
  int64_t query_stride;
};

struct Query {
  const LogitsArguments& problem;
  Strided a, b;
  LogitMap map;
  int lanes;

  __device__ Query(const LogitsArguments& problem, const Candidates& all, int lanes)
      : problem(problem), a(all.a), b(all.b), map(problem), lanes(lanes) {
    b.data += blockIdx.x * all.query_stride;
  }

  // Calls visit(j, logit) for each candidate in [first, end), in one lane of its group.
  template <typename Visit>
  __device__ __forceinline__ void for_each_logit(int first, int end, Visit visit) const {
    for (int start = first; start < end; start += kThreads / lanes) {
      const int j = start + threadIdx.x / lanes;
      float product = 0;
      for (int64_t column = threadIdx.x % lanes * 8; j < end && column < problem.d; column += lanes * 8) {
        const auto x = a.chunk(blockIdx.x, column, problem.d), y = b.chunk(j, column, problem.d);
#pragma unroll
        for (int i = 0; i < 8; ++i) product = fmaf(x.at[i], y.at[i], product);
      }
      product = warp_sum(product, lanes);
      if (j < end && threadIdx.x % lanes == 0) {
        const float logit = map(product, problem.bias ? problem.bias[j] : 0, true, map.cap != 0);
        visit(j, logit);
      }
    }
  }
};

__global__ __launch_bounds__(kThreads) void forward_kernel(const __grid_constant__ LogitsArguments problem,
                                                           Candidates all, int lanes, RowParts out) {
  __shared__ ExpSum sums[kThreads];
  __shared__ Rank ranks[kThreads];
  const int row = blockIdx.x, label = problem.label(row), excluded = problem.exclusion(row);
  ExpSum sum = ExpSum::empty();
  Rank best = 0;
  double total = 0;
  Query(problem, all, lanes).for_each_logit(0, problem.n, [&](int j, float logit) {
    if (j == excluded) logit = -INFINITY;
    if (j == label) out.picked[row] = logit;
    sum.add(ExpSum::of(logit));
    best = max(best, rank_of(logit, j));
    total += logit;
  });
  total = block_sum(total);
  for (int half = kThreads / 2; half >= lanes; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum, ranks[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x < half) sum.add(sums[threadIdx.x + half]), best = max(best, ranks[threadIdx.x + half]);
  }
  if (threadIdx.x) return;
  out.sums[row] = sum;
  if (out.best) out.best[row] = best;
  if (out.totals) out.totals[row] = total;
}

// The outputs of backward. Those that are not needed are null.
struct Gradients {
  float* a_sums;  // [m, d]: dz @ b, not yet multiplied by the logits' factor and scale
  T* b;
  float* logits;  // [m, n]: dz, whose column sums are the gradient of the bias
};

__global__ __launch_bounds__(kThreads) void backward_kernel(const __grid_constant__ LogitsArguments problem,
                                                            Candidates all, int lanes, Terms terms, Gradients out) {
  __shared__ float dz[kBatch];
  const int64_t row = blockIdx.x, n = problem.n, d = problem.d;
  const Query query(problem, all, lanes);
  const auto softmax = terms.rows[row / 2].softmax[row % 2];
  const auto marks = terms.rows[row / 2].marks[row % 2];
  const float total = terms.totals ? terms.totals[row] : 0, multiplier = float(problem.multiplier());
  for (int first = 0; first < n; first += kBatch) {
    const int count = min(kBatch, int(n) - first);
    __syncthreads();
    query.for_each_logit(first, first + count, [&](int j, float logit) {
      float gradient = (softmax.weight * exp_logit(logit - softmax.finite_max) + total) * query.map.slope(logit, true);
      if (j == marks.label) gradient = terms.at_label[row];
      if (j == marks.excluded) gradient = 0;
      dz[j - first] = gradient;
      if (out.logits) out.logits[row * n + j] = gradient;
    });
    __syncthreads();
    for (int64_t column = threadIdx.x; column < d; column += kThreads) {
      if (out.a_sums) {
        float sum = 0;
#pragma unroll 8
        for (int j = 0; j < count; ++j) sum = fmaf(dz[j], query.b.at(first + j, column), sum);
        out.a_sums[row * d + column] = first ? out.a_sums[row * d + column] + sum : sum;
      }
      if (out.b) {
        const float x = query.a.at(row, column) * multiplier;
#pragma unroll 8
        for (int j = 0; j < count; ++j) out.b[(row * n + first + j) * d + column] = T(dz[j] * x);
      }
    }
  }
}

FUSED_DEFINE(per_query_forward, cudaStream_t stream, LogitsArguments problem, Candidates all, RowParts out) {
  forward_kernel<<<problem.m, kThreads, 0, stream>>>(problem, all, lanes_for(ceil_div(problem.d, 8)), out);
}

FUSED_DEFINE(per_query_backward, cudaStream_t stream, LogitsArguments problem, Candidates all, Terms terms,
             Gradients out) {
  backward_kernel<<<problem.m, kThreads, 0, stream>>>(problem, all, lanes_for(ceil_div(problem.d, 8)), terms, out);
}

}  // namespace fused::contrastive
