// Forward at any width: the logits of a block of rows, reduced tile by tile and never stored.
//
// A product (main_loop.cuh) with the epilogue of statistics.cuh. Each tile leaves one sum for each
// of its rows, and of its columns if asked, which merge.cu combines. From a width of about 256 on
// it is bound by the tensor cores, and below that by the exponentials.
#include "contrastive/statistics.cuh"

namespace fused::contrastive {

cudaError_t statistics(cudaStream_t stream, Problem problem, Operand a, Operand b, int64_t first, int64_t count,
                       RowParts rows, ExpSum* columns) {
  const GemmJob job = GemmJob{a.matrix.slice(first, count), b.matrix}.in_format(problem.wide_range);
  return Gemm<>::launch<Statistics<false>>(stream, job, {problem.slice(first, count), a.unit, b.unit, rows, columns});
}

}  // namespace fused::contrastive

FUSED_ENTRY(statistics, fused::contrastive::statistics)
