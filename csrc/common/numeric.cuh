// Element types, vectors of them, and reductions across a warp or a block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <functional>

namespace fused {

// Element types go by their names in torch, so that Python can pass one in a macro.
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;
using float64 = double;
using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;

constexpr int kWarp = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// N elements, aligned so that they are loaded and stored in as few accesses as their size allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load_vector(const T* source) {
  return *reinterpret_cast<const Vector<T, N>*>(source);
}

template <int N, typename T>
__device__ __forceinline__ void store_vector(T* target, const Vector<T, N>& value) {
  *reinterpret_cast<Vector<T, N>*>(target) = value;
}

// Combines the values of lanes that lie `step` apart, within each aligned group of `lanes` lanes.
// Both are powers of two. Each of those lanes gets the result.
template <typename T, typename Combine>
__device__ __forceinline__ T across_lanes(T value, int step, int lanes, Combine combine) {
#pragma unroll
  for (; step < lanes; step *= 2) value = combine(value, __shfl_xor_sync(kFullWarp, value, step));
  return value;
}

template <typename T>
__device__ __forceinline__ T max_across(T value, int step, int lanes) {
  return across_lanes(value, step, lanes, [](T x, T y) { return max(x, y); });
}

// The sum over each aligned group of `lanes` lanes (a power of two), in every lane of the group.
template <typename T>
__device__ __forceinline__ T warp_sum(T value, int lanes = kWarp) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ int warp_prefix_sum(int value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int before = __shfl_up_sync(kFullWarp, value, step);
    value += threadIdx.x % kWarp >= step ? before : 0;
  }
  return value;
}

// The sum over a one-dimensional block of whole warps, in every thread, in a fixed order.
template <typename T>
__device__ __forceinline__ T block_sum(T value) {
  __shared__ T sums[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading `sums`
  if (lane == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarp ? sums[lane] : T(0));
}

// The block_sum of term(i) for all i below `count`, with several loads in flight in each thread.
template <typename Term>
__device__ __forceinline__ double block_sum(int64_t count, Term term) {
  constexpr int kBatch = 8;
  double sum = 0;
  for (int64_t first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
    float terms[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) terms[k] = term(min(first + k * blockDim.x, count - 1));
#pragma unroll
    for (int k = 0; k < kBatch; ++k) sum += first + k * blockDim.x < count ? terms[k] : 0;
  }
  return block_sum(sum);
}

}  // namespace fused
