// Formulas of some planes, one separable filter over each of them, and formulas of what it gives.
// SSIM is such a pass, and so is its gradient.
//
// A block takes a tile of one plane. For each signal it stages the tile with its surroundings in shared
// memory, filters the rows, and then the columns into registers. It is bound by its instructions.
//
// Macros: those of geometry.cuh, SUMS (the first result is added up over each tile). generated.cuh
// defines kSources, kSignals, kCentres, kResults, `signals(sources, out)`, and
// `results(filtered, centres, constants, out)`. The centres are read at the result's own pixel.
#include "common/formula.cuh"
#include "conv/geometry.cuh"
#include "generated.cuh"

namespace fused {

constexpr int kSide = 32, kThreads = 256;
constexpr int kRun = kSide * kSide / kThreads;  // the results that a thread takes side by side
constexpr int kPatchRows = kSide + kRows - 1, kPatchColumns = kSide + kColumns - 1, kPitch = ceil_div(kPatchColumns, 4) * 4;
constexpr int kLoads = ceil_div(kPatchRows * kPatchColumns, kThreads);

// Of the type that the generated formulas know for it, with any strides.
struct Planes {
  void* data;
  int64_t stride[4];

  template <typename Item>
  __device__ __forceinline__ Item* plane(int64_t image, int channel) const { return static_cast<Item*>(data) + image * stride[0] + channel * stride[1]; }
  __device__ __forceinline__ int step(int y, int x) const { return y * int(stride[2]) + x * int(stride[3]); }
};

struct Extent {
  int64_t height, width;
};

struct Problem {
  Planes sources[kSources], centres[kCentres + 1], results[kResults];  // There may be no centre.
  const float *row, *column, *constants;                               // [channels, taps] twice, and a vector
  int64_t images, channels;
  Extent in, out;
  Padding padding;  // of zeros, around the signals
};

struct Tiles {
  Divisor across, down, channels;
};

__global__ void __launch_bounds__(kThreads, 2) conv_blur(const __grid_constant__ Problem p, Tiles tiles) {
  __shared__ alignas(16) float patch[kPatchRows][kPitch];
  __shared__ alignas(16) float across[kPatchRows][kSide];
  int64_t image = blockIdx.x;
  const int left = tiles.across.divide(image) * kSide, top = tiles.down.divide(image) * kSide, channel = tiles.channels.divide(image);

  float sources[kLoads][kSources] = {};
  bool is_inside[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int number = threadIdx.x + i * kThreads;
    const int y = top - int(p.padding.y) + number / kPatchColumns, x = left - int(p.padding.x) + number % kPatchColumns;
    is_inside[i] = number < kPatchRows * kPatchColumns && within(y, p.in.height) && within(x, p.in.width);
    for_each_source([&](auto item, int n) {
      if (is_inside[i]) sources[i][n] = float(p.sources[n].template plane<const decltype(item)>(image, channel)[p.sources[n].step(y, x)]);
    });
  }
  float row[kColumns], column[kRows];
#pragma unroll
  for (int k = 0; k < kColumns; ++k) row[k] = p.row[channel * kColumns + k];
#pragma unroll
  for (int k = 0; k < kRows; ++k) column[k] = p.column[channel * kRows + k];

  const int own_column = threadIdx.x % kSide, own_row = threadIdx.x / kSide * kRun;
  float filtered[kRun][kSignals] = {};
#pragma unroll
  for (int signal = 0; signal < kSignals; ++signal) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int number = threadIdx.x + i * kThreads;
      float all[kSignals];
      signals(sources[i], all);
      if (number < kPatchRows * kPatchColumns) patch[number / kPatchColumns][number % kPatchColumns] = is_inside[i] ? all[signal] : 0.f;
    }
    __syncthreads();
#pragma unroll 1
    for (int run = threadIdx.x; run < kPatchRows * kSide / 4; run += kThreads) {
      const int y = run / (kSide / 4), x = run % (kSide / 4) * 4;
      Vector<float, 4> span[ceil_div(kColumns + 3, 4)], sums{};
#pragma unroll
      for (int i = 0; i < ceil_div(kColumns + 3, 4); ++i) span[i] = load_vector<4>(&patch[y][x + 4 * i]);
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i) sums.at[i % 4] = fmaf(row[i / 4], span[(i / 4 + i % 4) / 4].at[(i / 4 + i % 4) % 4], sums.at[i % 4]);
      store_vector(&across[y][x], sums);
    }
    __syncthreads();
#pragma unroll
    for (int y = 0; y < kRun + kRows - 1; ++y) {
      const float value = across[own_row + y][own_column];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (within(y - i, kRows)) filtered[i][signal] = fmaf(column[(y - i + kRun * kRows) % kRows], value, filtered[i][signal]);
      }
    }
  }

  float total = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int y = top + own_row + i, x = left + own_column;
    if (y >= p.out.height || x >= p.out.width) break;
    float centres[kCentres + 1], found[kResults];
#pragma unroll
    for (int n = 0; n < kCentres; ++n) centres[n] = float(p.centres[n].template plane<const T>(image, channel)[p.centres[n].step(y, x)]);
    results(filtered[i], centres, p.constants, found);
    total += found[0];
    for_each_result([&](auto item, int n) {
      using Item = decltype(item);
      if (n >= FUSED_SUMS) p.results[n].template plane<Item>(image, channel)[p.results[n].step(y, x)] = Item(found[n]);
    });
  }
  if constexpr (FUSED_SUMS) {
    total = block_sum(total);
    if (threadIdx.x == 0) static_cast<float*>(p.results[0].data)[blockIdx.x] = total;
  }
}

FUSED_DEFINE(blur, cudaStream_t stream, Problem p) {
  const Tiles tiles{Divisor(ceil_div(p.out.width, kSide)), Divisor(ceil_div(p.out.height, kSide)), Divisor(p.channels)};
  conv_blur<<<p.images * p.channels * tiles.down.value * tiles.across.value, kThreads, 0, stream>>>(p, tiles);
}

}  // namespace fused
