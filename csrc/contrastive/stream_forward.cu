// Forward for operands with a small d. It computes the softmax of the rows and, with FUSED_EXPECTS, its product
// with b, as flash attention does. stream.cuh describes the tiling, and its two main loops their bottlenecks.
#include "contrastive/stream.cuh"

namespace fused::contrastive {

FUSED_DEFINE(stream_forward, cudaStream_t queue, LogitsArguments problem, Operand a, Operand b, RowParts rows,
             float* products) {
  stream::launch<stream::Forward<FUSED_EXPECTS>>(
      queue, a.matrix, b.matrix, rows.parts,
      {problem, a.dequant_scale, b.dequant_scale, rows, products, b.matrix.columns});
}

}  // namespace fused::contrastive
