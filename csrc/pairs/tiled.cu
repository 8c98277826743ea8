// Runs a formula with a single sweep (sweeps.cuh) in the epilogue of the scores' GEMM (contrastive/main_loop.cuh).
//
// The scores are never stored. Each tile writes partial states for its rows, which a small kernel merges, and its part
// of the sweep's matrix, if there is one. One warpgroup evaluates the formula while the other runs its GEMM, so at best
// the kernel takes as long as the slower of the two. On an H100, the GEMM hides little of the formula.
#include "contrastive/main_loop.cuh"
#include "pairs/tile.cuh"

namespace fused::pairs {

using contrastive::GemmTile;
using Slab = Fragment<1, GemmTile::kWidth>;
using Sweep = Sweep0;

// The range of rows that one launch processes.
struct Band {
  int64_t first_row, rows;
  State* states;  // [tiles along a row, states, rows]
};

struct SweepTile : NeedsRegisters {
  struct Params {
    Sources x;
    Records records;
    Band band;
  };

  const Params& params;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit SweepTile(const Params& params) : params(params) {}

  __device__ __forceinline__ void prepare(Place place) {
    TileSweep<Sweep, Slab>::prefetch_columns(params.records, place);
    prefetch(static_cast<const Sweep::Row*>(params.records.rows) + params.band.first_row +
             place.lane_row(GemmTile::kSlabs));
  }

  // A slab is 64 rows of the tile. Each is copied in turn into the same registers, so that the formula's code is
  // emitted only once.
  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output& output) {
    Slab slab;
    slab.for_each([&](int r, int c, float& score) { score = tile.at(r, c); });
#pragma unroll 1
    for (int s = 0; s < GemmTile::kSlabs; ++s) {
      take(slab, {place.top + s * kBox, place.left, place.left / Slab::kWidth}, output);
      slab.for_each([&](int r, int c, float& score) { score = tile.at(GemmTile::kRows - 2 + r, c); });
    }
  }

 private:
  static_assert(GemmTile::kSlabs <= 2);

  template <typename Output>
  __device__ __forceinline__ void take(Slab& slab, Place place, Output& output) const {
    const Place in_job{place.top + int(params.band.first_row), place.left};
    TileSweep<Sweep, Slab> sweep(params.x, params.records, params.x.width, in_job);
    int is_plain = sweep.is_plain(in_job);
#pragma unroll
    for (int first = 0; first < Slab::kColumns; first += kChunk) {
      const auto score = [&](int r, int c) { return slab.at(r, c); };
      const auto keep = [&](int r, const auto& matrices) {
#pragma unroll
        for (int k = 0; k < kChunk * Sweep::kMatrices; ++k) slab.at(r, first + k) = matrices[0][k];
      };
      // With a branch for each chunk, ptxas interleaves the chunk's formulas, and does not run out of registers.
      asm volatile("" : "+r"(is_plain));
      if (__builtin_expect(is_plain, 1)) sweep.take<true>(in_job, first, score, keep);
      else sweep.take<false>(in_job, first, score, keep);
    }
    if (Sweep::kMatrices)
      store_tile<contrastive::Element>(slab, place, output, [](int, int, float entry) { return entry; });
    sweep.store_states(params.band.states, params.band.rows, place);
  }
};

__global__ void records_kernel(const __grid_constant__ Sources x, int64_t m, Records records) {
  const int64_t at = thread_index();
  write_column_record<Sweep>(x, records, at);
  if (at < records.padded_m) static_cast<Sweep::Row*>(records.rows)[at] = Sweep::row(x, Results{}, min(at, m - 1));
}

// A block merges the partial states of 32 rows. First each warp merges a subset of the parts, with one row per lane.
// Then each warp combines the results of all warps for one row.
__global__ __launch_bounds__(kWarp * kWarp) void merge_kernel(const __grid_constant__ Sources x, Band band,
                                                             const __grid_constant__ Targets out) {
  __shared__ State of_warps[kWarp][kWarp + 1];
  const int lane = Place::lane(), warp = threadIdx.x / kWarp;
  const int64_t first = int64_t(blockIdx.x) * kWarp, parts = ceil_div(x.width, Slab::kWidth);
  auto states = merge_parts<Sweep>(band.states, parts, band.rows, min(first + lane, band.rows - 1), warp, kWarp);
  Sweep::for_each_state([&](auto kind, int number) {
    of_warps[warp][lane] = states.at[number];
    __syncthreads();
    states.at[number] = kind.across(of_warps[lane][warp], kWarp);
    __syncthreads();
  });
  Results results;
  Sweep::finish(states.at, results);
  if (first + warp < band.rows && lane == 0) write_row(x, results, band.first_row + first + warp, out);
}

// The call for the first band also precomputes the records of all rows and columns.
FUSED_DEFINE(sweep_tiles, cudaStream_t stream, Matrix a, Matrix b, Sources x, Records records, Band band, Matrix matrix,
             Targets out) {
  if (band.first_row == 0) {
    records_kernel<<<ceil_div(std::max(records.padded_m, records.padded_n), kThreads), kThreads, 0, stream>>>(x, a.rows,
                                                                                                              records);
  }
  contrastive::Gemm<>::launch<SweepTile>(stream, {a.slice(band.first_row, band.rows), b, matrix}, {x, records, band});
  merge_kernel<<<ceil_div(band.rows, kWarp), kWarp * kWarp, 0, stream>>>(x, band, out);
}

}  // namespace fused::pairs
