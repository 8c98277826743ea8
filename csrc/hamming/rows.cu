// Counts the positions at which two rows differ, for each row of a broadcast shape.
//
// The kernel is memory-bound. A group of up to 32 lanes reads a row in 16-byte vectors where the strides allow, and
// compares bytes four at a time. A long row is cut into segments, which are counted separately.
//
// Macros: T (the elements' type; bool is passed as uint8), OUT (the counts' type),
// BY_DIFFERENCE (a count is NaN if a difference in it is), PACKED (each bit of an integer is a position).
#include "common/entry.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"

namespace fused {

using T = FUSED_T;
using Out = FUSED_OUT;

constexpr int kThreads = 256;
constexpr int kWide = 16 / sizeof(T);
constexpr int kLoadsInFlight = 2;

using Count = std::conditional_t<FUSED_BY_DIFFERENCE, float, int>;

struct Rows {
  const T *a, *b;
  int64_t length, a_step, b_step;  // along a row
  int64_t segment;                 // the number of elements in a segment
};

// Bytes are held four to a register, because the compiler would unpack and repack a vector of single bytes.
template <int V>
using Piece = std::conditional_t<sizeof(T) == 1 && V % 4 == 0, Vector<uint32_t, (V + 3) / 4>, Vector<T, V>>;

template <typename E, int V>
__device__ __forceinline__ Count differences(const Vector<E, V>& a, const Vector<E, V>& b) {
  Count count = 0;
  if constexpr (FUSED_BY_DIFFERENCE) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const E gap = a.at[i] - b.at[i];
      count += gap == gap ? Count(!(a.at[i] == b.at[i])) : Count(gap);
    }
  } else if constexpr (FUSED_PACKED && std::is_integral_v<E>) {
#pragma unroll
    for (int i = 0; i < V; ++i) count += __popcll(std::make_unsigned_t<E>(a.at[i] ^ b.at[i]));
  } else if constexpr (sizeof(E) > sizeof(T)) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const uint32_t bits = a.at[i] ^ b.at[i];  // the sum carries into the top bit of each nonzero byte
      count += __popc((((bits & 0x7f7f7f7fu) + 0x7f7f7f7fu) | bits) & 0x80808080u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) count += !(a.at[i] == b.at[i]);  // NaN differs from everything
  }
  return count;
}

template <int V>
__global__ void __launch_bounds__(kThreads)
    hamming_rows(Out* __restrict__ out, Rows rows, Indexer<2> indexer, Divisor segments,
                 int64_t counts, int log_lanes) {
  const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
  const int64_t number = thread_index() >> log_lanes;
  Count count = 0;
  if (number < counts) {
    int64_t row = number, offset[2];
    const int64_t start = segments.value == 1 ? 0 : segments.divide(row) * rows.segment;
    indexer.offsets(row, offset);
    const int64_t a_step = V > 1 ? 1 : rows.a_step, b_step = V > 1 ? 1 : rows.b_step;
    const T* a = rows.a + offset[0] + start * a_step;
    const T* b = rows.b + offset[1] + start * b_step;
    const int length = min(rows.segment, rows.length - start);
    for (int first = lane * V; first < length; first += kLoadsInFlight * lanes * V) {
      Piece<V> x[kLoadsInFlight] = {}, y[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (const int at = first + i * lanes * V; at < length) {
          x[i] = *reinterpret_cast<const Piece<V>*>(a + at * a_step);
          y[i] = *reinterpret_cast<const Piece<V>*>(b + at * b_step);
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) count += differences(x[i], y[i]);
    }
  }
  count = warp_sum(count, lanes);
  if (number < counts && lane == 0) out[number] = Out(count);
}

// `out` is dense, with a count for each segment of each row.
FUSED_DEFINE(count, cudaStream_t stream, Out* out, Rows rows, Layout<2> layout) {
  const bool wide = rows.a_step == 1 && rows.b_step == 1 && rows.length % kWide == 0 &&
                    rows.segment % kWide == 0 && is_aligned(rows.a, 16) && is_aligned(rows.b, 16) &&
                    layout.steps_by(0, kWide) && layout.steps_by(1, kWide);
  // If adjacent rows are closer in memory than adjacent elements of a row, each thread takes a whole row.
  const bool across = layout.size[0] > 1 && std::max(layout.stride[0][0], layout.stride[1][0]) <
                                                std::max(rows.a_step, rows.b_step);
  const int64_t loads = ceil_div(rows.segment, (wide ? kWide : 1) * kLoadsInFlight);
  int log_lanes = 0;
  while (!across && (1 << log_lanes) < std::min<int64_t>(loads, kWarp)) ++log_lanes;
  const int64_t segments = ceil_div(rows.length, rows.segment), counts = layout.count() * segments;
  const auto kernel = wide ? hamming_rows<kWide> : hamming_rows<1>;
  kernel<<<ceil_div(counts << log_lanes, kThreads), kThreads, 0, stream>>>(
      out, rows, Indexer(layout), Divisor(segments), counts, log_lanes);
}

}  // namespace fused
