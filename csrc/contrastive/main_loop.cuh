// Selects the GEMM main loop and its tile from macros. CLUSTER is the cluster size of Hopper's loop, or 0 for the
// portable one. With SKIPS, Hopper's loop skips the rows that a count on the device says are not needed (LiveRows).
#pragma once

#include "contrastive/problem.cuh"

#if FUSED_CLUSTER
#include "common/gemm_sm90.cuh"
#else
#include "common/gemm_sm80.cuh"
#endif

namespace fused::contrastive {

using GemmTile = Fragment<FUSED_HEIGHT / kBox, FUSED_WIDTH>;

template <bool kTransposeA = false, bool kTransposeB = false>
#if FUSED_CLUSTER
using Gemm = sm90::Gemm<Element, kFormat, GemmTile, FUSED_ALTERNATE, FUSED_CLUSTER, kTransposeA, kTransposeB,
                        false, FUSED_SKIPS>;
#else
using Gemm = sm80::Gemm<Element, kFormat, GemmTile, kTransposeA, kTransposeB>;
#endif

}  // namespace fused::contrastive
