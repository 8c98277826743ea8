// Forward at any width: the logits of a block of rows, reduced tile by tile and never stored.
//
// A product (main_loop.cuh) with the epilogue of statistics.cuh. Each tile leaves one sum for each
// of its rows, and of its columns if asked, which merge.cu combines. From a width of about 256 on
// it is bound by the tensor cores, and below that by the exponentials.
#include "contrastive/statistics.cuh"

FUSED_ENTRY(statistics, fused::contrastive::statistics<false>)
