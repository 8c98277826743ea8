// Reads 32 positions of a row as keys: unsigned integers that are equal if and only if the values compare equal.
//
// Macro: T (the elements' type).
#pragma once

#include "common/layout.cuh"
#include "format.cuh"

namespace fused {

using T = FUSED_T;
using Key = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, Key>>;

constexpr int kBits = 8 * sizeof(T);
constexpr int kWide = 16 / sizeof(T);
constexpr bool kIsNarrow = sizeof(T) < 4;
constexpr bool kIsFloat = !std::is_integral_v<T>;
constexpr Key kOnes = Bits(~Bits(0));
constexpr Key kMagnitude = kOnes >> 1;
constexpr int kMantissa = kBits == 64 ? 52 : kBits == 32 ? 23 : std::is_same_v<T, float16> ? 10 : 7;
constexpr Key kInfinity = kMagnitude >> kMantissa << kMantissa;

// A Key may hold several narrow values, such as two of 16 bits, which are then converted together. These masks have the
// lowest and the highest bit of each.
constexpr Key kLowest = ~Key(0) / kOnes, kHighest = kLowest << (kBits - 1);

// For floats, map -0 to +0, so that they compare equal. Give a NaN sign bit 0 in one operand and 1 in the other
// (`side`), so that no NaN equals a NaN of the other operand. For integers wider than a byte, move the sign to the
// lowest bit (zigzag encoding), so that small negative numbers leave the high bits zero.
__device__ __forceinline__ Key keys_of(Key bits, int side) {
  if constexpr (kIsFloat) {
    const Key magnitude = bits & ~kHighest;  // these sums carry into the highest bit
    const Key nonzero = magnitude + kMagnitude * kLowest, nan = magnitude + (kMagnitude - kInfinity) * kLowest;
    return magnitude | (((nan & (0 - Key(side))) | (~nan & nonzero & bits)) & kHighest);
  } else if constexpr (sizeof(T) > 1) {
    return (bits << 1 & ~kLowest) ^ (bits >> (kBits - 1) & kLowest) * kOnes;
  } else {
    return bits;
  }
}

// How an operand is divided among the threads of a grid: each takes one word (32 positions) of one row.
struct Walk {
  Codes<Bits> codes;
  Divisor words, rows;
  int64_t count;
  bool wide;

  explicit Walk(const Codes<Bits>& codes)
      : codes(codes), words(ceil_div(codes.length, 32)), rows(codes.rows),
        count(codes.batches * codes.rows * words.value),
        wide(codes.step == 1 && is_aligned(codes.data, 16) && codes.length % kWide == 0 &&
             codes.batch_stride % kWide == 0 && codes.row_stride % kWide == 0) {}
};

// The 32 positions of one word. They are spread over the row in vectors of 16 bytes, so that neighbouring threads read
// neighbouring vectors. The order of the positions does not affect a distance, as long as both operands use the same.
struct Positions {
  uint32_t held[kBits];

  static constexpr int kKeys = kBits * sizeof(uint32_t) / sizeof(Key);

  // The i-th Key. It holds position `i` if a value fills a Key, and otherwise several positions.
  __device__ __forceinline__ Key get(int i) const {
    return kBits == 64 ? Key(uint64_t(held[2 * i + 1]) << 32 | held[2 * i]) : held[i];
  }

  __device__ __forceinline__ void set(int i, Key key) {
    if constexpr (kBits == 64) {
      held[2 * i] = uint32_t(key), held[2 * i + 1] = uint32_t(uint64_t(key) >> 32);
    } else {
      held[i] = key;
    }
  }

  // `row` is an index into the rows of all batches. Positions beyond the row's end are filled with `origin`.
  __device__ __forceinline__ void load(const Walk& walk, int64_t row, int word, Key origin) {
    const int64_t within = walk.rows.divide(row);
    const Bits* source = walk.codes.row(row, within);
    const int length = walk.codes.length, words = walk.words.value;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) set(i, walk.wide ? origin * kLowest : 0);
    if (walk.wide) {
#pragma unroll
      for (int v = 0; v < 32 / kWide; ++v) {
        if (const int at = (word + v * words) * kWide; at < length) {
          const uint4 x = __ldg(reinterpret_cast<const uint4*>(source + at));
          held[4 * v] = x.x, held[4 * v + 1] = x.y, held[4 * v + 2] = x.z, held[4 * v + 3] = x.w;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int at = (word + i / kWide * words) * kWide + i % kWide;
        const Key bits = at < length ? Key(__ldg(source + at * walk.codes.step)) : origin;
        set(i * kKeys / 32, get(i * kKeys / 32) | bits << (i * kBits % (8 * sizeof(Key))));
      }
    }
  }

  __device__ __forceinline__ bool all_finite() const {
    Key carries = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) carries |= (get(i) & ~kHighest) + (kMagnitude + 1 - kInfinity) * kLowest;
    return !(carries & kHighest);
  }

  // Converts the values to deltas. Those of 8 or 16 bits are also transposed into bit planes, in which 32 positions are
  // compared in fewer instructions.
  __device__ __forceinline__ void to_deltas(Key origin, int side) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) set(i, keys_of(get(i), side) ^ keys_of(origin * kLowest, side));
    if constexpr (kIsNarrow) to_planes();
  }

  // A mask of the positions whose delta differs from `delta`.
  __device__ __forceinline__ uint32_t other_than(Key delta) {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      mask |= kIsNarrow ? plane(i) ^ (0 - uint32_t(delta >> i & 1)) : uint32_t(get(i) != delta) << i;
    }
    return mask;
  }

  // The delta at the lowest position that is set in `mask`.
  __device__ __forceinline__ Key first_in(uint32_t mask) {
    const uint32_t lowest = mask & (0 - mask);
    Key delta = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      delta |= kIsNarrow ? Key((plane(i) & lowest) != 0) << i : lowest >> i & 1 ? get(i) : 0;
    }
    return delta;
  }

  // The bitwise or of all deltas: the bits in which some position differs from the origin.
  __device__ __forceinline__ Key varying() {
    Key bits = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) bits |= kIsNarrow ? Key(plane(i) != 0) << i : get(i);
    return bits;
  }

  // After `to_planes`, the word that holds bit number `bit` of all 32 positions.
  __device__ __forceinline__ uint32_t& plane(int bit) { return held[kBits == 64 ? bit % 32 * 2 + bit / 32 : bit]; }

  // Transposes the bits into planes. Round i swaps bit i of the register's index with bit i of the index within it.
  __device__ __forceinline__ void to_planes() {
#pragma unroll
    for (int round = 0; round < (kBits == 8 ? 3 : kBits == 16 ? 4 : 5); ++round) {
      const int gap = 1 << round;
      const uint32_t lower = 0xffffffffu / ((1u << gap) + 1);
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit) {
        if (bit & gap) continue;
        const uint32_t first = plane(bit), second = plane(bit | gap);
        plane(bit) = (first & lower) | (second << gap & ~lower);
        plane(bit | gap) = (first >> gap & lower) | (second & ~lower);
      }
    }
  }
};

}  // namespace fused
