// Vectorised loads and stores of N consecutive elements. `Packed` holds them as raw 32-bit words, so that the compiler
// does not unpack them, and thereby wait for the load, before they are used.
#pragma once

#include "common/ptx.cuh"
#include "conv/geometry.cuh"

namespace fused {

// An optimisation barrier: forces the value to be computed here and held in a register. Otherwise the compiler
// recomputes it at each use, which added 50% to the instructions of a 7x7 filter.
__device__ __forceinline__ void pin_in_register(float& x) { asm volatile("" : "+f"(x)); }
__device__ __forceinline__ void pin_in_register(int& x) { asm volatile("" : "+r"(x)); }
template <typename U>
__device__ __forceinline__ void pin_in_register(U*& x) { asm volatile("" : "+l"(x)); }

template <int N>
struct Packed {
  static constexpr int kBytes = N * sizeof(T), kWords = (kBytes + 3) / 4;
  static_assert(kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes == 16);

  uint32_t word[kWords];

  __device__ __forceinline__ void load(const T* source) {
    if constexpr (kBytes == 16) {
      const uint4 v = __ldg(reinterpret_cast<const uint4*>(source));
      word[0] = v.x, word[1] = v.y, word[2] = v.z, word[3] = v.w;
    } else if constexpr (kBytes == 8) {
      const uint2 v = __ldg(reinterpret_cast<const uint2*>(source));
      word[0] = v.x, word[1] = v.y;
    } else if constexpr (kBytes == 4) {
      word[0] = __ldg(reinterpret_cast<const uint32_t*>(source));
    } else {
      word[0] = __ldg(reinterpret_cast<const uint16_t*>(source));
    }
  }

  __device__ __forceinline__ float operator[](int i) const { return masked(i, ~0u); }

  // Returns element i if all bits of `mask` are set, and zero if none is.
  __device__ __forceinline__ float masked(int i, uint32_t mask) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word[i] & mask);
    } else if constexpr (std::is_same_v<T, bfloat16>) {
      return __uint_as_float(i % 2 ? word[i / 2] & mask & 0xffff0000u : word[i / 2] * (mask & 0x10000u));
    } else {
      return __half2float(__ushort_as_half((word[i / 2] & mask) >> i % 2 * 16));
    }
  }
};

template <typename U = T>
__device__ __forceinline__ uint32_t rounded_word(const float* values, int word) {
  if constexpr (sizeof(U) == 4) return __float_as_uint(values[word]);
  else return pack_pair<U>(values[2 * word], values[2 * word + 1]);
}

// Rounds two floats to T exactly as `store_rounded` does, without storing them.
__device__ __forceinline__ Packed<2> rounded_pair(const float* values) {
  Packed<2> pair;
#pragma unroll
  for (int i = 0; i < Packed<2>::kWords; ++i) pair.word[i] = rounded_word(values, i);
  return pair;
}

// Rounds N floats, and stores them in one access.
template <int N>
__device__ __forceinline__ void store_rounded(T* target, const float* values) {
  if constexpr (N == 1) {
    *target = T(values[0]);
  } else {
    uint32_t word[Packed<N>::kWords];
#pragma unroll
    for (int i = 0; i < Packed<N>::kWords; ++i) word[i] = rounded_word(values, i);
    if constexpr (sizeof(word) == 16) __stwb(reinterpret_cast<uint4*>(target), {word[0], word[1], word[2], word[3]});
    else if constexpr (sizeof(word) == 8) __stwb(reinterpret_cast<uint2*>(target), {word[0], word[1]});
    else *reinterpret_cast<uint32_t*>(target) = word[0];
  }
}

}  // namespace fused
