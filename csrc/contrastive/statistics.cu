// Forward for any d: computes the logits of a block of rows, and reduces them tile by tile without storing them.
//
// This is a GEMM (main_loop.cuh) with the epilogue of statistics.cuh. Each tile writes one partial sum for each of
// its rows, and for each of its columns if asked, and merge.cu combines them. From a d of about 256 on, the tensor
// cores are the bottleneck, and below that the exponentials are.
#include "contrastive/statistics.cuh"

FUSED_ENTRY(statistics, fused::contrastive::statistics<false>)
