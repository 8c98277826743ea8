// The packed form of a row, which is chosen on the device from the values of the smaller operand.
//
// A row is cut into words of 32 positions. Each word is stored as several planes, which are 32-bit integers with one
// bit per position. A symbol is a distinct value of the elements. There are three formats:
//   One-hot: a plane for each symbol, so that popc(a & b) over the row counts the matches.
//   Bit planes: a plane for each bit of the values, so that a position differs if any plane does.
//   Words: the program has packed the bits itself. They are used as they are, and popc(a ^ b) counts the differences.
// Both operands are padded with the same symbol, so padding never differs.
#pragma once

#include "common/entry.cuh"
#include "common/numeric.cuh"

namespace fused {

// The one-hot format is used for up to this many symbols. It then takes no more room than the bit planes of bytes.
constexpr int kMaxSymbols = 8;
constexpr int kProductWords = 8;      // the K dimension of one 1-bit MMA, in 32-bit words
constexpr int kMaxDistance = 0xffff;  // a limit for searches, on the padded length of a row too

struct Format {
  int planes;
  int one_hot;

  // The stride between packed rows, in 32-bit words. One-hot rows are padded with zeros up to it.
  __device__ __forceinline__ int pitch(int words) const {
    return (planes * words + kProductWords - 1) & -kProductWords;
  }
};

// What survey.cu has learnt about the values. It starts as zeros. A value's delta is its key (keys.cuh) xor
// the key of `origin`, so a bit that never varies is zero in every delta.
struct Alphabet {
  unsigned long long deltas[kMaxSymbols];  // the symbol of each one-hot plane
  unsigned long long origin;               // the bits of a reference value, which also pads the rows
  Format format;
  int nibbles;     // a mask of the groups of four bits that have bit planes
  int spare;       // a bit in those groups that is zero in every delta; -1 only if all groups have planes
  int surveyed;    // the number of the survey's blocks that have finished
  int non_finite;  // either operand holds a NaN or an infinity
};

// Bools need no survey, and have no Alphabet.
__device__ __forceinline__ Format format_of(const Alphabet* alphabet) {
  return alphabet ? alphabet->format : Format{2, true};
}

// Packed queries [batches, rows] and entries [batches, columns]. Each operand takes fewer than 2^31 words.
struct Pairs {
  const Alphabet* alphabet;
  const uint32_t *queries, *entries;
  int64_t batches, rows, columns, words;
  int64_t first_column;  // the index of the first of these entries in the whole operand

  __device__ __forceinline__ int padded_length() const { return 32 * int(words); }
};

// An operand before packing, with the user's strides, in elements.
template <typename T>
struct Codes {
  const T* data;
  int64_t batches, rows, length;
  int64_t batch_stride, row_stride, step;

  __device__ __forceinline__ const T* row(int64_t batch, int64_t number) const {
    return data + batch * batch_stride + number * row_stride;
  }
};

}  // namespace fused
