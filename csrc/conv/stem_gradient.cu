// The filter gradient of a "stem", a layer with up to four input channels, for 16-bit types on tensor cores.
//
// It is a GEMM of the transposed upstream gradient with the input windows, whose K dimension runs over all pixels. A
// block takes up to 64 output channels, and loops over tiles of pixels. It stages the "patch", the part of the input
// that a tile reads, in "entries" of 16 bytes. An entry holds four channels for a pair of horizontally adjacent taps,
// and is one row of an 8x8 ldmatrix operand. A "team" of WARPS_ACROSS warps divides the pairs of taps among its warps.
// If there are few pairs, a block has several teams, which divide the pixels. Each team writes its own partial sums,
// which are added afterwards in a fixed order. With a 7x7 filter, the kernel is bound by the tensor cores.
//
// Macros: those of geometry.cuh, INPUTS (channels), OUTPUT_TILES (a block's tiles of 16 output channels), WARPS_ACROSS,
// BLOCKS (blocks per SM). The upstream gradient is dense and channels-last; the input may have any strides.
#include "conv/packed.cuh"

namespace fused {

constexpr int kInputs = FUSED_INPUTS, kOutputTiles = FUSED_OUTPUT_TILES, kWarpsAcross = FUSED_WARPS_ACROSS;
constexpr int kThreads = 128, kTeams = kThreads / kWarp / kWarpsAcross;
constexpr int kTilePixels = 256, kPatchEntries = 2048;  // upper limits for a tile and its patch
constexpr int kPairsInRow = ceil_div(kColumns, 2), kPairs = kRows * kPairsInRow,
              kOwnPairs = ceil_div(kPairs, kWarpsAcross);
constexpr int kEntryStep = kStrideX % 2 ? 1 : 2;  // the columns from one entry to the next
constexpr int kPixelBytes = 128;                  // per pixel of the upstream gradient in shared memory
static_assert(sizeof(T) == 2 && kInputs <= 4 && kOutputTiles <= 4 && kDilationY * kDilationX == 1 &&
              !kReflectsOrReplicates);

struct StemGradientArguments {
  Tensor4 upstream, in;
  float* partials;  // [slices, teams, outputs, pairs, 2 taps, 4 channels]
  Padding padding;
  int64_t rows, columns;  // the size of a tile
  int64_t slices;
};

struct Tiling {
  Divisor across, down;
  int64_t count;
  int patch_rows, patch_columns;  // in entries
};

// The shared-memory address of a 16-byte chunk of a pixel's channels. The XOR swizzle puts the same chunk of eight
// consecutive pixels into different banks.
__device__ __forceinline__ uint32_t staged(uint32_t tile, int pixel, int chunk) {
  return tile + pixel * kPixelBytes + (chunk ^ pixel % 8) * 16;
}

__device__ __forceinline__ void load_patch(uint4* patch, const StemGradientArguments& p, const Tiling& tiling,
                                           int64_t image, int top, int left) {
  constexpr int kBatch = 4;
  const int count = tiling.patch_rows * tiling.patch_columns;
  const float inverse = 1.f / tiling.patch_columns;
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    Packed<1> loaded[kBatch][2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int entry = first + i / 2 * kThreads, row = (entry + .5f) * inverse;
      const int y = top + row, x = left + (entry - row * tiling.patch_columns) * kEntryStep + i % 2;
      if (entry >= count || !within(y, p.in.size[2]) || !within(x, p.in.size[3])) continue;
      const T* source = p.in.data + image * p.in.stride[0] + y * p.in.stride[2] + x * p.in.stride[3];
#pragma unroll
      for (int c = 0; c < kInputs; ++c) loaded[i / 2][i % 2][c].load(source + c * p.in.stride[1]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto word = [&](int tap, int c) { return loaded[i][tap][c].word[0] | loaded[i][tap][c + 1].word[0] << 16; };
      if (first + i * kThreads < count) patch[first + i * kThreads] = {word(0, 0), word(0, 2), word(1, 0), word(1, 2)};
    }
  }
}

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS) conv_stem_gradient(StemGradientArguments p, Tiling tiling) {
  extern __shared__ uint4 memory[];  // the tile, an entry of zeros, and the patch
  uint4* zeros = memory + kTilePixels * kPixelBytes / 16;
  const uint32_t tile = shared_address(memory);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, team = warp / kWarpsAcross,
            first_pair = warp % kWarpsAcross * kOwnPairs;
  const int outputs = p.upstream.size[1], first_output = blockIdx.y * 16 * kOutputTiles;
  if (threadIdx.x == 0) *zeros = {};

  // One ldmatrix loads two pairs of taps: the lower 16 lanes address one pair, and the upper 16 the other.
  int pair_offsets[ceil_div(kOwnPairs, 2)];
#pragma unroll
  for (int i = 0; i < ceil_div(kOwnPairs, 2); ++i) {
    const int pair = min(first_pair + 2 * i + lane / 16, kPairs - 1);
    pair_offsets[i] = 16 * (1 + pair / kPairsInRow * tiling.patch_columns + pair % kPairsInRow * 2 / kEntryStep);
  }

  float sums[kOutputTiles][kOwnPairs][4] = {};
  for (int64_t number = blockIdx.x; number < tiling.count; number += gridDim.x) {
    int64_t image = number;
    const int left = tiling.across.divide(image) * p.columns, top = tiling.down.divide(image) * p.rows;
    const int columns = min(p.columns, p.upstream.size[3] - left),
              pixels = min(p.rows, p.upstream.size[2] - top) * columns;
    const float inverse = 1.f / columns;
    const auto row_of = [&](int pixel) { return int((pixel + .5f) * inverse); };
    const T* corner =
        p.upstream.data + ((image * p.upstream.size[2] + top) * p.upstream.size[3] + left) * outputs + first_output;
    __syncthreads();
    for (int i = threadIdx.x; i < ceil_div(pixels, 16) * 16 * 2 * kOutputTiles; i += kThreads) {
      const int pixel = i / (2 * kOutputTiles), chunk = i % (2 * kOutputTiles);
      const bool exists = pixel < pixels && first_output + 8 * chunk < outputs;
      const T* source = corner + (pixel + row_of(pixel) * (p.upstream.size[3] - columns)) * outputs + 8 * chunk;
      copy_async(staged(tile, pixel, chunk), exists ? source : corner, exists ? 16 : 0);
    }
    copy_commit();
    load_patch(zeros + 1, p, tiling, image, top * kStrideY - p.padding.y, left * kStrideX - p.padding.x);
    copy_wait<0>();
    __syncthreads();

#pragma unroll 1
    for (int first = 16 * team; first < pixels; first += 16 * kTeams) {
      uint32_t a[kOutputTiles][4];
#pragma unroll
      for (int m = 0; m < kOutputTiles; ++m)
        load_matrices<true>(a[m], staged(tile, first + lane / 16 * 8 + lane % 8, 2 * m + lane / 8 % 2));
      // A pixel beyond the tile reads the entry of zeros, since its zero gradient times an infinite input is NaN.
      const int pixel = first + lane % 16, row = row_of(pixel), exists = pixel < pixels;
      const uint32_t own =
          shared_address(zeros) +
          exists * 16 * (row * kStrideY * tiling.patch_columns + (pixel - row * columns) * (kStrideX / kEntryStep));
#pragma unroll
      for (int n = 0; n < kOwnPairs; n += 2) {
        uint32_t b[4];
        load_matrices<true>(b, own + exists * pair_offsets[n / 2]);
#pragma unroll
        for (int m = 0; m < kOutputTiles; ++m) {
          mma_16x8<T>(sums[m][n], a[m], b);
          if (n + 1 < kOwnPairs) mma_16x8<T>(sums[m][(n + 1) % kOwnPairs], a[m], b + 2);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kOutputTiles * kOwnPairs; ++i) {
    const int half = i % 2, m = i / 2 / kOwnPairs, n = i / 2 % kOwnPairs,
              output = first_output + 16 * m + 8 * half + lane / 4;
    if (output >= outputs || first_pair + n >= kPairs) continue;
    float* target = p.partials +
                    ((int64_t(blockIdx.x * kTeams + team) * outputs + output) * kPairs + first_pair + n) * 8 +
                    lane % 4 * 2;
    store_vector(target, Vector<float, 2>{sums[m][n][2 * half], sums[m][n][2 * half + 1]});
  }
}

FUSED_DEFINE(stem_gradient, cudaStream_t stream, StemGradientArguments p) {
  const int64_t across = ceil_div(p.upstream.size[3], p.columns), down = ceil_div(p.upstream.size[2], p.rows);
  const Tiling tiling{Divisor(across), Divisor(down), p.upstream.size[0] * across * down,
                      int((p.rows - 1) * kStrideY + kRows),
                      int(((p.columns - 1) * kStrideX + 2 * (kPairsInRow - 1)) / kEntryStep + 1)};
  const auto bytes = [](int entries) { return kTilePixels * kPixelBytes + 16 * (1 + entries); };
  if (p.rows * p.columns > kTilePixels || tiling.patch_rows * tiling.patch_columns > kPatchEntries)
    throw cudaErrorInvalidValue;
  check(cudaFuncSetAttribute(conv_stem_gradient, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes(kPatchEntries)));
  const dim3 grid(p.slices, ceil_div(p.upstream.size[1], 16 * kOutputTiles));
  conv_stem_gradient<<<grid, kThreads, bytes(tiling.patch_rows * tiling.patch_columns), stream>>>(p, tiling);
}

}  // namespace fused
