// The gradient of a or of b, where only the few scores that a search chose have an upstream gradient. Each row of it is
// a weighted sum of some rows of the other operand.
//
// A block computes up to 256 columns of one row, and splits the terms of the sum among groups of lanes. The terms are
// added in a fixed order. The kernel is bound by L2, or memory-bound if the other operand does not fit in L2.
#include "common/layout.cuh"
#include "contrastive/operand.cuh"

namespace fused::search {

using contrastive::Strided;
using contrastive::T;

constexpr int kThreads = 128;
constexpr int kLoads = 4;  // the loads that each thread has in flight

// The upstream gradients (`weights`) and the columns of the chosen scores, both [rows of a, k].
struct Chosen {
  const float* weights;
  const int64_t* columns;
  int64_t k;
};

struct alignas(8) Term {
  int row;
  float weight;
};

// The chosen scores, sorted by column: column j has the terms from begins[j] up to ends[j].
struct ByColumns {
  Term* terms;
  int *begins, *ends;
};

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

constexpr int kSortingWarps = 16;
constexpr int kLongestSegment = 1024;  // so that the warps' counts take 64 KiB

// A stable counting sort of the chosen scores by column, with one block per segment. Each warp handles a range of rows,
// and uses `unsorted` as scratch for the column that each chose, relative to the segment. Terms of weight zero are
// dropped: those of fully masked segments would all pile up on the first column.
__global__ __launch_bounds__(kSortingWarps* kWarp) void sort_kernel(Chosen chosen, int rows, int length, Term* unsorted,
                                                                    ByColumns out) {
  extern __shared__ int counts[];  // [warps, length]
  __shared__ int totals[kLongestSegment];
  const int segment = blockIdx.x, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp,
            run = ceil_div(rows, kSortingWarps);
  const int first = warp * run, end = min(first + run, rows);
  int* own = counts + warp * length;
  unsorted += segment * rows;
  for (int i = lane; i < length; i += kWarp) own[i] = 0;
  __syncwarp();
#pragma unroll 4
  for (int row = first + lane; row < end; row += kWarp) {
    const int64_t at = row * chosen.k + segment;
    const Term term{int(__ldg(chosen.columns + at)) - segment * length, __ldg(chosen.weights + at)};
    unsorted[row] = term;
    if (term.weight != 0) atomicAdd(own + term.row, 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    int before = 0;
    for (int w = 0; w < kSortingWarps; ++w) {
      const int count = counts[w * length + i];
      counts[w * length + i] = before, before += count;
    }
    totals[i] = before;
  }
  __syncthreads();
  // Each warp computes the same prefix sums, which say where each column's terms begin.
  for (int start = 0, before = segment * rows; start < length; start += kWarp) {
    const int i = start + lane, total = i < length ? totals[i] : 0, through = before + warp_prefix_sum(total);
    if (i < length) own[i] += through - total;
    if (i < length && warp == 0)
      out.begins[segment * length + i] = through - total, out.ends[segment * length + i] = through;
    before = __shfl_sync(kFullWarp, through, kWarp - 1);
  }
  const auto load = [&](int row) { return row < end ? unsorted[row] : Term{}; };
  Term next = load(first + lane);
  for (int row = first + lane; row - lane < end; row += kWarp) {
    const Term term = next;
    next = load(row + kWarp);
    const bool counted = term.weight != 0;
    __syncwarp();
    const unsigned alike = __match_any_sync(kFullWarp, counted ? term.row : -1);
    const int place = counted ? own[term.row] + __popc(alike & ((1u << lane) - 1)) : 0;
    __syncwarp();
    if (counted) out.terms[place] = {row, term.weight};
    if (counted && alike >> lane == 1) own[term.row] = place + 1;
  }
}

// Sorts for a search by segments, in which each row has chosen one column in each of k segments of `length` columns.
FUSED_DEFINE(sort_segments, cudaStream_t stream, Chosen chosen, int64_t rows, int64_t length, Term* unsorted,
             ByColumns out) {
  constexpr int kBytes = kSortingWarps * sizeof(int);
  check(cudaFuncSetAttribute(sort_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes * kLongestSegment));
  sort_kernel<<<chosen.k, kSortingWarps * kWarp, kBytes * length, stream>>>(chosen, rows, length, unsorted, out);
}

}  // namespace fused::search
