// The layouts of a GEMM's data in global memory, shared memory and registers. The kernels use these terms:
//
//   plane   A matrix of 16-bit elements. A 16-bit operand is one plane, and a float32 one is split into two.
//   box     64 x 64 elements of a plane in shared memory.
//   tile    The part of a GEMM's result that a warpgroup accumulates in float32 registers.
//   slab    64 rows of a tile.
//   quad    Four adjacent lanes of a warp, which hold the same rows of a tile.
//   panel   A warp's 16 x 64 elements of a tile, rounded to 16 bits.
//
// The inner dimension of an operand is the one that is summed over (K), and the outer dimension is the other.
#pragma once

#include "ptx.cuh"

namespace fused {

constexpr int kWarpGroup = 128;

// How a matrix is stored in planes. A flag on the device, `wide_range`, says when float16 lacks the range for the
// values. The format of wide_range.cuh then replaces both kFloat32 and kTf32.
enum class Format {
  k16Bit,    // one plane
  kFloat32,  // two planes of float16, a high and a low part that add up to it
  kTf32,     // only the high plane, which has TF32's 11 bits; the low plane is left unwritten
};

// Multiplying operands in two planes takes one large product, high x high, and two small ones, low x high and
// high x low. The order in which the small ones are added affects the rounding.
enum class Order {
  kPlain,
  kSwapped,    // gives the same bits as the transposed product does with kPlain
  kSymmetric,  // sums each small product separately, so that the transposed product has the same bits
};

// A row-major matrix in one or two planes. The strides count elements. The address and both strides are 16-byte
// aligned.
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
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;  // the swizzle's period, and so the alignment of a box

__device__ __forceinline__ uint32_t first_box(const void* shared) {
  return (shared_address(shared) + kSwizzleBytes - 1) / kSwizzleBytes * kSwizzleBytes;
}

// The byte offset within a box of the 16-byte chunk `chunk` of a row.
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kBoxRowBytes + (chunk ^ row % 8) * 16;
}

// One thread's elements of a warpgroup's tile. The tile has kSlabs slabs of 64 rows, and each warp holds 16 rows of
// each slab. The four lanes of a quad hold the same rows. mma.sync and wgmma both use this layout.
template <int kSlabCount, int kTileColumns>
struct Fragment {
  static constexpr int kSlabs = kSlabCount, kHeight = kBox * kSlabs, kWidth = kTileColumns;
  static constexpr int kRows = 2 * kSlabs, kColumns = kWidth / 4;  // that one thread holds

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

  // Keeps the compiler from moving accesses to the tile across the start or the end of an asynchronous wgmma.
  __device__ __forceinline__ void pin() {
    for_each([](int, int, float& value) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

// The position of a warpgroup's tile in the GEMM's result: `top` is its first row, and `left` its first column.
// row(r) and column(c) give the position in the result of this thread's element Fragment::at(r, c).
struct Place {
  int top, left;
  int part;  // the split-K part

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static int warp() { return threadIdx.x % kWarpGroup / kWarp; }
  __device__ __forceinline__ static constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

  __device__ __forceinline__ int warp_row(int slab) const { return top + slab * kBox + warp() * 16; }
  __device__ __forceinline__ int row(int r) const { return warp_row(r / 2) + r % 2 * 8 + lane() / 4; }
  // Assigns one of the warp's rows to each lane, for loading per-row data. Lane 8 r + lane() / 4 is assigned this
  // thread's row(r).
  __device__ __forceinline__ int lane_row(int slabs) const { return warp_row(lane() / 16 % slabs) + lane() % 16; }
  __device__ __forceinline__ int column(int c) const { return left + lane() % 4 * 2 + column_step(c); }

  // These test column(c) == index and column(c) < end. They are rearranged so that each test in an unrolled loop
  // compares with a constant.
  __device__ __forceinline__ bool column_is(int c, int index) const { return index - column(0) == column_step(c); }
  __device__ __forceinline__ bool column_below(int c, int end) const { return end - column(0) > column_step(c); }
};

// Loads the 16 x 16 square at (outer, inner) of a box, where both coordinates are in units of 16. mma.sync expects
// the four 8 x 8 matrices of `a` with the outer dimension varying fastest (kOuterFirst), and those of `b` with the
// inner dimension varying fastest.
template <bool kTransposed, bool kOuterFirst>
__device__ __forceinline__ void load_square(uint32_t (&to)[4], uint32_t box, int outer, int inner) {
  const int first = Place::lane() / 8 % 2, second = Place::lane() / 16;
  const int outer8 = 2 * outer + (kOuterFirst ? first : second), inner8 = 2 * inner + (kOuterFirst ? second : first);
  const int row = 8 * (kTransposed ? inner8 : outer8) + Place::lane() % 8;
  load_matrices<kTransposed>(to, box + swizzled(row, kTransposed ? outer8 : inner8));
}

// A warp's 16 x 64 elements of one plane, rounded to 16 bits, in the order of a Fragment's slab.
using Panel = uint32_t[16];

// Says which rows of a block of rows are needed ("live"). The first `*count` rows of the whole matrix are, and the
// block starts at row `first`. of(rows) gives how many of the block's `rows` rows are live, which is zero or
// negative if none is.
struct LiveRows {
  const int* count;  // on the device; null if all rows are needed
  int64_t first;

  __device__ __forceinline__ int64_t of(int64_t rows) const { return count ? min(rows, *count - first) : rows; }
};

// Computes value(r, c, element) for each element of a tile, rounds the results to planes, and passes them panel by
// panel to a main loop's `output`. The store of one panel overlaps the computation of the next.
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
