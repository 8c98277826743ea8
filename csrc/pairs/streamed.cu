// Runs the sweeps of a formula (sweeps.cuh) for narrow operands (small D), with the scores held only in registers.
// contrastive/stream.cuh has the tiling, and passes.cuh the work on each tile.
//
// Each sweep recomputes the scores. The last sweep may be transposed: it then runs along the columns, and its states
// are column sums. Before each sweep, a small kernel merges the partial states of the previous sweep, and precomputes
// the values that depend on a row alone or on a column alone.
//
// With the macro SYMMETRIC (a is b), the last two sweeps run in one pass.
#include "pairs/passes.cuh"

namespace fused::pairs {

using contrastive::Operand;
using contrastive::Strided;

// Finishes the sweep `Before` and writes the records of the sweep `Next`. `Before` is void if there is nothing to
// finish. `Next` is void after the last sweep, and the rows' outputs are then written.
template <typename Before, typename Next>
__global__ void between_kernel(const __grid_constant__ Sources x, int64_t m, const __grid_constant__ Workspace room,
                               const __grid_constant__ Targets out) {
  const int64_t at = thread_index(), i = min(at, m - 1);
  if constexpr (!std::is_void_v<Next>) write_column_record<Next>(x, room.sides[Next::kTransposed].records, at);
  if (at >= room.sides[0].records.padded_m) return;
  Results& results = static_cast<Results*>(room.results)[at];
  if constexpr (!std::is_void_v<Before>) {
    const Side& side = room.sides[0];
    if constexpr (!Before::kTransposed) Before::finish(merge_parts<Before>(side.states, side.parts, m, i).at, results);
  } else if (at == 0 && room.needs_last_sweep) {
    *room.needs_last_sweep = 0;
  }
  if constexpr (std::is_void_v<Next>) {
    if (at < m) write_row(x, results, i, out);
  } else {
    static_cast<typename Next::Row*>(room.sides[Next::kTransposed].records.rows)[at] = Next::row(x, results, i);
  }
}

// Turns the sums of an `Online` pass into those that the `Last` sweep would produce: it scales them by the row's
// factor, and adds the contributions of the marked columns in float32. If any result is not finite, it sets
// `needs_last_sweep`, because only that sweep puts infinities and NaNs where the formula has them. Each thread handles
// eight features of one row.
template <typename First, typename Last>
__global__ void complete_kernel(const __grid_constant__ PassParams params, Strided b) {
  const Side& side = params.room.sides[0];
  const int64_t m = params.problem.m, pieces = params.width / 8, i = thread_index() / pieces,
                left = thread_index() % pieces * 8;
  if (i >= m) return;
  const Results& results = static_cast<const Results*>(params.room.results)[i];
  const auto correction = First::correction(params.x, results, i);
  Vector<float, 8> whole{};
  for (int64_t part = 0; part < side.parts; ++part) {
    float* sums = side.sums + (part * m + i) * params.width + left;
    const float shrink = math::exp(ExpSum::value(side.states[(part * First::kStates + First::kSoftmax) * m + i]) -
                                   correction.finite_max);
    const auto own = load_vector<8>(sums);
#pragma unroll
    for (int k = 0; k < 8; ++k) whole.at[k] = fmaf(own.at[k], shrink, whole.at[k]);
    if (part) store_vector(sums, Vector<float, 8>{});
  }
#pragma unroll
  for (int k = 0; k < 8; ++k) whole.at[k] *= correction.factor;
  const float quant_scale = float(1 / contrastive::or_one(params.b_dequant));
#pragma unroll
  for (int mark = 0; mark < First::kMarks; ++mark) {
    const int64_t j = correction.columns[mark];
    bool counts = 0 <= j && j < params.problem.n;
    for (int before = 0; before < mark; ++before) counts &= correction.columns[before] != j;
    if (!counts) continue;
    float gradient;
    Last::terms(params.x, Last::scalars(params.x), static_cast<const typename Last::Row*>(side.records.rows)[i],
                static_cast<const typename Last::Column*>(side.records.columns)[j], i, j, correction.scores + mark,
                &gradient);
    const auto row = b.chunk(j, left, params.problem.d);
#pragma unroll
    for (int k = 0; k < 8; ++k) whole.at[k] = fmaf(gradient, row.at[k] * quant_scale, whole.at[k]);
  }
  store_vector(side.sums + i * params.width + left, whole);
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    if (!isfinite(whole.at[k])) *params.room.needs_last_sweep = 1;
  }
}

template <typename Sweep, typename = void>
constexpr bool kIsOnline = false;

template <typename Sweep>
constexpr bool kIsOnline<Sweep, std::void_t<decltype(Sweep::kSoftmax)>> = true;

struct Launches {
  cudaStream_t queue;
  PassParams params;
  Matrix a, b;
  Strided plain_b;
  Targets out;

  template <typename Before, typename Next>
  void between() const {
    const Records& records = params.room.sides[0].records;
    between_kernel<Before, Next>
        <<<ceil_div(std::max(records.padded_m, records.padded_n), kThreads), kThreads, 0, queue>>>(
            params.x, params.problem.m, params.room, out);
  }

  template <typename Pass>
  void pass(const int* only_if = nullptr) const {
    constexpr bool kTransposed = Pass::kTransposed;
    contrastive::stream::launch<Pass>(queue, kTransposed ? b : a, kTransposed ? a : b,
                                      params.room.sides[kTransposed].parts, params, only_if);
  }

  template <typename Before>
  void run(List<>) const { between<Before, void>(); }

  template <typename Before, typename Next, typename... Rest>
  void run(List<Next, Rest...>) const {
    between<Before, Next>();
    if constexpr (FUSED_SYMMETRIC && sizeof...(Rest) == 1) {
      between<void, Rest...>();
      pass<BothWays<Next, Rest...>>();
      between<Next, void>();
    } else {
      if constexpr (kIsOnline<Before>) {
        complete_kernel<Before, Next>
            <<<ceil_div(a.rows * params.width / 8, kThreads), kThreads, 0, queue>>>(params, plain_b);
      }
      pass<std::conditional_t<kIsOnline<Next>, Online<Next>, Pass<Next>>>(
          kIsOnline<Before> ? params.room.needs_last_sweep : nullptr);
      run<Next>(List<Rest...>{});
    }
  }
};

FUSED_DEFINE(sweep_streamed, cudaStream_t queue, LogitsArguments problem, Operand a, Operand b, Strided plain_b,
             Sources x, Workspace room, Targets out) {
  Launches{queue, {problem, a.dequant_scale, b.dequant_scale, x, room, a.matrix.columns}, a.matrix, b.matrix, plain_b,
           out}
      .run<void>(AllSweeps{});
}

}  // namespace fused::pairs
