// A bfloat16 cross-entropy, reduced to a mean or sum, whose gradients are formed during forward. It takes three
// GEMMs, with no pass over the logits between them.
//
// bfloat16 has float32's range, so the first GEMM can store E = exp(z - shift) before the row sums l of E are
// known, as long as the shift is near enough to the row maximum. Then dz is E / l, minus one at the label. The
// division by l is applied to the small operands and results of the other two GEMMs, and the element at the label
// is patched in E.
//
// The first guess for a row's shift is the logit at its label. If that is too far from the row maximum (the row's
// loss is then above 41), the shift becomes the maximum, and a second launch stores the block again. Otherwise that
// launch exits at once. The GEMM is compute-bound. The kernels that read the operands use a warp per row.
#include <utility>

#include "contrastive/operand.cuh"
#include "contrastive/statistics.cuh"

namespace fused::contrastive {

static_assert(std::is_same_v<T, bfloat16>);

constexpr int kThreads = 256;
// The largest allowed distance between a row's shift and its maximum, in powers of two. It leaves 2^66 of range for
// the operands.
constexpr float kFarthestShift = 60;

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
  // A shift of infinity makes an ignored row store zeros.
  shift[row] = label >= 0 ? LogitMap(problem)(product, kBias ? problem.bias[label] : 0) : INFINITY;
  if (row == 0) *again = 0;
}

__global__ void check_shift_kernel(const __grid_constant__ LogitsArguments problem, const RowState* states,
                                   float* shift, int* again) {
  const int64_t row = thread_index();
  if (row >= problem.m || problem.label(row) < 0) return;
  const float distance = fabsf(states[row].finite_max - shift[row]) * (kLog2e / kBaseChange);
  if (distance > kFarthestShift) shift[row] = states[row].finite_max, *again = 1;
}

// The outputs of weigh_kernel, which carry the division by l into the GEMMs that follow. Those that are not needed
// are null or empty.
struct Weighed {
  float* weights;  // 1 / l, by which the rows of E @ b are multiplied
  Matrix a;        // a / l, the operand for the gradient of b
  T* twos;         // [rows, 8] with 2 / l in each column, the operand for the gradient of the bias
  int64_t scaled;  // if set, `a` is also multiplied by the logits' factor and scale
};

__global__ void weigh_kernel(const __grid_constant__ LogitsArguments problem, Matrix a, const RowState* states,
                             const float* shift, Matrix exponentials, LiveRows live, Weighed out) {
  const int64_t row = warp_index();
  if (row >= problem.m) return;
  const int label = problem.label(row);
  const RowState state = states[row];
  const float stored_max = exp_logit(state.finite_max - shift[row]);
  // A live row whose sum is NaN or zero gets NaN gradients even if its label is ignored.
  const bool is_spoiled = row < live.of(problem.m) && !(state.sum > 0);
  const float weight = label >= 0 ? 1 / (state.sum * stored_max) : is_spoiled ? NAN : 0;
  if (Place::lane() == 0) {
    out.weights[row] = weight;
    if (label >= 0 && label != problem.exclusion(row)) {
      const float slope = LogitMap(problem).slope(state.picked);
      static_cast<T*>(exponentials.data)[row * exponentials.stride + label] =
          T((exp_logit(state.picked - state.finite_max) - state.sum) * stored_max * slope);
    }
  }
  if (out.twos && Place::lane() < 8) out.twos[8 * row + Place::lane()] = T(2 * weight);
  const float factor = out.scaled ? float(weight * problem.multiplier()) : weight;
  for (int64_t column = 8 * Place::lane(); out.a.data && column < a.columns; column += 8 * kWarp) {
    store_chunk(out.a, row, column, strided(a).chunk(row, column, a.columns), factor);
  }
}

// Guesses each row's shift, stores the block's exponentials with those shifts, and clears `*block.only_if`.
void store_exponentials(cudaStream_t stream, LogitsArguments problem, Operand a, Operand b, Block block) {
  guess_shift_kernel<<<ceil_div(block.rows * kWarp, kThreads), kThreads, 0, stream>>>(
      problem.slice(block.live.first, block.rows), a.matrix.slice(block.live.first, block.rows), b.matrix, block.shift,
      std::exchange(block.only_if, nullptr));
  statistics<true>(stream, problem, a, b, block);
}

// Stores the block again if a guessed shift was too far off, patches the labels, and fills `out`. Call it after the
// block's rows have been merged into `states`.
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

FUSED_ENTRY(statistics, fused::contrastive::store_exponentials)
