// The scores' gradient, where all entries that equal the best of their segment share its gradient.
//
// The product and the entries have the bits that segments.cu has seen. The generated formula takes a
// score, and its segment's best entry and share. It is bound by storing the gradient.
#include "search/entries.cuh"

namespace fused::search {

struct Shares {
  const float2* numbers;  // [rows, stride]
  int64_t stride, count, length;
};

struct StoreGradient : TileEntries {
  struct Target {
    Shares shares;
    Matrix out;  // in the operands' type
  };

  struct Params {
    Inputs inputs;
    Target target;
  };

  static constexpr int kRows = GemmTile::kRows;

  const Target& target;

  __device__ __forceinline__ explicit StoreGradient(const Params& params) : TileEntries(params.inputs), target(params.target) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output& output) {
    const Shares& shares = target.shares;
    int segment = place.left / int(shares.length), end = (segment + 1) * int(shares.length);
    const auto load = [&](int r, int own) {
      return shares.numbers[min(place.row(r), int(inputs.m) - 1) * shares.stride + min(own, int(shares.count) - 1)];
    };
    float2 current[kRows], next[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) current[r] = load(r, segment), next[r] = load(r, segment + 1);
#pragma unroll
    for (int c = 0; c < GemmTile::kColumns; ++c) {
      float2 own[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) own[r] = place.column_below(c, end) ? current[r] : next[r];
      for_each_row(tile, place, c, [&](int r, float, float gradient) { tile.at(r, c) = gradient; }, own);
      if (c % 2 && end <= place.left + Place::column_step(c + 1)) {
        ++segment, end += int(shares.length);
#pragma unroll
        for (int r = 0; r < kRows; ++r) current[r] = next[r], next[r] = load(r, segment + 1);
      }
    }
    if constexpr (contrastive::kSplit) {
      tile.for_each([&](int r, int c, float gradient) {
        if (place.row(r) >= inputs.m || !place.column_below(c, inputs.n)) return;
        static_cast<float*>(target.out.data)[place.row(r) * target.out.stride + place.column(c)] = gradient;
      });
    } else {
      store_tile<contrastive::Element>(tile, place, output, [](int, int, float gradient) { return gradient; });
    }
  }
};

// b holds whole segments.
FUSED_DEFINE(store_gradient, cudaStream_t stream, Problem problem, Operand a, Operand b, Sources x, Corner corner, Shares shares, Matrix out) {
  if (shares.length < kShortestSegment) throw cudaErrorInvalidValue;
  multiply<StoreGradient>(stream, problem, a, b, x, corner, StoreGradient::Target{shares, out}, contrastive::kSplit ? Matrix{} : out);
}

}  // namespace fused::search
