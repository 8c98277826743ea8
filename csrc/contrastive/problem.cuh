// The logits z[i, j] = cap(factor * scale * <a[i], b[j]> + bias[j]), as every contrastive kernel sees them.
//
// `a` is [m, d] and `b` is [n, d]. `cap` is the optional soft cap, c * tanh(z / c). Throughout this folder, dz is
// the gradient with respect to the logits, and a "block of rows" is a range of rows of z that is processed at once.
// common/tile.cuh defines plane, box, tile, slab, quad and panel.
//
// Macros: T is the operands' type. The others are options that cost time when they are set: BIAS, SOFTCAP, ARGMAX,
// COLUMNS (a softmax over each column as well as each row) and TOTALS (the sum of each row's logits, for label
// smoothing). TF32 says that TF32's precision is enough for float32 operands.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/entry.cuh"
#include "common/tile.cuh"

namespace fused::contrastive {

using T = FUSED_T;
constexpr bool kBias = FUSED_BIAS, kSoftcap = FUSED_SOFTCAP, kColumns = FUSED_COLUMNS;
constexpr bool kArgmax = FUSED_ARGMAX, kTotals = FUSED_TOTALS;

// The format in which the tensor cores read the operands. float32 is split into two planes of float16.
constexpr bool kSplit = std::is_same_v<T, float32>;
constexpr Format kFormat = !kSplit ? Format::k16Bit : FUSED_TF32 ? Format::kTf32 : Format::kFloat32;
constexpr int kPlanes = kFormat == Format::kFloat32 ? 2 : 1;
// TF32 needs 11 fewer bits, so a number may be 11 more powers of two below the largest before it loses any of them.
constexpr int kSpareBits = kFormat == Format::kTf32 ? 11 : 0;
using Element = std::conditional_t<kSplit, float16, T>;

// float16 has little range, so values bounded by 1 are multiplied by this before they are rounded.
constexpr bool kNarrow = std::is_same_v<Element, float16>;
constexpr float kHeadroom = kNarrow ? 16384.f : 1.f;

// Kernels hold each logit multiplied by kBaseChange. For 16-bit operands that is log2(e), which folds the change of
// base for exp2 into the scale. float32 keeps base e and converts after subtracting the maximum, a subtraction that
// is exact. Kernels with a bias do the same, because the bias may be a mask of -FLT_MAX, which would overflow if
// multiplied by log2(e).
constexpr bool kKeepsBaseE = kSplit || kBias;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kBaseChange = kKeepsBaseE ? 1.f : kLog2e;

__device__ __forceinline__ float exp_logit(float difference) {
  return fast_exp2(kKeepsBaseE ? difference * kLog2e : difference);
}

// A vector with any stride; null if absent.
template <typename Item>
struct Sequence {
  const Item* data;
  int64_t stride;

  __device__ __forceinline__ Item get(int64_t i, Item absent = 0) const { return data ? data[i * stride] : absent; }
  Sequence from(int64_t first) const { return {data ? data + first * stride : nullptr, stride}; }
};

// An operand as the caller gave it.
struct Strided {
  const T* data;
  int64_t row_stride, column_stride;

  __device__ __forceinline__ float at(int64_t row, int64_t column) const {
    return float(data[row * row_stride + column * column_stride]);
  }

  __device__ __forceinline__ bool is_vectorised() const {
    return column_stride == 1 && (row_stride * sizeof(T) | reinterpret_cast<uintptr_t>(data)) % 16 == 0;
  }

