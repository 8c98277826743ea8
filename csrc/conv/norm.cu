// A batch norm in training with its activation. The batch statistics have already been computed.
//
// Forward is one pass. Backward takes one pass for its two sums (`GradientSums`), and one for the input's gradient. All
// are memory-bound. Macros: those of norm_walk.cuh.
#include "conv/norm.cuh"

namespace fused {

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_norm(T* out, const T* in, Images images, Partition partition, Affine norm) {
  const Walk walk(partition, images.channels);
  const Lines lines(norm, walk.channel);
  const auto load = [&](int64_t number) { return elements_at(in + images.offset(number, walk.channel)); };
  walk.for_each<4, false>(images.count, load, [&](int64_t number, const Elements& x) {
    float values[kVector];
#pragma unroll
    for (int k = 0; k < kVector; ++k) values[k] = prologue(x[k], lines[k]);
    store_rounded<kVector>(out + images.offset(number, walk.channel), values);
  });
}

FUSED_DEFINE(normalise, cudaStream_t stream, Tensor4 out, Tensor4 in, Partition partition, Affine norm) {
  conv_norm<<<blocks_for(in, partition), kThreads, 0, stream>>>(out.data, in.data, Images(in), partition, norm);
}

struct WithUpstream {
  Elements x, upstream;
};

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_norm_sums(const T* upstream, const T* in, Images images, Partition partition, Affine norm, ChannelSums sums) {
  const Walk walk(partition, images.channels);
  const Lines lines(norm, walk.channel);
  GradientSums own[kOwn];
  const auto load = [&](int64_t number) {
    const int64_t at = images.offset(number, walk.channel);
    return WithUpstream{elements_at(in + at), elements_at(upstream + at)};
  };
  walk.for_each<4, true>(images.count, load, [&](int64_t, const WithUpstream& given) {
#pragma unroll
    for (int k = 0; k < kVector; ++k)
      own[k % kOwn].add(prologue_gradient(given.x[k], lines[k], given.upstream[k]), given.x[k] + lines[k].before);
  });
  walk.write_partial_sums(sums, [&](int c) { return own[c].widened(); });
}

// If a max pooling follows the norm, `in` holds only the input that each window picked, like the pooled images in
// shape.
FUSED_DEFINE(gradient_sums, cudaStream_t stream, const T* upstream, Tensor4 in, Partition partition, Affine norm,
             ChannelSums sums) {
  conv_norm_sums<<<blocks_for(in, partition), kThreads, 0, stream>>>(upstream, in.data, Images(in), partition,
                                                                     norm, sums);
  add_partials(stream, sums);
}

// `out` may alias `upstream` or `in`.
__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_norm_gradient(T* out, const T* upstream, Tensor4 in, Images images, Partition partition, Affine norm,
                       const float* totals) {
  const Walk walk(partition, images.channels);
  const InputGradient gradient(norm, totals, in, walk.channel);
  const auto load = [&](int64_t number) {
    const int64_t at = images.offset(number, walk.channel);
    return WithUpstream{elements_at(in.data + at), elements_at(upstream + at)};
  };
  walk.for_each<kOwn == 8 ? 2 : 4, false>(images.count, load, [&](int64_t number, const WithUpstream& given) {
    float values[kVector];
#pragma unroll
    for (int k = 0; k < kVector; ++k) values[k] = gradient(k, given.x[k], given.upstream[k]);
    store_rounded<kVector>(out + images.offset(number, walk.channel), values);
  });
}

FUSED_DEFINE(input_gradient, cudaStream_t stream, T* out, Tensor4 upstream, Tensor4 in, Partition partition,
             Affine norm, const float* totals) {
  conv_norm_gradient<<<blocks_for(in, partition), kThreads, 0, stream>>>(out, upstream.data, in, Images(in), partition,
                                                                         norm, totals);
}

}  // namespace fused
