// Helpers for converting values to and from the planes that the tensor cores read.
#pragma once

#include "contrastive/problem.cuh"

namespace fused::contrastive {

// How many lanes work together on a row of this many pieces: the next power of two, up to a warp.
inline int lanes_for(int64_t pieces) {
  int lanes = 1;
  while (lanes < kWarp && lanes < pieces) lanes *= 2;
  return lanes;
}

// The maximum of non-negative values over a block of whole warps. Every thread gets the result.
__device__ __forceinline__ float block_max(float value) {
  __shared__ uint32_t warps[kWarp];
  const uint32_t bits = __reduce_max_sync(kFullWarp, __float_as_uint(value));
  __syncthreads();  // an earlier call may still be reading `warps`
  if (Place::lane() == 0) warps[threadIdx.x / kWarp] = bits;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kFullWarp, Place::lane() < blockDim.x / kWarp ? warps[Place::lane()] : 0));
}

// The biased exponent of a number: at least 1, but 0 for a zero, an infinity or a NaN.
__device__ __forceinline__ int exponent_of(float value) {
  return value != 0 && fabsf(value) <= FLT_MAX ? max(__float_as_int(fabsf(value)) >> 23, 1) : 0;
}

__device__ __forceinline__ float power_of_two(int biased_exponent) { return __int_as_float(biased_exponent << 23); }

// Statistics of the biased exponents of a set of numbers. Zeros, infinities and NaNs are not counted. A "line" is a
// row or a column.
struct Exponents {
  int largest = 0, least_line = 255;  // `least_line` is the smallest of the lines' largest exponents
  int64_t sum = 0, count = 0;

  __device__ __forceinline__ void add_line(int its_largest) {
    largest = max(largest, its_largest);
    if (its_largest) least_line = min(least_line, its_largest);
  }

  __device__ __forceinline__ bool has_mean_below_largest_by(int gap) const { return sum < count * (largest - gap); }

  // Combines the statistics over a block of whole warps. Every thread gets the result.
  __device__ __forceinline__ Exponents across_block() const {
    return {int(block_max(largest)), 255 - int(block_max(255 - least_line)), block_sum(sum), block_sum(count)};
  }
};

// The power of two by which `largest` must be divided to land in [2^14, 2^15). The result is limited so that both
// it and its inverse are normal numbers.
__device__ __forceinline__ float dequant_scale_for(float largest) {
  const int exponent = __float_as_int(largest) >> 23;
  return largest > 0 ? __int_as_float(max(exponent - 14, 1) << 23) : 1.f;
}

// Stores eight values times `factor`. With two planes of float16, an infinity goes into the low plane only. That
// plane is multiplied only by the other operand's high plane, so the infinite products keep their signs.
__device__ __forceinline__ void store_chunk(const Matrix& out, int64_t row, int64_t column,
                                            const Vector<float, 8>& values, float factor, bool wide_range = false) {
  Vector<uint32_t, 4> high, low;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float first = values.at[2 * i] * factor, second = values.at[2 * i + 1] * factor;
    const auto bounded = [](float x) { return kPlanes == 2 ? fminf(fmaxf(x, -65504.f), 65504.f) : x; };
    high.at[i] = pack_pair<Element>(bounded(first), bounded(second));
    if constexpr (kPlanes == 2) low.at[i] = pack_remainders(first, second, high.at[i]);
    if (kSplit && wide_range) pack_halves(first, second, high.at[i], low.at[i]);
  }
  uint16_t* target = static_cast<uint16_t*>(out.data) + row * out.stride + column;
  store_vector(reinterpret_cast<uint32_t*>(target), high);
  if (kPlanes == 2 || (kSplit && wide_range)) store_vector(reinterpret_cast<uint32_t*>(target + out.plane_stride), low);
}

// Loads the eight values that store_chunk has stored in planes of float16.
__device__ __forceinline__ Vector<float, 8> load_chunk(const Matrix& in, int64_t row, int64_t column, bool wide_range) {
  const Element* source = static_cast<const Element*>(in.data) + row * in.stride + column;
  const auto high = load_vector<4>(reinterpret_cast<const uint32_t*>(source));
  Vector<uint32_t, 4> low{};
  if (kPlanes == 2 || wide_range) low = load_vector<4>(reinterpret_cast<const uint32_t*>(source + in.plane_stride));
  Vector<float, 8> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto halves = [](const uint32_t& bits) { return __half22float2(reinterpret_cast<const __half2&>(bits)); };
    float2 pair = halves(high.at[i]);
    if (kPlanes == 2) pair.x += halves(low.at[i]).x, pair.y += halves(low.at[i]).y;
    if (wide_range) pair = join_halves(high.at[i], low.at[i]);
    values.at[2 * i] = pair.x, values.at[2 * i + 1] = pair.y;
  }
  return values;
}

}  // namespace fused::contrastive
