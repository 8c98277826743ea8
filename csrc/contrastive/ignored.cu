// Sorts a cross-entropy's rows so that those which the GEMMs can skip ("idle" rows) come last, and counts the rest.
//
// A row whose label is ignored has a loss and gradients of zero, unless eager would multiply that zero by an
// infinity or a NaN. So such a row is skipped only if its row of a, all of b, the bias and the scale are too small
// for a logit to overflow. The kernels are memory-bound, and b is read only if some row could be skipped.
#include "contrastive/problem.cuh"

namespace fused::contrastive {

constexpr int kThreads = 256, kSortThreads = kWarp * kWarp;
constexpr float kLargestOperand = 0x1p40f, kLargestScale = 0x1p16f, kLargestBias = 0x1p126f;

struct Findings {
  int has_idle_row, has_large_column;
};

// Whether all elements of a row are below kLargestOperand in magnitude, which a NaN is not. The whole warp must
// call it.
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

// The permutation and its inverse: position i holds row `order[i]`, and row i is at position `places[i]`.
struct Sorted {
  int64_t *order, *places;
  int* count;  // the number of needed rows, but at least 1, so that the first block of rows initialises every sum
};

// Runs as a single block. The needed rows keep their order, and the idle rows are placed from the end backwards.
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
