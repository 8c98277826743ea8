// The online softmax of rows and of columns over tiles of logits, and the merging of partial results.
//
// Here `finite_max` is a running maximum. A "part" is the range of a row (or a column) that one tile or one thread
// block reduces by itself.
#pragma once

#include "contrastive/problem.cuh"

namespace fused::contrastive {

// A sum of exponentials, represented as sum * exp(finite_max). That maximum is clamped to a finite
// value, so that masked logits never give -inf minus -inf. Infinities and NaNs show up in `sum`.
struct alignas(8) ExpSum {
  float finite_max, sum;

  __device__ __forceinline__ static ExpSum empty() { return {-FLT_MAX, 0}; }
  __device__ __forceinline__ static float finite(float finite_max) {
    return fminf(fmaxf(finite_max, -FLT_MAX), FLT_MAX);
  }

  __device__ __forceinline__ static ExpSum of(float logit) {
    return {finite(logit), exp_logit(logit - finite(logit))};
  }

  __device__ __forceinline__ void add(ExpSum other) {
    const float both = fmaxf(finite_max, other.finite_max);
    sum = sum * exp_logit(finite_max - both) + other.sum * exp_logit(other.finite_max - both);
    finite_max = both;
  }

  // Returns the logsumexp minus `logit`, in base e.
  __device__ __forceinline__ float log_over(float logit) const {
    return (finite_max - logit) / kBaseChange + logf(sum);
  }
};

// A logit and its column, packed so that argmax is an integer maximum. NaN ranks highest, then the larger value,
// and among equal values the lower column.
using Rank = unsigned long long;

__device__ __forceinline__ Rank rank_of(float logit, int column) {
  const uint32_t bits = __float_as_uint(logit + 0.f);  // -0 ties with +0
  const uint32_t order = logit != logit ? ~0u : bits ^ (uint32_t(int(bits) >> 31) | 0x80000000u);
  return Rank(order) << 32 | ~uint32_t(column);
}

__device__ __forceinline__ int column_of(Rank rank) { return ~uint32_t(rank); }

// The partial results of each row, one for each part of the columns. All but `picked` are [parts, m].
struct RowParts {
  int64_t parts;
  ExpSum* sums;
  Rank* best;
  double* totals;
  float* picked;  // [m]: the logit at the row's label, written by the part that holds it
};

__device__ __forceinline__ float quad_sum(float value) { return warp_sum(value, 4); }

// The online softmax of a thread's rows. For each tile, call `mask`, `raise` and `accumulate`, in that order.
template <typename Tile>
struct RowSoftmax {
  static constexpr int kRows = Tile::kRows;

  Marks<Tile> labels, excluded;
  float finite_max[kRows];  // the row maximum, equal across a quad; `sum` and `best` cover only this lane's columns
  float sum[kRows];
  Rank best[kRows];

  // `entries` must be the label and the excluded column of this lane's Place::lane_row.
  __device__ __forceinline__ void start(const LogitsArguments& problem, LogitsArguments::Entries entries) {
    labels.column = problem.label(entries), excluded.column = problem.column(entries.excluded);
#pragma unroll
    for (int r = 0; r < kRows; ++r) finite_max[r] = -FLT_MAX, sum[r] = 0, best[r] = 0;
  }

  // Sets the logits that are excluded or outside the matrix to -inf. It also records what must be read before the
  // logits are exponentiated: the logit at each label, and the argmax.
  __device__ __forceinline__ void mask(Tile& logits, Place place, const LogitsArguments& problem, float* picked) {
    const int m = problem.m, n = problem.n;
    const bool reaches_below = kColumns && place.top + Tile::kHeight > m;
    if (reaches_below | reaches_beyond<Tile>(place, n) | excluded.touch(place) | labels.touch(place)) {
      excluded.overwrite(logits, place, [](int) { return -INFINITY; });
      if (labels.touch(place)) pick(logits, place, picked);
      fill_beyond(logits, place, n, -INFINITY);
      if (reaches_below) logits.for_each([&](int r, int, float& x) { x = place.row(r) < m ? x : -INFINITY; });
    }
    if constexpr (kArgmax) find_best(logits, place);
  }

