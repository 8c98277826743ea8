// A tile that waits in registers, rounded to 16 bits, while an epilogue (sm90::InPieces) works through it.
#pragma once

#include "common/gemm_sm90.cuh"

namespace fused {

constexpr int kSquares = 4;  // of 16 x 16 in a panel. Each is four of its words, and one piece of work.

template <typename Tile>
class HeldTile {
 public:
  static constexpr int kAcross = Tile::kWidth / kBox, kPanels = Tile::kSlabs * kAcross;
  static constexpr bool wide_range = false;

  // The first row and column of one of this warp's panels.
  struct Corner {
    int row, column;
  };

  __device__ __forceinline__ static Corner corner(Place place, int panel) {
    return {place.warp_row(panel / kAcross), place.left + panel % kAcross * kBox};
  }

  // Rounds value(r, c) for each element.
  template <typename T, typename Value>
  __device__ __forceinline__ void hold(Value value) {
    Tile unread{};
    count_ = 0;
    store_tile<T>(unread, {}, *this, [&](int r, int c, float) { return value(r, c); });
  }

  // For store_tile.
  __device__ __forceinline__ void store(const Panel& panel, int, int, int) { copy(panels_[count_++], panel); }

  // Registers have no index that may vary, so the panels move up instead.
  __device__ __forceinline__ Panel& first() { return panels_[0]; }

  __device__ __forceinline__ void drop_first() {
#pragma unroll
    for (int i = 1; i < kPanels; ++i) copy(panels_[i - 1], panels_[i]);
  }

 private:
  Panel panels_[kPanels];
  int count_;

  __device__ __forceinline__ static void copy(Panel& to, const Panel& from) {
#pragma unroll
    for (int i = 0; i < 16; ++i) to[i] = from[i];
  }
};

// Calls visit(square) with a constant. Unrolling the panels too would outgrow the instruction cache.
template <typename Visit>
__device__ __forceinline__ void visit_square(int piece, Visit visit) {
  static_assert(kSquares == 4);
  switch (piece % kSquares) {
    case 0: return visit(std::integral_constant<int, 0>{});
    case 1: return visit(std::integral_constant<int, 1>{});
    case 2: return visit(std::integral_constant<int, 2>{});
    default: return visit(std::integral_constant<int, 3>{});
  }
}

}  // namespace fused
