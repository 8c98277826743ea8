// One tensor-core product for all types, in terms of words: a TF32 number, or two of 16 bits.
#pragma once

#include "common/ptx.cuh"

namespace fused {

// The tensor cores would truncate, which doubles the error and biases it. Ties go away from zero,
// which unlike round_to_tf32 needs no sm_90.
__device__ __forceinline__ uint32_t round_away_to_tf32(float x) {
  uint32_t word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// sum[16x8] += a[16 x 8 words] b[8 words x 8], across a warp. With g = lane / 4 and t = lane % 4,
// a lane holds a(g, t), a(g + 8, t), a(g, t + 4), a(g + 8, t + 4); b(t, g), b(t + 4, g); and
// sum(g, 2t), sum(g, 2t + 1), sum(g + 8, 2t), sum(g + 8, 2t + 1).
template <typename T>
__device__ __forceinline__ void mma_words(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (sizeof(T) == 2) {
    mma_16x8<T>(sum, a, b);
  } else {
    mma_tf32_16x8(sum, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
  }
}

}  // namespace fused
