// Chooses the format and the dequantisation scales of a pair of float32 operands, on the device, from their values.
//
// The fast format is two planes of float16, with one power-of-two scale per operand. It keeps 22 bits only for
// elements that are at least 2^-17 times the operand's largest. If either operand has a row or a column far below
// that, both use the format of common/wide_range.cuh.
//
// The first kernel reads both operands in tiles of up to 256 columns and at least 64 rows, and is memory-bound. A
// single block then decides. The tiles depend only on the shape, and all sums are of integers, so backward makes
// the same choice as forward even if the strides differ.
#include "common/wide_range.cuh"
#include "contrastive/operand.cuh"

namespace fused::contrastive {

constexpr int kMostBlocks = 512;       // for each operand
constexpr int kThreads = kMostBlocks;  // so that choose_kernel has one thread for each block's result
constexpr int kResultBytes = 24;       // the size of one block's result
static_assert(sizeof(Exponents) == kResultBytes);
constexpr int kLeastTileRows = 64;

// Limits for the fast format, in powers of two below the operand's largest element. kLineGap applies to the largest
// element of each row and each column of a tile. kMeanGap applies to the geometric mean of all elements. It catches
// an operand with both a huge row and a huge column, in which every row and column has a large element.
constexpr int kLineGap = 15 + kSpareBits, kMeanGap = 18 + kSpareBits;
// The fast format also needs the largest possible term of a logit, |factor * scale| * max|a| * max|b|, to be within
// these bounds. Below them, the kernels' multiplier would underflow. Above them, the two formats could give logits
// that differ by more than 1, which matters because backward may be forced into the wide-range format.
constexpr double kLeastTerm = 0x1p-80, kGreatestTerm = 0x1p20;

struct Surveyed {
  Strided source;
  int64_t rows;  // 0 for the second operand if it is the same tensor as the first
  Exponents* blocks;
  float* dequant_scale;
};

struct Pair {
  Surveyed operands[2];
};

// A group of `lanes` lanes handles a row of the tile, and each lane eight columns. The tiles form a grid of `bands`
// ranges of rows by `strips` ranges of columns.
__global__ __launch_bounds__(kThreads, 2) void survey_kernel(const __grid_constant__ Pair pair, int64_t d, int strips,
                                                             int lanes) {
  __shared__ int column_largest[8 * kWarp];
  const Surveyed& operand = pair.operands[blockIdx.y];
  const int64_t chunks = ceil_div(d, 8), rows = operand.rows;
  const int64_t bands = max(min(rows / kLeastTileRows, int64_t(gridDim.x / strips)), int64_t(1));
  Exponents found{};
  for (int64_t tile = blockIdx.x; tile < bands * strips; tile += gridDim.x) {
    const int64_t band = tile / strips, strip = tile % strips, lane = threadIdx.x % lanes;
    const int64_t chunk = strip * chunks / strips + lane, end = (band + 1) * rows / bands;
    const bool has_chunk = chunk < (strip + 1) * chunks / strips;
    if (threadIdx.x < 8 * kWarp) column_largest[threadIdx.x] = 0;
    __syncthreads();
    int columns[8] = {};
    for (int64_t first = band * rows / bands; first < end; first += kThreads / lanes) {
      const int64_t row = first + threadIdx.x / lanes;
      Vector<float, 8> values{};
      if (has_chunk && row < end) values = operand.source.chunk(row, 8 * chunk, d);
      int largest = 0, sum = 0, count = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int exponent = exponent_of(values.at[i]);
        columns[i] = max(columns[i], exponent), largest = max(largest, exponent);
        sum += exponent, count += exponent > 0;
      }
      found.sum += sum, found.count += count;
      found.add_line(max_across(largest, 1, lanes));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int largest = max_across(columns[i], lanes, kWarp);
      if (Place::lane() < lanes) atomicMax(&column_largest[kWarp * i + lane], largest);
    }
    __syncthreads();
    if (threadIdx.x < 8 * kWarp) found.add_line(column_largest[threadIdx.x]);
  }
  found = found.across_block();
  if (threadIdx.x == 0) operand.blocks[blockIdx.x] = found;
}

__global__ __launch_bounds__(kThreads) void choose_kernel(const __grid_constant__ LogitsArguments problem,
                                                          const __grid_constant__ Pair pair, int blocks,
                                                          const int* forced) {
  Exponents found[2];
  bool wide = forced && *forced;
  double term = fabs(problem.multiplier());
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Exponents* parts = pair.operands[pair.operands[i].rows ? i : 0].blocks;
    found[i] = (threadIdx.x < blocks ? parts[threadIdx.x] : Exponents{}).across_block();
    wide |= found[i].least_line < found[i].largest - kLineGap || found[i].has_mean_below_largest_by(kMeanGap);
    term *= power_of_two(found[i].largest);
  }
  if (threadIdx.x) return;
  wide |= term > 0 && (term < kLeastTerm || term > kGreatestTerm);
  *problem.wide_range = wide;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float largest = power_of_two(found[i].largest);
    *pair.operands[i].dequant_scale = wide ? fmaxf(1, largest * (2 / kWideRangeLimit)) : dequant_scale_for(largest);
  }
}

// Each operand's `blocks` must have room for kMostBlocks results. `forced` is a flag on the device that forces the
// wide-range format, or null.
FUSED_DEFINE(survey, cudaStream_t stream, LogitsArguments problem, Pair pair, const int* forced) {
  const int64_t chunks = std::max<int64_t>(ceil_div(problem.d, 8), 1), strips = ceil_div(chunks, kWarp);
  const int64_t tiles = strips * ceil_div(std::max(problem.m, problem.n), kLeastTileRows);
  const int blocks = std::min<int64_t>(kMostBlocks, tiles);
  survey_kernel<<<dim3(blocks, pair.operands[1].rows ? 2 : 1), kThreads, 0, stream>>>(
      pair, problem.d, strips, lanes_for(ceil_div(chunks, strips)));
  choose_kernel<<<1, kThreads, 0, stream>>>(problem, pair, blocks, forced);
}

}  // namespace fused::contrastive
