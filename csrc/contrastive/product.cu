// The products that turn a block of dz into gradients, dz @ b and dz^T @ a, summed in float32.
//
// A product (main_loop.cuh) that writes or adds its tiles to sums[parts, rows, width]. Cutting the
// inner dimension into parts fills the GPU where the result is small. Bound by the tensor cores.
#include "contrastive/main_loop.cuh"

namespace fused::contrastive {

struct StoreSums {
  struct Params {
    float* sums;
    int64_t rows, width, add;
  };

  const Params& params;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit StoreSums(const Params& params) : params(params) {}
  __device__ __forceinline__ void prepare(Place) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output&) {
    store_sums(tile, place, params.sums, params.rows, params.width, params.add);
  }
};

cudaError_t product(cudaStream_t stream, Matrix dz, int64_t transposed, Matrix other, float* sums, int64_t parts,
                    int64_t add, const int* wide_range, LiveRows live) {
  const GemmJob job = GemmJob{dz, other, {}, parts}.in_format(wide_range).with_only(live);
  if (transposed) return Gemm<true, true>::launch<StoreSums>(stream, job, {sums, dz.columns, other.columns, add});
  return Gemm<false, true>::launch<StoreSums>(stream, job, {sums, dz.rows, other.columns, add});
}

#if FUSED_SKIPS
// Rounds a tile, and has the copy engine add it, so that the tensor cores wait for no load.
struct AddRounded {
  struct Params {
    int64_t add;
  };

  bool add;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }
  __device__ __forceinline__ explicit AddRounded(const Params& params) : add(params.add) {}
  __device__ __forceinline__ void prepare(Place) {}

  __device__ __forceinline__ void finish(GemmTile& tile, Place place, sm90::Output& output) {
    output.adds = add;
    store_tile<T, 1>(tile, place, output, [](int, int, float sum) { return sum; });
  }
};

// dz^T @ a, where the sums have the operands' type.
cudaError_t product_in_16_bits(cudaStream_t stream, Matrix dz, Matrix a, Matrix sums, int64_t add, LiveRows live) {
  return Gemm<true, true>::launch<AddRounded>(stream, GemmJob{dz, a, sums}.with_only(live), {add});
}
#endif

}  // namespace fused::contrastive

FUSED_ENTRY(product, fused::contrastive::product)
#if FUSED_SKIPS
FUSED_ENTRY(product_in_16_bits, fused::contrastive::product_in_16_bits)
#endif
