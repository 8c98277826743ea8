// The portable main loop of gemm.cuh: cp.async into two stages, ldmatrix and mma.sync.
//
// A block of eight warps computes one tile of 128 rows, 16 per warp, so that epilogues see the same register layout
// as with wgmma. Every warp reads all of b's tile, so with one plane the loop is bound by shared-memory bandwidth.
// It fits in the 99 KB of shared memory of sm_86 and sm_89. Where a multiprocessor has room, two blocks run on it
// at once. On an H200 that gains 10 to 25%, about as much as doubling the tile size does.
#pragma once

#include "gemm.cuh"
#include "mma.cuh"
#include "wide_range.cuh"

namespace fused::sm80 {

struct Output {
  const Matrix& matrix;
  char* shared;
  int group;
  bool wide_range;

  // Stores two elements at a time. If the number of columns is odd, the last store also writes to the row's
  // padding.
  __device__ __forceinline__ void store(const Panel& panel, int plane, int top, int left) const {
    uint16_t* data = static_cast<uint16_t*>(matrix.data) + plane * matrix.plane_stride;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = top + i % 2 * 8 + Place::lane() / 4, column = left + i / 2 * 8 + Place::lane() % 4 * 2;
      if (row < matrix.rows && column < matrix.columns) {
        *reinterpret_cast<uint32_t*>(data + row * matrix.stride + column) = panel[i];
      }
    }
  }

  __device__ __forceinline__ void drain() const {}
  __device__ __forceinline__ void* scratch() const { return shared; }
  __device__ __forceinline__ void sync() const { barrier_sync(1 + group, kWarpGroup); }
};

template <typename Gemm, typename Epilogue>
__global__ __launch_bounds__(kBlockThreads, 2) void gemm_kernel(
    const __grid_constant__ GemmJob job, const GemmSchedule schedule,
    const __grid_constant__ typename Epilogue::Params params) {
  if (Epilogue::is_needed(params)) Gemm::run(Epilogue(params), job, schedule[blockIdx.x]);
}

template <typename T, Format kFormat, typename TileType, bool kTransposeA = false, bool kTransposeB = false>
struct Gemm {
  using Tile = TileType;

  static_assert(kFormat != Format::kTf32);
  static constexpr int kPlanes = kFormat == Format::kFloat32 ? 2 : 1;
  static constexpr int kBoxesA = 2, kBoxesB = Tile::kWidth / kBox, kHeight = kBoxesA * kBox;
  static constexpr int kPlaneBytes = (kBoxesA + kBoxesB) * kBoxBytes, kStageBytes = kPlanes * kPlaneBytes;
  static constexpr int kSharedBytes = 2 * kStageBytes;
  static_assert(Tile::kSlabs == 1 && kSharedBytes <= 99 * 1024);

  template <typename Epilogue>
  static void launch(cudaStream_t stream, const GemmJob& job, const typename Epilogue::Params& params) {
    const auto kernel = gemm_kernel<Gemm, Epilogue>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    const auto schedule = GemmSchedule::of<kTransposeA, kTransposeB>(job, kHeight, Tile::kWidth);
    kernel<<<schedule.size(), kBlockThreads, kSharedBytes, stream>>>(job, schedule, params);
  }

  template <typename Epilogue>
  __device__ __forceinline__ static void run(Epilogue epilogue, const GemmJob& job, GemmSchedule::Work work) {
    extern __shared__ __align__(128) char stage_memory[];
    const uint32_t stages = shared_address(stage_memory);
    const int group = threadIdx.x / kWarpGroup;
    const Place place{work.row * kHeight + group * kBox, work.column * Tile::kWidth, work.part};
    load_stage(stages, job, work, 0);
    epilogue.prepare(place);
    const bool wide_range = kPlanes == 2 && is_set(job.wide_range);
    Tile tile{};
    for (int step = 0; step < work.steps; ++step) {
      copy_wait<0>();
      __syncthreads();
      if (step + 1 < work.steps) load_stage(stages + (step + 1) % 2 * kStageBytes, job, work, step + 1);
      const uint32_t stage = stages + step % 2 * kStageBytes;
      const uint32_t a = stage + group * kBoxBytes, b = stage + kBoxesA * kBoxBytes;
      if (wide_range) {
        add_wide_box<kTransposeA, kTransposeB>(tile.slab[0], {a, kPlaneBytes}, {b, kPlaneBytes});
      } else {
        multiply(tile, a, b);
      }
    }
    __syncthreads();  // the epilogue reuses the stages as scratch memory
    Output output{job.out, stage_memory + group * kStageBytes, group, wide_range};
    epilogue.finish(tile, place, output);
  }

 private:
  template <bool kTransposed>
  __device__ __forceinline__ static void load_box(uint32_t box, const Matrix& matrix, int plane, int outer, int inner) {
    copy_box(box, matrix, plane, kTransposed ? inner : outer, kTransposed ? outer : inner);
  }

  __device__ __forceinline__ static void load_stage(uint32_t stage, const GemmJob& job, GemmSchedule::Work work,
                                                    int step) {
    const int inner = (work.first_step + step) * kBox;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const uint32_t boxes = stage + plane * kPlaneBytes;
#pragma unroll
      for (int i = 0; i < kBoxesA; ++i) {
        load_box<kTransposeA>(boxes + i * kBoxBytes, job.a, plane, work.row * kHeight + i * kBox, inner);
      }
#pragma unroll
      for (int i = 0; i < kBoxesB; ++i) {
        load_box<kTransposeB>(boxes + (kBoxesA + i) * kBoxBytes, job.b, plane, work.column * Tile::kWidth + i * kBox,
                              inner);
      }
    }
    copy_commit();
  }

  __device__ __forceinline__ static void multiply(Tile& tile, uint32_t a_box, uint32_t b_boxes) {
    Panel a[kPlanes];
#pragma unroll
    for (int i = 0; i < kPlanes * kBox / 16; ++i) {
      uint32_t square[4];
      load_square<kTransposeA, true>(square, a_box + i % kPlanes * kPlaneBytes, Place::warp(), i / kPlanes);
#pragma unroll
      for (int word = 0; word < 4; ++word) a[i % kPlanes][i / kPlanes * 4 + word] = square[word];
    }
#pragma unroll
    for (int n = 0; n < kBoxesB; ++n) {
      const uint32_t b = b_boxes + n * kBoxBytes;
      float* sums = tile.slab[0] + 32 * n;
      if constexpr (kPlanes == 1) add_box<T, kTransposeB>(sums, a[0], b);
      else multiply_planes<kTransposeB>(a[0], a[1], b, kPlaneBytes, [&](int i, float term) { sums[i] += term; });
    }
  }
};

}  // namespace fused::sm80
