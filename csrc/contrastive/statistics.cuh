// The epilogue that reduces each tile of logits to its rows' and columns' sums of exponentials.
#pragma once

#include "contrastive/main_loop.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

// A block of rows, and the buffers that its tiles write to. Those that are not needed are null or empty.
struct Block {
  LiveRows live;
  int64_t rows;
  RowParts parts;
  ExpSum* columns;  // [rows of tiles, n]: the partial sums of the columns
  Matrix exponentials;
  float* shift;     // for exponentials.cu: what is subtracted from each row's logits before they are exponentiated
  int* only_if;
};

// With kStores it also stores exponentials: see exponentials.cu, probabilities.cu, or with kColumns first_block.cu.
template <bool kStores>
struct Statistics {
  using Tile = GemmTile;

  struct Params {
    LogitsArguments problem;
    const float *a_dequant, *b_dequant;
    Block block;
  };

  const Params& params;
  LogitMap map;
  LogitsArguments::Entries entries;
  float shift[Tile::kRows];

  __device__ __forceinline__ static bool is_needed(const Params& params) {
    return !params.block.only_if || *params.block.only_if;
  }

  __device__ __forceinline__ explicit Statistics(const Params& params)
      : params(params), map(params.problem, params.a_dequant, params.b_dequant) {}

  __device__ __forceinline__ void prepare(Place place) {
    entries = params.problem.entries(place.lane_row(Tile::kSlabs));
    if constexpr (kStores && !kColumns && !kNarrow) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) shift[r] = params.block.shift[min(place.row(r), int(params.problem.m) - 1)];
    }
  }

  template <typename Output>
  __device__ __forceinline__ void finish(Tile& tile, Place place, Output& output) {
    const int m = params.problem.m, n = params.problem.n;
    if (place.top >= m) return;
    RowSoftmax<Tile> rows;
    rows.start(params.problem, entries);
    map.apply(tile, place, params.problem);
    rows.mask(tile, place, params.problem, params.block.parts.picked);
    float factor[Tile::kRows];
    rows.raise(tile, factor);
    if constexpr (kTotals) rows.write_totals(tile, place, params.problem, params.block.parts.totals);
    if constexpr (kColumns) {
      ColumnSoftmax<Tile> columns(rows.finite_max);
      if constexpr (kStores) {
        output.sync();  // other warps may still be reading the previous tile's scratch
        store_tile<Element, kFormat>(tile, place, output, [&](int r, int c, float logit) {
          const float power = exp_logit(logit - rows.finite_max[r]);
          rows.sum[r] += power, columns.add(r, c, power);
          return power;
        });
        output.drain();
      } else {
        rows.accumulate(tile, [&](int r, int c, float&, float power) { columns.add(r, c, power); });
      }
      columns.write(tile, place, n, params.block.columns + int64_t(place.top / Tile::kHeight) * n, output);
    } else if constexpr (kStores) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) factor[r] = kNarrow ? kHeadroom : exp_logit(rows.finite_max[r] - shift[r]);
      store_tile<Element, kFormat>(tile, place, output, [&](int r, int, float logit) {
        const float power = exp_logit(logit - rows.finite_max[r]);
        rows.sum[r] += power;
        return power * factor[r] * map.slope(logit);
      });
    } else {
      rows.accumulate(tile, [](int, int, float&, float) {});
    }
    rows.write(params.block.parts, place.left / Tile::kWidth, place, m);
  }
};

template <bool kStores>
void statistics(cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Block block) {
  GemmJob job{a.matrix.slice(block.live.first, block.rows), b.matrix, block.exponentials};
  job.wide_range = problem.wide_range, job.live = block.live;
  Gemm<>::launch<Statistics<kStores>>(
      stream, job, {problem.slice(block.live.first, block.rows), a.dequant_scale, b.dequant_scale, block});
}

}  // namespace fused::contrastive
