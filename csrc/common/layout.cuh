// Maps a flat index to offsets in strided tensors. fused_backend/ops/_layout.py is its Python counterpart.
#pragma once

#include <cstdint>

namespace fused {

// Divides by a number that is known at launch, in about a fifth of the instructions of a plain division.
struct Divisor {
  int64_t value;
  uint64_t reciprocal;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor), reciprocal(UINT64_MAX / divisor) {}

  // Divides `n` in place, and returns the remainder.
  __device__ __forceinline__ int64_t divide(int64_t& n) const {
    const int64_t estimate = __umul64hi(n, reciprocal);  // the quotient, or one less
    const int64_t remainder = n - estimate * value;
    const bool short_by_one = remainder >= value;
    n = estimate + short_by_one;
    return short_by_one ? remainder - value : remainder;
  }
};

constexpr int kMaxDims = 4;

// One shape that N tensors share, innermost dimension first, as Python passes it.
template <int N>
struct Layout {
  int64_t dims;
  int64_t size[kMaxDims];
  int64_t stride[N][kMaxDims];

  int64_t count() const {
    int64_t total = 1;
    for (int d = 0; d < dims; ++d) total *= size[d];
    return total;
  }

  // Whether the strides of tensor `n`, from dimension `first` on, are all multiples of `elements`.
  bool steps_by(int n, int elements, int first = 0) const {
    for (int d = first; d < dims; ++d)
      if (stride[n][d] % elements) return false;
    return true;
  }
};

template <int N>
struct Indexer {
  Layout<N> layout;
  Divisor size[kMaxDims - 1];

  explicit Indexer(const Layout<N>& layout) : layout(layout) {
    for (int d = 0; d < kMaxDims - 1; ++d) size[d] = Divisor(layout.size[d]);
  }

  __device__ __forceinline__ void offsets(int64_t index, int64_t (&offset)[N]) const {
#pragma unroll
    for (int n = 0; n < N; ++n) offset[n] = 0;
#pragma unroll
    for (int d = 0; d < kMaxDims; ++d) {
      const bool last = d == kMaxDims - 1 || d + 1 == layout.dims;
      const int64_t position = last ? index : size[d % (kMaxDims - 1)].divide(index);
#pragma unroll
      for (int n = 0; n < N; ++n) offset[n] += position * layout.stride[n][d];
      if (last) break;
    }
  }
};

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace fused
