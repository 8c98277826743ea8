// Hopper's asynchronous MMA (wgmma), in which a warpgroup multiplies 64 x 16 by 16 x N. Needs sm_90a.
#pragma once

#include "tile.cuh"

namespace fused {

// The wgmma descriptor of an operand that is stored in swizzled boxes. The inner dimension is the contiguous one.
// With kTransposed the outer dimension is contiguous, and its next 64 elements start `box_distance` bytes later.
template <bool kTransposed>
struct SharedOperand {
  uint64_t descriptor;

  __device__ __forceinline__ static SharedOperand at(uint32_t address, uint32_t box_distance = kBoxBytes) {
    constexpr uint64_t kSwizzle128 = uint64_t(1) << 62, kRowGroups = uint64_t(kSwizzleBytes >> 4) << 32;
    const uint32_t leading = kTransposed ? box_distance >> 4 : 1;
    return {kSwizzle128 | kRowGroups | leading << 16 | (address & 0x3ffff) >> 4};
  }

  __device__ __forceinline__ SharedOperand plus(uint32_t bytes) const {
    return {(descriptor & ~uint64_t(0xffffffff)) | (uint32_t(descriptor) + (bytes >> 4))};
  }

  // The k-th slice of 16 elements of the inner dimension.
  __device__ __forceinline__ SharedOperand step(int k) const {
    return plus(k * (kTransposed ? 16 * kBoxRowBytes : 32));
  }
};

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// For each tile width, the accumulators' placeholders in the instruction (PLACES) and their asm operands (SUMS).
#define FUSED_PLACES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSED_PLACES_128 FUSED_PLACES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSED_PLACES_192 FUSED_PLACES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSED_PLACES_256 FUSED_PLACES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FUSED_FOUR(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define FUSED_SIXTEEN(i) FUSED_FOUR(i), FUSED_FOUR(i + 4), FUSED_FOUR(i + 8), FUSED_FOUR(i + 12)
#define FUSED_SUMS_64 FUSED_SIXTEEN(0), FUSED_SIXTEEN(16)
#define FUSED_SUMS_128 FUSED_SUMS_64, FUSED_SIXTEEN(32), FUSED_SIXTEEN(48)
#define FUSED_SUMS_192 FUSED_SUMS_128, FUSED_SIXTEEN(64), FUSED_SIXTEEN(80)
#define FUSED_SUMS_256 FUSED_SUMS_192, FUSED_SIXTEEN(96), FUSED_SIXTEEN(112)

#define FUSED_WGMMA_OF(type, n, flag, operands, ...)                                             \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                                 \
               " wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
               " {" FUSED_PLACES_##n "}, " operands "; }"                                        \
               : FUSED_SUMS_##n                                                                  \
               : "r"(int(add)), __VA_ARGS__)
#define FUSED_WGMMA(n, ...)                                                                      \
  if constexpr (kSums * 2 == n && std::is_same_v<T, float16>) FUSED_WGMMA_OF("f16", n, __VA_ARGS__); \
  if constexpr (kSums * 2 == n && std::is_same_v<T, bfloat16>) FUSED_WGMMA_OF("bf16", n, __VA_ARGS__)

// sum = a b, plus sum if `add`.
template <typename T, int kSums, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma(float (&sum)[kSums], SharedOperand<kTransposeA> a,
                                      SharedOperand<kTransposeB> b, bool add) {
  static_assert(kSums == 32 || kSums == 64 || kSums == 96 || kSums == 128);
#define FUSED_INPUTS "l"(a.descriptor), "l"(b.descriptor), "n"(int(kTransposeA)), "n"(int(kTransposeB))
  FUSED_WGMMA(64, "%32", "%33, %34, add, 1, 1, %35, %36", FUSED_INPUTS);
  FUSED_WGMMA(128, "%64", "%65, %66, add, 1, 1, %67, %68", FUSED_INPUTS);
  FUSED_WGMMA(192, "%96", "%97, %98, add, 1, 1, %99, %100", FUSED_INPUTS);
  FUSED_WGMMA(256, "%128", "%129, %130, add, 1, 1, %131, %132", FUSED_INPUTS);
#undef FUSED_INPUTS
}

// The same, with `a` in four registers: 16 columns of a Fragment's slab, packed in pairs.
template <typename T, int kSums, bool kTransposeB>
__device__ __forceinline__ void wgmma(float (&sum)[kSums], const uint32_t* a, SharedOperand<kTransposeB> b, bool add) {
  static_assert(kSums == 32 || kSums == 64 || kSums == 128);
#define FUSED_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor), "n"(int(kTransposeB))
  FUSED_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1, %38", FUSED_INPUTS);
  FUSED_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1, %70", FUSED_INPUTS);
  FUSED_WGMMA(256, "%128", "{%129, %130, %131, %132}, %133, add, 1, 1, %134", FUSED_INPUTS);
#undef FUSED_INPUTS
}

// sum = a b over one box of the inner dimension, for float32 operands in two planes. Tensor cores truncate when
// they accumulate, so the small products (low x high) come first, and callers add up the boxes on the CUDA cores.
// kSwapped selects Order::kSwapped, which gives the same bits as the transposed product.
template <bool kSwapped = false, int kSums, typename A, typename B>
__device__ __forceinline__ void wgmma_planes(float (&sum)[kSums], A a, A a_low, B b, B b_low) {
#pragma unroll
  for (int term = 0; term < 3; ++term) {
#pragma unroll
    for (int k = 0; k < kBox / 16; ++k) {
      wgmma<float16>(sum, (term == kSwapped ? a_low : a).step(k), (term == !kSwapped ? b_low : b).step(k), term || k);
    }
  }
}

}  // namespace fused
