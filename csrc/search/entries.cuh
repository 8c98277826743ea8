// Computes the entries that a search compares. An entry is the value of a pointwise formula of one score. The formula
// is generated as a sweep (pairs/sweeps.cuh) with one matrix and no state.
//
// Macro: LARGEST (whether the largest entries are the best, or the smallest).
#pragma once

#include "contrastive/main_loop.cuh"
#include "pairs/sweeps.cuh"

namespace fused::search {

using contrastive::GemmTile;
using contrastive::Operand;
using contrastive::LogitsArguments;
using pairs::Sources;
using Formula = pairs::Sweep0;

// As in torch, NaN is greater than all numbers. No entry is worse than kWorst.
constexpr bool kLargest = FUSED_LARGEST;
constexpr float kWorst = kLargest ? -INFINITY : NAN;

__device__ __forceinline__ float better(float x, float y) { return kLargest ? math::maximum(x, y) : fminf(x, y); }

// The first row and the first column of the piece that a launch computes, within the whole matrix of scores.
struct Corner {
  int64_t row, column;
};

// The base class of the GEMM epilogues that visit each entry of a tile once.
struct TileEntries : NeedsRegisters {
  struct Inputs {
    Sources x;
    Corner corner;
    int64_t m, n;
    const float *a_dequant, *b_dequant;
  };

  const Inputs& inputs;
  Formula::Scalars scalars;
  Formula::Row rows[GemmTile::kRows];
  float dequant_scale;

  template <typename Params>
  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }

  __device__ __forceinline__ explicit TileEntries(const Inputs& inputs)
      : inputs(inputs), scalars(Formula::scalars(inputs.x)),
        dequant_scale(contrastive::or_one(inputs.a_dequant) * contrastive::or_one(inputs.b_dequant)) {}

  __device__ __forceinline__ void prepare(Place place) {
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) rows[r] = Formula::row(inputs.x, {}, row(place, r));
  }

  __device__ __forceinline__ float score(GemmTile& tile, int r, int c) const {
    return contrastive::kSplit ? math::mul(tile.at(r, c), dequant_scale) : tile.at(r, c);
  }

  // The entry in this thread's row r and column c. It is arbitrary if they are out of bounds.
  __device__ __forceinline__ float formula(Place place, int r, int c, const float* scores) const {
    const int j = int(inputs.corner.column) + min(place.column(c), int(inputs.n) - 1);
    float result;
    Formula::terms(inputs.x, scalars, rows[r], Formula::column(inputs.x, j), row(place, r), j, scores, &result);
    return result;
  }

  // Calls visit(r, score, entry) for this thread's rows in its column c.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(GemmTile& tile, Place place, int c, Visit visit) const {
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) {
      const float own = score(tile, r, c);
      visit(r, own, formula(place, r, c, &own));
    }
  }

 private:
  __device__ __forceinline__ int row(Place place, int r) const {
    return int(inputs.corner.row) + min(place.row(r), int(inputs.m) - 1);
  }
};

template <typename Epilogue, typename Target>
void multiply(cudaStream_t stream, const LogitsArguments& problem, Operand a, Operand b, const Sources& x,
              Corner corner, Target target, Matrix out = {}) {
  GemmJob job{a.matrix, b.matrix, out};
  job.wide_range = problem.wide_range;
  contrastive::Gemm<>::launch<Epilogue>(stream, job,
                                        {{x, corner, problem.m, problem.n, a.dequant_scale, b.dequant_scale}, target});
}

}  // namespace fused::search
