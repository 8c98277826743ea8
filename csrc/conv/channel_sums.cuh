// Reduces two sums for each channel of a batch norm: either its statistics, or the sums that its backward pass needs.
//
// The main kernel writes partial sums in float64, and a small second kernel adds them in a fixed order.
#pragma once

#include "common/entry.cuh"
#include "common/numeric.cuh"

namespace fused {

// The sum and the sum of squares of a few hundred numbers, relative to a pivot, which is the first of them. Without the
// pivot, float32 sums would lose the variance of a channel with a large mean. Float64 sums do not need one.
struct Moments {
  float pivot = 0, sum = 0, squares = 0;

  __device__ __forceinline__ void add(float x) { sum += x - pivot, squares = fmaf(x - pivot, x - pivot, squares); }

  // Removes the pivot: returns the plain sum and sum of squares of the `count` numbers, in float64.
  __device__ __forceinline__ double2 around_zero(int count) const {
    if (count <= 0) return {};
    const double whole = double(pivot) * count + sum;
    return {whole, squares + pivot * (whole + sum)};
  }
};

// The two sums of the backward pass: sum(g) and sum(g * (x - mean)), where g is the gradient of the norm's result.
struct GradientSums {
  float plain = 0, weighted = 0;

  __device__ __forceinline__ void add(float gradient, float centred) {
    plain += gradient, weighted = fmaf(gradient, centred, weighted);
  }
  __device__ __forceinline__ double2 widened() const { return {plain, weighted}; }
};

struct ChannelSums {
  double2* partials;  // [parts, channels]
  float* totals;      // [2, channels]
  int64_t parts, channels;
  int64_t count;  // Elements per channel: if nonzero, the totals become the mean and the biased variance.
};

constexpr int kTotalThreads = 512;

// Each block reduces two channels, whose partial sums lie in one 32-byte sector. If gridDim.y > 1, this is the first of
// two rounds: block row y adds every gridDim.y-th part, starting at part y, and writes the sum over part y.
__global__ void __launch_bounds__(kTotalThreads) conv_channel_totals(ChannelSums sums) {
  __shared__ double2 of_warps[kTotalThreads / kWarp][2];
  const int64_t channel = min(int64_t(2) * blockIdx.x + threadIdx.x % 2, sums.channels - 1);
  double2 own = {};
#pragma unroll 8
  for (int64_t part = blockIdx.y + threadIdx.x / 2 * gridDim.y; part < sums.parts;
       part += kTotalThreads / 2 * gridDim.y) {
    const double2 partial = sums.partials[part * sums.channels + channel];
    own.x += partial.x, own.y += partial.y;
  }
  const auto add_lanes = [](double2 x) {
    return double2{across_lanes(x.x, 2, kWarp, std::plus<>()), across_lanes(x.y, 2, kWarp, std::plus<>())};
  };
  own = add_lanes(own);
  if (threadIdx.x % kWarp < 2) of_warps[threadIdx.x / kWarp][threadIdx.x % 2] = own;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  own = add_lanes(of_warps[threadIdx.x / 2][threadIdx.x % 2]);
  if (threadIdx.x >= 2) return;
  if (gridDim.y > 1) {
    sums.partials[blockIdx.y * sums.channels + channel] = own;
    return;
  }
  if (sums.count) {
    const double mean = own.x / sums.count, variance = own.y / sums.count - mean * mean;
    own = {mean, variance < 0 ? 0 : variance};
  }
  sums.totals[channel] = own.x, sums.totals[sums.channels + channel] = own.y;
}

inline void add_partials(cudaStream_t stream, ChannelSums sums) {
  const int64_t pairs = ceil_div(sums.channels, 2);
  // Reduce in two rounds if there are few channels and many parts. One round would be bound by the latency of its
  // loads: it took 45 us for 32 channels on an H200.
  if (const int64_t rows = std::min(sums.parts / (4 * kTotalThreads), 4 * multiprocessor_count() / pairs); rows > 1) {
    conv_channel_totals<<<dim3(pairs, rows), kTotalThreads, 0, stream>>>(sums);
    sums.parts = rows;
  }
  conv_channel_totals<<<pairs, kTotalThreads, 0, stream>>>(sums);
}

}  // namespace fused
