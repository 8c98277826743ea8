// Forms a block of dz from a single GEMM, for float16 and float32 operands, which are both held in planes of
// float16. exponentials.cu does the same for bfloat16.
//
// float16 lacks the range to hold exp(z - shift) before the row maximum is known. So the GEMM stores exp(z - the
// row's maximum within the tile), which is at most 1. Once the row sums are merged, one pass turns that in place
// into softmax(z), minus one at the label. Both are stored multiplied by kHeadroom. The GEMM is compute-bound, and
// the pass is memory-bound.
#include "contrastive/operand.cuh"
#include "contrastive/statistics.cuh"

namespace fused::contrastive {

static_assert(kNarrow && !kColumns);

constexpr int kThreads = 256, kChunksEach = 4;
constexpr int kSpan = 8 * kWarp * kChunksEach;  // the columns that a warp takes at once

// A warp handles one row. The last columns are processed first, because the GEMM has left them in L2.
__global__ __launch_bounds__(kThreads) void normalise_kernel(const __grid_constant__ LogitsArguments problem,
                                                             LiveRows live, Matrix block, const ExpSum* tiles,
                                                             const RowState* states, float* dequant_scale) {
  const int64_t row = thread_index() / kWarp;
  if (thread_index() == 0 && blockIdx.y == 0) *dequant_scale = 1 / kHeadroom;
  // The GEMMs that follow read whole boxes, so the live rows are rounded up to a multiple of kBox.
  if (row >= problem.m || row / kBox * kBox >= live.of(problem.m)) return;
  const bool wide_range = kSplit && is_set(problem.wide_range);
  const RowState state = states[row];
  const int label = problem.label(row), excluded = problem.exclusion(row);
  const float weight = (label >= 0) / state.sum;  // NaN for an ignored row that is not finite, as in eager
  for (int span = ceil_div(problem.n, kSpan) - 1 - blockIdx.y; span >= 0; span -= gridDim.y) {
    const auto column_of = [&](int chunk) { return int64_t(span) * kSpan + 8 * (chunk * kWarp + Place::lane()); };
    Vector<float, 8> chunks[kChunksEach];
    float maxima[kChunksEach];
#pragma unroll
    for (int k = 0; k < kChunksEach; ++k) {
      if (column_of(k) >= problem.n) break;
      chunks[k] = load_chunk(block, row, column_of(k), wide_range);
      maxima[k] = tiles[column_of(k) / GemmTile::kWidth * problem.m + row].finite_max;
    }
#pragma unroll
    for (int k = 0; k < kChunksEach; ++k) {
      if (column_of(k) >= problem.n) break;
      const float factor = exp_logit(maxima[k] - state.finite_max) * weight;
      const int to_label = label - column_of(k), to_excluded = excluded - column_of(k);
#pragma unroll
      for (float& value : chunks[k].at) value *= factor;
      if (unsigned(to_label) < 8 || unsigned(to_excluded) < 8) {
        const float slope = LogitMap(problem).slope(state.picked);
        const float at_label = (exp_logit(state.picked - state.finite_max) / state.sum - 1) * slope * kHeadroom;
#pragma unroll
        for (int i = 0; i < 8; ++i) chunks[k].at[i] = i == to_excluded ? 0 : i == to_label ? at_label : chunks[k].at[i];
      }
      store_chunk(block, row, column_of(k), chunks[k], 1, wide_range);
    }
  }
}

// Call this after the block's rows have been merged into `states`. Afterwards, dz is the block times
// `*dequant_scale`.
void normalise(cudaStream_t stream, LogitsArguments problem, Block block, const RowState* states,
               float* dequant_scale) {
  const dim3 grid(ceil_div(block.rows * kWarp, kThreads), std::min<int64_t>(ceil_div(problem.n, kSpan), 65535));
  normalise_kernel<<<grid, kThreads, 0, stream>>>(
      problem.slice(block.live.first, block.rows), block.live, block.exponentials, block.parts.sums,
      states + block.live.first, dequant_scale);
}

}  // namespace fused::contrastive

FUSED_ENTRY(statistics, fused::contrastive::statistics<true>)
FUSED_ENTRY(normalise, fused::contrastive::normalise)
