// The gradient of a tile of logits, computed in float32 from per-row and per-column terms that terms.cu prepares:
//
//   dz[i, j] = (w[i] exp(z - max[i]) + w[j] exp(z - max[j]) + total[i]) * the derivative of the soft cap.
//
// `finite_max` is the maximum of a row or column, and `w` its upstream gradient divided by its sum of exponentials.
// `total` is the gradient of the sum of a row's logits, which label smoothing needs.
//
// At a label, nearly equal numbers cancel. So that element is not computed here but read from `Terms::at_label`,
// which terms.cu derives from the very logit that forward summed.
#pragma once

#include "contrastive/problem.cuh"

namespace fused::contrastive {

// The terms of two adjacent rows or columns of z, which a thread reads in one load. Only rows have marks.
struct alignas(32) TermPair {
  struct alignas(8) {
    float finite_max, weight;
  } softmax[2];
  struct alignas(8) {
    int label, excluded;
  } marks[2];
};

// With a softmax over both rows and columns, one exponential per logit is enough:
//
//   dz[i, j] = exp(z - *reference) * (rows[i] + columns[j]).
//
// The reference is the maximum of the first row. A factor is NaN if the maximum of its row or column is too far
// from the reference. A NaN column factor is spread to its whole aligned group of 32 columns.
struct Factors {
  const float* reference;
  float *rows, *columns;
};

// Everything that the kernels need to turn logits into dz. The pairs and the factors are padded to whole tiles.
// Every gradient here has been divided by `*dequant_scale`, unless that pointer is null.
struct Terms {
  TermPair *rows, *columns;
  float *at_label, *totals;
  float* dequant_scale;
  Factors factors;

  Terms from(int64_t even_row) const {
    const auto shifted = [&](float* values) { return values ? values + even_row : nullptr; };
    return {rows + even_row / 2, columns, shifted(at_label), shifted(totals), dequant_scale,
            {factors.reference, shifted(factors.rows), factors.columns}};
  }
};

// With kTransposed, a tile's rows are z's columns.
template <typename Tile, bool kTransposed>
struct LogitGradient {
  static constexpr bool kOwnSoftmax = !kTransposed || kColumns, kOtherSoftmax = kTransposed || kColumns;
  static_assert(!kTransposed || (!kTotals && Tile::kSlabs == 1));

  float finite_max[Tile::kRows], weight[Tile::kRows], total[Tile::kRows];
  Marks<Tile> labels, excluded;
  int4 other_marks[Tile::kWidth / kBox];

  // Loads the terms of the tile's rows. Call it whenever the rows change.
  __device__ __forceinline__ void load_rows(const LogitsArguments& problem, const Terms& terms, Place place) {
    if constexpr (kOwnSoftmax) {
      const int last = int(kTransposed ? problem.n : problem.m) - 1;
      const TermPair* pairs = kTransposed ? terms.columns : terms.rows;
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) {
        const int row = min(place.row(r), last);
        const auto softmax = pairs[row >> 1].softmax[row & 1];
        finite_max[r] = softmax.finite_max, weight[r] = softmax.weight, total[r] = kTotals ? terms.totals[row] : 0;
      }
      if constexpr (!kTransposed) {
        const int row = min(place.lane_row(Tile::kSlabs), last);
        const auto marks = pairs[row >> 1].marks[row & 1];
        labels.column = marks.label, excluded.column = marks.excluded;
      }
    }
  }

  // Brings the terms of the tile's columns into L1. Call it whenever the columns change, well before `apply`.
  __device__ __forceinline__ void load_columns(const Terms& terms, Place place) {
#pragma unroll
    for (int i = 0; i < Tile::kWidth / kBox; ++i) {
      const TermPair* pair = others(terms) + place.left / 2 + i * kWarp + Place::lane();
      if constexpr (kTransposed) other_marks[i] = __ldg(reinterpret_cast<const int4*>(pair->marks));
      if constexpr (!kTransposed && kColumns) prefetch(pair);
    }
  }

  // The gradient of a logit that is neither a label's nor excluded.
  __device__ __forceinline__ float unmarked(int r, int c, float logit, Place place, const Terms& terms,
                                            const LogitMap& map) const {
    float gradient = 0;
    if constexpr (kOwnSoftmax) gradient = weight[r] * exp_logit(logit - finite_max[r]);
    if constexpr (kOtherSoftmax) {
      const TermPair* pairs = others(terms) + place.column(0) / 2;
      const float4 both = __ldg(reinterpret_cast<const float4*>(pairs[c / 2 * 4].softmax));
      const float other = (c % 2 ? both.w : both.y) * exp_logit(logit - (c % 2 ? both.z : both.x));
      gradient = kOwnSoftmax ? gradient + other : other;
    }
    if constexpr (kTotals) gradient += total[r];
    return gradient * map.slope(logit);
  }

  // Replaces logits by their gradients.
  __device__ __forceinline__ void apply(Tile& tile, Place place, const LogitsArguments& problem, const Terms& terms,
                                        const LogitMap& map) const {
    tile.for_each([&](int r, int c, float& value) { value = unmarked(r, c, value, place, terms, map); });
    const int end = kTransposed ? problem.m : problem.n;
    if (!(is_marked(place) | reaches_beyond<Tile>(place, end))) return;
    if constexpr (kTransposed) {
      overwrite_other_marks(tile, place, others(terms) + place.column(0) / 2, terms.at_label);
    } else {
      labels.overwrite(tile, place, [&](int r) { return terms.at_label[min(place.row(r), int(problem.m) - 1)]; });
      excluded.overwrite(tile, place, [](int) { return 0.f; });
    }
    fill_beyond(tile, place, end, 0.f);
  }

  // Whether any of the warp's elements is a label's or excluded.
  __device__ __forceinline__ bool is_marked(Place place) const {
    return kTransposed ? other_marks_touch(place) : labels.touch(place) | excluded.touch(place);
  }

 private:
  __device__ __forceinline__ static const TermPair* others(const Terms& terms) {
    return kTransposed ? terms.rows : terms.columns;
  }

  __device__ __forceinline__ bool other_marks_touch(Place place) const {
    const auto inside = [&](int mark) { return unsigned(mark - place.warp_row(0)) < 16; };
    bool any = false;
#pragma unroll
    for (const int4& marks : other_marks) any |= inside(marks.x) | inside(marks.y) | inside(marks.z) | inside(marks.w);
    return __any_sync(kFullWarp, any);
  }

  __device__ __forceinline__ static void overwrite_other_marks(Tile& tile, Place place, const TermPair* pairs,
                                                               const float* at_label) {
    tile.for_each([&](int r, int c, float& value) {
      const int2 marks = __ldg(reinterpret_cast<const int2*>(&pairs[c / 2 * 4].marks[c % 2]));
      if (marks.x == place.row(r)) value = __ldg(at_label + place.column(0) + Place::column_step(c));
      if (marks.y == place.row(r)) value = 0;
    });
  }
};

}  // namespace fused::contrastive
