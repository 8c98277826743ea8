// The epilogue that reduces each tile of logits to its rows' and columns' sums of exponentials.
#pragma once

#include "contrastive/main_loop.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

// With kKeep it also stores exp(z - shift) times the cap's slope: see early.cu.
template <bool kKeep>
struct Statistics {
  using Tile = GemmTile;

  struct Params {
    Problem problem;
    const float *a_unit, *b_unit;
    RowParts rows;
    ExpSum* columns;  // [rows of tiles, n]
    const float* shift;
    const int* only_if;
  };

  const Params& params;
  LogitMap map;
  RowSoftmax<Tile> rows;
  float shift[Tile::kRows];

  __device__ __forceinline__ static bool is_needed(const Params& params) { return !params.only_if || *params.only_if; }

  __device__ __forceinline__ explicit Statistics(const Params& params)
      : params(params), map(params.problem, params.a_unit, params.b_unit) {}

  __device__ __forceinline__ void prepare(Place place) {
    rows.start(params.problem, place);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) shift[r] = kKeep && place.row(r) < params.problem.m ? params.shift[place.row(r)] : 0;
  }

  template <typename Output>
  __device__ __forceinline__ void finish(Tile& tile, Place place, Output& output) {
    const int m = params.problem.m, n = params.problem.n;
    if (place.top >= m) return;
    map.apply(tile, place, params.problem.bias);
    rows.mask(tile, place, n, params.rows.picked);
    if (kColumns && place.top + Tile::kHeight > m) {
      tile.for_each([&](int r, int, float& x) { x = place.row(r) < m ? x : -INFINITY; });
    }
    float factor[Tile::kRows];
    rows.raise(tile, factor);
    if constexpr (kColumns) {
      ColumnSoftmax<Tile> columns(rows.top);
      rows.accumulate(tile, [&](int r, int c, float&, float power) { columns.add(r, c, power); });
      columns.write(tile, place, n, params.columns + int64_t(place.top / Tile::kHeight) * n, output);
    } else if constexpr (kKeep) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) factor[r] = exp_logit(rows.top[r] - shift[r]);
      rows.accumulate(tile, [&](int r, int, float& x, float power) { x = power * factor[r] * map.slope(x); });
      store_tile<Element, kPlanes>(tile, place, output);
    } else {
      rows.accumulate(tile, [](int, int, float&, float) {});
    }
    rows.write(params.rows, place.left / Tile::kWidth, place, m);
  }
};

}  // namespace fused::contrastive
