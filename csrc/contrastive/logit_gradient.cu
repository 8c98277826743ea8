// Backward at any width: recomputes the logits of a block of rows, and stores their gradient.
//
// A product (main_loop.cuh) whose epilogue is logit_gradient.cuh. The block is stored in the
// operands' own format, for the two products that follow. Bound by the tensor cores, or below a
// width of about 256 by the stores.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/main_loop.cuh"

namespace fused::contrastive {

struct StoreGradient {
  struct Params {
    Problem problem;
    const float *a_unit, *b_unit;
    Terms terms;
  };

  const Params& params;
  LogitMap map;
  LogitGradient<GemmTile, false> gradient;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }

  __device__ __forceinline__ explicit StoreGradient(const Params& params)
      : params(params), map(params.problem, params.a_unit, params.b_unit) {}

  __device__ __forceinline__ void prepare(Place place) {
    gradient.load_rows(params.problem, params.terms, place);
    gradient.load_columns(params.terms, place);
  }

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output& output) {
    if (place.top >= params.problem.m) return;
    map.apply(tile, place, params.problem.bias);
    gradient.apply(tile, place, params.problem, params.terms, map);
    store_tile<Element, kPlanes>(tile, place, output);
  }
};

cudaError_t logit_gradient(cudaStream_t stream, Problem problem, Operand a, Operand b, int64_t first, Terms terms,
                           Matrix out) {
  return Gemm<>::launch<StoreGradient>(stream, {a.matrix.slice(first, out.rows), b.matrix, out},
                                       {problem.slice(first, out.rows), a.unit, b.unit, terms.from(first)});
}

}  // namespace fused::contrastive

FUSED_ENTRY(logit_gradient, fused::contrastive::logit_gradient)
