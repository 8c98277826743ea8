// Stores each entry's gradient for `amax` and `amin`, which split a segment's gradient equally among its tied bests.
//
// The scores and the entries are recomputed with the same bits as in segments.cu. The generated formula takes a score,
// the best entry of its segment, and the gradient of each tied entry. The kernel is bound by storing the gradient, and
// exits at once if the gradients of all ties are zero.
#include "search/entries.cuh"

namespace fused::search {

struct TieGradients {
  const float2* numbers;  // [rows, stride]: each segment's best entry, and the gradient of each entry that equals it
  int64_t stride, count, length;
};

// Both flags must start as zero. `has_tie_gradient` is set if the ties of any segment have a nonzero gradient, and
// `has_gradient` if any stored value is nonzero.
struct Flags {
  int has_tie_gradient, has_gradient;
};

__global__ void find_tie_gradient_kernel(TieGradients tie_gradients, int rows, Flags* flags) {
  const unsigned at = thread_index(), row = at / unsigned(tie_gradients.count);
  if (row < rows &&
      tie_gradients.numbers[row * tie_gradients.stride + (at - row * unsigned(tie_gradients.count))].y != 0)
    flags->has_tie_gradient = 1;
}

// Stores a float32 gradient in the format of wide_range.cuh, since no bound on its magnitude is known in advance.
template <typename Output>
struct WideOutput {
  static constexpr bool wide_range = true;

  Output& output;

  __device__ __forceinline__ void store(const Panel& panel, int plane, int row, int column) {
    output.store(panel, plane, row, column);
  }
};

struct StoreGradient : TileEntries {
  struct Target {
    TieGradients tie_gradients;
    TileDivisor length;
    Flags* flags;
  };

  struct Params {
    Inputs inputs;
    Target target;
  };

  static constexpr int kRows = GemmTile::kRows;

  const Target& target;

  __device__ __forceinline__ static bool is_needed(const Params& params) {
    return params.target.flags->has_tie_gradient;
  }
  __device__ __forceinline__ explicit StoreGradient(const Params& params)
      : TileEntries(params.inputs), target(params.target) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output& output) {
    const TieGradients& tie_gradients = target.tie_gradients;
    const int length = tie_gradients.length, first = place.left / length, end = (first + 1) * length;
    const auto load = [&](int r, int segment) {
      return tie_gradients.numbers[min(place.row(r), int(inputs.m) - 1) * tie_gradients.stride +
                                   min(segment, int(tie_gradients.count) - 1)];
    };
    if (end + length >= place.left + GemmTile::kWidth) {  // The tile overlaps at most two segments.
      float2 two[kRows][2];
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i) two[i / 2][i % 2] = load(i / 2, first + i % 2);
      store(tile, place, output, [&](int r, int c) { return place.column_below(c, end) ? two[r][0] : two[r][1]; });
    } else {
      store(tile, place, output, [&](int r, int c) { return load(r, target.length.quotient(place.column(c))); });
    }
  }

  // tie_gradient(r, c) gives the element of `TieGradients::numbers` for the segment that holds an entry.
  template <typename Output, typename TieGradient>
  __device__ __forceinline__ void store(GemmTile& tile, Place place, Output& output, TieGradient tie_gradient) const {
    bool has_gradient = false;
    WideOutput<Output> wide{output};
    store_tile<contrastive::Element, contrastive::kFormat>(tile, place, wide, [&](int r, int c, float) {
      const float2 own = tie_gradient(r, c);
      const float numbers[] = {score(tile, r, c), own.x, own.y}, gradient = formula(place, r, c, numbers);
      has_gradient |= gradient != 0;
      return gradient;
    });
    if (has_gradient) target.flags->has_gradient = 1;
  }
};

// The rows of b must make up whole segments.
FUSED_DEFINE(store_gradient, cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Sources x,
             Corner corner, TieGradients tie_gradients, Matrix out, Flags* flags) {
  constexpr int kThreads = 256;
  find_tie_gradient_kernel<<<ceil_div(problem.m * tie_gradients.count, kThreads), kThreads, 0, stream>>>(
      tie_gradients, problem.m, flags);
  multiply<StoreGradient>(stream, problem, a, b, x, corner,
                          StoreGradient::Target{tie_gradients, TileDivisor::of(tie_gradients.length), flags}, out);
}

}  // namespace fused::search
