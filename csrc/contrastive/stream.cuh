// The streaming main loop, for operands with a small d. As in flash attention, the logits exist only in registers.
//
// A block holds 128 rows of one operand, x, and streams a range of rows of the other, y, past them. For each tile
// of y, a warpgroup computes x y^T for its 64 rows, and a Pass turns those products into "weights", such as
// exponentials or dz. A second GEMM may then accumulate sums += weights @ y with the same tile of y.
// stream_sm90.cuh and stream_sm80.cuh each define:
//
//   launch<Pass>(stream, x, y, parts, params)       splits y into `parts` ranges, of which none may be empty
//   launch<Pass>(..., only_if)                      exits at once, unless this flag on the device is set
//
// A Pass is a class with a `Params` type and these members:
//
//   kMultiplies                                     whether the second GEMM runs
//   kTransposed                                     whether x is b and y is a, and not the reverse
//   kUnbounded                                      whether the weights may have any magnitude, even infinite
//   Pass(const Params&, Place)
//   void prepare(Place)                             runs while a tile's MMAs do
//   void transform(Logits&, Place, Sums&)           turns products into weights in place; may rescale the sums
//   float dequant_scale(int r)                      with kUnbounded and two planes: what row r was divided by
//   void finish(Sums&, Place)                       runs after the last tile
//
// Macros: HOPPER selects the main loop, D is the operands' padded width, and LENGTH is the number of rows of y in a
// tile. SYMMETRIC says that x is y, and that z[i, j] must have the same bits as z[j, i].
#pragma once

#include "contrastive/softmax.cuh"

#if FUSED_HOPPER
#include "contrastive/stream_sm90.cuh"
#else
#include "contrastive/stream_sm80.cuh"
#endif

namespace fused::contrastive::stream {

// The Pass that computes the softmax of the rows. With kExpects it also accumulates exp(z - row maximum) @ b. That
// is the gradient of a up to a factor in each row, so backward need not recompute the logits for it. The label's
// term is left out, and added later in float32.
template <bool kExpects>
struct Forward {
  static constexpr bool kMultiplies = kExpects, kTransposed = false, kUnbounded = false;

  struct Params {
    LogitsArguments problem;
    const float *a_dequant, *b_dequant;
    RowParts rows;
    float* products;
    int64_t width;
  };

  const Params& params;
  LogitMap map;
  RowSoftmax<Logits> rows;

  __device__ __forceinline__ Forward(const Params& params, Place place)
      : params(params), map(params.problem, params.a_dequant, params.b_dequant) {
    rows.start(params.problem, params.problem.entries(place.lane_row(Logits::kSlabs)));
  }

  __device__ __forceinline__ void prepare(Place place) {
    if (kBias) prefetch(params.problem.bias + place.left + Place::lane() * (kLength / kWarp));
  }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums& sums) {
    map.apply(tile, place, params.problem);
    rows.mask(tile, place, params.problem, params.rows.picked);
    float shrink[2];
    rows.raise(tile, shrink);
    rows.accumulate(tile, [](int, int, float& x, float power) { x = power * kHeadroom; });
    if constexpr (kExpects) {
      rows.labels.overwrite(tile, place, [](int) { return 0.f; });
      if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) {
        sums.for_each([&](int r, int, float& sum) { sum *= shrink[r]; });
      }
    }
  }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    rows.write(params.rows, place.part, place, params.problem.m);
    if constexpr (kExpects) store_sums(sums, place, params.products, params.problem.m, params.width, false);
  }
};

}  // namespace fused::contrastive::stream
