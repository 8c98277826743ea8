// Applies one sweep (sweeps.cuh) to a warpgroup's tile of scores, held in the tensor cores' accumulator registers.
#pragma once

#include "contrastive/problem.cuh"
#include "pairs/sweeps.cuh"

namespace fused::pairs {

constexpr int kThreads = 256;  // per block, in the small kernels that run before and after a sweep
constexpr int kChunk = 8;      // a chunk is this many columns, which a thread processes at once

// Arrays of a sweep's `Row` and `Column` structs ("records"), precomputed for every row and column. Both are padded to
// whole tiles by repeating the last record.
struct Records {
  int64_t padded_m, padded_n;
  void *rows, *columns;
};

template <typename Sweep>
__device__ __forceinline__ void write_column_record(const Sources& x, const Records& records, int64_t at) {
  if (at < records.padded_n)
    static_cast<typename Sweep::Column*>(records.columns)[at] = Sweep::column(x, min(at, x.width - 1));
}

// A transposed sweep runs on tiles of the transposed scores, whose rows are the columns of the formula. `Own` is the
// record of a tile's row, and `Other` that of a tile's column. `columns` is N, or M in a transposed sweep.
template <typename Sweep, typename Tile>
struct TileSweep {
  using Own = std::conditional_t<Sweep::kTransposed, typename Sweep::Column, typename Sweep::Row>;
  using Other = std::conditional_t<Sweep::kTransposed, typename Sweep::Row, typename Sweep::Column>;
  using Matrices = float[Sweep::kMatrices + 1][kChunk];

  const Sources& x;
  const Records& records;
  const int64_t& columns;
  typename Sweep::Scalars scalars;
  Own own[Tile::kRows];
  States<Sweep> states[Tile::kRows];

  __device__ __forceinline__ TileSweep(const Sources& x, const Records& records, const int64_t& columns, Place place)
      : x(x), records(records), columns(columns), scalars(Sweep::scalars(x)) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      own[r] = static_cast<const Own*>(Sweep::kTransposed ? records.columns : records.rows)[place.row(r)];
    }
  }

  __device__ __forceinline__ static void prefetch_columns(const Records& records, Place place) {
    constexpr int kSector = 32, kBytes = std::is_empty_v<Other> ? 0 : Tile::kWidth * sizeof(Other);
    const char* bytes = reinterpret_cast<const char*>(others(records) + place.left);
#pragma unroll
    for (int first = 0; first < kBytes; first += kSector * kWarpGroup) {
      const int offset = first + threadIdx.x % kWarpGroup * kSector;
      if (offset < kBytes) prefetch(bytes + offset);
    }
  }

  // Whether the warp's part of the tile is "plain": all its columns are in bounds, and none is marked. The whole warp
  // must call this.
  __device__ __forceinline__ bool is_plain(Place place) const {
    return !contrastive::reaches_beyond<Tile>(place, columns) && !__any_sync(kFullWarp, has_mark(place));
  }

  // Accumulates kChunk of this thread's columns, from `first` on, into the states. score(r, c) returns a score, and
  // visit(r, matrices) receives the matrices' values for each of the thread's rows.
  template <bool kPlain, typename Score, typename Visit>
  __device__ __forceinline__ void take(Place place, int first, Score score, Visit visit) {
    int indices[kChunk];
    Other theirs[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      indices[k] = place.column(first + k);
      theirs[k] = (others(records) + place.column(0))[Place::column_step(first + k)];
    }
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      const auto exists = [&](int k) { return kPlain || place.column_below(first + k, columns); };
      const auto terms = [&](int k, float* out) {
        const float own_score = score(r, first + k);
        if constexpr (Sweep::kTransposed)
          terms_of<Sweep, kPlain>(x, scalars, theirs[k], own[r], 0, place.row(r), &own_score, out);
        else terms_of<Sweep, kPlain>(x, scalars, own[r], theirs[k], 0, indices[k], &own_score, out);
      };
      Matrices matrices;
      states[r].add(indices, exists, terms, matrices);
      visit(r, matrices);
    }
  }

  // Stores the partial states into `parts`, of shape [parts, states, rows]. A part covers one range of columns.
  __device__ __forceinline__ void store_states(State* parts, int64_t rows, Place place) const {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      Sweep::for_each_state([&](auto kind, int number) {
        const State whole = kind.across(states[r].at[number], 4);
        const int64_t at = (int64_t(place.part) * Sweep::kStates + number) * rows + place.row(r);
        if (Place::lane() % 4 == 0 && place.row(r) < rows) parts[at] = whole;
      });
    }
  }

 private:
  __device__ __forceinline__ static const Other* others(const Records& records) {
    return static_cast<const Other*>(Sweep::kTransposed ? records.rows : records.columns);
  }

  // Whether this lane finds a mark. Together, the lanes cover the warp's part of the tile.
  __device__ __forceinline__ bool has_mark(Place place) const {
    bool found = false;
    if constexpr (Sweep::kTransposed) {
#pragma unroll
      for (int c = 0; c < Tile::kWidth; c += kWarp) {
        found |= Sweep::has_mark(others(records)[place.left + c + Place::lane()], place.warp_row(0), 16);
      }
    } else {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) found |= Sweep::has_mark(own[r], place.left, Tile::kWidth);
    }
    return found;
  }
};

// Merges the partial states that `store_states` wrote for one row: parts `first`, `first + step`, and so on.
template <typename Sweep>
__device__ __forceinline__ States<Sweep> merge_parts(const State* parts, int64_t count, int64_t rows, int64_t row,
                                                     int first = 0, int step = 1) {
  States<Sweep> states;
#pragma unroll 4
  for (int64_t part = first; part < count; part += step) {
    Sweep::for_each_state([&](auto kind, int number) {
      states.at[number] = kind.merge(states.at[number], parts[(part * Sweep::kStates + number) * rows + row]);
    });
  }
  return states;
}

}  // namespace fused::pairs
