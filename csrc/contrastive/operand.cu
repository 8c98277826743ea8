// Copies an operand with any strides into aligned rows, padded with zeros to a multiple of eight columns.
//
// float32 is split into two planes, in the format and with the dequantisation scale that survey.cu has chosen. A
// thread moves eight elements at a time. The kernel is memory-bound.
#include "contrastive/operand.cuh"

namespace fused::contrastive {

constexpr int kThreads = 512, kMostBlocks = 512;

// Adjacent threads run along the dimension in which the source has the smaller stride.
__global__ __launch_bounds__(kThreads) void pack_kernel(Strided source, int64_t d, Operand out, const int* wide_range) {
  const float factor = float(1 / or_one(out.dequant_scale));
  const bool is_wide = is_set(wide_range), by_rows = source.column_stride <= max(source.row_stride, int64_t(1));
  const uint32_t chunks = out.matrix.columns / 8, rows = out.matrix.rows, fast = by_rows ? chunks : rows;
  const uint32_t own = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  uint32_t outer = own / fast, inner = own % fast;
  while (outer < (by_rows ? rows : chunks)) {
    const int64_t row = by_rows ? outer : inner, column = 8 * int64_t(by_rows ? inner : outer);
    store_chunk(out.matrix, row, column, source.chunk(row, column, d), factor, is_wide);
    outer += step / fast, inner += step % fast;
    if (inner >= fast) inner -= fast, ++outer;
  }
}

FUSED_DEFINE(pack, cudaStream_t stream, Strided source, int64_t d, Operand out, const int* wide_range) {
  const int blocks = std::min<int64_t>(kMostBlocks, ceil_div(out.matrix.rows * out.matrix.columns / 8, kThreads));
  pack_kernel<<<blocks, kThreads, 0, stream>>>(source, d, out, wide_range);
}

}  // namespace fused::contrastive
