// A tensor-core GEMM with a pluggable epilogue. This file holds what its two main loops have in common.
//
// gemm_sm90.cuh (Hopper) and gemm_sm80.cuh (portable) each define a `Gemm` with the same interface:
//
//   Gemm::Tile                                      the Fragment (tile.cuh) that an epilogue receives
//   Gemm::launch<Epilogue>(stream, job, params)     `job` is a GemmJob, and `params` go to the epilogue
//
// An epilogue is a class with a trivially copyable `Params`, and these members:
//
//   static bool is_needed(const Params&)            if it returns false, the kernel exits at once
//   Epilogue(const Params&)                         runs once in each thread
//   void prepare(Place)                             runs before a tile's MMAs; may start loads, but not use them
//   void finish(Tile&, Place, Output&)              runs after them, in all threads of a warpgroup
//
// A tile may extend past the edges of the result, where the operands read as zero. `Output` provides:
//
//   store(panel, plane, row, column)                writes to `job.out`; store_tile calls it
//   scratch()                                       the warpgroup's shared memory, 32 bytes per tile column
//   sync()                                          a barrier for the warpgroup
//
// Stores are staged in the scratch memory. After a store, call `drain()` and then `sync()` before reusing it.
#pragma once

#include "entry.cuh"
#include "tile.cuh"

namespace fused {

// The operands and outputs of one GEMM, a b^T. A transposed operand is described as it is stored, with the inner
// (K) dimension first.
struct GemmJob {
  Matrix a, b;
  Matrix out = {};
  int64_t parts = 1;  // split-K: the number of parts of the inner dimension, each with its own tiles
  Matrix second = {};  // with kPaired (gemm_sm90.cuh), a second right-hand operand, shaped like b
  Matrix sides = {};   // with kPaired, a second output, which has two planes
  const int* wide_range = nullptr;  // a device flag: if set, all planes are in wide_range.cuh's format

  // The rows of `a`, as it is stored, that are needed. With kSkips, Hopper's main loop skips the tiles that hold
  // none of them.
  LiveRows live = {};
};

// An epilogue derives from this if it needs to reuse the registers of the accumulators that it has finished with.
// Hopper's main loop then zeroes each tile before it starts. Without that, ptxas keeps all accumulators live,
// because the first wgmma of the next tile appears to read them.
struct NeedsRegisters {};

// Divides numbers below 2^31 by multiplying with a reciprocal. Speed matters because the tensor cores are idle
// while the coordinates of the next tile are computed.
struct TileDivisor {
  unsigned value;
  uint64_t inverse;

  __host__ __device__ static TileDivisor of(unsigned value) { return {value, (uint64_t(1) << 63) / value + 1}; }

  __device__ __forceinline__ unsigned quotient(unsigned number) const { return __umul64hi(2 * number, inverse); }
};

// Maps a linear index to a tile and a split-K part. The rows of tiles are grouped into bands, and each band is
// traversed column by column, so that its rows of `a` stay in L2.
//
// A step is kBox elements of the inner dimension. Each part takes `steps` of them, and the first `longer_parts`
// parts take one more.
struct GemmSchedule {
  TileDivisor tiles, band_tiles, band, last_band;
  unsigned tile_rows, parts, steps, longer_parts;

  struct Work {
    int row, column, part;  // in tiles
    int first_step, steps;  // in units of kBox elements of the inner dimension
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

  // Returns this schedule with fewer rows of tiles or fewer steps. `inner_steps` must be at least `parts`.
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
