// The packed form of a row, which is chosen on the device from the values of the smaller operand.
//
// A row is cut into words of 32 positions, and each word into planes, with one bit per position.
// One-hot: a plane for each symbol, so that popc(a & b) over the row counts the matches.
// Bit planes: a plane for each bit of the values, so that a position differs if any plane does.
// Words: the codes are bits, and are taken as they are, so that popc(a ^ b) counts the differences.
// Both operands are padded with the same symbol, so padding never differs.
#pragma once

#include "common/entry.cuh"
#include "common/numeric.cuh"

namespace fused {

// One-hot planes for bytes then take no more room than their bit planes.
constexpr int kMaxSymbols = 8;
constexpr int kProductWords = 8;  // the depth of one tensor-core product
constexpr int kMaxDistance = 0xffff;  // in a search, for padded rows too

struct Format {
  int planes;
  int one_hot;

  // Words from one packed row to the next. One-hot rows are filled up with zeros.
  __device__ __forceinline__ int pitch(int words) const {
    return (planes * words + kProductWords - 1) & -kProductWords;
  }
};

// Starts as zeros. A delta is the key of a value xor that of `origin`.
struct Alphabet {
  unsigned long long deltas[kMaxSymbols];  // of the one-hot planes
  unsigned long long origin;               // the bits of one value
  Format format;
  int nibbles;     // which groups of four bits have planes
  int spare;       // a bit among those that is zero in every delta, or -1 if all groups have planes
  int surveyed;    // blocks that have finished
  int non_finite;  // either operand holds a NaN or an infinity
};

// Bools need no survey, and have no Alphabet.
__device__ __forceinline__ Format format_of(const Alphabet* alphabet) {
  return alphabet ? alphabet->format : Format{2, true};
}

// Packed queries [batches, rows] and entries [batches, columns], each under 2^31 words.
struct Pairs {
  const Alphabet* alphabet;
  const uint32_t *queries, *entries;
  int64_t batches, rows, columns, words;
  int64_t first_column;  // the index of the first of these entries among all

  __device__ __forceinline__ int padded_length() const { return 32 * int(words); }
};

// An operand as the user holds it.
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
