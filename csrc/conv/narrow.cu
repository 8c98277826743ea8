// A convolution with few input channels, as an implicit GEMM on tensor cores.
//
// A block holds all filters in shared memory, and loops over tiles of the result. For each tile it copies the "patch",
// the part of the input that the tile reads, padding included, into shared memory. The patch is stored as planes of
// 32-bit words, where a word holds one TF32 channel or two 16-bit channels. Each warp then takes "runs" of 16 *
// PIXEL_TILES pixels, and computes their output channels in "chunks" of 8 * CHANNEL_TILES. It gathers its operands from
// the patch, at a pixel's offset plus a tap's offset. The input may have any strides. The kernel is bound by writing
// the result, up to about 200 multiply-adds per result element.
//
// Macros: those of geometry.cuh, and
//   INPUTS, OUTPUTS             the numbers of channels
//   CHANNELS_LAST               the result's layout
//   PIXEL_TILES, CHANNEL_TILES  the size of a warp's accumulator, in MMA tiles of 16 pixels by 8 channels
//   THREADS, BLOCKS             threads per block, and blocks per SM
//   IN_FLIGHT                   the words that a thread loads before it waits for them
//   SHARED_BYTES                the limit on shared memory
//   SUMS                        each warp also writes the moments of a channels-last result, for a batch norm
#include "conv/channel_sums.cuh"
#include "conv/packed.cuh"
#include "conv/stage.cuh"

namespace fused {

constexpr int kInputs = FUSED_INPUTS, kOutputs = FUSED_OUTPUTS;
constexpr bool kChannelsLast = FUSED_CHANNELS_LAST, kMoments = FUSED_SUMS;
constexpr int kPixelTiles = FUSED_PIXEL_TILES, kChannelTiles = FUSED_CHANNEL_TILES;
constexpr int kThreads = FUSED_THREADS, kWarps = kThreads / kWarp;

constexpr int kPerWord = 4 / sizeof(T), kPlanes = ceil_div(kInputs, kPerWord);
// The GEMM's K dimension in words, and the number of MMA steps along it.
constexpr int kDepth = kPlanes * kTaps, kSteps = ceil_div(kDepth, 8);
constexpr int kUnrolledSteps = kSteps <= 20 ? kSteps : 4;
constexpr int kRun = 16 * kPixelTiles, kChunks = ceil_div(kOutputs, 8 * kChannelTiles);
// With channels last, `channel_of` permutes the output channels so that a lane's accumulators from this many channel
// tiles are adjacent in memory, and can be stored as one vector.
constexpr int kJoined = kChannelsLast ? std::min(kChannelTiles, 2 * kPerWord) : 1;
// The number of a pixel's channels per load, if they are adjacent in memory and aligned (`wide_loads`).
constexpr int kLoadWidth = std::min(kInputs & -kInputs, 4 * kPerWord);
static_assert(!kHasPrologue && kChannelTiles % kJoined == 0 && kRun % kWarp == 0 && (kChannelsLast || !kMoments));

// Division of numbers below 2^16.
struct SmallDivisor {
  uint32_t value, reciprocal;

  explicit SmallDivisor(int64_t divisor) : value(divisor), reciprocal((1u << 31) / divisor + 1) {}

  __device__ __forceinline__ int divide(int& n) const {
    const int whole = n;
    n = __umulhi(2 * n, reciprocal);
    return whole - n * value;
  }
};

struct Position {
  int image, y, x;
};

// Maps a flat index over the pixels of a tile, or of its patch, to an image, a row and a column.
struct Box {
  SmallDivisor rows, columns;
  int count;

  Box(int64_t images, int64_t rows, int64_t columns)
      : rows(rows), columns(columns), count(images * rows * columns) {}

