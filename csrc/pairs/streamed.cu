// The sweeps of a formula (sweeps.cuh) for narrow operands, with scores that live in registers
// alone. contrastive/stream.cuh has the tiling.
//
// Each sweep computes the scores again. One with a matrix multiplies that by the streamed operand.
// The last may be transposed: it runs along the columns, whose sums are then its states. Before each
// sweep a small kernel merges the parts of the one before, and works out what belongs to a row or to
// a column alone.
#include "contrastive/operand.cuh"
#include "contrastive/stream.cuh"
#include "pairs/sweeps.cuh"

namespace fused::pairs {

using contrastive::Operand;
using contrastive::Problem;
using contrastive::stream::Logits;
using contrastive::stream::Sums;

constexpr int kThreads = 256;
constexpr int kChunk = 8;  // the columns that a thread takes at once

// For the sweeps along the rows, or for the transposed one.
struct Side {
  int64_t parts;
  State* states;  // [parts, states, rows]
  float* sums;    // [parts, rows, width]
};

// Each has room for whole tiles, and repeats the last row or column there.
struct Workspace {
  int64_t padded_m, padded_n;
  void *results, *rows, *columns;
  Side sides[2];
};

template <typename Sweep>
struct Pass {
  static constexpr bool kTransposed = Sweep::kTransposed, kMultiplies = Sweep::kMatrices > 0, kUnbounded = true;
  using Own = std::conditional_t<kTransposed, typename Sweep::Column, typename Sweep::Row>;
  using Other = std::conditional_t<kTransposed, typename Sweep::Row, typename Sweep::Column>;

  struct Params {
    Problem problem;
    const float *a_unit, *b_unit;
    Sources x;
    const void *own, *others;
    Side side;
    int64_t rows, columns, width;
  };

  const Params& params;
  typename Sweep::Scalars scalars;
  Own own[Logits::kRows];
  States<Sweep> states[Logits::kRows];
  float multiplier, units[Logits::kRows];
  bool has_planes_of_float16;

  __device__ __forceinline__ Pass(const Params& params, Place place)
      : params(params), scalars(Sweep::scalars(params.x)),
        multiplier(contrastive::or_one(params.a_unit) * contrastive::or_one(params.b_unit)),
        has_planes_of_float16(contrastive::kSplit && !is_set(params.problem.wide_range)) {
#pragma unroll
    for (int r = 0; r < Logits::kRows; ++r) own[r] = static_cast<const Own*>(params.own)[place.row(r)];
  }

  __device__ __forceinline__ void prepare(Place place) {
    constexpr int kSector = 32, kBytes = std::is_empty_v<Other> ? 0 : Logits::kWidth * sizeof(Other);
    const char* records = reinterpret_cast<const char*>(others() + place.left);
#pragma unroll
    for (int first = 0; first < kBytes; first += kSector * kWarpGroup) {
      const int offset = first + threadIdx.x % kWarpGroup * kSector;
      if (offset < kBytes) prefetch(records + offset);
    }
  }

  __device__ __forceinline__ void transform(Logits& tile, Place place, Sums&) {
    if (contrastive::reaches_beyond<Logits>(place, params.columns) || __any_sync(kFullWarp, has_mark(place))) {
      take<false>(tile, place);
    } else {
      take<true>(tile, place);
    }
    if (kMultiplies && has_planes_of_float16) bring_into_range(tile);
  }

  __device__ __forceinline__ float unit(int r) const { return units[r]; }

  __device__ __forceinline__ void finish(Sums& sums, Place place) {
    if (kMultiplies) contrastive::store_sums(sums, place, params.side.sums, params.rows, params.width, false);
#pragma unroll
    for (int r = 0; r < Logits::kRows; ++r) {
      Sweep::for_each_state([&](auto kind, int number) {
        const State whole = kind.across(states[r].at[number], 4);
        const int64_t at = (place.part * Sweep::kStates + number) * params.rows + place.row(r);
        if (Place::lane() % 4 == 0 && place.row(r) < params.rows) params.side.states[at] = whole;
      });
    }
  }

 private:
  __device__ __forceinline__ const Other* others() const { return static_cast<const Other*>(params.others); }

  // Each lane tests a share of the warp's part of the tile.
  __device__ __forceinline__ bool has_mark(Place place) const {
    bool found = false;
    if constexpr (kTransposed) {
#pragma unroll
      for (int c = 0; c < Logits::kWidth; c += kWarp) found |= Sweep::has_mark(others()[place.left + c + Place::lane()], place.warp_row(0), 16);
    } else {
#pragma unroll
      for (int r = 0; r < Logits::kRows; ++r) found |= Sweep::has_mark(own[r], place.left, Logits::kWidth);
    }
    return found;
  }

