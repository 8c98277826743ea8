// Sorts a cross-entropy's rows so that those which need no product come last, and counts the rest.
//
// A row whose label is ignored has a loss and gradients of zero, unless eager would multiply that
// zero by something that is not finite. So it is left out only if its operand, all of b, the bias
// and the scale are too small for a logit to overflow. Bound by memory; b is read only if a row
// depends on it.
#include "contrastive/problem.cuh"

namespace fused::contrastive {

constexpr int kThreads = 256, kSortThreads = kWarp * kWarp;
constexpr float kLargestOperand = 0x1p40f, kLargestScale = 0x1p16f, kLargestBias = 0x1p126f;

struct Findings {
  int has_idle_row, has_large_column;
};

// By a whole warp. A NaN is not small.
__device__ __forceinline__ bool is_small(const Strided& operand, int64_t row, int64_t width) {
  bool small = true;
#pragma unroll 4
  for (int64_t column = 8 * Place::lane(); column < width; column += 8 * kWarp) {
    const auto values = operand.chunk(row, column, width);
#pragma unroll
    for (int i = 0; i < 8; ++i) small &= fabsf(values.at[i]) < kLargestOperand;
  }
  return __all_sync(kFullWarp, small);
}

__global__ void find_idle_rows_kernel(const __grid_constant__ LogitsArguments problem, Strided a, bool* is_idle,
                                      Findings* findings) {
  const int64_t row = thread_index() / kWarp;
  if (row >= problem.m) return;
  const bool idle = problem.is_ignored(problem.labels.get(row)) && is_small(a, row, problem.d);
  if (Place::lane()) return;
  is_idle[row] = idle;
  if (idle) findings->has_idle_row = 1;
}

__global__ void find_large_columns_kernel(const __grid_constant__ LogitsArguments problem, Strided b,
                                          Findings* findings) {
  if (!findings->has_idle_row) return;
  for (int64_t row = thread_index() / kWarp; row < problem.n; row += gridDim.x * (kThreads / kWarp)) {
    const bool bias_is_small = !problem.bias || problem.bias[row] < kLargestBias;
    if (!(is_small(b, row, problem.d) && bias_is_small)) findings->has_large_column = 1;
  }
}

// Row `order[i]` goes to place i, and row i to place `places[i]`.
struct Sorted {
  int64_t *order, *places;
  int* count;  // at least 1, so that the first block of rows writes every sum
};

// By one block. The needed rows keep their order, and the others fill up from the end.
__global__ void sort_rows_kernel(const __grid_constant__ LogitsArguments problem, const bool* is_idle,
                                 const Findings* findings, Sorted out) {
  __shared__ int of_warp[kWarp];
  const bool all_are_needed = findings->has_large_column || !(fabs(problem.multiplier()) < kLargestScale);
  const int lane = Place::lane(), warp = threadIdx.x / kWarp;
  int count = 0;
  for (int64_t first = 0; first < problem.m; first += kSortThreads) {
    const int64_t row = first + threadIdx.x;
    const bool is_needed = row < problem.m && (all_are_needed || !is_idle[row]);
    const unsigned lanes = __ballot_sync(kFullWarp, is_needed);
    if (lane == 0) of_warp[warp] = __popc(lanes);
    __syncthreads();
    const int before =
        count + __reduce_add_sync(kFullWarp, lane < warp ? of_warp[lane] : 0) + __popc(lanes & ((1u << lane) - 1));
    count += __reduce_add_sync(kFullWarp, of_warp[lane]);
    const int64_t place = is_needed ? before : problem.m - 1 - (row - before);
    if (row < problem.m) out.order[place] = row, out.places[row] = place;
    __syncthreads();
  }
  if (threadIdx.x == 0) *out.count = max(count, 1);
}

FUSED_DEFINE(sort_rows, cudaStream_t stream, LogitsArguments problem, Strided a, Strided b, bool* is_idle,
             Findings* findings, Sorted out) {
  check(cudaMemsetAsync(findings, 0, sizeof(Findings), stream));
  find_idle_rows_kernel<<<ceil_div(problem.m * kWarp, kThreads), kThreads, 0, stream>>>(problem, a, is_idle, findings);
  find_large_columns_kernel<<<8 * multiprocessor_count(), kThreads, 0, stream>>>(problem, b, findings);
  sort_rows_kernel<<<1, kSortThreads, 0, stream>>>(problem, is_idle, findings, out);
}

}  // namespace fused::contrastive