  __device__ __forceinline__ Position operator[](int number) const {
    const int x = columns.divide(number), y = rows.divide(number);
    return {number, y, x};
  }
};

struct NarrowArguments {
  Tensor4 out, in, filter;
  Affine after;
  Padding padding;
  int64_t images, rows, columns;  // the size of a tile
  ChannelSums moments;
};

struct Tiling {
  Box tile, patch;
  Divisor across, down;
  int64_t count;
  int plane;  // words from one plane of the patch to the next
  bool wide_loads, wide_stores;
};

using Corner = Pixels::Position;

struct Shared {
  uint2 filters[kChunks][kSteps][kChannelTiles][kWarp];  // each lane's B fragment
  int2 taps[kSteps][4];  // the byte offsets of a lane's two words from their pixel
  float2 lines[kChunks * kChannelTiles * 8];  // the slope and the last shift of each merged Line
  // The transpose buffer of `store_planes`. Padding each row by four floats avoids bank conflicts.
  alignas(16) float staged[kChannelsLast ? 1 : kWarps][8][kChannelsLast ? 4 : kRun + 4];
};

// Rounds to TF32 explicitly: the tensor cores would truncate, which doubles the error and biases it. Ties round away
// from zero, because that instruction, unlike the one in round_to_tf32, does not need sm_90.
__device__ __forceinline__ uint32_t round_away_to_tf32(float x) {
  uint32_t word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// sum[16x8] += a[16 x 8 words] b[8 words x 8], across a warp. With g = lane / 4 and t = lane % 4,
// a lane holds a(g, t), a(g + 8, t), a(g, t + 4), a(g + 8, t + 4); b(t, g), b(t + 4, g); and
// sum(g, 2t), sum(g, 2t + 1), sum(g + 8, 2t), sum(g + 8, 2t + 1).
template <typename T>
__device__ __forceinline__ void mma_words(float* sum, const uint32_t* a, const uint32_t* b) {
  if constexpr (sizeof(T) == 2) {
    mma_16x8<T>(sum, a, b);
  } else {
    mma_tf32_16x8(sum, {a[0], a[1], a[2], a[3]}, {b[0], b[1]});
  }
}

// The output channel in a column of a channel tile.
__device__ __forceinline__ int channel_of(int tile, int column) {
  return tile / kJoined * (8 * kJoined) + column / 2 * (2 * kJoined) + tile % kJoined * 2 + column % 2;
}

__device__ __forceinline__ uint32_t filter_word(const Tensor4& filter, int output, int k) {
  const int channel = k % kPlanes * kPerWord, tap = k / kPlanes;
  if (output >= kOutputs || k >= kDepth) return 0;
  const T* source = filter.data + output * filter.stride[0] + channel * filter.stride[1] +
                    tap / kColumns * filter.stride[2] + tap % kColumns * filter.stride[3];
  Packed<1> low, high{};
  low.load(source);
  if (kPerWord == 2 && channel + 1 < kInputs) high.load(source + filter.stride[1]);
  return kPerWord == 1 ? round_away_to_tf32(low[0]) : low.word[0] | high.word[0] << 16;
}

// Fills in the filters, tap offsets and affine maps of `Shared`. Returns whether any channel still needs a shift before
// its slope, because `ChannelAffine::merged` could not fold it.
__device__ __forceinline__ bool prepare(Shared& shared, const NarrowArguments& p, const Tiling& tiling) {
#pragma unroll 4
  for (int i = threadIdx.x; i < kChunks * kSteps * kChannelTiles * kWarp; i += kThreads) {
    const int lane = i % kWarp, tile = i / kWarp % kChannelTiles;
    const int step = i / (kWarp * kChannelTiles) % kSteps, chunk = i / (kWarp * kChannelTiles * kSteps);
    const int output = channel_of(chunk * kChannelTiles + tile, lane / 4), k = 8 * step + lane % 4;
    shared.filters[chunk][step][tile][lane] = {filter_word(p.filter, output, k),
                                               filter_word(p.filter, output, k + 4)};
  }
  const auto offset = [&](int k) {
    const int tap = min(k / kPlanes, kTaps - 1), down = tap / kColumns * kDilationY;
    return 4 * int(k % kPlanes * tiling.plane + down * tiling.patch.columns.value + tap % kColumns * kDilationX);
  };
  for (int i = threadIdx.x; i < 4 * kSteps; i += kThreads)
    shared.taps[i / 4][i % 4] = {offset(i / 4 * 8 + i % 4), offset(i / 4 * 8 + i % 4 + 4)};
  bool shifts_first = false;
  for (int i = threadIdx.x; i < kChunks * kChannelTiles * 8; i += kThreads) {
    const ChannelAffine line = p.after[min(i, kOutputs - 1)].merged();
    shared.lines[i] = {line.slope, line.after}, shifts_first |= line.before != 0;
  }
  return __syncthreads_or(shifts_first);
}

template <int kWidth>
__device__ __forceinline__ void load_patch(uint32_t* patch, const NarrowArguments& p, const Tiling& tiling,
                                           Corner corner) {
  constexpr int kLoads = kInputs / kWidth;
  constexpr int kBatch = std::clamp(FUSED_IN_FLIGHT / (kLoads * Packed<kWidth>::kWords), 1, 8);
  const int top = corner.y * kStrideY - p.padding.y, left = corner.x * kStrideX - p.padding.x;
  const int images = min(p.images, p.in.size[0] - corner.image);
  const T* first = p.in.data + corner.image * p.in.stride[0];
  for (int done = threadIdx.x; done < tiling.patch.count; done += kBatch * kThreads) {
    Packed<kWidth> loaded[kBatch][kLoads + 1] = {};  // the extra zero pairs with the last of an odd number of channels
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Position at = tiling.patch[done + i * kThreads];
      const int y = unpadded(top + at.y, p.in.size[2]), x = unpadded(left + at.x, p.in.size[3]);
      const T* source = first + at.image * p.in.stride[0] + y * p.in.stride[2] + x * p.in.stride[3];
      if (at.image < images && within(y, p.in.size[2]) && within(x, p.in.size[3])) {
#pragma unroll
        for (int c = 0; c < kLoads; ++c) loaded[i][c].load(source + c * (kWidth > 1 ? kWidth : p.in.stride[1]));
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i * kThreads >= tiling.patch.count) break;
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        constexpr int kWords = Packed<kWidth>::kWords;
        uint32_t word = loaded[i][plane / kWords].word[plane % kWords];
        if constexpr (kPerWord == 1) word = round_away_to_tf32(__uint_as_float(word));
        else if constexpr (kWidth == 1) word = loaded[i][2 * plane].word[0] | loaded[i][2 * plane + 1].word[0] << 16;
        patch[plane * tiling.plane + done + i * kThreads] = word;
      }
    }
  }
}

