// Copies packed codes whose rows the sweep cannot read in place, and pads the rows with zeros. A thread takes 32 bits
// of one row. The kernel is memory-bound.
//
// Macro: T (the integers' type).
#include "common/layout.cuh"
#include "format.cuh"

namespace fused {

using Bits = std::make_unsigned_t<FUSED_T>;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    hamming_pack_words(uint32_t* __restrict__ packed, Codes<Bits> codes, Divisor words, Divisor rows) {
  const int64_t number = thread_index();
  int64_t batch = number;
  const int word = words.divide(batch);
  const int64_t within = rows.divide(batch);
  if (batch >= codes.batches) return;
  const Bits* source = codes.row(batch, within);
  uint32_t bits = 0;
#pragma unroll
  for (int byte = 0; byte < 4; byte += sizeof(Bits)) {
    const int64_t first = 4 * int64_t(word) + byte, at = first / sizeof(Bits);
    if (at < codes.length) bits |= uint32_t(source[at * codes.step] >> first % sizeof(Bits) * 8) << 8 * byte;
  }
  packed[number] = bits;
}

FUSED_DEFINE(pack, cudaStream_t stream, uint32_t* packed, Codes<Bits> codes) {
  const int64_t words = ceil_div(codes.length * sizeof(Bits), 4 * kProductWords) * kProductWords;
  const int64_t threads = codes.batches * codes.rows * words;
  hamming_pack_words<<<ceil_div(threads, kThreads), kThreads, 0, stream>>>(
      packed, codes, Divisor(words), Divisor(codes.rows));
}

}  // namespace fused
