// The two steps of a top-k that compute scores. ranking/select.cu runs after each.
//
// `scan` stores the best entry of each group of 2, 8 or 32 (2^depth) adjacent columns, in the GEMM's epilogue. It is
// compute-bound on the tensor cores, or memory-bound if there are few rows. The best k entries of a row lie in its best
// k groups, however the columns are ordered. `measure` recomputes all the entries of those groups on the CUDA cores. It
// is memory-bound, since each row has chosen different groups, and so reads different rows of b.
#include "ranking/rank.cuh"
#include "search/entries.cuh"

namespace fused::search {

using contrastive::Strided;
using contrastive::T;

struct Groups {
  float* bests;  // [rows, stride]
  int64_t stride, depth;
};

// The epilogue of `scan`. A thread holds two of every 8 columns. The other lanes of its quad (4 lanes) hold the rest.
struct KeepGroupBests : TileEntries {
  struct Params {
    Inputs inputs;
    Groups groups;
  };

  const Groups& groups;

  __device__ __forceinline__ explicit KeepGroupBests(const Params& params)
      : TileEntries(params.inputs), groups(params.groups) {}

  template <typename Output>
  __device__ __forceinline__ void finish(GemmTile& tile, Place place, Output&) {
    constexpr int kRows = GemmTile::kRows, kWidest = GemmTile::kWidth / 32;
    const int quarter = Place::lane() % 4, depth = groups.depth;
    const bool is_at_the_edge = contrastive::reaches_beyond<GemmTile>(place, inputs.n);
    const auto store = [&](int r, int group, float best) {
      if (place.row(r) < inputs.m) groups.bests[place.row(r) * groups.stride + (place.left >> depth) + group] = best;
    };
    float own[kRows];
#pragma unroll
    for (int widest = 0; widest < kWidest; ++widest) {
      float entries[kRows][8], pairs[kRows][4];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        for_each_row(tile, place, 8 * widest + k, [&](int r, float, float entry) { entries[r][k] = entry; });
      }
      if (is_at_the_edge) {
#pragma unroll
        for (int i = 0; i < kRows * 8; ++i) {
          if (!place.column_below(8 * widest + i % 8, inputs.n)) entries[i / 8][i % 8] = kWorst;
        }
      }
#pragma unroll
      for (int i = 0; i < kRows * 4; ++i)
        pairs[i / 4][i % 4] = better(entries[i / 4][i % 4 * 2], entries[i / 4][i % 4 * 2 + 1]);
      if (depth == 5) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float best =
              across_lanes(better(better(pairs[r][0], pairs[r][1]), better(pairs[r][2], pairs[r][3])), 1, 4, better);
          if (widest % 4 == 0 || widest % 4 == quarter) own[r] = best;
          if ((widest % 4 == 3 || widest == kWidest - 1) && quarter <= widest % 4)
            store(r, widest / 4 * 4 + quarter, own[r]);
        }
      } else if (depth == 3) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) store(r, 4 * widest + quarter, best_in_quad(pairs[r]));
      } else {
#pragma unroll
        for (int i = 0; i < kRows * 4; ++i) store(i / 4, 16 * widest + i % 4 * 4 + quarter, pairs[i / 4][i % 4]);
      }
    }
  }

  // Lane q of a quad gets the best of its four lanes' x[q].
  __device__ __forceinline__ static float best_in_quad(const float (&x)[4]) {
    const auto exchange = [](float first, float second, int step) {
      const bool keeps_second = Place::lane() & step;
      return better(keeps_second ? second : first, __shfl_xor_sync(kFullWarp, keeps_second ? first : second, step));
    };
    return exchange(exchange(x[0], x[1], 1), exchange(x[2], x[3], 1), 2);
  }
};

// The rows of `groups.bests` must be padded to whole tiles.
FUSED_DEFINE(scan, cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Sources x, Corner corner,
             Groups groups) {
  multiply<KeepGroupBests>(stream, problem, a, b, x, corner, groups);
}

constexpr int kMeasuringThreads = 128;

struct Measured {
  Strided a, b;  // the whole operands, not slices of them
  int64_t d, first_row, rows;
};

// The columns to compute: `count` for each row, taken from that row's groups, with `first` added to their indices.
struct Columns {
  ChosenGroups groups;
  int64_t first, count;
};

struct Measures {
  float* numbers;  // [rows, stride]
  int64_t stride;
  int64_t are_scores;  // whether to store the raw scores instead of the formula's entries
  int64_t are_bests;   // whether to store only the best of every 32 columns
};

// The dot product of row i of a and row j of b. Eight lanes compute their eight scores together, by splitting the
// features among them. Every score is summed in the same order, so identical rows of b tie exactly.
__device__ __forceinline__ float score_of(const Measured& given, int i, int j) {
  const int eighth = Place::lane() % 8;
  int columns[8];
  float sums[8] = {};
#pragma unroll
  for (int k = 0; k < 8; ++k) columns[k] = __shfl_sync(kFullWarp, j, k, 8);
  int64_t left = 8 * eighth;
  for (const int64_t end = given.b.is_vectorised() ? given.d - 7 : 0; left < end; left += 64) {
    Vector<T, 8> theirs[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) theirs[k] = load_vector<8>(given.b.data + columns[k] * given.b.row_stride + left);
    const auto own = given.a.chunk(i, left, given.d);
#pragma unroll
    for (int k = 0; k < 64; ++k) sums[k / 8] = fmaf(own.at[k % 8], float(theirs[k / 8].at[k % 8]), sums[k / 8]);
  }
  for (; left < given.d; left += 64) {
#pragma unroll 1
    for (int64_t at = left; at < min(left + 8, given.d); ++at) {
#pragma unroll
      for (int k = 0; k < 8; ++k) sums[k] = fmaf(given.a.at(i, at), given.b.at(columns[k], at), sums[k]);
    }
  }
  float score = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float sum = warp_sum(sums[k], 8);
    if (k == eighth) score = sum;
  }
  return score;
}

// Consecutive blocks take different rows of a, so that with few rows they reuse the same rows of b from L2.
__global__ __launch_bounds__(kMeasuringThreads) void measure_kernel(const __grid_constant__ Measured given,
                                                                    const __grid_constant__ Sources x, Columns columns,
                                                                    Measures out) {
  const int row = blockIdx.x % unsigned(given.rows), i = given.first_row + row;
  const int position = blockIdx.x / unsigned(given.rows) * kMeasuringThreads + threadIdx.x;
  if (position - Place::lane() >= columns.count) return;
  const int wanted = int(columns.first) + columns.groups.index_at(row, min(position, int(columns.count) - 1));
  const int j = min(wanted, int(x.width) - 1);
  const float score = score_of(given, i, j);
  float number = score;
  if (!out.are_scores)
    Formula::terms(x, Formula::scalars(x), Formula::row(x, {}, i), Formula::column(x, j), i, j, &score, &number);
  if (out.are_bests) {
    number = across_lanes(number, 1, kWarp, better);
    if (Place::lane() == 0) out.numbers[row * out.stride + position / kWarp] = number;
  } else if (position < columns.count) {
    out.numbers[row * out.stride + position] = number;
  }
}

FUSED_DEFINE(measure, cudaStream_t stream, Measured given, Sources x, Columns columns, Measures out) {
  measure_kernel<<<given.rows * ceil_div(columns.count, kMeasuringThreads), kMeasuringThreads, 0, stream>>>(
      given, x, columns, out);
}

}  // namespace fused::search
