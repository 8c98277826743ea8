// dz @ b or dz^T @ a, scaled and rounded to 16 bits. The result is either an operand's whole gradient, or the
// contribution of one block of rows to it.
//
// This is a GEMM (main_loop.cuh) whose epilogue does the work of finish_gradient.cu. A contribution is
// added to the earlier ones by a TMA reduction, so the epilogue does not have to load them and stall the tensor
// cores. The kernel is compute-bound.
#include "contrastive/main_loop.cuh"
#include "contrastive/softmax.cuh"

namespace fused::contrastive {

static_assert(!kSplit);

struct StoreRounded {
  struct Params {
    int64_t add;
    Scaling scaling;
    Matrix x;     // the operand whose gradient this is
    float* dots;  // [columns of tiles, rows]: contributions to the gradient of the scale, or null
  };

  const Params& params;
  float multiplier, dot_factor;

  __device__ __forceinline__ static bool is_needed(const Params&) { return true; }

  __device__ __forceinline__ explicit StoreRounded(const Params& params)
      : params(params), multiplier(params.scaling.whole()), dot_factor(params.scaling.before_scale()) {}

  __device__ __forceinline__ void prepare(Place) {}

  __device__ __forceinline__ void finish(GemmTile& tile, Place place, sm90::Output& output) {
    output.adds = params.add;
    store_tile<T>(tile, place, output, [&](int, int, float sum) { return sum * multiplier; });
    if (params.dots) write_dots(tile, place);
  }

 private:
  __device__ __forceinline__ void write_dots(GemmTile& tile, Place place) const {
    const Matrix& x = params.x;
#pragma unroll
    for (int r = 0; r < GemmTile::kRows; ++r) {
      const T* own =
          static_cast<const T*>(x.data) + min(int64_t(place.row(r)), x.rows - 1) * x.stride + place.column(0);
      float dot = 0;
#pragma unroll
      for (int c = 0; c < GemmTile::kColumns; c += 2) {
        const bool inside = place.column_below(c, x.columns);
        const uint32_t bits = inside ? __ldg(reinterpret_cast<const uint32_t*>(own + Place::column_step(c))) : 0;
        const T* pair = reinterpret_cast<const T*>(&bits);
        if (inside) dot = fmaf(tile.at(r, c), float(pair[0]), fmaf(tile.at(r, c + 1), float(pair[1]), dot));
      }
      dot = quad_sum(dot);
      if (Place::lane() % 4 == 0 && place.row(r) < x.rows) {
        params.dots[place.left / GemmTile::kWidth * x.rows + place.row(r)] = dot * dot_factor;
      }
    }
  }
};

FUSED_DEFINE(rounded_product, cudaStream_t stream, Matrix dz, int64_t transposed, Matrix other, Matrix out, int64_t add,
             LiveRows live, Scaling by, Matrix x, float* dots) {
  GemmJob job{dz, other, out};
  job.live = live;
  const StoreRounded::Params params{add, by, x, dots};
  if (transposed) return Gemm<true, true>::launch<StoreRounded>(stream, job, params);
  Gemm<false, true>::launch<StoreRounded>(stream, job, params);
}

}  // namespace fused::contrastive
