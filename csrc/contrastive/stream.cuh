// The main loop for narrow operands: logits live in registers alone.
//
// A block keeps 128 rows of x, and streams a part of y past them. For each tile of y, a warpgroup
// forms x y^T for its 64 rows, hands that to a Pass, and may multiply what the Pass made of it with
// the same tile of y. stream_sm90.cuh and stream_sm80.cuh each define:
//
//   launch<Pass>(stream, x, y, parts, params)       cuts y into `parts`, of which none may be empty
//   launch<Pass>(..., only_if)                      ends at once, unless this flag on the device is set
//
// A Pass has `Params`, `kMultiplies`, `kTransposed` (x is b, not a), `kUnbounded` (the weights may have
// any size, and may be infinite), and:
//
//   Pass(const Params&, Place)
//   void prepare(Place)                             while a tile's products run
//   void transform(Logits&, Place, Sums&)           products in, weights out; may rescale the sums
//   float unit(int r)                               if kUnbounded, with two planes: what row r was divided by
//   void finish(Sums&, Place)
//
// Macros: HOPPER, D (the operands' padded width), LENGTH, and SYMMETRIC (x is y, and a logit must have
// the bits of its mirror image).
#pragma once

#include "contrastive/softmax.cuh"

#if FUSED_HOPPER
#include "contrastive/stream_sm90.cuh"
#else
#include "contrastive/stream_sm80.cuh"
#endif

namespace fused::contrastive::stream {

// The rows' softmax. With kExpects also exp(z - top) @ b, which is a's gradient but for a factor
// in each row, so that backward need not form the logits again for it. The label's term is left
// out, to be added in float32.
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
