// Matrices in memory, their boxes in shared memory, and tiles of a product in registers.
#pragma once

#include "ptx.cuh"

namespace fused {

constexpr int kWarpGroup = 128;

// How planes of 16-bit elements hold a matrix. Where a flag on the device says that float16 lacks the
// range, either of the float32 formats gives way to that of wide_range.cuh.
enum class Format {
  k16Bit,    // one plane
  kFloat32,  // two planes of float16, a high and a low part that add up to it
  kTf32,     // the high plane alone, which has TF32's 11 bits; the other one is left unwritten
};

// Two planes take two small products, low x high and high x low. How they are added decides the bits.
enum class Order {
  kPlain,
  kSwapped,    // the bits are those of the transposed product in the plain order
  kSymmetric,  // each has a sum of its own, so the transposed product has the same bits
};

// 16-bit elements, row by row. The address and both strides are multiples of 16 bytes.
struct Matrix {
  void* data;
  int64_t rows, columns, stride, plane_stride;

  Matrix slice(int64_t first_row, int64_t count) const {
    return {static_cast<uint16_t*>(data) + first_row * stride, count, columns, stride, plane_stride};
  }
};

__device__ __forceinline__ bool is_set(const int* flag) { return flag && *flag; }

// Shared memory holds boxes of 64 x 64 elements, in the 128-byte swizzle of TMA and wgmma.
constexpr int kBox = 64;
constexpr int kBoxRowBytes = 128;
constexpr int kBoxBytes = kBox * kBoxRowBytes;
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;  // the period, and so the alignment of a box

__device__ __forceinline__ uint32_t first_box(const void* shared) {
  return (shared_address(shared) + kSwizzleBytes - 1) / kSwizzleBytes * kSwizzleBytes;
}

// Where the 16-byte chunk `chunk` of a row lies within its box.
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kBoxRowBytes + (chunk ^ row % 8) * 16;
}

// One thread's share of the float32 tile of a warpgroup: kSlabs slabs of 64 rows, of which each
// warp has 16. The four lanes of a quad share their rows. mma.sync and wgmma agree on this layout.
template <int kSlabCount, int kTileColumns>
struct Fragment {
  static constexpr int kSlabs = kSlabCount, kHeight = kBox * kSlabs, kWidth = kTileColumns;
  static constexpr int kRows = 2 * kSlabs, kColumns = kWidth / 4;  // of one thread

  float slab[kSlabs][kWidth / 2];

  __device__ __forceinline__ float& at(int r, int c) { return slab[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2]; }

  // Calls visit(r, c, element), column by column.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit(r, c, at(r, c));
    }
  }

  // Keeps the compiler from moving accesses across the start or the end of asynchronous products.
  __device__ __forceinline__ void pin() {
    for_each([](int, int, float& value) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

// Where a warpgroup's tile lies in the product, and where this thread's elements lie in it.
struct Place {
  int top, left;
  int part;  // of the inner dimension, if that is split

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static int warp() { return threadIdx.x % kWarpGroup / kWarp; }
  __device__ __forceinline__ static constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

  __device__ __forceinline__ int warp_row(int slab) const { return top + slab * kBox + warp() * 16; }
  __device__ __forceinline__ int row(int r) const { return warp_row(r / 2) + r % 2 * 8 + lane() / 4; }
  // A different one of the warp's rows for each lane: row(r) is that of lane 8 r + lane() / 4.
  __device__ __forceinline__ int lane_row(int slabs) const { return warp_row(lane() / 16 % slabs) + lane() % 16; }
  __device__ __forceinline__ int column(int c) const { return left + lane() % 4 * 2 + column_step(c); }

  // Spelled so that each test in an unrolled loop compares with a constant.
  __device__ __forceinline__ bool column_is(int c, int index) const { return index - column(0) == column_step(c); }
  __device__ __forceinline__ bool column_below(int c, int end) const { return end - column(0) > column_step(c); }
};

// The 16 x 16 at (outer, inner) of a box, in units of 16. mma.sync wants a's four 8 x 8 matrices
// with the outer dimension changing first, and b's with the inner one.
template <bool kTransposed, bool kOuterFirst>
__device__ __forceinline__ void load_square(uint32_t (&to)[4], uint32_t box, int outer, int inner) {
  const int first = Place::lane() / 8 % 2, second = Place::lane() / 16;
  const int outer8 = 2 * outer + (kOuterFirst ? first : second), inner8 = 2 * inner + (kOuterFirst ? second : first);
  const int row = 8 * (kTransposed ? inner8 : outer8) + Place::lane() % 8;
  load_matrices<kTransposed>(to, box + swizzled(row, kTransposed ? outer8 : inner8));
}

// A warp's 16 x 64 elements of one plane, rounded to 16 bits, in the order of a Fragment's slab.
using Panel = uint32_t[16];

// Which of a block's rows are needed: those before `*count`, among rows numbered from `first` on.
struct LiveRows {
  const int* count;  // null if all are
  int64_t first;

  __device__ __forceinline__ int64_t of(int64_t rows) const { return count ? min(rows, *count - first) : rows; }
};

// Rounds value(r, c, element) to its planes, and hands them panel by panel to a main loop's
// `output`. One panel leaves while the next one's values are computed.
template <typename T, Format kFormat = Format::k16Bit, typename Tile, typename Output, typename Value>
__device__ __forceinline__ void store_tile(Tile& tile, Place place, Output& output, Value value) {
#pragma unroll
  for (int s = 0; s < Tile::kSlabs; ++s) {
#pragma unroll
    for (int left = 0; left < Tile::kWidth; left += kBox) {
      Panel high, low;
      float2 pairs[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int r = 2 * s + i % 2, c = left / 4 + i / 2 * 2;
        pairs[i].x = value(r, c, tile.at(r, c)), pairs[i].y = value(r, c + 1, tile.at(r, c + 1));
        high[i] = pack_pair<T>(pairs[i].x, pairs[i].y);
        if constexpr (kFormat == Format::kFloat32) low[i] = pack_remainders(pairs[i].x, pairs[i].y, high[i]);
      }
      const bool wide_range = kFormat != Format::k16Bit && output.wide_range;
      if (wide_range) {
#pragma unroll
        for (int i = 0; i < 16; ++i) pack_halves(pairs[i].x, pairs[i].y, high[i], low[i]);
      }
      output.store(high, 0, place.warp_row(s), place.left + left);
      if (kFormat == Format::kFloat32 || wide_range) output.store(low, 1, place.warp_row(s), place.left + left);
    }
  }
}

}  // namespace fused
