// Surveys one operand for its distinct values (its Alphabet), and chooses the format in which pack.cu packs both.
//
// Macro: T (the elements' type).
#include "keys.cuh"

namespace fused {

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

FUSED_DEFINE(survey, cudaStream_t stream, Alphabet* alphabet, Codes<Bits> codes) {
  const Walk walk(codes);
  check(cudaMemsetAsync(alphabet, 0, sizeof(Alphabet), stream));
  const int blocks = std::min<int64_t>(ceil_div(walk.count, kSurveyThreads), kSurveyBlocks);
  hamming_survey<<<blocks, kSurveyThreads, 0, stream>>>(alphabet, walk);
}

}  // namespace fused
