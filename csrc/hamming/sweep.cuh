// The sweep: the main loop over all pairs of packed rows. An engine (engines.cuh) computes the distances, and a sink is
// the epilogue that stores or reduces them. Rows of the result are queries, and its columns are database entries.
//
// A block has 2 x 4 warps. It compares 128 queries (32 if there are few) with a run of consecutive tiles of 128
// entries, which it loads through a ring of cp.async stages. The format is known only on the device, so a kernel is
// launched for each engine, and the one that does not fit the format returns at once.
//
// A Sink<Engine> is constructed from (Target, Pairs, Place), and has
//   kRun: how many adjacent entries it wants in one lane,
//   take(sum, column, tile): receives the warp's sums for 32 entries from `column` on, in the block's tile-th tile,
//   finish(): runs after the block's last tile.
// Columns beyond the last entry repeat that entry. Rows beyond the last query hold meaningless sums.
//
// Macro: WORDS (the codes are bits that the program has packed).
#pragma once

#include "engines.cuh"

namespace fused {

constexpr bool kWords = FUSED_WORDS;
constexpr int kSweepThreads = 256;
constexpr int kStages = 4;
constexpr int kTileColumns = 128;
constexpr int kMaxTiles = 4096;  // for one block

__device__ __forceinline__ Format format_of(const Pairs& pairs) {
  return kWords ? Format{1, false} : format_of(pairs.alphabet);
}

// Which of the warp's 32 entries a lane's sum[.][c] belongs to. `quarter` is lane % 4.
template <int kRun>
__device__ __forceinline__ int column_of(int c, int quarter) {
  return c / kRun * 4 * kRun + quarter * kRun + c % kRun;
}

// The first entry of a piece: the 32 entries that one warp takes from a tile. The entries are assigned so that a warp's
// pieces in 2^depth successive tiles are adjacent, and form one group of a top-k.
__device__ __forceinline__ int piece_column(int tile, int piece, int depth) {
  return tile * 128 - (tile & ((1 << depth) - 1)) * 96 + (piece * 32 << depth);
}

// Where a lane's sums lie among all pairs.
struct Place {
  int batch;
  int row;      // the query of sum[0][.]
  int quarter;  // lane % 4
  int first_tile, piece;
};

struct Schedule {
  int row_tiles, runs, tiles, tiles_per_run, depth;
};

// Copies the stages of a block's tiles into the ring, one after the other.
template <int kTileRows, int kRun>
class Loader {
 public:
  static constexpr int kStageBytes = (kTileRows + kTileColumns) * kRowBytes;

  // `queries` points to the block's first query, and `rows` counts the queries from there on. `entries` points to the
  // batch's `columns` entries. `pitch` is a row's stride and `used` the part of it that is read, both in words.
  __device__ __forceinline__ Loader(uint32_t ring, const uint32_t* queries, int rows, const uint32_t* entries,
                                    int columns, int pitch, int used, int depth, int first_tile, int end_tile)
      : queries_(queries), entries_(entries), rows_(min(rows, kTileRows)), last_column_(columns - 1), pitch_(pitch),
        used_(used), depth_(depth), tile_(first_tile), end_tile_(end_tile) {
    const int line = threadIdx.x / 4;
    target_ = ring + line * kRowBytes + threadIdx.x % 4 * 16;
    column_ = piece_column(0, line / 32, depth) + column_of<kRun>(line % 32 / 8 * 2 + line % 2, line % 8 / 2);
    // If a row takes 1, 2 or 4 stages, each buffer of the ring always gets the same part of the queries. The queries
    // are then loaded only in the first kStages steps.
    query_steps_ = used <= kStages * kStageWords && (used - 1) / kStageWords != 2 ? kStages : UINT32_MAX;
  }

  // The byte offset of the oldest stage in the ring. Call this before `fetch`, which refills the stage before that one.
  __device__ __forceinline__ uint32_t oldest() const { return (step_ + 1) % kStages * kStageBytes; }

  __device__ __forceinline__ void fetch() {
    const uint32_t at = word_ + threadIdx.x % 4 * 4, target = target_ + step_ % kStages * kStageBytes;
    if (tile_ < end_tile_ && at < used_) {
      const uint32_t column = piece_column(tile_, 0, depth_) + column_;
#pragma unroll
      for (int i = 0; i < kTileColumns; i += kRowsAtOnce) {
        const uint32_t offset = min(column + (i << depth_), last_column_) * pitch_ + at;
        copy_async(target + (kTileRows + i) * kRowBytes, entries_ + offset, 16);
      }
      // Rows beyond the last query are skipped. Loading that query again for them makes all blocks wait for one L2
      // line.
      if (step_ < query_steps_) {
#pragma unroll
        for (int i = 0; i < kTileRows; i += kRowsAtOnce) {
          const uint32_t row = threadIdx.x / 4 + i;
          if (row < rows_) copy_async(target + i * kRowBytes, queries_ + (row * pitch_ + at), 16);
        }
      }
    }
    copy_commit();
    ++step_;
    if ((word_ += kStageWords) >= used_) word_ = 0, ++tile_;
  }

 private:
  static constexpr int kRowsAtOnce = kSweepThreads / 4;

