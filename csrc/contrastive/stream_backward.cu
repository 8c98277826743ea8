// Backward for operands with a small d. It computes dz @ b or, with FUSED_TRANSPOSED, dz^T @ a and the column sums
// of dz, which are the gradient of the bias. dz never leaves the registers, and each block owns its rows of the
// result, so there are no atomics. stream.cuh describes the tiling, and its two main loops their bottlenecks.
#include "contrastive/logit_gradient.cuh"
#include "contrastive/stream.cuh"

namespace fused::contrastive::stream {

struct Backward {
  static constexpr bool kMultiplies = true, kTransposed = FUSED_TRANSPOSED, kSumsBias = kBias && kTransposed;
  static constexpr bool kUnbounded = false;

  struct Params {
    LogitsArguments problem;
    const float *a_dequant, *b_dequant;
    Terms terms;
    float* sums;       // [parts, rows, width]
    float* bias_sums;  // [parts, rows]
    int64_t rows, width;
  };

  const Params& params;
  LogitMap map;
  LogitGradient<Logits, kTransposed> gradient;
  float bias_sum[2] = {};

  __device__ __forceinline__ Backward(const Params& params, Place place)
      : params(params), map(params.problem, params.a_dequant, params.b_dequant) {
    gradient.load_rows(params.problem, params.terms, place);
  }

  __device__ __forceinline__ void prepare(Place place) { gradient.load_columns(params.terms, place); }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums&) {
    map.apply<kTransposed>(tile, place, params.problem);
    gradient.apply(tile, place, params.problem, params.terms, map);
    if constexpr (kSumsBias) {
      float own[2] = {};
      tile.for_each([&](int r, int, float& x) { own[r] += x; });
      bias_sum[0] += own[0], bias_sum[1] += own[1];
    }
  }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    store_sums(sums, place, params.sums, params.rows, params.width, false);
    if constexpr (kSumsBias) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float whole = quad_sum(bias_sum[r]);
        if (Place::lane() % 4 == 0 && place.row(r) < params.rows) {
          params.bias_sums[place.part * params.rows + place.row(r)] = whole;
        }
      }
    }
  }
};

FUSED_DEFINE(stream_backward, cudaStream_t queue, LogitsArguments problem, Operand a, Operand b, Terms terms,
             int64_t parts, float* sums, float* bias_sums) {
  const Matrix &x = (Backward::kTransposed ? b : a).matrix, &y = (Backward::kTransposed ? a : b).matrix;
  launch<Backward>(queue, x, y, parts,
                   {problem, a.dequant_scale, b.dequant_scale, terms, sums, bias_sums, x.rows, x.columns});
}

}  // namespace fused::contrastive::stream