  // A plain tile has all its columns, and no mark.
  template <bool kPlain>
  __device__ __forceinline__ void take(Logits& tile, Place place) {
#pragma unroll
    for (int first = 0; first < Logits::kColumns; first += kChunk) {
      int columns[kChunk];
      Other theirs[kChunk];
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        columns[k] = place.column(first + k);
        theirs[k] = (others() + place.column(0))[Place::column_step(first + k)];
      }
#pragma unroll
      for (int r = 0; r < Logits::kRows; ++r) {
        const auto exists = [&](int k) { return kPlain || place.column_below(first + k, params.columns); };
        const auto terms = [&](int k, float* out) {
          const float product = tile.at(r, first + k), score = contrastive::kSplit ? __fmul_rn(product, multiplier) : product;
          if constexpr (kTransposed) terms_of<Sweep, kPlain>(params.x, scalars, theirs[k], own[r], 0, place.row(r), &score, out);
          else terms_of<Sweep, kPlain>(params.x, scalars, own[r], theirs[k], 0, columns[k], &score, out);
        };
        float matrices[Sweep::kMatrices + 1][kChunk];
        states[r].add(columns, exists, terms, matrices);
#pragma unroll
        for (int k = 0; k < kChunk * kMultiplies; ++k) tile.at(r, first + k) = matrices[0][k];
      }
    }
  }

  // Nothing bounds a formula's gradient, so each row of each tile gets a power of two of its own.
  __device__ __forceinline__ void bring_into_range(Logits& tile) {
    float largest[Logits::kRows] = {}, factors[Logits::kRows];
    tile.for_each([&](int r, int, float& x) { largest[r] = fmaxf(largest[r], fabsf(x)); });
#pragma unroll
    for (int r = 0; r < Logits::kRows; ++r) {
      units[r] = contrastive::unit_for(max_across(largest[r], 1, 4));
      factors[r] = contrastive::power_of_two(254 - (__float_as_int(units[r]) >> 23));
    }
    tile.for_each([&](int r, int, float& x) { x *= factors[r]; });
  }
};

// `Before` or `Next` is void at the two ends.
template <typename Before, typename Next>
__global__ void between_kernel(const __grid_constant__ Sources x, int64_t m, Workspace room,
                               const __grid_constant__ Targets out) {
  const int64_t at = thread_index(), i = min(at, m - 1);
  if constexpr (!std::is_void_v<Next>) {
    if (at < room.padded_n) static_cast<typename Next::Column*>(room.columns)[at] = Next::column(x, min(at, x.width - 1));
  }
  if (at >= room.padded_m) return;
  Results& results = static_cast<Results*>(room.results)[at];
  if constexpr (!std::is_void_v<Before>) {
    States<Before> states;
    for (int64_t part = 0; part < room.sides[0].parts * !Before::kTransposed; ++part) {
      Before::for_each_state([&](auto kind, int number) {
        states.at[number] = kind.merge(states.at[number], room.sides[0].states[(part * Before::kStates + number) * m + i]);
      });
    }
    Before::finish(states.at, results);
  }
  if constexpr (std::is_void_v<Next>) {
    if (at < m) write_row(x, results, i, out);
  } else {
    static_cast<typename Next::Row*>(room.rows)[at] = Next::row(x, results, i);
  }
}

template <typename Before, typename Next = void, typename... Rest>
void run(cudaStream_t queue, const Problem& problem, const Operand& a, const Operand& b, const Sources& x,
         const Workspace& room, const Targets& out) {
  between_kernel<Before, Next><<<ceil_div(std::max(room.padded_m, room.padded_n), kThreads), kThreads, 0, queue>>>(
      x, problem.m, room, out);
  if constexpr (!std::is_void_v<Next>) {
    constexpr bool kTransposed = Next::kTransposed;
    const Matrix &own = (kTransposed ? b : a).matrix, &other = (kTransposed ? a : b).matrix;
    const Side& side = room.sides[kTransposed];
    contrastive::stream::launch<Pass<Next>>(queue, own, other, side.parts,
                                            {problem, a.unit, b.unit, x, kTransposed ? room.columns : room.rows,
                                             kTransposed ? room.rows : room.columns, side, own.rows, other.rows, own.columns});
    run<Next, Rest...>(queue, problem, a, b, x, room, out);
  }
}

template <typename... Sweeps, typename... Arguments>
void run_all(List<Sweeps...>, const Arguments&... arguments) {
  run<void, Sweeps...>(arguments...);
}

FUSED_DEFINE(sweep_streamed, cudaStream_t queue, Problem problem, Operand a, Operand b, Sources x, Workspace room, Targets out) {
  run_all(AllSweeps{}, queue, problem, a, b, x, room, out);
}

}  // namespace fused::pairs