  // Updates the row maxima with this tile, and rescales the running sums. `shrink` receives the factor for that,
  // exp(old maximum - new maximum).
  __device__ __forceinline__ void raise(Tile& logits, float (&shrink)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float even = finite_max[r], odd = finite_max[r];  // two dependency chains, to hide the latency of each fmaxf
#pragma unroll
      for (int c = 0; c < Tile::kColumns; c += 2) {
        even = fmaxf(even, logits.at(r, c)), odd = fmaxf(odd, logits.at(r, c + 1));
      }
      const float raised = fminf(max_across(fmaxf(even, odd), 1, 4), FLT_MAX);
      shrink[r] = exp_logit(finite_max[r] - raised);
      sum[r] *= shrink[r], finite_max[r] = raised;
    }
  }

  // Adds the tile's exponentials to the running sums, and calls use(r, c, logit, exp(logit - finite_max)) for each
  // element. `use` may overwrite the logit.
  template <typename Use>
  __device__ __forceinline__ void accumulate(Tile& logits, Use use) {
    float own[kRows][2] = {};
    logits.for_each([&](int r, int c, float& logit) {
      const float power = exp_logit(logit - finite_max[r]);
      own[r][c % 2] = c < 2 ? power : own[r][c % 2] + power;
      use(r, c, logit, power);
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) sum[r] += own[r][0] + own[r][1];
  }

  // Writes the sum of each row's logits in this tile. Call it after `raise`. The logits are summed relative to the
  // row maximum, which is added back in float64. A huge bias on every class would otherwise round their differences
  // away.
  __device__ __forceinline__ void write_totals(Tile& logits, Place place, const LogitsArguments& problem,
                                               double* out) const {
    const int n = problem.n;
    float below[kRows] = {};
    logits.for_each([&](int r, int c, float& x) { below[r] += place.column_below(c, n) ? x - finite_max[r] : 0.f; });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const double total = quad_sum(below[r]) + double(finite_max[r]) * min(n - place.left, Tile::kWidth);
      if (Place::lane() % 4 == 0 && place.row(r) < problem.m)
        out[place.left / Tile::kWidth * problem.m + place.row(r)] = total;
    }
  }

  __device__ __forceinline__ void write(const RowParts& out, int part, Place place, int64_t m) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const ExpSum whole{finite_max[r], quad_sum(sum[r])};
      const Rank whole_best = kArgmax ? max_across(best[r], 1, 4) : 0;
      if (Place::lane() % 4 || place.row(r) >= m) continue;
      const int64_t at = part * m + place.row(r);
      out.sums[at] = whole;
      if (kArgmax) out.best[at] = whole_best;
    }
  }

 private:
  __device__ __forceinline__ void pick(Tile& logits, Place place, float* picked) const {
    float found[kRows] = {};
    int columns[kRows];
    labels.broadcast(columns);
    logits.for_each([&](int r, int c, float& x) { found[r] = place.column_is(c, columns[r]) ? x : found[r]; });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const unsigned within = columns[r] - place.left;
      if (within < Tile::kWidth && within / 2 % 4 == Place::lane() % 4) picked[place.row(r)] = found[r];
    }
  }

  __device__ __forceinline__ void find_best(Tile& logits, Place place) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float value = logits.at(r, 0);
      int step = 0;
#pragma unroll
      for (int c = 1; c < Tile::kColumns; ++c) {
        if (!(logits.at(r, c) <= value) && value == value) value = logits.at(r, c), step = Place::column_step(c);
      }
      best[r] = max(best[r], rank_of(value, place.column(0) + step));
    }
  }
};

// The softmax over the columns of one tile. It reuses the exponentials that the row softmax has computed, by
// rescaling each row to the largest row maximum in the warp. A column far below that maximum would underflow. If
// one does, the warp computes the exponentials again, relative to each column's own maximum.
template <typename Tile>
struct ColumnSoftmax {
  static constexpr float kLeastSum = 0x1p-60f;

  float finite_max, weight[Tile::kRows], sum[Tile::kColumns];

