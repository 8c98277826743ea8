// out = formula(x first^T + first_bias, x second^T + second_bias), as the epilogue of one product.
//
// A tile holds the same columns of both projections side by side (gemm_sm90.cuh, kPaired), so each
// thread has both sides of its gates in registers. Bound by the tensor cores.
//
// Macros: T (a 16-bit type), TRANSPOSED (the weights lie inner dimension first), BIASED, KEEPS (both
// projections are stored too, for backward), and the main loop's HEIGHT, WIDTH, ALTERNATE and
// CLUSTER. generated.cuh holds the Formula.
#include "common/gemm_sm90.cuh"
#include "gated/formula.cuh"

namespace fused {

using T = FUSED_T;
using Both = Fragment<FUSED_HEIGHT / kBox, FUSED_WIDTH>;
using Gated = Fragment<Both::kSlabs, Both::kWidth / 2>;

// Takes a store_tile's panels to one plane of `job.sides`.
struct SideOutput {
  static constexpr bool wide_range = false;

  sm90::Output& output;
  int side;

  __device__ __forceinline__ void store(const Panel& panel, int, int row, int column) {
    output.store(panel, side, row, column, 1);
  }
};

struct StoreGates {
  struct Params {
    const T* bias[2];  // either may be null
    const float* constants;
    int64_t columns;
  };

  const Params& params;
  Gate gate;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit StoreGates(const Params& params) : params(params), gate(params.constants) {}

  __device__ __forceinline__ void prepare(Place place) {
    const int side = Place::lane() % 2, column = place.left + Place::lane() / 2 * (Gated::kWidth / 16);
    const T* bias = side ? params.bias[1] : params.bias[0];
    if (FUSED_BIASED && bias && column < params.columns) prefetch(bias + column);
  }

  template <typename Output>
  __device__ __forceinline__ void finish(Both& both, Place place, Output& output) {
    Gated gated{};
    const auto projection = [&](int side, int r, int c) {
      const float product = both.at(r, c + side * Gated::kColumns);
      return FUSED_BIASED ? product + bias(side, place, c) : product;
    };
#pragma unroll
    for (int side = 0; side < 2 * FUSED_KEEPS; ++side) {
      SideOutput kept{output, side};
      store_tile<T>(gated, place, kept, [&](int r, int c, float) { return projection(side, r, c); });
    }
    store_tile<T>(gated, place, output,
                     [&](int r, int c, float) { return gate.value(projection(0, r, c), projection(1, r, c)); });
  }

  __device__ __forceinline__ float bias(int side, Place place, int c) const {
    return params.bias[side] && place.column_below(c, params.columns) ? float(__ldg(params.bias[side] + place.column(c))) : 0.f;
  }
};

using Gemm = sm90::Gemm<T, Format::k16Bit, Both, FUSED_ALTERNATE, FUSED_CLUSTER, false, FUSED_TRANSPOSED, true>;

FUSED_DEFINE(linear, cudaStream_t stream, Matrix out, Matrix x, Matrix first, Matrix second, Matrix sides,
             const T* first_bias, const T* second_bias, const float* constants) {
  Gemm::launch<StoreGates>(stream, {x, first, out, 1, second, sides},
                           {{first_bias, second_bias}, constants, out.columns});
}

}  // namespace fused
