// Thin wrappers of the PTX that tensor-core kernels need on every GPU from sm_80 on.
// Shared memory is passed as a 32-bit address.
#pragma once

#include <type_traits>

#include "numeric.cuh"

namespace fused {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Accurate to 2 ulp. Results below 2^-126 are flushed to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Has a relative error of up to 2^-11.
__device__ __forceinline__ float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Two floats rounded to a 16-bit type, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// The inverse of pack_pair.
template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, float16>) return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Like pack_pair for float16, but it saturates to the largest finite number and never gives an infinity.
__device__ __forceinline__ uint32_t pack_finite_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// The remainders `first - high.x` and `second - high.y` as a float16 pair, where `high` is the rounded pair.
__device__ __forceinline__ uint32_t pack_remainders(float first, float second, uint32_t high) {
  const float2 rounded = unpack_pair<float16>(high);
  return pack_pair<float16>(first - rounded.x, second - rounded.y);
}

// The upper 16 bits of two floats as a pair, and their lower 16 bits as another.
__device__ __forceinline__ void pack_halves(float first, float second, uint32_t& upper, uint32_t& lower) {
  upper = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  lower = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x5410);
}

// The inverse of pack_halves.
__device__ __forceinline__ float2 join_halves(uint32_t upper, uint32_t lower) {
  return {__uint_as_float(__byte_perm(lower, upper, 0x5410)), __uint_as_float(__byte_perm(lower, upper, 0x7632))};
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_into_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The bits of the nearest TF32 number. Ties go to even, as they do in float16. Needs sm_90.
__device__ __forceinline__ uint32_t round_to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Barrier 0 belongs to __syncthreads.
__device__ __forceinline__ void barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Starts a 16-byte copy that reads only the first `bytes` bytes, and fills the rest with zeros.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

#define FUSED_MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                             \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sum[16x8] += a[16x16] b[16x8], across a warp.
template <typename T>
__device__ __forceinline__ void mma_16x8(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, float16>) {
    FUSED_MMA("f16");
  } else {
    FUSED_MMA("bf16");
  }
}

#undef FUSED_MMA

// sum[16x8] += a[16x8] b[8x8] in TF32, across a warp.
__device__ __forceinline__ void mma_tf32_16x8(float* sum, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace fused
