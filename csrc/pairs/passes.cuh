// Adapts the sweeps of a formula (sweeps.cuh) to the Pass interface of the streamed main loop (contrastive/stream.cuh).
#pragma once

#include "contrastive/operand.cuh"
#include "contrastive/stream.cuh"
#include "pairs/tile.cuh"

namespace fused::pairs {

using contrastive::LogitsArguments;
using contrastive::stream::Logits;
using contrastive::stream::Sums;

// The buffers for one direction: side 0 serves the sweeps along the rows, and side 1 the transposed sweep. The streamed
// operand is split into `parts`, each of which produces its own partial states and its own partial GEMM result
// (`sums`).
struct Side {
  Records records;
  int64_t parts;
  State* states;  // [parts, states, rows]
  float* sums;    // [parts, rows, width]
};

struct Workspace {
  void* results;
  int* needs_last_sweep;  // set if the result of an `Online` pass is not finite (complete_kernel in streamed.cu)
  Side sides[2];
};

struct PassParams {
  LogitsArguments problem;
  const float *a_dequant, *b_dequant;
  Sources x;
  Workspace room;
  int64_t width;
};

// Calls take(first, plain) for each chunk of a thread's columns. `plain` is `is_plain` as a compile-time constant
// (std::true_type or std::false_type), and says that no column needs a bounds check or a test for marks.
template <typename Take>
__device__ __forceinline__ void for_each_chunk(bool is_plain, Take take) {
  const auto all = [&](auto plain) {
#pragma unroll
    for (int first = 0; first < Logits::kColumns; first += kChunk) take(first, plain);
  };
  if (is_plain) all(std::true_type{});
  else all(std::false_type{});
}

// The pass for one sweep. If the sweep outputs a matrix, the main loop multiplies it by the streamed operand.
//
// With `has_planes_of_float16`, a float32 matrix goes to the tensor cores as a high and a low float16 matrix
// ("planes"), so its values must first be scaled into float16's range.
template <typename Sweep>
struct Pass {
  static constexpr bool kTransposed = Sweep::kTransposed, kMultiplies = Sweep::kMatrices > 0, kUnbounded = true;
  using Params = PassParams;

  const Params& params;
  TileSweep<Sweep, Logits> sweep;
  float multiplier, dequant_scales[Logits::kRows];
  bool has_planes_of_float16;

  __device__ __forceinline__ Pass(const Params& params, Place place)
      : params(params), sweep(params.x, side().records, kTransposed ? params.problem.m : params.problem.n, place),
        multiplier(contrastive::or_one(params.a_dequant) * contrastive::or_one(params.b_dequant)),
        has_planes_of_float16(contrastive::kSplit && !is_set(params.problem.wide_range)) {}

  __device__ __forceinline__ void prepare(Place place) { sweep.prefetch_columns(side().records, place); }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums&) {
    for_each_chunk(sweep.is_plain(place), [&](int first, auto plain) {
      sweep.template take<plain>(place, first, scores(tile), [&](int r, const auto& matrices) {
#pragma unroll
        for (int k = 0; k < kChunk * kMultiplies; ++k) tile.at(r, first + k) = matrices[0][k];
      });
    });
    if (kMultiplies && has_planes_of_float16) bring_into_range(tile);
  }

  __device__ __forceinline__ float dequant_scale(int r) const { return dequant_scales[r]; }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    const int64_t rows = kTransposed ? params.problem.n : params.problem.m;
    if (kMultiplies) contrastive::store_sums(sums, place, side().sums, rows, params.width, false);
    sweep.store_states(side().states, rows, place);
  }

 protected:
  __device__ __forceinline__ const Side& side() const { return params.room.sides[kTransposed]; }

  __device__ __forceinline__ auto scores(Logits& tile) const {
    return [&](int r, int c) { return contrastive::kSplit ? __fmul_rn(tile.at(r, c), multiplier) : tile.at(r, c); };
  }

  // A formula's gradient has no known bound, so each row of each tile gets its own power-of-two dequantisation scale.
  // This sets the scale of row r and returns its reciprocal. `largest` is the largest magnitude that this thread holds
  // in that row.
  __device__ __forceinline__ float choose_dequant_scale(int r, float largest) {
    dequant_scales[r] = contrastive::dequant_scale_for(max_across(largest, 1, 4));
    return contrastive::power_of_two(254 - (__float_as_int(dequant_scales[r]) >> 23));
  }

  __device__ __forceinline__ void bring_into_range(Logits& tile) {
    float largest[Logits::kRows] = {}, factors[Logits::kRows];
    tile.for_each([&](int r, int, float& x) { largest[r] = fmaxf(largest[r], fabsf(x)); });
#pragma unroll
    for (int r = 0; r < Logits::kRows; ++r) factors[r] = choose_dequant_scale(r, largest[r]);
    tile.for_each([&](int r, int, float& x) { x *= factors[r]; });
  }
};