  // Loads eight elements of a row, starting at `column`, a multiple of eight. Columns from `end` on read as zero.
  __device__ __forceinline__ Vector<float, 8> chunk(int64_t row, int64_t column, int64_t end) const {
    Vector<float, 8> values;
    if (is_vectorised() && column + 8 <= end) {
      const auto stored = load_vector<8>(data + row * row_stride + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = float(stored.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = column + i < end ? at(row, column + i) : 0.f;
    }
    return values;
  }
};

__device__ __forceinline__ double or_one(const float* number) { return number ? *number : 1.0; }

// Everything that defines the logits, except the operands. Kernels take it as a __grid_constant__, because with a
// struct of this size nvcc 13 otherwise emits over twice the instructions for some of them.
struct LogitsArguments {
  int64_t m, n, d;
  Sequence<int64_t> labels, excluded;
  int64_t ignores, ignore_index;
  const float* scale;
  const float* bias;  // padded to whole tiles
  Real factor, softcap;
  const float* softcap_scale;
  int* wide_range;  // set by survey.cu if float32 operands are in the format of common/wide_range.cuh

  LogitsArguments slice(int64_t first, int64_t count) const {
    LogitsArguments block = *this;
    block.m = count, block.labels = labels.from(first), block.excluded = excluded.from(first);
    return block;
  }

  __device__ __forceinline__ bool is_ignored(int64_t label) const { return ignores && label == ignore_index; }

  // A row's label and excluded column, as the caller gave them.
  struct Entries {
    int64_t label, excluded;
  };

  __device__ __forceinline__ Entries entries(int64_t row) const {
    return row < m ? Entries{labels.get(row, -1), excluded.get(row, -1)} : Entries{-1, -1};
  }

  // These return a column index, or -1 if it is absent, ignored or out of range.
  __device__ __forceinline__ int column(int64_t index) const { return uint64_t(index) < uint64_t(n) ? int(index) : -1; }
  __device__ __forceinline__ int label(Entries row) const { return is_ignored(row.label) ? -1 : column(row.label); }
  __device__ __forceinline__ int label(int64_t row) const { return label(entries(row)); }
  __device__ __forceinline__ int exclusion(int64_t row) const { return column(entries(row).excluded); }

  __device__ __forceinline__ double multiplier() const { return factor * or_one(scale); }
};

// An operand as the tensor cores read it: its values are the matrix's times `*dequant_scale`, if there is one.
struct Operand {
  Matrix matrix;
  const float* dequant_scale;
};

// The factors that turn a GEMM of dz and an operand into a gradient: the dequantisation scales of the GEMM's two
// inputs, and the logits' `scale` and `factor`. A null pointer counts as 1.
struct Scaling {
  const float *first_dequant, *second_dequant, *scale;
  Real factor;

  __device__ __forceinline__ double before_scale() const {
    return or_one(first_dequant) * or_one(second_dequant) * factor;
  }
  __device__ __forceinline__ double whole() const { return before_scale() * or_one(scale); }
};

// Turns a dot product into a logit. Forward and backward must get the same bits, so the arithmetic uses intrinsics
// that the compiler cannot contract into FMAs.
struct LogitMap {
  float multiplier, cap, inverse_cap;

  __device__ __forceinline__ LogitMap(const LogitsArguments& problem, const float* a_dequant = nullptr,
                                      const float* b_dequant = nullptr)
      : multiplier(float(problem.multiplier() * or_one(a_dequant) * or_one(b_dequant) * kBaseChange)),
        cap(float(problem.softcap * or_one(problem.softcap_scale)) * kBaseChange),
        inverse_cap(cap ? 1 / cap : 0) {}

  __device__ __forceinline__ float operator()(float product, float bias, bool biased = kBias,
                                              bool capped = kSoftcap) const {
    const float logit = biased ? __fmaf_rn(product, multiplier, bias) : __fmul_rn(product, multiplier);
    if (!capped) return logit;
    const float ratio = logit * inverse_cap;
    return __fmul_rn(cap, std::is_same_v<T, bfloat16> ? fast_tanh(ratio) : tanhf(ratio));
  }

  // The derivative of the soft cap, computed from the capped logit. It is zero at a masked logit, and 1 if there is
  // no cap.
  __device__ __forceinline__ float slope(float logit, bool capped = kSoftcap) const {
    const float ratio = logit * inverse_cap;
    return capped && cap ? fmaxf(0.f, 1 - ratio * ratio) : 1.f;
  }

  // Turns a whole tile into logits. With kTransposed, the tile's rows are z's columns.
  template <bool kTransposed = false, typename Tile>
  __device__ __forceinline__ void apply(Tile& tile, Place place, const LogitsArguments& problem) const {
    const float* bias = problem.bias;
    tile.for_each([&](int r, int c, float& value) {
      float own = 0;
      if constexpr (kBias && kTransposed) own = __ldg(bias + place.row(r));
      if constexpr (kBias && !kTransposed) {
        const float2 pair = __ldg(reinterpret_cast<const float2*>(bias + place.column(0)) + c / 2 * 4);
        own = c % 2 ? pair.y : pair.x;
      }
      value = (*this)(value, own);
    });
  }
};

// A mark is one special column in a row: its label, or its excluded column. This holds one mark for each of a
// warp's rows. Each lane has the mark of its Place::lane_row.
template <typename Tile>
struct Marks {
  int column;

  // Whether any of the warp's marks lies in this tile. Few tiles hold one, and the rest skip the search.
  __device__ __forceinline__ bool touch(Place place) const {
    return __any_sync(kFullWarp, unsigned(column - place.left) < Tile::kWidth);
  }

  // Fetches the marks of this thread's rows from the lanes that hold them. The whole warp must call it.
  __device__ __forceinline__ void broadcast(int (&columns)[Tile::kRows]) const {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) columns[r] = __shfl_sync(kFullWarp, column, 8 * r + Place::lane() / 4);
  }

  // Replaces the marked element of row r by value(r).
  template <typename Value>
  __device__ __forceinline__ void overwrite(Tile& tile, Place place, Value value) const {
    if (!touch(place)) return;
    int columns[Tile::kRows];
    float values[Tile::kRows];
    broadcast(columns);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) values[r] = value(r);
    tile.for_each([&](int r, int c, float& x) { x = place.column_is(c, columns[r]) ? values[r] : x; });
  }
};

template <typename Tile>
__device__ __forceinline__ bool reaches_beyond(Place place, int columns) {
  return place.left + Tile::kWidth > columns;
}

template <typename Tile>
__device__ __forceinline__ void fill_beyond(Tile& tile, Place place, int columns, float fill) {
  if (!reaches_beyond<Tile>(place, columns)) return;
  tile.for_each([&](int, int c, float& x) { x = place.column_below(c, columns) ? x : fill; });
}

// Writes or adds a tile to float32 sums of shape [parts, rows, width], where `width` is even.
template <typename Tile>
__device__ __forceinline__ void store_sums(Tile& tile, Place place, float* sums, int64_t rows, int width, bool add) {
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    if (place.row(r) >= rows) continue;
    float2* pairs = reinterpret_cast<float2*>(sums + (place.part * rows + place.row(r)) * width + place.column(0));
    if (add) {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; c += 2) {
        const float2 before = place.column_below(c, width) ? pairs[2 * c] : float2{};
        tile.at(r, c) += before.x, tile.at(r, c + 1) += before.y;
      }
    }
#pragma unroll
    for (int c = 0; c < Tile::kColumns; c += 2) {
      if (place.column_below(c, width)) pairs[2 * c] = {tile.at(r, c), tile.at(r, c + 1)};
    }
  }
}

}  // namespace fused::contrastive