using Sums = float[kPixelTiles][kChannelTiles][4];

__device__ __forceinline__ void multiply(Sums& sums, const Shared& shared, const uint32_t* patch,
                                         const int (&pixels)[kPixelTiles][2], int chunk) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll kUnrolledSteps
  for (int step = 0; step < kSteps; ++step) {
    const int2 taps = shared.taps[step][lane % 4];
    uint32_t a[kPixelTiles][4];
#pragma unroll
    for (int m = 0; m < kPixelTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* address = reinterpret_cast<const char*>(patch) + pixels[m][i % 2] + (i < 2 ? taps.x : taps.y);
        // Beyond kDepth the filters are padded with zeros. Zero the input too, since zero times infinity is NaN.
        const bool real = kDepth % 8 == 0 || 8 * step + i / 2 * 4 + lane % 4 < kDepth;
        a[m][i] = real ? *reinterpret_cast<const uint32_t*>(address) : 0;
      }
    }
#pragma unroll
    for (int n = 0; n < kChannelTiles; ++n) {
      const uint2 pair = shared.filters[chunk][step][n][lane];
      const uint32_t b[] = {pair.x, pair.y};
#pragma unroll
      for (int m = 0; m < kPixelTiles; ++m) mma_words<T>(sums[m][n], a[m], b);
    }
  }
}

// Returns the address of channel 0 of the tile's pixel `number` in the result, or null if the pixel lies outside it.
__device__ __forceinline__ T* target_of(const NarrowArguments& p, const Tiling& tiling, Corner corner, int number) {
  const Position at = tiling.tile[number];
  const int64_t image = corner.image + at.image;
  const int y = corner.y + at.y, x = corner.x + at.x;
  const bool real = number < tiling.tile.count && image < p.out.size[0] && within(y, p.out.size[2]) &&
                    within(x, p.out.size[3]);
  return real ? p.out.data + image * p.out.stride[0] + y * p.out.stride[2] + x * (kChannelsLast ? kOutputs : 1)
              : nullptr;
}