  __device__ __forceinline__ explicit ColumnSoftmax(const float (&row_maxima)[Tile::kRows])
      : finite_max(-FLT_MAX), sum{} {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) finite_max = fmaxf(finite_max, row_maxima[r]);
    finite_max = max_across(finite_max, 4, kWarp);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) weight[r] = exp_logit(row_maxima[r] - finite_max);
  }

  __device__ __forceinline__ void add(int r, int c, float power) { sum[c] = fmaf(power, weight[r], sum[c]); }

  // Writes the sums of the warpgroup's columns to out[column].
  template <typename Output>
  __device__ __forceinline__ void write(Tile& logits, Place place, int n, ExpSum* out, Output& output) {
    constexpr int kEach = Tile::kColumns / 8;
    fold<4 * kEach>(16), fold<2 * kEach>(8), fold<kEach>(4);
    auto* warps = static_cast<ExpSum(*)[Tile::kWidth]>(output.scratch());
    ExpSum* own = warps[Place::warp()] - place.left;
    output.sync();  // other warps may still be reading the previous tile's scratch
    bool underflows = false;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int column = place.column(Place::lane() / 4 * kEach + i);
      underflows |= sum[i] < kLeastSum && column < n;
      own[column] = {finite_max, sum[i]};
    }
    __syncwarp();
    if (__any_sync(kFullWarp, underflows)) write_from_own_maxima(logits, place, own);
    output.sync();
    for (int j = threadIdx.x % kWarpGroup; j < Tile::kWidth && place.left + j < n; j += kWarpGroup) {
      ExpSum whole = warps[0][j];
#pragma unroll
      for (int w = 1; w < 4; ++w) whole.add(warps[w][j]);
      out[place.left + j] = whole;
    }
  }

 private:
  // One step of a reduce-scatter: two lanes exchange halves of their sums, and each adds up one half. In all, that
  // takes a third of the shuffles of reducing each sum separately.
  template <int kHalf>
  __device__ __forceinline__ void fold(int lanes) {
    const bool upper = Place::lane() & lanes;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float own = upper ? sum[kHalf + i] : sum[i], given = upper ? sum[i] : sum[kHalf + i];
      sum[i] = own + __shfl_xor_sync(kFullWarp, given, lanes);
    }
  }

  __device__ __forceinline__ static void write_from_own_maxima(Tile& logits, Place place, ExpSum* own) {
#pragma unroll
    for (int c = 0; c < Tile::kColumns; ++c) {
      ExpSum column = ExpSum::empty();
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) column.finite_max = fmaxf(column.finite_max, logits.at(r, c));
      column.finite_max = fminf(max_across(column.finite_max, 4, kWarp), FLT_MAX);
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) column.sum += exp_logit(logits.at(r, c) - column.finite_max);
      column.sum = across_lanes(column.sum, 4, kWarp, std::plus<>());
      if (Place::lane() < 4) own[place.column(c)] = column;
    }
  }
};

// The block size of the kernels that merge parts. threadIdx.x runs over rows, and threadIdx.y over their parts.
constexpr int kMergeThreads = 512;

inline dim3 merge_block(int64_t parts) {
  int groups = 1;
  while (groups < kWarp && 4 * groups < parts) groups *= 2;
  return dim3(kMergeThreads / groups, groups);
}

// Combines values[part, row] over the parts, in a fixed order. Threads with y = 0 get the result.
template <typename Value, typename Combine>
__device__ __forceinline__ Value merge_parts(const Value* values, int64_t parts, int64_t rows, int64_t row,
                                             Value merged, Combine combine) {
  __shared__ Value groups[kMergeThreads];
#pragma unroll 4
  for (int64_t part = threadIdx.y; part < (row < rows ? parts : 0); part += blockDim.y) {
    combine(merged, values[part * rows + row]);
  }
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) groups[own] = merged;
    __syncthreads();
    if (threadIdx.y < half) combine(merged, groups[own + half * blockDim.x]);
  }
  return merged;
}

__device__ __forceinline__ ExpSum merge_sums(const ExpSum* sums, int64_t parts, int64_t rows, int64_t row) {
  return merge_parts(sums, parts, rows, row, ExpSum::empty(), [](ExpSum& x, ExpSum y) { x.add(y); });
}

// What forward saves for each row: its maximum, its sum of exp(z - maximum), and the logit at its label.
struct RowState {
  float finite_max, sum, picked;
};

}  // namespace fused::contrastive
