// Evaluates pointwise formulas of some images, blurs each with the same separable filter, and evaluates pointwise
// formulas of the blurred maps. SSIM is such a pass, and so is its gradient.
//
// The input images are the "sources", and the formulas of them that get blurred are the "signals". The "results" are
// formulas of the blurred signals, of scalar constants, and of the "centres": images that are read unblurred, at the
// result's own pixel.
//
// A block takes a tile of one plane. For each signal it stages the tile and its halo in shared memory, filters the
// rows, and then filters the columns into registers. The kernel is bound by instruction throughput.
//
// Macros: those of geometry.cuh, and SUMS (the first result is summed over each tile, and only that sum is stored).
// generated.cuh defines kSources, kSignals, kCentres, kResults, `for_each_source`, `for_each_result`, `signals(sources,
// out)`, and `results(filtered, centres, constants, out, divide)`.
#include "common/formula.cuh"
#include "conv/packed.cuh"
#include "generated.cuh"

namespace fused {

constexpr int kSide = 32, kThreads = 256;
constexpr int kRun = kSide * kSide / kThreads;  // vertically adjacent result pixels per thread
constexpr int kPatchRows = kSide + kRows - 1, kPatchColumns = kSide + kColumns - 1,
              kPitch = ceil_div(kPatchColumns, 4) * 4;
constexpr int kLoads = ceil_div(kPatchRows * kPatchColumns, kThreads);

// A batch of images with any strides. The element type is not stored here: the generated `for_each_source` and
// `for_each_result` supply it, and centres are of type T.
struct Planes {
  void* data;
  int64_t stride[4];
};

template <typename Item>
class Plane {
 public:
  __device__ __forceinline__ Plane(const Planes& all, int64_t image, int channel)
      : data_(static_cast<Item*>(all.data) + image * all.stride[0] + channel * all.stride[1]),
        down_(all.stride[2]),
        across_(all.stride[3]) {
    pin_in_register(data_);
  }

  __device__ __forceinline__ Item& at(int y, int x) const { return data_[y * down_ + x * across_]; }

 private:
  Item* data_;
  int down_, across_;
};

struct Extent {
  int64_t height, width;
};

struct BlurArguments {
  Planes sources[kSources], centres[kCentres + 1], results[kResults];  // The + 1 avoids an empty array.
  const float *row, *column, *constants;                               // `row` and `column` are [channels, taps]
  int64_t images, channels;
  Extent in, out;
  Padding padding;  // zero padding, which applies to the signals and not to the sources
};

struct Tiles {
  Divisor across, down, channels;
};

__global__ void __launch_bounds__(kThreads, kTaps <= 169 ? 3 : 2)
    conv_blur(const __grid_constant__ BlurArguments p, Tiles tiles) {
  __shared__ alignas(16) float patch[kPatchRows][kPitch];
  __shared__ alignas(16) float across[kPatchRows][kSide];
  int64_t image = blockIdx.x;
  const int left = tiles.across.divide(image) * kSide, top = tiles.down.divide(image) * kSide,
            channel = tiles.channels.divide(image);

  // Loads outside the image are clamped to its edge. The signal is replaced by zero there, further down.
  float sources[kLoads][kSources];
  bool is_inside[kLoads];
  for_each_source([&](auto item, int n) {
    const Plane<const decltype(item)> plane(p.sources[n], image, channel);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned number = threadIdx.x + i * kThreads;
      const int y = top - int(p.padding.y) + number / kPatchColumns,
                x = left - int(p.padding.x) + number % kPatchColumns;
      is_inside[i] = within(y, p.in.height) & within(x, p.in.width);
      sources[i][n] = float(
          __ldg(&plane.at(min(unsigned(y), unsigned(p.in.height) - 1), min(unsigned(x), unsigned(p.in.width) - 1))));
    }
  });
  const float *own_row_taps = p.row + channel * kColumns, *own_column_taps = p.column + channel * kRows;
  float row[kColumns], column[kRows];
#pragma unroll
  for (int k = 0; k < kColumns; ++k) row[k] = __ldg(own_row_taps + k);
#pragma unroll
  for (int k = 0; k < kRows; ++k) column[k] = __ldg(own_column_taps + k);

  const int own_column = threadIdx.x % kSide, own_row = threadIdx.x / kSide * kRun;
  float filtered[kRun][kSignals] = {};
#pragma unroll
  for (int signal = 0; signal < kSignals; ++signal) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned number = threadIdx.x + i * kThreads;
      float all[kSignals];
      signals(sources[i], all);
      if (number < kPatchRows * kPatchColumns)
        patch[number / kPatchColumns][number % kPatchColumns] = is_inside[i] ? all[signal] : 0.f;
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned run = threadIdx.x; run < kPatchRows * kSide / 4; run += kThreads) {
      const int y = run / (kSide / 4), x = run % (kSide / 4) * 4;
      Vector<float, 4> span[ceil_div(kColumns + 3, 4)], sums{};
#pragma unroll
      for (int i = 0; i < ceil_div(kColumns + 3, 4); ++i) span[i] = load_vector<4>(&patch[y][x + 4 * i]);
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i)
        sums.at[i % 4] = fmaf(row[i / 4], span[(i / 4 + i % 4) / 4].at[(i / 4 + i % 4) % 4], sums.at[i % 4]);
      store_vector(&across[y][x], sums);
    }
    __syncthreads();
#pragma unroll
    for (int y = 0; y < kRun + kRows - 1; ++y) {
      const float value = across[own_row + y][own_column];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (within(y - i, kRows))
          filtered[i][signal] = fmaf(column[(y - i + kRun * kRows) % kRows], value, filtered[i][signal]);
      }
    }
  }

  const int x = left + own_column, first = top + own_row, rows = x < int(p.out.width) ? int(p.out.height) - first : 0;
  float centres[kRun][kCentres + 1], found[kRun][kResults], total = 0;
#pragma unroll
  for (int n = 0; n < kCentres; ++n) {
    const Plane<const T> plane(p.centres[n], image, channel);
#pragma unroll
    for (int i = 0; i < kRun; ++i) centres[i][n] = i < rows ? float(__ldg(&plane.at(first + i, x))) : 0.f;
  }
  math::QuickDivide quick;
#pragma unroll
  for (int i = 0; i < kRun; ++i) results(filtered[i], centres[i], p.constants, found[i], quick);
  if (!quick.in_range) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) results(filtered[i], centres[i], p.constants, found[i], math::CarefulDivide());
  }
  for_each_result([&](auto item, int n) {
    const Plane<decltype(item)> plane(p.results[n], image, channel);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < rows && n < FUSED_SUMS) total += found[i][n];
      else if (i < rows) plane.at(first + i, x) = decltype(item)(found[i][n]);
    }
  });
  if constexpr (FUSED_SUMS) {
    total = block_sum(total);
    if (threadIdx.x == 0) static_cast<float*>(p.results[0].data)[blockIdx.x] = total;
  }
}

FUSED_DEFINE(blur, cudaStream_t stream, BlurArguments p) {
  const Tiles tiles{Divisor(ceil_div(p.out.width, kSide)), Divisor(ceil_div(p.out.height, kSide)), Divisor(p.channels)};
  conv_blur<<<p.images * p.channels * tiles.down.value * tiles.across.value, kThreads, 0, stream>>>(p, tiles);
}

}  // namespace fused
