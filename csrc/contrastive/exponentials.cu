// A reduced cross-entropy whose gradients are formed during forward, in three products and with no
// pass over the logits between them.
//
// bfloat16 has float32's range, so the first product can store E = exp(z - shift) before the rows'
// sums l are known, for any shift near enough. The gradient of z is then E / l, less one at the
// label: the division moves into the small operands of the other two products, and the label's
// element is patched. The shift is the label's own logit. A row that this leaves out of range (its
// loss is above 41) gets its maximum instead, and a second launch, which otherwise ends at once,
// stores the block again. The product is bound by the tensor cores; the rest gives a warp to a row.
#include <utility>

#include "contrastive/operand.cuh"
#include "contrastive/statistics.cuh"

namespace fused::contrastive {

static_assert(std::is_same_v<T, bfloat16>);

constexpr int kThreads = 256;
constexpr float kFarthestShift = 60;  // in powers of two; leaves 2^66 of range for the operands

__device__ __forceinline__ int64_t warp_index() { return thread_index() / kWarp; }

__device__ __forceinline__ Strided strided(const Matrix& matrix) {
  return {static_cast<const T*>(matrix.data), matrix.stride, 1};
}

__global__ void guess_shift_kernel(const __grid_constant__ LogitsArguments problem, Matrix a, Matrix b, float* shift,
                                   int* again) {
  const int64_t row = warp_index();
  if (row >= problem.m) return;
  const int label = problem.label(row);
  float product = 0;
  for (int64_t column = 8 * Place::lane(); label >= 0 && column < a.columns; column += 8 * kWarp) {
    const auto x = strided(a).chunk(row, column, a.columns), y = strided(b).chunk(label, column, a.columns);
#pragma unroll
    for (int i = 0; i < 8; ++i) product = fmaf(x.at[i], y.at[i], product);
  }
  product = warp_sum(product);
  if (Place::lane()) return;
  // An ignored row stores zeros.
  shift[row] = label >= 0 ? LogitMap(problem)(product, kBias ? problem.bias[label] : 0) : INFINITY;
  if (row == 0) *again = 0;
}

__global__ void check_shift_kernel(const __grid_constant__ LogitsArguments problem, const RowState* states,
                                   float* shift, int* again) {
  const int64_t row = thread_index();
  if (row >= problem.m || problem.label(row) < 0) return;
  const float distance = fabsf(states[row].top - shift[row]) * (kLog2e / kBaseChange);
  if (distance > kFarthestShift) shift[row] = states[row].top, *again = 1;
}

// The operands of the two products that follow. Null or empty where not needed.
struct Weighed {
  float* weights;  // 1 / l
  Matrix a;        // a / l
  T* twos;         // [rows, 8]: 2 / l in each column
  int64_t scaled;  // `a` takes the logits' scale too
};

__global__ void weigh_kernel(const __grid_constant__ LogitsArguments problem, Matrix a, const RowState* states,
                             const float* shift, Matrix exponentials, LiveRows live, Weighed out) {
  const int64_t row = warp_index();
  if (row >= problem.m) return;
  const int label = problem.label(row);
  const RowState state = states[row];
  const float stored_top = exp_logit(state.top - shift[row]);
  const bool is_spoiled = row < live.of(problem.m) && !(state.sum > 0);  // an ignored row shows that too
  const float weight = label >= 0 ? 1 / (state.sum * stored_top) : is_spoiled ? NAN : 0;
  if (Place::lane() == 0) {
    out.weights[row] = weight;
    if (label >= 0 && label != problem.exclusion(row)) {
      const float slope = LogitMap(problem).slope(state.picked);
      static_cast<T*>(exponentials.data)[row * exponentials.stride + label] =
          T((exp_logit(state.picked - state.top) - state.sum) * stored_top * slope);
    }
  }
  if (out.twos && Place::lane() < 8) out.twos[8 * row + Place::lane()] = T(2 * weight);
  const float factor = out.scaled ? float(weight * problem.multiplier()) : weight;
  for (int64_t column = 8 * Place::lane(); out.a.data && column < a.columns; column += 8 * kWarp) {
    store_chunk(out.a, row, column, strided(a).chunk(row, column, a.columns), factor);
  }
}

// Stores the block under a guess of its shifts, and clears `*block.only_if`.
void keep(cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Block block) {
  guess_shift_kernel<<<ceil_div(block.rows * kWarp, kThreads), kThreads, 0, stream>>>(
      problem.slice(block.live.first, block.rows), a.matrix.slice(block.live.first, block.rows), b.matrix, block.shift,
      std::exchange(block.only_if, nullptr));
  statistics<true>(stream, problem, a, b, block);
}

// After the block's rows have been merged into `states`.
FUSED_DEFINE(weigh, cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Block block,
             const RowState* states, Weighed out) {
  const LogitsArguments own = problem.slice(block.live.first, block.rows);
  states += block.live.first;
  check_shift_kernel<<<ceil_div(own.m, kThreads), kThreads, 0, stream>>>(own, states, block.shift, block.only_if);
  statistics<true>(stream, problem, a, b, block);
  weigh_kernel<<<ceil_div(own.m * kWarp, kThreads), kThreads, 0, stream>>>(
      own, a.matrix.slice(block.live.first, own.m), states, block.shift, block.exponentials, block.live, out);
}

}  // namespace fused::contrastive

FUSED_ENTRY(statistics, fused::contrastive::keep)
