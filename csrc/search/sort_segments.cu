// Sorts the scores that a search by segments chose, so that gradient.cu finds each column's terms together.
#include "common/entry.cuh"
#include "common/numeric.cuh"
#include "search/chosen.cuh"

namespace fused::search {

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
