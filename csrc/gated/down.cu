// The backward pass of a gate that feeds a projection, as the epilogue of `grad down`.
//
// That product is the gradient of the gates, and never reaches memory. The epilogue reads both sides,
// writes their gradients, which may take their place, and forms the gates again for the gradient of
// `down`.
//
// On an H200 it takes 1.65, 1.23 and 1.11 times cuBLAS's product alone, at inner dimensions of 896,
// 2048 and 4096. Streaming cache hints, prefetching into L2, one shared tile and no cluster were all slower.
//
// Macros: T (a 16-bit type), TRANSPOSED (the weight lies inner dimension first), DROPS (a dropout
// lies before the projection). generated.cuh holds the Formula.
#include "common/gemm_sm90.cuh"
#include "gated/formula.cuh"

namespace fused {

using T = FUSED_T;
using Tile = Fragment<2, 128>;

// A warp turns each panel in shared memory, so that eight lanes have one row of it, in 16 bytes each.
class StoreGradients : NeedsRegisters {
 public:
  struct Params {
    T* side_grads;   // like `sides`
    const T* sides;  // [rows, 2, columns]
    const float* constants;
    Projected<T> projected;
    int rows, columns;
  };

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit StoreGradients(const Params& params) : params_(params), gate_(params.constants) {}

  __device__ __forceinline__ void prepare(Place place) { load(place, 0); }

  __device__ __forceinline__ void finish(Tile& tile, Place place, sm90::Output& output) {
    Panels rounded;
    store_tile<T>(tile, place, rounded, [](int, int, float sum) { return sum; });
    const int lane = Place::lane();
    const float scale = params_.projected.scale;
    const uint32_t staging = output.staging + Place::warp() * sm90::Output::kPanelBytes;
#pragma unroll 1  // or the formula's code would outgrow the instruction cache
    for (int panel = 0; panel < kPanels; ++panel) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) store_matrices(staging + swizzled(lane % 16, 2 * i + lane / 16), rounded.at[0] + 4 * i);
      rounded.drop_first();
      __syncwarp();
      const Sides sides = next_;
      if (panel + 1 < kPanels) load(place, panel + 1);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const void* turned = __cvta_shared_to_generic(staging + swizzled(row_in_panel(step), lane % 8));
        const auto found = gate_.backward(sides.first[step], sides.second[step], *static_cast<const Chunk*>(turned),
                                          [&](int i) { return !FUSED_DROPS ? 1.f : sides.kept[step].at[i] ? scale : 0.f; });
        const int2 at = position(place, panel, step);
        if (at.y >= params_.rows || at.x >= params_.columns) continue;
        store_vector(params_.side_grads + offset(at, 2), found.first);
        store_vector(params_.side_grads + offset(at, 2) + params_.columns, found.second);
        if (params_.projected.gates) store_vector(params_.projected.gates + offset(at, 1), found.gates);
      }
    }
  }

 private:
  static constexpr int kChunk = 8, kSteps = 4;
  static constexpr int kAcross = Tile::kWidth / kBox, kPanels = Tile::kSlabs * kAcross;
  using Chunk = Vector<T, kChunk>;

  struct Sides {
    Chunk first[kSteps], second[kSteps];
    Vector<uint8_t, kChunk> kept[kSteps];
  };

  // Takes the panels of store_tile, and keeps them in registers.
  struct Panels {
    static constexpr bool wide_range = false;

    Panel at[kPanels];
    int count = 0;

    __device__ __forceinline__ void store(const Panel& panel, int, int, int) { copy(at[count++], panel); }

    __device__ __forceinline__ void drop_first() {
#pragma unroll
      for (int i = 1; i < kPanels; ++i) copy(at[i - 1], at[i]);
    }

    __device__ __forceinline__ static void copy(Panel& to, const Panel& from) {
#pragma unroll
      for (int i = 0; i < 16; ++i) to[i] = from[i];
    }
  };

  const Params& params_;
  Gate gate_;
  Sides next_;  // in flight while the panel before is computed

  __device__ __forceinline__ static int row_in_panel(int step) { return 4 * step + Place::lane() / 8; }

  // The column and the row of this lane's chunk.
  __device__ __forceinline__ static int2 position(Place place, int panel, int step) {
    return {place.left + panel % kAcross * kBox + Place::lane() % 8 * kChunk,
            place.warp_row(panel / kAcross) + row_in_panel(step)};
  }

  __device__ __forceinline__ int64_t offset(int2 at, int sides) const { return int64_t(at.y) * (sides * params_.columns) + at.x; }

  __device__ __forceinline__ void load(Place place, int panel) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      int2 at = position(place, panel, step);
      at = {min(at.x, params_.columns - kChunk), min(at.y, params_.rows - 1)};
      next_.first[step] = load_vector<kChunk>(params_.sides + offset(at, 2));
      next_.second[step] = load_vector<kChunk>(params_.sides + offset(at, 2) + params_.columns);
      if (FUSED_DROPS) next_.kept[step] = load_vector<kChunk>(params_.projected.kept + offset(at, 1));
    }
  }
};

// The warpgroups take tiles in turn, so that one's streams run under the other's products.
using Gemm = sm90::Gemm<T, Format::k16Bit, Tile, true, 2, false, FUSED_TRANSPOSED>;

FUSED_DEFINE(down, cudaStream_t stream, T* side_grads, const T* sides, Matrix grad, Matrix weight,
             const float* constants, Projected<T> projected) {
  const int columns = FUSED_TRANSPOSED ? weight.columns : weight.rows;
  Gemm::launch<StoreGradients>(stream, {grad, weight}, {side_grads, sides, constants, projected, int(grad.rows), columns});
}

}  // namespace fused
