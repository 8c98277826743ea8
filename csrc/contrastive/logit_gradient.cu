// Backward for any d: recomputes the logits of a block of rows, and stores their gradient dz.
//
// This is a GEMM (main_loop.cuh) whose epilogue applies logit_gradient.cuh. The block is stored in the same format
// as the operands, for the two GEMMs that follow. It is compute-bound, except that below a d of about 256 the
// stores are the bottleneck.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/main_loop.cuh"

namespace fused::contrastive {

// Whether the row and column softmaxes use one exponential between them (see Factors). float32 spends so long in
// its MMAs that a second exponential costs nothing measurable.
constexpr bool kFactored = kColumns && !kSplit;

struct StoreGradient {
  struct Params {
    LogitsArguments problem;
    const float *a_dequant, *b_dequant;
    Terms terms;
    const int* only_if;
  };

  const Params& params;
  LogitMap map;
  LogitGradient<GemmTile, false> gradient;
  float reference, row_factor[GemmTile::kRows], some_column_factor;

  __device__ __forceinline__ static bool is_needed(const Params& params) { return !params.only_if || *params.only_if; }

  __device__ __forceinline__ explicit StoreGradient(const Params& params)
      : params(params), map(params.problem, params.a_dequant, params.b_dequant),
        reference(kFactored ? *params.terms.factors.reference : 0) {}

  __device__ __forceinline__ void prepare(Place place) {
    gradient.load_rows(params.problem, params.terms, place);
    if constexpr (kFactored) {
      const Factors& factors = params.terms.factors;
#pragma unroll
      for (int r = 0; r < GemmTile::kRows; ++r) row_factor[r] = factors.rows[row(place, r)];
      // Each lane reads one factor from a different 32-byte sector. That is enough for is_plain to find a NaN, and
      // it brings all of the tile's factors into L1.
      some_column_factor = __ldg(factors.columns + place.left + Place::lane() * 8 % GemmTile::kWidth);
    } else {
      gradient.load_columns(params.terms, place);
    }
  }

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output& output) {
    if (place.top >= params.problem.m) return;
    map.apply(tile, place, params.problem);
    if (is_plain(place)) {
      store_tile<Element, kFormat>(tile, place, output,
                                   [&](int r, int c, float logit) { return plain(r, c, logit, place); });
    } else {
      store_marked(tile, place, output);
    }
  }

 private:
  template <typename Output>
  __device__ __forceinline__ void store_marked(GemmTile& tile, Place place, Output& output) const {
    int labels[GemmTile::kRows], excluded[GemmTile::kRows];
    float at_label[GemmTile::kRows];
    gradient.labels.broadcast(labels), gradient.excluded.broadcast(excluded);
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) at_label[r] = params.terms.at_label[row(place, r)];
    store_tile<Element, kFormat>(tile, place, output, [&](int r, int c, float logit) {
      const float unmarked = gradient.unmarked(r, c, logit, place, params.terms, map);
      return place.column_is(c, excluded[r]) ? 0.f : place.column_is(c, labels[r]) ? at_label[r] : unmarked;
    });
  }

  __device__ __forceinline__ int row(Place place, int r) const { return min(place.row(r), int(params.problem.m) - 1); }

  // Whether `plain` gives all of this warp's elements, as it does in most tiles. It does unless one of them is at a
  // label, is excluded, or has a NaN factor.
  __device__ __forceinline__ bool is_plain(Place place) const {
    bool lacks_factor = kFactored && isnan(some_column_factor);
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) lacks_factor |= kFactored && isnan(row_factor[r]);
    return !(__any_sync(kFullWarp, lacks_factor) | gradient.is_marked(place));
  }

  __device__ __forceinline__ float plain(int r, int c, float logit, Place place) const {
    if constexpr (kFactored) {
      const float2 pair =
          __ldg(reinterpret_cast<const float2*>(params.terms.factors.columns + place.column(0)) + c / 2 * 4);
      return exp_logit(logit - reference) * (row_factor[r] + (c % 2 ? pair.y : pair.x)) * map.slope(logit);
    } else {
      return gradient.unmarked(r, c, logit, place, params.terms, map);
    }
  }
};

FUSED_DEFINE(logit_gradient, cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, int64_t first,
             Terms terms, Matrix out, const int* only_if) {
  GemmJob job{a.matrix.slice(first, out.rows), b.matrix, out};
  job.wide_range = problem.wide_range;
  Gemm<>::launch<StoreGradient>(stream, job,
                                {problem.slice(first, out.rows), a.dequant_scale, b.dequant_scale,
                                 terms.from(first), only_if});
}

}  // namespace fused::contrastive