// Adds the shifts that `ChannelAffine::merged` could not fold. This is rarely needed, so it is separate from
// `activate`, where it cost a 7x7 stem a sixth of its speed.
__device__ __forceinline__ void shift_first(Sums& sums, const NarrowArguments& p, int chunk) {
#pragma unroll
  for (int n = 0; n < kChannelTiles; ++n) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = chunk * kChannelTiles * 8 + channel_of(n, threadIdx.x % 4 * 2) + i;
      const float before = p.after[min(channel, kOutputs - 1)].merged().before;
#pragma unroll
      for (int m = 0; m < kPixelTiles; ++m) sums[m][n][i] += before, sums[m][n][i + 2] += before;
    }
  }
}

__device__ __forceinline__ void activate(Sums& sums, const Shared& shared, int chunk) {
#pragma unroll
  for (int n = 0; n < kChannelTiles; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 line = shared.lines[chunk * kChannelTiles * 8 + channel_of(n, threadIdx.x % 4 * 2) + i % 2];
#pragma unroll
      for (int m = 0; m < kPixelTiles; ++m) sums[m][n][i] = activation(fmaf(sums[m][n][i], line.x, line.y));
    }
  }
}

// Stores straight from the registers: four lanes write up to 64 consecutive bytes.
__device__ __forceinline__ void store_channels_last(const Sums& sums, const NarrowArguments& p, const Tiling& tiling,
                                                    Corner corner, int run, int chunk) {
  constexpr int kWidth = std::min(2 * kJoined, kOutputs & -kOutputs);
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int row = 0; row < 2 * kPixelTiles; ++row) {
    T* target = target_of(p, tiling, corner, run + 8 * row + lane / 4);
    if (!target) continue;
#pragma unroll
    for (int n = 0; n < kChannelTiles; n += kJoined) {
      const int channel = chunk * kChannelTiles * 8 + channel_of(n, lane % 4 * 2);
      float values[2 * kJoined];
#pragma unroll
      for (int i = 0; i < 2 * kJoined; ++i) values[i] = sums[row / 2][n + i / 2][row % 2 * 2 + i % 2];
#pragma unroll
      for (int i = 0; i < 2 * kJoined; i += kWidth)
        if (kOutputs % (8 * kChannelTiles) == 0 || channel + i < kOutputs)
          store_rounded<kWidth>(target + channel + i, values + i);
    }
  }
}

// Eight lanes hold the same N channels of different pixels. Lane g of them gets the sum of channel g % N.
template <int N>
__device__ __forceinline__ float add_across_pixels(float (&x)[N]) {
#pragma unroll
  for (int step = 1; step < 8; step *= 2) {
    const bool is_odd = threadIdx.x / 4 & step;
#pragma unroll
    for (int i = 0; i < N; i += 2 * step) {
      const float even = x[i], odd = x[(i + step) % N];
      x[i] = (is_odd ? odd : even) + __shfl_xor_sync(kFullWarp, is_odd ? even : odd, 4 * step);
    }
  }
  return x[0];
}

// The moments that one lane accumulates for a chunk: those of one channel in each group of kJoined channel tiles.
using OwnMoments = double2[kChannelTiles / kJoined];
__device__ __forceinline__ int own_channel() { return threadIdx.x % kWarp / 4 % (2 * kJoined); }

