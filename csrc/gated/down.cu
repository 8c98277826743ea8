// The backward pass of a gate that feeds a down projection, as the epilogue of the GEMM `grad @ down`.
//
// That GEMM gives the gradient of the gates, which is never written to memory. The epilogue reads both sides (the
// formula's two inputs) and writes their gradients, which may overwrite them. It also recomputes the gates, for the
// gradient of `down`. The warpgroups take tiles in turn, so that one's epilogue overlaps the other's MMAs.
//
// The kernel is bound by L2 bandwidth: the loads of the GEMM's operands queue behind the epilogue's loads and stores.
// docs/gated.md has the measurements.
//
// Macros: T (a 16-bit type), TRANSPOSED (the weight is stored as [K, N]), DROPS (a dropout precedes the projection),
// WIDTH (the number of columns in a tile). generated.cuh holds the Formula.
#include "gated/formula.cuh"
#include "gated/held.cuh"

namespace fused {

using T = FUSED_T;
using Tile = Fragment<2, FUSED_WIDTH>;
using Held = HeldTile<Tile>;
using sm90::Output;

// Shared memory into which each warp prefetches its next panel of both sides. held.cuh defines panels.
using Inboxes = char[kConsumers * kWarpGroup / kWarp][2][Output::kPanelBytes];

// The dropout mask of one panel. Each lane loads half a row of it.
class KeepMask {
 public:
  __device__ __forceinline__ void load(const uint8_t* keep_mask, Held::Corner at, int rows, int columns) {
    const uint8_t* row = keep_mask + int64_t(min(at.row + Place::lane() / 2, rows - 1)) * columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bytes_[i] =
          __ldg(reinterpret_cast<const uint2*>(row + min(at.column + Place::lane() % 2 * 32 + 8 * i, columns - 8)));
    }
  }

  __device__ __forceinline__ void receive() {
    const auto nibble = [](uint32_t bytes) { return bytes * 0x10204080u >> 28; };  // four bools to four bits
    bits_ = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits_ |= (nibble(bytes_[i].x) | nibble(bytes_[i].y) << 4) << 8 * i;
  }

  // Returns, in its two lowest bits, the mask of the two elements in this lane's register `word` of the panel.
  __device__ __forceinline__ uint32_t pair(int word) const {
    const int row = word % 2 * 8 + Place::lane() / 4;
    return __shfl_sync(kFullWarp, bits_, 2 * row + word / 8) >> (word / 2 % 4 * 8 + Place::lane() % 4 * 2);
  }

 private:
  uint2 bytes_[4];
  uint32_t bits_;
};

class StoreGradients : sm90::InPieces {
 public:
  struct Params {
    const T* sides;
    const float* constants;
    Projected<T> projected;
    int rows, columns;
  };

  static constexpr int kPieces = kSquares * Held::kPanels;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }

  __device__ __forceinline__ explicit StoreGradients(const Params& params)
      : params_(params), gate_(params.constants), scale_(params.projected.scale) {}

  __device__ __forceinline__ void prepare(Place place) { load(place, 0); }

  __device__ __forceinline__ void finish(Tile& tile, Place place, Output&) {
    held_.hold<T>([&](int r, int c) { return tile.at(r, c); });
    place_ = place;
  }

  // Works in place: the registers of the sides receive their gradients, and those of the gates' gradient the gates.
  __device__ __forceinline__ void take(int piece, Output& output) {
    const int panel = piece / kSquares;
    visit_square(piece, [&](auto square) {
      if (square == 0) receive(panel);
#pragma unroll
      for (int word = 4 * square; word < 4 * square + 4; ++word) differentiate(word);
      if (square < kSquares - 1) return;
      const auto [row, column] = Held::corner(place_, panel);
      if (params_.projected.gates) output.store(held_.first(), 0, row, column);
      held_.drop_first();
#pragma unroll
      for (int side = 0; side < 2; ++side) output.store(sides_[side], side, row, column, 1);
    });
  }

 private:
  const Params& params_;
  Gate gate_;
  float scale_;
  Held held_;
  Panel sides_[2];
  KeepMask keep_mask_;
  Place place_;

  __device__ __forceinline__ static uint32_t inbox(int side) {
    __shared__ alignas(kSwizzleBytes) Inboxes all;
    return shared_address(all[threadIdx.x / kWarp][side]);
  }

  // Eight lanes copy a row of a panel.
  __device__ __forceinline__ void load(Place place, int panel) {
    const auto at = Held::corner(place, panel);
    const int chunk = Place::lane() % 8, column = min(at.column + 8 * chunk, params_.columns - 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + Place::lane() / 8;
      const T* first = params_.sides + int64_t(min(at.row + row, params_.rows - 1)) * (2 * params_.columns) + column;
#pragma unroll
      for (int side = 0; side < 2; ++side)
        copy_async(inbox(side) + swizzled(row, chunk), first + side * params_.columns, 16);
    }
    copy_commit();
    if (FUSED_DROPS) keep_mask_.load(params_.projected.keep_mask, at, params_.rows, params_.columns);
  }

  // Moves the prefetched panel from shared memory into registers, and starts to load the next one.
  __device__ __forceinline__ void receive(int panel) {
    copy_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
      uint32_t square[4];
      load_matrices<false>(square, Output::square_row(inbox(i / kSquares), i % kSquares));
#pragma unroll
      for (int word = 0; word < 4; ++word) sides_[i / kSquares][i % kSquares * 4 + word] = square[word];
    }
    if (FUSED_DROPS) keep_mask_.receive();
    __syncwarp();
    if (panel + 1 < Held::kPanels) load(place_, panel + 1);
  }

  __device__ __forceinline__ void differentiate(int word) {
    const auto widened = [](uint32_t pair) {
      const float2 numbers = unpack_pair<T>(pair);
      return Vector<float, 2>{numbers.x, numbers.y};
    };
    const auto rounded = [](Vector<float, 2> pair) { return pack_pair<T>(pair.at[0], pair.at[1]); };
    const uint32_t keep_mask = FUSED_DROPS ? keep_mask_.pair(word) : 0;
    const auto found = gate_.backward(widened(sides_[0][word]), widened(sides_[1][word]), widened(held_.first()[word]),
                                      [&](int i) { return !FUSED_DROPS ? 1.f : keep_mask >> i & 1 ? scale_ : 0.f; });
    sides_[0][word] = rounded(found.first), sides_[1][word] = rounded(found.second),
    held_.first()[word] = rounded(found.gates);
  }
};

using Gemm = sm90::Gemm<T, Format::k16Bit, Tile, true, 2, false, FUSED_TRANSPOSED, false, false, sizeof(Inboxes)>;

// Both `side_grads` and `sides` are [rows, 2, columns].
FUSED_DEFINE(down, cudaStream_t stream, T* side_grads, const T* sides, Matrix grad, Matrix weight,
             const float* constants, Projected<T> projected) {
  const int64_t columns = FUSED_TRANSPOSED ? weight.columns : weight.rows;
  const auto planes = [&](T* data, int count) { return Matrix{data, grad.rows, columns, count * columns, columns}; };
  const GemmJob job{grad, weight, planes(projected.gates, 1), 1, {}, planes(side_grads, 2)};
  Gemm::launch<StoreGradients>(stream, job, {sides, constants, projected, int(grad.rows), int(columns)});
}

}  // namespace fused