  const uint32_t *queries_, *entries_;
  uint32_t rows_, last_column_, pitch_, used_, depth_, tile_, end_tile_;
  uint32_t target_, column_, query_steps_, word_ = 0, step_ = 0;
};

template <typename Engine, template <typename> class Sink, typename Target>
__global__ void __launch_bounds__(kSweepThreads, Engine::kResidentBlocks)
    hamming_sweep(const Target target, const Pairs pairs, const Schedule schedule) {
  constexpr int kWarpRows = 8 * Engine::kRows, kTileRows = 2 * kWarpRows;
  extern __shared__ __align__(16) char ring[];
  const Format format = format_of(pairs);
  if (bool(format.one_hot) != Engine::kCountsMatches) return;

  const int rows = pairs.rows, columns = pairs.columns;
  const int first_row = blockIdx.x % schedule.row_tiles * kTileRows;
  const int run = blockIdx.x / schedule.row_tiles % schedule.runs;
  const int batch = blockIdx.x / schedule.row_tiles / schedule.runs;
  const int first_tile = run * schedule.tiles_per_run;
  const int end_tile = min(first_tile + schedule.tiles_per_run, schedule.tiles);
  const int pitch = format.pitch(pairs.words), used = Engine::used_words(format, pairs.words);
  Loader<kTileRows, Sink<Engine>::kRun> loader(
      shared_address(ring), pairs.queries + (batch * rows + first_row) * pitch, rows - first_row,
      pairs.entries + batch * columns * pitch, columns, pitch, used, schedule.depth, first_tile, end_tile);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) loader.fetch();

  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int warp_row = warp / 4 * kWarpRows, piece = warp % 4;
  const bool has_rows = first_row + warp_row < rows;
  Sink<Engine> sink{target, pairs, Place{batch, first_row + warp_row + lane / 4, lane % 4, first_tile, piece}};
  for (int tile = first_tile; tile < end_tile; ++tile) {
    Engine engine;
    int word = 0;
#pragma unroll 1
    do {
      copy_wait<kStages - 2>();
      __syncthreads();
      const char* stage = ring + loader.oldest();
      loader.fetch();
      if (has_rows) {
        engine.add(stage + warp_row * kRowBytes, stage + (kTileRows + 32 * piece) * kRowBytes,
                   min(used - word, kStageWords), format);
      }
    } while ((word += kStageWords) < used);
    if (has_rows) sink.take(engine.sum, piece_column(tile, piece, schedule.depth), tile - first_tile);
  }
  if (has_rows) sink.finish();
}

// Chooses how many tiles a block takes, so that the last wave of blocks ends soonest. Both `spans` and the result count
// spans of 2^depth tiles.
inline int64_t best_run(int64_t spans, int64_t row_tiles, int64_t blocks_at_once, int depth) {
  constexpr int kStartUp = 2;  // a block's fixed overhead, as a number of tiles that take as long
  int64_t best = 1, least = INT64_MAX;
  for (int waves = 1; waves <= 16; ++waves) {
    const int64_t runs = std::max<int64_t>(waves * blocks_at_once / row_tiles, 1);
    const int64_t run = std::min<int64_t>(ceil_div(spans, runs), kMaxTiles >> depth);
    const int64_t time = ceil_div(row_tiles * ceil_div(spans, run), blocks_at_once) * ((run << depth) + kStartUp);
    if (time < least) best = run, least = time;
  }
  return best;
}

template <typename Engine, template <typename> class Sink, typename Target>
void launch_engine(cudaStream_t stream, const Target& target, const Pairs& pairs, int depth) {
  constexpr int kTileRows = 16 * Engine::kRows;
  constexpr int kSharedBytes = kStages * Loader<kTileRows, 2>::kStageBytes;
  const int64_t row_tiles = ceil_div(pairs.rows, kTileRows);
  const int64_t spans = ceil_div(pairs.columns, kTileColumns << depth);
  const int64_t run =
      best_run(spans, pairs.batches * row_tiles, Engine::kResidentBlocks * multiprocessor_count(), depth);
  const Schedule schedule{int(row_tiles), int(ceil_div(spans, run)), int(spans << depth), int(run << depth), depth};
  const auto kernel = hamming_sweep<Engine, Sink, Target>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  kernel<<<pairs.batches * row_tiles * schedule.runs, kSweepThreads, kSharedBytes, stream>>>(target, pairs, schedule);
}

template <int kRows, template <typename> class Sink, typename Target>
void launch_engines(cudaStream_t stream, const Target& target, const Pairs& pairs, int depth) {
  launch_engine<ProductEngine<kRows, !kWords>, Sink>(stream, target, pairs, depth);
  if constexpr (!kWords) {
    if (pairs.alphabet) launch_engine<BitPlaneEngine<kRows>, Sink>(stream, target, pairs, depth);
  }
}

template <template <typename> class Sink, typename Target>
void sweep(cudaStream_t stream, const Target& target, const Pairs& pairs, int depth = 0) {
  return pairs.rows <= 32 ? launch_engines<2, Sink>(stream, target, pairs, depth)
                          : launch_engines<8, Sink>(stream, target, pairs, depth);
}

}  // namespace fused
