// A tensor-core product whose tiles end in an epilogue: what its two main loops share.
//
// gemm_sm90.cuh and gemm_sm80.cuh each define a `Gemm` with the same interface:
//
//   Gemm::Tile                                      the Fragment that an epilogue gets
//   Gemm::launch<Epilogue>(stream, job, params)
//
// An epilogue is a class with a trivially copyable `Params`, and these members:
//
//   static bool is_needed(const Params&)            if false, the launch ends at once
//   Epilogue(const Params&)                         once in each thread
//   void prepare(Place)                             before a tile's products: start loads, use none
//   void finish(Tile&, Place, Output&)              by a whole warpgroup
//
// A tile may reach beyond the product's edges, where its operands are zero. `Output` has
// `store(panel, plane, row, column)` for store_tile, which writes to `job.out`; and `scratch()` and
// `sync()`: 32 bytes of shared memory for each column of the tile, and a barrier, both the
// warpgroup's own. Stores pass through the scratch, which is free again after `drain()` and `sync()`.
#pragma once

#include "entry.cuh"
#include "tile.cuh"

namespace fused {

// The product a b^T. A transposed operand is given as it lies in memory, inner dimension first.
struct GemmJob {
  Matrix a, b;
  Matrix out = {};
  int64_t parts = 1;  // cuts the inner dimension; each part has tiles of its own
  Matrix second = {};  // like b, for a paired product
  Matrix sides = {};   // its second output, of two planes
  const int* wide_range = nullptr;  // if set on the device, all planes are as wide_range.cuh has them

  // Of a, as it lies in memory. Hopper's main loop with kSkips leaves out whole tiles of the others.
  LiveRows live = {};
};

// The base of an epilogue that needs the registers of the elements that it has finished. Hopper's main
// loop then zeroes each tile first. Otherwise ptxas reserves them all, for the next tile's first step to read.
struct NeedsRegisters {};

// Divides numbers below 2^31 by multiplying. The tensor cores wait while a tile's place is found.
struct TileDivisor {
  unsigned value;
  uint64_t inverse;

  __host__ __device__ static TileDivisor of(unsigned value) { return {value, (uint64_t(1) << 63) / value + 1}; }

  __device__ __forceinline__ unsigned quotient(unsigned number) const { return __umul64hi(2 * number, inverse); }
};

// The order of tiles. Bands of rows are walked column by column, so that a band stays in L2.
struct GemmSchedule {
  TileDivisor tiles, band_tiles, band, last_band;
  unsigned tile_rows, parts, steps, longer_parts;

  struct Work {
    int row, column, part;  // in tiles
    int first_step, steps;  // in boxes of the inner dimension
  };

  template <bool kTransposeA, bool kTransposeB>
  static GemmSchedule of(const GemmJob& job, int height, int width) {
    constexpr unsigned kBandRows = 2048;
    const unsigned rows = ceil_div(kTransposeA ? job.a.columns : job.a.rows, height);
    const unsigned columns = ceil_div(kTransposeB ? job.b.columns : job.b.rows, width);
    const unsigned steps = ceil_div(kTransposeA ? job.a.rows : job.a.columns, kBox);
    return of(rows, columns, steps, kBandRows / height, job.parts);
  }

  __host__ __device__ static GemmSchedule of(unsigned rows, unsigned columns, unsigned steps, unsigned band,
                                             unsigned parts) {
    return {TileDivisor::of(rows * columns), TileDivisor::of(band * columns), TileDivisor::of(band),
            TileDivisor::of((rows - 1) % band + 1), rows, parts, steps / parts, steps % parts};
  }

  __device__ __forceinline__ int all_steps() const { return steps * parts + longer_parts; }

  // With fewer rows of tiles, and fewer steps, but no fewer than there are parts.
  __device__ __forceinline__ GemmSchedule cut_to(unsigned rows, unsigned inner_steps) const {
    return of(rows, band.quotient(band_tiles.value), inner_steps, band.value, parts);
  }

  __host__ __device__ int size() const { return tiles.value * parts; }

  __device__ __forceinline__ Work operator[](unsigned index) const {
    const unsigned part = tiles.quotient(index), tile = index - part * tiles.value;
    const unsigned bands = band_tiles.quotient(tile), within = tile - bands * band_tiles.value;
    const unsigned first_row = bands * band.value;
    const TileDivisor rows = first_row + band.value < tile_rows ? band : last_band;
    const unsigned column = rows.quotient(within);
    return {int(first_row + within - column * rows.value), int(column), int(part),
            int(part * steps + min(part, longer_parts)), int(steps + (part < longer_parts))};
  }
};

}  // namespace fused
