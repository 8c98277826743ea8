// out = formula(x first^T + first_bias, x second^T + second_bias), as the epilogue of one GEMM.
//
// A tile holds the same columns of both projections side by side (gemm_sm90.cuh, kPaired), so each thread has both
// sides of its gates in registers. It rounds them to T, and then computes and stores the gates while the next tile's
// MMAs run. The kernel is bound by the tensor cores.
//
// Macros: T (a 16-bit type), TRANSPOSED (the weights are stored as [K, N]), BIASED (either projection has a bias),
// SAVES_SIDES (both projections are stored too, for backward). generated.cuh holds the Formula.
#include "gated/formula.cuh"
#include "gated/held.cuh"

namespace fused {

using T = FUSED_T;
using Both = Fragment<1, 256>;
using Gated = Fragment<Both::kSlabs, Both::kWidth / 2>;
using Held = HeldTile<Gated>;

struct StoreGates : sm90::InPieces {
  struct Params {
    const T* bias[2];  // either may be null
    const float* constants;
    int64_t columns;
  };

  static constexpr int kPieces = kSquares * Held::kPanels;

  const Params& params;
  Gate gate;
  Held sides[2];
  Place held_place;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit StoreGates(const Params& params) : params(params), gate(params.constants) {}

  __device__ __forceinline__ void prepare(Place place) {
    const int side = Place::lane() % 2, column = place.left + Place::lane() / 2 * (Gated::kWidth / 16);
    const T* bias = side ? params.bias[1] : params.bias[0];
    if (FUSED_BIASED && bias && column < params.columns) prefetch(bias + column);
  }

  __device__ __forceinline__ void finish(Both& both, Place place, sm90::Output&) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      sides[side].hold<T>([&](int r, int c) {
        const float product = both.at(r, c + side * Gated::kColumns);
        return FUSED_BIASED ? product + bias(side, place, c) : product;
      });
    }
    held_place = place;
  }

  // Works in place: the registers of the first side receive the gates.
  __device__ __forceinline__ void take(int piece, sm90::Output& output) {
    const Held::Corner at = Held::corner(held_place, piece / kSquares);
    visit_square(piece, [&](auto square) {
      if (FUSED_SAVES_SIDES && square < 2) output.store(sides[square % 2].first(), square, at.row, at.column, 1);
#pragma unroll
      for (int word = 4 * square; word < 4 * square + 4; ++word) {
        const float2 first = unpack_pair<T>(sides[0].first()[word]), second = unpack_pair<T>(sides[1].first()[word]);
        sides[0].first()[word] = pack_pair<T>(gate.value(first.x, second.x), gate.value(first.y, second.y));
      }
      if (square < kSquares - 1) return;
      output.store(sides[0].first(), 0, at.row, at.column);
      sides[0].drop_first(), sides[1].drop_first();
    });
  }

  __device__ __forceinline__ float bias(int side, Place place, int c) const {
    return params.bias[side] && place.column_below(c, params.columns)
               ? float(__ldg(params.bias[side] + place.column(c))) : 0.f;
  }
};

using Gemm = sm90::Gemm<T, Format::k16Bit, Both, false, 2, false, FUSED_TRANSPOSED, true>;

FUSED_DEFINE(linear, cudaStream_t stream, Matrix out, Matrix x, Matrix first, Matrix second, Matrix sides,
             const T* first_bias, const T* second_bias, const float* constants) {
  Gemm::launch<StoreGates>(stream, {x, first, out, 1, second, sides},
                           {{first_bias, second_bias}, constants, out.columns});
}

}  // namespace fused
