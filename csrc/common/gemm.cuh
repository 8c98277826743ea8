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
//   void prepare(Place)                             before a tile's products: start loads here
//   void finish(Tile&, Place, Output&)              by a whole warpgroup
//
// A tile may reach beyond the product's edges, where its operands are zero. `Output` has
// `store(panel, plane, row, column)` for store_tile, which writes to `job.out`; and, for an
// epilogue that stores no tile, `scratch()` and `sync()`: 32 bytes of shared memory for each
// column of the tile, and a barrier, both the warpgroup's own.
#pragma once

#include "entry.cuh"
#include "tile.cuh"

namespace fused {

// The product a b^T. A transposed operand is given as it lies in memory, inner dimension first.
struct GemmJob {
  Matrix a, b;
  Matrix out = {};
  int64_t parts = 1;  // cuts the inner dimension; each part has tiles of its own
};

// The order of tiles. Bands of rows are walked column by column, so that a band stays in L2.
struct GemmSchedule {
  int tile_rows, tile_columns, band, steps, parts;

  struct Work {
    int row, column, part;  // in tiles
    int first_step, steps;  // in boxes of the inner dimension
  };

  template <bool kTransposeA, bool kTransposeB>
  static GemmSchedule of(const GemmJob& job, int height, int width) {
    constexpr int kBandRows = 2048;
    return {int(ceil_div(kTransposeA ? job.a.columns : job.a.rows, height)),
            int(ceil_div(kTransposeB ? job.b.columns : job.b.rows, width)), kBandRows / height,
            int(ceil_div(kTransposeA ? job.a.rows : job.a.columns, kBox)), int(job.parts)};
  }

  __host__ __device__ int size() const { return tile_rows * tile_columns * parts; }

  __device__ __forceinline__ Work operator[](unsigned index) const {
    const unsigned tiles = tile_rows * tile_columns, band_tiles = band * tile_columns;
    const unsigned part = index / tiles, tile = index % tiles;
    const unsigned first_row = tile / band_tiles * band, within = tile % band_tiles;
    const unsigned rows = min(unsigned(band), tile_rows - first_row);
    const unsigned each = unsigned(steps) / parts, longer = unsigned(steps) % parts;
    return {int(first_row + within % rows), int(within / rows), int(part), int(part * each + min(part, longer)),
            int(each + (part < longer))};
  }
};

}  // namespace fused
