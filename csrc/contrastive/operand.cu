// Copies an operand of any stride into aligned rows, padded with zeros to a multiple of eight.
//
// float32 is split into two planes of float16, which hold 22 bits. A first launch finds the largest
// magnitude, so that a power of two can bring it to the top of float16's range. A thread moves
// eight elements. Bound by memory.
#include "contrastive/operand.cuh"

namespace fused::contrastive {

constexpr int kThreads = 512;
constexpr int kMostBlocks = kThreads;  // so that a block reads their maxima in one step

// Calls visit(row, column, values) across the grid. Neighbouring threads follow the smaller stride.
template <typename Visit>
__device__ __forceinline__ void for_each_chunk(const Strided& source, int64_t d, const Matrix& shape, Visit visit) {
  const bool by_rows = source.column_stride <= max(source.row_stride, int64_t(1));
  const uint32_t chunks = shape.columns / 8, rows = shape.rows, fast = by_rows ? chunks : rows;
  const uint32_t own = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  uint32_t outer = own / fast, inner = own % fast;
  while (outer < (by_rows ? rows : chunks)) {
    const int64_t row = by_rows ? outer : inner, column = 8 * int64_t(by_rows ? inner : outer);
    visit(row, column, source.chunk(row, column, d));
    outer += step / fast, inner += step % fast;
    if (inner >= fast) inner -= fast, ++outer;
  }
}

__global__ __launch_bounds__(kThreads, 4) void find_largest_kernel(Strided source, int64_t d, Matrix out,
                                                                   float* maxima) {
  float largest = 0;
  for_each_chunk(source, d, out, [&](int64_t, int64_t, const Vector<float, 8>& values) {
#pragma unroll
    for (const float value : values.at) largest = larger_if_finite(largest, value);
  });
  largest = block_max(largest);
  if (threadIdx.x == 0) maxima[blockIdx.x] = largest;
}

__global__ __launch_bounds__(kThreads) void pack_kernel(Strided source, int64_t d, Matrix out, const float* maxima,
                                                        float* unit) {
  float factor = 1;
  if constexpr (kSplit) {
    const float own_unit = unit_for(block_max(threadIdx.x < gridDim.x ? maxima[threadIdx.x] : 0));
    if (blockIdx.x == 0 && threadIdx.x == 0) *unit = own_unit;
    factor = 1 / own_unit;
  }
  for_each_chunk(source, d, out, [&](int64_t row, int64_t column, const Vector<float, 8>& values) {
    store_chunk(out, row, column, values, factor);
  });
}

// For float32, `unit` has room for kMostBlocks more numbers after it.
cudaError_t pack(cudaStream_t stream, Strided source, int64_t d, Matrix out, float* unit) {
  const int blocks = std::min<int64_t>(kMostBlocks, ceil_div(out.rows * out.columns / 8, kThreads));
  float* maxima = kSplit ? unit + 1 : nullptr;
  if (kSplit) find_largest_kernel<<<blocks, kThreads, 0, stream>>>(source, d, out, maxima);
  pack_kernel<<<blocks, kThreads, 0, stream>>>(source, d, out, maxima, unit);
  return cudaSuccess;
}

}  // namespace fused::contrastive

FUSED_ENTRY(pack, fused::contrastive::pack)
