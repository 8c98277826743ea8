// Forward for narrow operands: the rows' softmax and, with FUSED_EXPECTS, its product
// with b, as in flash attention. See stream.cuh for the tiling and what bounds it.
#include "contrastive/stream.cuh"

namespace fused::contrastive {

FUSED_DEFINE(stream_forward, cudaStream_t queue, LogitsArguments problem, Operand a, Operand b, RowParts rows,
             float* products) {
  stream::launch<stream::Forward<FUSED_EXPECTS>>(queue, a.matrix, b.matrix, rows.parts,
                                                 {problem, a.dequant_scale, b.dequant_scale, rows, products, b.matrix.columns});
}

}  // namespace fused::contrastive
