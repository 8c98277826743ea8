// Surveys one operand for its distinct values (its Alphabet), and packs operands accordingly. format.cuh describes the
// formats. The kernels are memory-bound.
//
// Only the smaller operand is surveyed, so the larger is read once. A value that occurs only in the larger must match
// nothing. In the one-hot format it is in no plane. In bit planes, if it differs in a bit that has no plane, it sets
// the plane of `Alphabet::spare`, which is zero throughout the smaller operand.
//
// Macro: T (the elements' type).
#include "keys.cuh"

namespace fused {

constexpr int kThreads = 128;
constexpr int kSurveyThreads = 512;
constexpr int kSurveyBlocks = 128;

// One block's result of the survey. The results of all blocks are stored right after the Alphabet.
struct Findings {
  unsigned long long deltas[kMaxSymbols], varying;
};
constexpr int kAlphabetBytes = 16384;  // the size of the buffer that `survey` needs
static_assert(sizeof(Alphabet) + kSurveyBlocks * sizeof(Findings) <= kAlphabetBytes);

// A single delta in each lane, with the part of the interface of Positions that `absorb` uses.
struct Single {
  Key delta;

  __device__ __forceinline__ uint32_t other_than(Key other) const { return delta != other; }
  __device__ __forceinline__ Key first_in(uint32_t) const { return delta; }
};

// The distinct deltas that a warp has met. Lane s holds the s-th in `own`, and the first is always zero. A `count` of
// kMaxSymbols + 1 means that there are too many for the one-hot format.
struct Symbols {
  Key own = 0, varying = 0;
  int count = 1;

  template <typename Candidates>
  __device__ __forceinline__ void absorb(Candidates& candidates) {
    uint32_t unknown = ~0u;
#pragma unroll 1
    for (int s = 0; count <= kMaxSymbols; ++s) {
      const uint32_t lanes = __ballot_sync(kFullWarp, unknown);
      if (!lanes) break;
      if (s == count) {
        const Key delta = __shfl_sync(kFullWarp, candidates.first_in(unknown), __ffs(lanes) - 1);
        if (threadIdx.x % kWarp == count++) own = delta;
      }
      unknown &= candidates.other_than(__shfl_sync(kFullWarp, own, s));
    }
  }

  // Merges the symbols of all the block's warps into those of its first warp.
  __device__ __forceinline__ void gather() {
    constexpr int kWarps = kSurveyThreads / kWarp;
    __shared__ Key deltas[kWarps * kMaxSymbols], bits[kWarps];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    varying = across_lanes(varying, 1, kWarp, std::bit_or<>());
    if (lane == 0) bits[warp] = varying;
    if (1 <= lane && lane <= kMaxSymbols) deltas[warp * kMaxSymbols + lane - 1] = own;
    __syncthreads();
    if (warp > 0) return;
#pragma unroll 1
    for (int i = lane; i < kWarps * kMaxSymbols; i += kWarp) {
      Single single{deltas[i]};
      absorb(single);
    }
    varying = across_lanes(bits[lane % kWarps], 1, kWarp, std::bit_or<>());
  }
};

__device__ void choose_format(Alphabet* alphabet, int symbols, Key varying) {
  int nibbles = 0, spare = -1;
#pragma unroll 1
  for (int n = 0; n < kBits / 4; ++n) {
    const int bits = varying >> 4 * n & 15;
    if (bits) nibbles |= 1 << n;
    if (bits && bits != 15) spare = 4 * n + __ffs(~bits) - 1;
  }
  if (spare < 0 && __popc(nibbles) < kBits / 4) {
    spare = 4 * (__ffs(~nibbles) - 1);
    nibbles |= 1 << spare / 4;
  }
  const bool one_hot = symbols <= kMaxSymbols;
  alphabet->format = {one_hot ? symbols : 4 * __popc(nibbles), one_hot};
  alphabet->nibbles = nibbles;
  alphabet->spare = spare;
}

// The block that finishes last merges the findings of all blocks. The alternative, atomic insertions into one table,
// took 15 to 45 us on an H100.
__global__ void __launch_bounds__(kSurveyThreads) hamming_survey(Alphabet* alphabet, Walk walk) {
  Key origin = walk.codes.data[0];
  if (kIsFloat && (origin & kMagnitude) > kInfinity) origin = 0;  // padding must match itself
  Symbols symbols;
  for (int64_t start = blockIdx.x * kSurveyThreads; start < walk.count; start += gridDim.x * kSurveyThreads) {
    int64_t row = min(start + threadIdx.x, walk.count - 1);
    const int word = walk.words.divide(row);
    Positions positions;
    positions.load(walk, row, word, origin);
    positions.to_deltas(origin, 0);
    symbols.varying |= positions.varying();
    symbols.absorb(positions);
  }
  symbols.gather();

  Findings* findings = reinterpret_cast<Findings*>(alphabet + 1);
  if (threadIdx.x == 0) findings[blockIdx.x].varying = symbols.varying;
  if (1 <= threadIdx.x && threadIdx.x <= kMaxSymbols) findings[blockIdx.x].deltas[threadIdx.x - 1] = symbols.own;
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&alphabet->surveyed, 1) == gridDim.x - 1)) return;
  __threadfence();
  static_assert(kSurveyBlocks * kMaxSymbols == 2 * kSurveyThreads);
  const Findings& theirs = findings[min(threadIdx.x / (kMaxSymbols / 2), gridDim.x - 1)];
  const int pair = threadIdx.x % (kMaxSymbols / 2) * 2;
  Single first{Key(__ldcg(theirs.deltas + pair))}, second{Key(__ldcg(theirs.deltas + pair + 1))};
  symbols.varying |= Key(__ldcg(&theirs.varying));
  symbols.absorb(first);
  symbols.absorb(second);
  symbols.gather();
  if (threadIdx.x < kMaxSymbols) alphabet->deltas[threadIdx.x] = symbols.own;
  if (threadIdx.x == 0) {
    alphabet->origin = origin;
    choose_format(alphabet, symbols.count, symbols.varying);
  }
}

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

FUSED_DEFINE(survey, cudaStream_t stream, Alphabet* alphabet, Codes<Bits> codes) {
  const Walk walk(codes);
  check(cudaMemsetAsync(alphabet, 0, sizeof(Alphabet), stream));
  const int blocks = std::min<int64_t>(ceil_div(walk.count, kSurveyThreads), kSurveyBlocks);
  hamming_survey<<<blocks, kSurveyThreads, 0, stream>>>(alphabet, walk);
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