// Adds a run's results, rounded as they are stored, to the lane's moments. The pivot is the run's first pixel.
__device__ __forceinline__ void add_moments(OwnMoments& own, const Sums& sums, const NarrowArguments& p,
                                            const Tiling& tiling, Corner corner, int run) {
  const int lane = threadIdx.x % kWarp;
  bool exists[2 * kPixelTiles];
  int count = 0;
#pragma unroll
  for (int row = 0; row < 2 * kPixelTiles; ++row) {
    exists[row] = target_of(p, tiling, corner, run + 8 * row + lane / 4);
    count += __popc(__ballot_sync(kFullWarp, exists[row])) / 4;
  }
#pragma unroll
  for (int n = 0; n < kChannelTiles; n += kJoined) {
    float pivot = 0, plain[2 * kJoined], squares[2 * kJoined];
#pragma unroll
    for (int i = 0; i < 2 * kJoined; ++i) {
      const auto stored = [&](int row) { return rounded_pair(sums[row / 2][n + i / 2] + row % 2 * 2)[i % 2]; };
      Moments moments{__shfl_sync(kFullWarp, stored(0), lane % 4)};
#pragma unroll
      for (int row = 0; row < 2 * kPixelTiles; ++row)
        if (exists[row]) moments.add(stored(row));
      plain[i] = moments.sum, squares[i] = moments.squares, pivot = i == own_channel() ? moments.pivot : pivot;
    }
    const double2 found = Moments{pivot, add_across_pixels(plain), add_across_pixels(squares)}.around_zero(count);
    own[n / kJoined].x += found.x, own[n / kJoined].y += found.y;
  }
}

__device__ __forceinline__ void write_partial_moments(const OwnMoments (&own)[kChunks], const ChannelSums& moments) {
  double2* partials = moments.partials + int64_t(blockIdx.x * kWarps + threadIdx.x / kWarp) * kOutputs;
#pragma unroll
  for (int n = 0; n < kChunks * kChannelTiles; n += kJoined) {
    const int channel = channel_of(n, threadIdx.x % 4 * 2) + own_channel();
    if (channel < kOutputs && threadIdx.x % kWarp / 4 < 2 * kJoined)
      partials[channel] = own[n / kChannelTiles][n % kChannelTiles / kJoined];
  }
}

// Stores a planar result. It transposes eight channels at a time through shared memory, so that a warp writes whole
// runs of consecutive pixels.
template <int kWidth>
__device__ __forceinline__ void store_planes(const Sums& sums, Shared& shared, const NarrowArguments& p,
                                             const Tiling& tiling, Corner corner, int run, int chunk) {
  constexpr int kLanes = std::min(kRun / kWidth, kWarp), kParts = kRun / (kWidth * kLanes);
  const int lane = threadIdx.x % kWarp, pixel = lane % kLanes * kWidth;
  auto& staged = shared.staged[threadIdx.x / kWarp];
  T* targets[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    targets[part] = target_of(p, tiling, corner, run + part * kLanes * kWidth + pixel);
  int channel = chunk * kChannelTiles * 8 + lane / kLanes;
  int64_t offset = channel * p.out.stride[1];
#pragma unroll
  for (int n = 0; n < kChannelTiles; ++n) {
    __syncwarp();
#pragma unroll
    for (int m = 0; m < kPixelTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4; ++i) staged[lane % 4 * 2 + i % 2][16 * m + i / 2 * 8 + lane / 4] = sums[m][n][i];
    }
    __syncwarp();
#pragma unroll
    for (int c = 0; c < 8; c += kWarp / kLanes) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const auto values = load_vector<kWidth>(&staged[c + lane / kLanes][part * kLanes * kWidth + pixel]);
        if (targets[part] && (kOutputs % (8 * kChannelTiles) == 0 || channel < kOutputs))
          store_rounded<kWidth>(targets[part] + offset, values.at);
      }
      channel += kWarp / kLanes, offset += kWarp / kLanes * p.out.stride[1];
    }
  }
}

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS) conv_narrow(NarrowArguments p, Tiling tiling) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  uint32_t* patch = reinterpret_cast<uint32_t*>(&shared + 1);
  const bool shifts_first = prepare(shared, p, tiling);
  OwnMoments moments[kChunks] = {};

  for (int64_t tile = blockIdx.x; tile < tiling.count; tile += gridDim.x) {
    int64_t rest = tile;
    const int x = tiling.across.divide(rest) * p.columns, y = tiling.down.divide(rest) * p.rows;
    const Corner corner{rest * p.images, y, x};
    if (kLoadWidth > 1 && tiling.wide_loads) load_patch<kLoadWidth>(patch, p, tiling, corner);
    else load_patch<1>(patch, p, tiling, corner);
    __syncthreads();

    // A tile of several images holds each of them whole.
    const int count = min(p.images, p.out.size[0] - corner.image) * min(p.rows, p.out.size[2] - y) * p.columns;
    for (int run = threadIdx.x / kWarp * kRun; run < count; run += kWarps * kRun) {
      int pixels[kPixelTiles][2];
#pragma unroll
      for (int row = 0; row < 2 * kPixelTiles; ++row) {
        const Position at = tiling.tile[min(run + 8 * row + int(threadIdx.x % kWarp / 4), count - 1)];
        const int down = at.image * tiling.patch.rows.value + at.y * kStrideY;
        // The moments' pivot must be a real result, so a pixel beyond the right edge repeats the row's last pixel.
        const int across = kMoments ? min(at.x, int(p.out.size[3]) - 1 - x) : at.x;
        pixels[row / 2][row % 2] = 4 * (down * tiling.patch.columns.value + across * kStrideX);
      }
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Sums sums = {};
        multiply(sums, shared, patch, pixels, chunk);
        if (shifts_first) shift_first(sums, p, chunk);
        activate(sums, shared, chunk);
        if constexpr (kChannelsLast) store_channels_last(sums, p, tiling, corner, run, chunk);
        else if (tiling.wide_stores) store_planes<4>(sums, shared, p, tiling, corner, run, chunk);
        else store_planes<1>(sums, shared, p, tiling, corner, run, chunk);
        if constexpr (kMoments) add_moments(moments[kChunks > 1 ? chunk : 0], sums, p, tiling, corner, run);
      }
    }
    __syncthreads();
  }
  if constexpr (kMoments) write_partial_moments(moments, p.moments);
}

