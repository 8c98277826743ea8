// Forms the first block of dz of a symmetric loss without computing its logits a second time.
//
// Forward processes that block last, and stores exp(z - the row's maximum within the tile) in bfloat16. All row and
// column sums are then known, so one memory-bound pass turns the exponentials into dz in place. If the maxima are
// so far apart that a column's exponentials may have underflowed, the pass sets `*again`, and logit_gradient.cu
// recomputes the block.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/operand.cuh"
#include "contrastive/statistics.cuh"

namespace fused::contrastive {

static_assert(std::is_same_v<T, bfloat16> && kColumns);

constexpr int kThreads = 128, kRowsEach = 8;
// How far a row's maximum within a tile may exceed the reference logit (see Factors), in powers of two. A column's
// maximum is at most 60 below the reference, so its exponentials still have 26 powers of two before they underflow.
constexpr float kHighestMax = 40;

// A thread handles eight columns of kRowsEach rows. `tiles` has the maximum of each row in each tile, and its shape
// is [columns of tiles, rows].
__global__ __launch_bounds__(kThreads) void weigh_exponentials_kernel(Matrix exponentials, const ExpSum* tiles,
                                                                      Terms terms, int* again) {
  const int left = 8 * (blockIdx.x * kThreads + threadIdx.x), top = blockIdx.y * kRowsEach;
  if (left >= exponentials.columns) return;
  const float reference = *terms.factors.reference;
  Vector<T, 8> powers[kRowsEach];
  float maxima[kRowsEach], row_factors[kRowsEach];
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r) {
    const int64_t row = min(top + r, int(exponentials.rows) - 1);
    powers[r] = load_vector<8>(static_cast<const T*>(exponentials.data) + row * exponentials.stride + left);
    maxima[r] = tiles[left / GemmTile::kWidth * exponentials.rows + row].finite_max - reference;
    row_factors[r] = terms.factors.rows[row];
  }
  const auto column_factors = load_vector<8>(terms.factors.columns + left);
  bool is_lost = isnan(column_factors.at[0]);
#pragma unroll
  for (int r = 0; r < kRowsEach; ++r) {
    const int row = top + r;
    if (row >= exponentials.rows) break;
    is_lost |= isnan(row_factors[r]) | !(maxima[r] <= kHighestMax);
    const float rescale = exp_logit(maxima[r]);
    Vector<float, 8> gradient;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      gradient.at[i] = float(powers[r].at[i]) * rescale * (row_factors[r] + column_factors.at[i]);
      if (left + i == row) gradient.at[i] = terms.at_label[row];
    }
    store_chunk(exponentials, row, left, gradient, 1);
  }
  if (is_lost) *again = 1;
}

FUSED_DEFINE(weigh_exponentials, cudaStream_t stream, Matrix exponentials, const ExpSum* tiles, Terms terms,
             int* again) {
  check(cudaMemsetAsync(again, 0, sizeof(int), stream));
  const dim3 grid(ceil_div(exponentials.columns, 8 * kThreads), ceil_div(exponentials.rows, kRowsEach));
  weigh_exponentials_kernel<<<grid, kThreads, 0, stream>>>(exponentials, tiles, terms, again);
}

}  // namespace fused::contrastive

FUSED_ENTRY(statistics, fused::contrastive::statistics<true>)
