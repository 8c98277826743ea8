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
    TileDivisor length;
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
    const int length = shares.length, first = place.left / length, end = (first + 1) * length;
    const auto load = [&](int r, int segment) {
      return shares.numbers[min(place.row(r), int(inputs.m) - 1) * shares.stride + min(segment, int(shares.count) - 1)];
    };
    if (end + length >= place.left + GemmTile::kWidth) {  // The tile has two segments at most.
      float2 two[kRows][2];
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) two[i / 2][i % 2] = load(i / 2, first + i % 2);
      store(tile, place, output, [&](int r, int c) { return place.column_below(c, end) ? two[r][0] : two[r][1]; });
    } else {
      store(tile, place, output, [&](int r, int c) { return load(r, target.length.quotient(place.column(c))); });
    }
  }

  // share(r, c) gives the two numbers of an entry's segment.
  template <typename Output, typename Share>
  __device__ __forceinline__ void store(GemmTile& tile, Place place, Output& output, Share share) const {
    const auto gradient = [&](int r, int c, float) {
      const float2 own = share(r, c);
      const float numbers[] = {score(tile, r, c), own.x, own.y};
      return formula(place, r, c, numbers);
    };
    if constexpr (contrastive::kSplit) {
      tile.for_each([&](int r, int c, float) {
        if (place.row(r) >= inputs.m || !place.column_below(c, inputs.n)) return;
        static_cast<float*>(target.out.data)[place.row(r) * target.out.stride + place.column(c)] = gradient(r, c, 0);
      });
    } else {
      store_tile<contrastive::Element>(tile, place, output, gradient);
    }
  }
};

// b holds whole segments.
FUSED_DEFINE(store_gradient, cudaStream_t stream, Problem problem, Operand a, Operand b, Sources x, Corner corner, Shares shares, Matrix out) {
  const StoreGradient::Target target{shares, TileDivisor::of(shares.length), out};
  multiply<StoreGradient>(stream, problem, a, b, x, corner, target, contrastive::kSplit ? Matrix{} : out);
}

}  // namespace fused::search
