// A GEMM's output tile, rounded to 16 bits and held in registers while an epilogue (sm90::InPieces) works through it.
//
// A warp's part of the tile consists of panels of 16 x 64 elements. A panel takes 16 registers (words) in each lane.
#pragma once

#include "common/gemm_sm90.cuh"

namespace fused {

// A panel has this many squares of 16 x 16. Each takes four words, and is one piece of the epilogue's work.
constexpr int kSquares = 4;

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

  // Fills the tile with value(r, c), rounded to T, for each element.
  template <typename T, typename Value>
  __device__ __forceinline__ void hold(Value value) {
    Tile unread{};
    count_ = 0;
    store_tile<T>(unread, {}, *this, [&](int r, int c, float) { return value(r, c); });
  }

  // store_tile calls this with each panel, as it would call an Output.
  __device__ __forceinline__ void store(const Panel& panel, int, int, int) { copy(panels_[count_++], panel); }

  // Registers cannot be indexed at run time, so the epilogue always reads the first panel, and then shifts the others.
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

// Calls visit(square) with the piece's square as a compile-time constant. Unrolling the loop over the panels as well
// would outgrow the instruction cache.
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
