// A batch norm in training with its activation and a max pooling. The batch statistics have already been computed.
//
// Forward saves the input that each window picked, so that backward's sums (norm.cu) read only tensors of the pooled
// size. Macros: those of norm_walk.cuh, where ROWS, COLUMNS and the strides describe the pooling window.
#include "conv/norm.cuh"

namespace fused {

static_assert(kOwn == kVector);

using Places = Vector<uint8_t, kVector>;

// What forward saves for each window. Both tensors have the shape and layout of the pooled images.
struct Picks {
  T* inputs;
  uint8_t* places;  // the index of the picked pixel in its window, in row-major order
};

struct Pooling {
  Padding padding;
  Picks picks;
};

__device__ __forceinline__ int64_t plane_of(const Tensor4& images, int64_t image, int channel) {
  return image * images.stride[0] + channel * images.stride[1];
}

__device__ __forceinline__ int64_t step_to(const Tensor4& images, int y, int x) {
  return y * images.stride[2] + x * images.stride[3];
}

// As in torch, the pooling compares values that are rounded to T, and picks the first of equal maxima or the last NaN.
__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_norm_pooled(Tensor4 out, Tensor4 in, Pixels pixels, Partition partition, Affine norm, Pooling pooling) {
  const Walk walk(partition, in.size[1]);
  const Lines lines(norm, walk.channel);
  walk.for_each<1, false>(
      pixels.count, [&](int64_t number) { return pixels[number]; },
      [&](int64_t, Pixels::Position at) {
        const int top = at.y * kStrideY - int(pooling.padding.y), left = at.x * kStrideX - int(pooling.padding.x);
        const auto is_inside = [&](int tap) {
          return within(top + tap / kColumns, in.size[2]) && within(left + tap % kColumns, in.size[3]);
        };
        const T* corner = in.data + plane_of(in, at.image, walk.channel) + step_to(in, top, left);
        Elements window[kTaps];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (is_inside(tap)) window[tap].load(corner + step_to(in, tap / kColumns, tap % kColumns));
        }
        const int first = max(-top, 0) * kColumns + max(-left, 0);
        float best[kVector], picked[kVector];
        int place[kVector];
#pragma unroll
        for (int k = 0; k < kVector; ++k) best[k] = -INFINITY;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          if (!is_inside(tap)) continue;
#pragma unroll
          for (int k = 0; k < kVector; ++k) {
            const float x = window[tap][k], value = float(T(prologue(x, lines[k])));
            const bool wins = (tap == first) | (value > best[k]) | (value != value);
            best[k] = wins ? value : best[k], picked[k] = wins ? x : picked[k], place[k] = wins ? tap : place[k];
          }
        }
        const int64_t offset = plane_of(out, at.image, walk.channel) + step_to(out, at.y, at.x);
        Places places;
#pragma unroll
        for (int k = 0; k < kVector; ++k) places.at[k] = place[k];
        store_rounded<kVector>(out.data + offset, best);
        store_rounded<kVector>(pooling.picks.inputs + offset, picked);
        store_vector(pooling.picks.places + offset, places);
      });
}

FUSED_DEFINE(normalise, cudaStream_t stream, Tensor4 out, Tensor4 in, Partition partition, Affine norm,
             Pooling pooling) {
  conv_norm_pooled<<<blocks_for(in, partition), kThreads, 0, stream>>>(out, in, Pixels(out), partition, norm, pooling);
}

// In backward, a thread takes a "cell" of kStrideY x kStrideX input pixels. At most kDown x kAcross windows overlap a
// cell, and the position of each of its pixels in each of those windows is a compile-time constant.
constexpr int kDown = ceil_div(kRows, kStrideY), kAcross = ceil_div(kColumns, kStrideX);

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_norm_pooled_gradient(T* out, Tensor4 upstream, Tensor4 in, Pixels cells, Partition partition, Affine norm,
                              const float* totals, Pooling pooling) {
  const Walk walk(partition, in.size[1]);
  const InputGradient gradient(norm, totals, in, walk.channel);
  walk.for_each<1, false>(
      cells.count, [&](int64_t number) { return cells[number]; },
      [&](int64_t, Pixels::Position cell) {
        const int top = cell.y * kStrideY - int(pooling.padding.y), left = cell.x * kStrideX - int(pooling.padding.x);
        const auto is_inside = [&](int i) {
          return within(top + i / kStrideX, in.size[2]) && within(left + i % kStrideX, in.size[3]);
        };
        const int64_t corner = plane_of(in, cell.image, walk.channel) + step_to(in, top, left);
        Elements inputs[kStrideY * kStrideX], pooled[kDown * kAcross] = {};
        Places places[kDown * kAcross] = {};
#pragma unroll
        for (int i = 0; i < kStrideY * kStrideX; ++i) {
          if (is_inside(i)) inputs[i].load(in.data + corner + step_to(in, i / kStrideX, i % kStrideX));
        }
#pragma unroll
        for (int w = 0; w < kDown * kAcross; ++w) {
          const int y = cell.y - w / kAcross, x = cell.x - w % kAcross;
          if (!within(y, upstream.size[2]) || !within(x, upstream.size[3])) continue;
          const int64_t offset = plane_of(upstream, cell.image, walk.channel) + step_to(upstream, y, x);
          pooled[w].load(upstream.data + offset), places[w] = load_vector<kVector>(pooling.picks.places + offset);
        }
#pragma unroll
        for (int i = 0; i < kStrideY * kStrideX; ++i) {
          float values[kVector] = {};
#pragma unroll
          for (int j = 0; j < kDown * kAcross * kVector; ++j) {
            const int w = j / kVector, k = j % kVector, row = i / kStrideX + w / kAcross * kStrideY,
                      column = i % kStrideX + w % kAcross * kStrideX;
            if (row < kRows && column < kColumns && places[w].at[k] == row * kColumns + column)
              values[k] += pooled[w][k];
          }
#pragma unroll
          for (int k = 0; k < kVector; ++k) values[k] = gradient(k, inputs[i][k], values[k]);
          if (is_inside(i)) store_rounded<kVector>(out + corner + step_to(in, i / kStrideX, i % kStrideX), values);
        }
      });
}

// `out` may alias `in`.
FUSED_DEFINE(input_gradient, cudaStream_t stream, T* out, Tensor4 upstream, Tensor4 in, Partition partition,
             Affine norm, const float* totals, Pooling pooling) {
  Tensor4 cells = in;
  cells.size[2] = ceil_div(in.size[2] + pooling.padding.y, kStrideY),
  cells.size[3] = ceil_div(in.size[3] + pooling.padding.x, kStrideX);
  conv_norm_pooled_gradient<<<blocks_for(in, partition), kThreads, 0, stream>>>(out, upstream, in, Pixels(cells),
                                                                                partition, norm, totals, pooling);
}

}  // namespace fused
