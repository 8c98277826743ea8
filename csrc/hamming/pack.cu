// Packs operands in the format that survey.cu chose. format.cuh describes the formats. The kernels are memory-bound.
//
// Only the smaller operand is surveyed, so the larger is read once. A value that occurs only in the larger must match
// nothing. In the one-hot format it is in no plane. In bit planes, if it differs in a bit that has no plane, it sets
// the plane of `Alphabet::spare`, which is zero throughout the smaller operand.
//
// Macro: T (the elements' type).
#include "keys.cuh"

namespace fused {

constexpr int kThreads = 128;

// In the one-hot format, plane `s` of all the row's words is stored contiguously, starting at `row[s * words]`.
__device__ __forceinline__ void write_one_hot(uint32_t* row, int word, int words, Format format,
                                              const Alphabet* alphabet, Positions& positions, uint32_t valid = ~0u) {
  if constexpr (std::is_same_v<T, bool>) {
    row[word] = ~positions.plane(0) & valid;
    row[words + word] = positions.plane(0) & valid;
  } else {
    for (int s = 0; s < format.planes; ++s) row[s * words + word] = ~positions.other_than(alphabet->deltas[s]);
  }
  for (int i = format.planes * words + word; i < format.pitch(words); i += words) row[i] = 0;
}

// In the bit-plane format, all planes of one word are stored contiguously.
__device__ __forceinline__ void write_bit_planes(uint32_t* planes, const Alphabet* alphabet, Positions& positions) {
  const int nibbles = alphabet->nibbles, spare = alphabet->spare;
  if constexpr (!kIsNarrow) positions.to_planes();
  uint32_t strangers = 0;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) strangers |= nibbles >> bit / 4 & 1 ? 0 : positions.plane(bit);
#pragma unroll
  for (int n = 0; n < kBits / 4; ++n) {
    if (!(nibbles >> n & 1)) continue;
    Vector<uint32_t, 4> four;
#pragma unroll
    for (int i = 0; i < 4; ++i) four.at[i] = positions.plane(4 * n + i) | (4 * n + i == spare ? strangers : 0);
    store_vector(planes, four);
    planes += 4;
  }
}

__global__ void __launch_bounds__(kThreads)
    hamming_pack(uint32_t* __restrict__ packed, Alphabet* alphabet, Walk walk, int side) {
  int64_t row = thread_index();
  if (row >= walk.count) return;
  if constexpr (std::is_same_v<T, bool>) alphabet = nullptr;
  const int word = walk.words.divide(row), words = walk.words.value;
  const Key origin = alphabet ? alphabet->origin : 0;
  const Format format = format_of(alphabet);
  Positions positions;
  positions.load(walk, row, word, origin);
  if constexpr (kIsFloat) {
    if (!positions.all_finite()) alphabet->non_finite = true;
  }
  positions.to_deltas(origin, side);
  packed += row * format.pitch(words);
  if (format.one_hot) {
    write_one_hot(packed, word, words, format, alphabet, positions);
  } else {
    write_bit_planes(packed + word * format.planes, alphabet, positions);
  }
}

// Packs masked bools into two one-hot planes. A position that is not `valid` is in neither, and so matches nothing.
__global__ void __launch_bounds__(kThreads) hamming_pack_masked(uint32_t* __restrict__ packed, Walk bits, Walk valid) {
  int64_t row = thread_index();
  if (row >= bits.count) return;
  const int word = bits.words.divide(row), words = bits.words.value;
  Positions positions, mask;
  positions.load(bits, row, word, 0), mask.load(valid, row, word, 1);
  positions.to_planes(), mask.to_planes();
  const Format format = format_of(nullptr);
  write_one_hot(packed + row * format.pitch(words), word, words, format, nullptr, positions, mask.plane(0));
}

// `side` is 0 for the operand that was surveyed, and 1 for the other.
FUSED_DEFINE(pack, cudaStream_t stream, uint32_t* packed, Alphabet* alphabet, Codes<Bits> codes, int64_t side) {
  const Walk walk(codes);
  hamming_pack<<<ceil_div(walk.count, kThreads), kThreads, 0, stream>>>(packed, alphabet, walk, side);
}

FUSED_DEFINE(pack_masked, cudaStream_t stream, uint32_t* packed, Codes<Bits> codes, Codes<Bits> valid) {
  if constexpr (std::is_same_v<T, bool>) {
    const Walk walk(codes);
    hamming_pack_masked<<<ceil_div(walk.count, kThreads), kThreads, 0, stream>>>(packed, walk, Walk(valid));
  }
}

}  // namespace fused
