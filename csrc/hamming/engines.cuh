// The two engines: the inner loops with which a warp compares 8 * kRows packed queries with 32 packed entries.
//
// Both leave their sums in the layout of an MMA accumulator: a lane's sum[r][c] belongs to query 8 r + lane / 4 and to
// entry slot_of(c, lane % 4). They read rows from shared memory, kRowBytes apart. Both are compute-bound: one by 1-bit
// MMAs on the tensor cores, and the other by integer instructions.
#pragma once

#include "common/ptx.cuh"
#include "format.cuh"

namespace fused {

// The number of 32-bit words of each row in one pipeline stage.
constexpr int kStageWords = 16;
constexpr int kRowBytes = 4 * kStageWords + 16;  // eight rows then fall into different banks
constexpr int kColumns = 8;                      // entries for each lane

__device__ __forceinline__ int slot_of(int c, int quarter) { return c / 2 * 8 + 2 * quarter + c % 2; }

// Uses 1-bit MMAs. With kIsOneHot it counts the matches of one-hot rows, and otherwise the bits in which rows differ.
template <int kRowsOfLane, bool kIsOneHot>
struct ProductEngine {
  static constexpr int kRows = kRowsOfLane;
  static constexpr bool kCountsMatches = kIsOneHot;
  static constexpr int kResidentBlocks = kRows > 4 ? 2 : 3;

  int sum[kRows][kColumns] = {};

  __device__ __forceinline__ static int used_words(Format format, int words) { return format.pitch(words); }

  __device__ __forceinline__ void add(const char* queries, const char* entries, int words, Format) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t a_address = shared_address(queries) + lane % 16 * kRowBytes + lane / 16 * 16;
    const uint32_t b_address = shared_address(entries) + (lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
    for (int k = 0; k < kStageWords; k += kProductWords) {
      if (k > 0 && k >= words) break;
      uint32_t a[4], b[2][4];
      load_matrices<false>(b[0], b_address + 4 * k);
      load_matrices<false>(b[1], b_address + 4 * k + 16 * kRowBytes);
#pragma unroll
      for (int r = 0; r < kRows; r += 2) {
        load_matrices<false>(a, a_address + 4 * k + 8 * r * kRowBytes);
#pragma unroll
        for (int c = 0; c < kColumns; c += 2) {
          const auto count_shared_ones = [&](uint32_t flip_a, uint32_t flip_b) {
            asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
                " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+r"(sum[r][c]), "+r"(sum[r][c + 1]), "+r"(sum[r + 1][c]), "+r"(sum[r + 1][c + 1])
                : "r"(a[0] ^ flip_a), "r"(a[1] ^ flip_a), "r"(a[2] ^ flip_a), "r"(a[3] ^ flip_a),
                  "r"(b[c / 4][c % 4] ^ flip_b), "r"(b[c / 4][c % 4 + 1] ^ flip_b));
          };
          if constexpr (kIsOneHot) count_shared_ones(0, 0);
          else count_shared_ones(~0u, 0), count_shared_ones(0, ~0u);
        }
      }
    }
  }
};

// Counts the differences of rows in the bit-plane format, with one logic instruction for each plane of 32 positions.
template <int kRowsOfLane>
struct BitPlaneEngine {
  static constexpr int kRows = kRowsOfLane;
  static constexpr bool kCountsMatches = false;
  static constexpr int kResidentBlocks = kRows > 4 ? 1 : 2;

  int sum[kRows][kColumns] = {};
  uint32_t differs[kRows][kColumns] = {};
  int planes_seen = 0;

  __device__ __forceinline__ static int used_words(Format format, int words) { return format.planes * words; }

  __device__ __forceinline__ void add(const char* queries, const char* entries, int words, Format format) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int k = 0; k < words; k += 4) {
      uint4 b[kColumns];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        b[c] = *reinterpret_cast<const uint4*>(entries + slot_of(c, lane % 4) * kRowBytes + 4 * k);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint4 a = *reinterpret_cast<const uint4*>(queries + (8 * r + lane / 4) * kRowBytes + 4 * k);
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          note(differs[r][c], a.x, b[c].x);
          note(differs[r][c], a.y, b[c].y);
          note(differs[r][c], a.z, b[c].z);
          note(differs[r][c], a.w, b[c].w);
        }
      }
      if ((planes_seen += 4) == format.planes) end_word();
    }
  }

 private:
  // bits |= a ^ b. Left to itself, the compiler builds a tree of more instructions.
  __device__ __forceinline__ static void note(uint32_t& bits, uint32_t a, uint32_t b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(bits) : "r"(a), "r"(b));
  }

  __device__ __forceinline__ void end_word() {
    planes_seen = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sum[r][c] += __popc(differs[r][c]);
        differs[r][c] = 0;
      }
    }
  }
};

}  // namespace fused