// When a and b are the same tensor, a tile of the scores is also a tile of their transpose. So the last sweep along the
// rows and the transposed sweep run on the same tile, and their two matrices are added before a single GEMM.
template <typename Sweep, typename Transposed>
struct BothWays : Pass<Sweep> {
  using Pass<Sweep>::params;

  TileSweep<Transposed, Logits> mirror;

  __device__ __forceinline__ BothWays(const PassParams& params, Place place)
      : Pass<Sweep>(params, place), mirror(params.x, params.room.sides[1].records, params.problem.m, place) {}

  __device__ __forceinline__ void prepare(Place place) {
    Pass<Sweep>::prepare(place);
    mirror.prefetch_columns(mirror.records, place);
  }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums&) {
    for_each_chunk(this->sweep.is_plain(place) & mirror.is_plain(place), [&](int first, auto plain) {
      float along_rows[Logits::kRows][kChunk];
      this->sweep.template take<plain>(place, first, this->scores(tile), [&](int r, const auto& matrices) {
#pragma unroll
        for (int k = 0; k < kChunk; ++k) along_rows[r][k] = matrices[0][k];
      });
      mirror.template take<plain>(place, first, this->scores(tile), [&](int r, const auto& matrices) {
#pragma unroll
        for (int k = 0; k < kChunk; ++k) tile.at(r, first + k) = along_rows[r][k] + matrices[0][k];
      });
    });
    if (this->has_planes_of_float16) this->bring_into_range(tile);
  }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    Pass<Sweep>::finish(sums, place);
    mirror.store_states(params.room.sides[1].states, params.problem.n, place);
  }
};

// A sweep that multiplies `weights * exp(entries - row maximum)` by b before that maximum is final, as flash attention
// does. Its two matrices are the weights and the entries, and state number kSoftmax holds the running maximum
// (`finite_max`). See fused_backend/ops/pairs/online.py.
//
// Each thread updates its own running maximum after every chunk. At the end of a tile, the tile and the accumulated
// sums are rescaled to the running maximum of the whole row.
template <typename Sweep>
struct Online : Pass<Sweep> {
  static constexpr int kChunks = Logits::kColumns / kChunk;

  float row_maxima[Logits::kRows] = {-FLT_MAX, -FLT_MAX};

  __device__ __forceinline__ Online(const PassParams& params, Place place) : Pass<Sweep>(params, place) {}

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums& sums) {
    auto& sweep = this->sweep;
    float maxima[Logits::kRows][kChunks], largest[Logits::kRows][kChunks] = {}, factors[Logits::kRows][kChunks];
    for_each_chunk(sweep.is_plain(place), [&](int first, auto plain) {
      sweep.template take<plain>(place, first, this->scores(tile), [&](int r, const auto& matrices) {
        const float finite_max = maxima[r][first / kChunk] = ExpSum::value(sweep.states[r].at[Sweep::kSoftmax]);
#pragma unroll
        for (int k = 0; k < kChunk; ++k) {
          const bool exists = plain || place.column_below(first + k, sweep.columns);
          tile.at(r, first + k) = exists ? matrices[0][k] * math::exp(matrices[1][k] - finite_max) : 0;
        }
      });
    });
    tile.for_each([&](int r, int c, float& x) { largest[r][c / kChunk] = fmaxf(largest[r][c / kChunk], fabsf(x)); });
    float shrink[Logits::kRows];
#pragma unroll
    for (int r = 0; r < Logits::kRows; ++r) {
      const float finite_max = max_across(maxima[r][kChunks - 1], 1, 4);
      shrink[r] = math::exp(row_maxima[r] - finite_max), row_maxima[r] = finite_max;
      float whole = 0;
#pragma unroll
      for (int c = 0; c < kChunks; ++c)
        whole = fmaxf(whole, largest[r][c] * (factors[r][c] = math::exp(maxima[r][c] - finite_max)));
      const float inverse = this->has_planes_of_float16 ? this->choose_dequant_scale(r, whole) : 1;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) factors[r][c] *= inverse;
    }
    tile.for_each([&](int r, int c, float& x) { x *= factors[r][c / kChunk]; });
    if (__any_sync(kFullWarp, shrink[0] != 1 || shrink[1] != 1)) {
      sums.for_each([&](int r, int, float& sum) { sum *= shrink[r]; });
    }
  }
};

}  // namespace fused::pairs
