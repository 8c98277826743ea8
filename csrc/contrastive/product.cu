// The GEMMs that turn a block of dz into gradients, dz @ b and dz^T @ a, with float32 results.
//
// The main loop is main_loop.cuh's, and the epilogue writes or adds each tile to sums[parts, rows, width]. Split-K
// fills the GPU when the result is small. The kernel is compute-bound.
#include "contrastive/main_loop.cuh"

namespace fused::contrastive {

struct StoreSums {
  struct Params {
    float* sums;
    int64_t rows, width, add;
    Scaling scaling;
    const int* only_if;
  };

  const Params& params;
  float factor;

  __device__ __forceinline__ static bool is_needed(const Params& params) { return !params.only_if || *params.only_if; }

  __device__ __forceinline__ explicit StoreSums(const Params& params)
      : params(params), factor(params.scaling.whole()) {}

  // Prefetches the sums that this tile will add to into L2, while its MMAs run. Each quad covers its own rows.
  __device__ __forceinline__ void prepare(Place place) {
    if (!params.add) return;
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) {
      const float* row = params.sums + (place.part * params.rows + place.row(r)) * params.width;
#pragma unroll
      for (int step = 0; step < GemmTile::kWidth; step += 4 * 16) {
        const int column = place.left + step + Place::lane() % 4 * 16;
        if (place.row(r) < params.rows && column < params.width) prefetch_into_l2(row + column);
      }
    }
  }

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output&) {
    tile.for_each([&](int, int, float& sum) { sum *= factor; });
    store_sums(tile, place, params.sums, params.rows, params.width, params.add);
  }
};

// If `only_if` is not null, the kernel exits at once unless that flag on the device is set.
FUSED_DEFINE(product, cudaStream_t stream, Matrix dz, int64_t transposed, Matrix other, float* sums, int64_t parts,
             int64_t add, const int* wide_range, LiveRows live, Scaling by, const int* only_if) {
  GemmJob job{dz, other, {}, parts};
  job.wide_range = wide_range, job.live = live;
  if (transposed)
    return Gemm<true, true>::launch<StoreSums>(stream, job, {sums, dz.columns, other.columns, add, by, only_if});
  Gemm<false, true>::launch<StoreSums>(stream, job, {sums, dz.rows, other.columns, add, by, only_if});
}

}  // namespace fused::contrastive
