// Computes the mean and the biased variance of each channel, in one memory-bound pass.
#include "conv/norm_walk.cuh"

namespace fused {

__global__ void __launch_bounds__(kThreads, FUSED_BLOCKS)
    conv_statistics(const T* in, Images images, Partition partition, ChannelSums sums) {
  const Walk walk(partition, images.channels);
  Moments moments[kOwn];
  int count = 0;
  const auto load = [&](int64_t number) { return elements_at(in + images.offset(number, walk.channel)); };
  walk.for_each<8, true>(images.count, load, [&](int64_t, const Elements& x) {
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
      if (k < kOwn && count == 0) moments[k % kOwn].pivot = x[k];
      moments[k % kOwn].add(x[k]);
    }
    count += kVector / kOwn;
  });
  walk.write_partial_sums(sums, [&](int c) { return moments[c].around_zero(count); });
}

FUSED_DEFINE(statistics, cudaStream_t stream, Tensor4 in, Partition partition, ChannelSums sums) {
  conv_statistics<<<blocks_for(in, partition), kThreads, 0, stream>>>(in.data, Images(in), partition, sums);
  add_partials(stream, sums);
}

}  // namespace fused
