// The epilogue that reduces each tile of logits to its rows' and columns' sums of exponentials.
#pragma once

#include "contrastive/main_loop.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

// With kKeep it also stores exponentials: see early.cu, probabilities.cu, or with kColumns kept.cu.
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
  Problem::Entries entries;
  float shift[Tile::kRows];

  __device__ __forceinline__ static bool is_needed(const Params& params) { return !params.only_if || *params.only_if; }

  __device__ __forceinline__ explicit Statistics(const Params& params)
      : params(params), map(params.problem, params.a_unit, params.b_unit) {}

  __device__ __forceinline__ void prepare(Place place) {
    entries = params.problem.entries(place.lane_row(Tile::kSlabs));
    if constexpr (kKeep && !kColumns && !kNarrow) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) shift[r] = params.shift[min(place.row(r), int(params.problem.m) - 1)];
    }
  }

  template <typename Output>
  __device__ __forceinline__ void finish(Tile& tile, Place place, Output& output) {
    const int m = params.problem.m, n = params.problem.n;
    if (place.top >= m) return;
    RowSoftmax<Tile> rows;
    rows.start(params.problem, entries);
    map.apply(tile, place, params.problem);
    rows.mask(tile, place, params.problem, params.rows.picked);
    float factor[Tile::kRows];
    rows.raise(tile, factor);
    if constexpr (kColumns) {
      ColumnSoftmax<Tile> columns(rows.top);
      if constexpr (kKeep) {
        output.sync();  // the scratch of the tile before may still be read
        store_tile<Element, kFormat>(tile, place, output, [&](int r, int c, float logit) {
          const float power = exp_logit(logit - rows.top[r]);
          rows.sum[r] += power, columns.add(r, c, power);
          return power;
        });
        output.drain();
      } else {
        rows.accumulate(tile, [&](int r, int c, float&, float power) { columns.add(r, c, power); });
      }
      columns.write(tile, place, n, params.columns + int64_t(place.top / Tile::kHeight) * n, output);
    } else if constexpr (kKeep) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) factor[r] = kNarrow ? kHeadroom : exp_logit(rows.top[r] - shift[r]);
      store_tile<Element, kFormat>(tile, place, output, [&](int r, int, float logit) {
        const float power = exp_logit(logit - rows.top[r]);
        rows.sum[r] += power;
        return power * factor[r] * map.slope(logit);
      });
    } else {
      rows.accumulate(tile, [](int, int, float&, float) {});
    }
    rows.write(params.rows, place.left / Tile::kWidth, place, m);
  }
};

}  // namespace fused::contrastive