Tiling tiling_of(const NarrowArguments& p) {
  const int64_t height = p.out.size[2], width = p.out.size[3];
  const int64_t across = ceil_div(width, p.columns), down = ceil_div(height, p.rows);
  const Box patch(p.images, (p.rows - 1) * kStrideY + (kRows - 1) * kDilationY + 1,
                  (p.columns - 1) * kStrideX + (kColumns - 1) * kDilationX + 1);
  // Four lanes read the same pixel of adjacent planes. Padding the plane stride to kSkew modulo 32 words puts those
  // reads into different banks.
  constexpr int kSkew = kPlanes == 2 ? 16 : kPlanes == 3 ? 11 : 8;
  bool wide_loads = p.in.stride[1] == 1 && is_aligned(p.in.data, kLoadWidth * sizeof(T));
  for (int dim : {0, 2, 3}) wide_loads &= p.in.stride[dim] % kLoadWidth == 0;
  const bool wide_stores = p.columns == width ? height * width % 4 == 0 && p.rows * width % 4 == 0
                                              : width % 4 == 0 && p.columns % 4 == 0;
  return {Box(p.images, p.rows, p.columns), patch, Divisor(across), Divisor(down),
          across * down * ceil_div(p.out.size[0], p.images), patch.count + ((kSkew - patch.count) & 31),
          wide_loads, wide_stores};
}

FUSED_DEFINE(convolve, cudaStream_t stream, NarrowArguments p) {
  const Tiling tiling = tiling_of(p);
  const int bytes = sizeof(Shared) + 4 * kPlanes * tiling.plane;
  int resident = 0;
  check(cudaFuncSetAttribute(conv_narrow, cudaFuncAttributeMaxDynamicSharedMemorySize, FUSED_SHARED_BYTES));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, conv_narrow, kThreads, bytes));
  int64_t blocks = std::min<int64_t>(tiling.count, resident * multiprocessor_count());
  if (kMoments) blocks = std::min(blocks, p.moments.parts / kWarps), p.moments.parts = blocks * kWarps;
  conv_narrow<<<blocks, kThreads, bytes, stream>>>(p, tiling);
  if (kMoments) add_partials(stream, p.moments);
}

}  // namespace fused
