// out = formula(first, second), element by element, and both gradients in one pass.
//
// The kernels are memory-bound. A thread moves one vector of each tensor: 16 bytes of the narrowest type where every
// tensor allows it, and otherwise one element.
//
// Macros: FIRST, SECOND, OUT (types). generated.cuh holds the Formula.
#include "common/entry.cuh"
#include "common/layout.cuh"
#include "common/numeric.cuh"
#include "gated/formula.cuh"

namespace fused {

using First = FUSED_FIRST;
using Second = FUSED_SECOND;
using Out = FUSED_OUT;

constexpr int kThreads = 256;
constexpr int kWide = 16 / std::min({sizeof(First), sizeof(Second), sizeof(Out)});

template <int V>
__global__ void __launch_bounds__(kThreads)
    gate_forward(Out* __restrict__ out, const First* __restrict__ first,
                 const Second* __restrict__ second, const float* constants, Indexer<3> indexer,
                 int64_t vectors) {
  if (thread_index() >= vectors) return;
  int64_t at[3];
  indexer.offsets(thread_index() * V, at);
  const auto a = load_vector<V>(first + at[1]);
  const auto b = load_vector<V>(second + at[2]);
  Vector<Out, V> result;
  Gate gate(constants);
#pragma unroll
  for (int i = 0; i < V; ++i) result.at[i] = Out(gate.value(float(a.at[i]), float(b.at[i])));
  store_vector(out + at[0], result);
}

// A side's gradient may overwrite that side. `projected.gates` has the layout of `upstream`, and may overwrite it.
template <int V, bool kIsProjected>
__global__ void __launch_bounds__(kThreads)
    gate_backward(First* first_grad, Second* second_grad, const Out* upstream, const First* first, const Second* second,
                  const float* constants, Indexer<5> indexer, int64_t vectors, Projected<Out> projected) {
  if (thread_index() >= vectors) return;
  int64_t at[5];
  indexer.offsets(thread_index() * V, at);
  const bool drops = kIsProjected && projected.keep_mask;
  const auto keep_mask = drops ? load_vector<V>(projected.keep_mask + at[2]) : Vector<uint8_t, V>{};
  const auto bypass = kIsProjected && projected.bypass ? load_vector<V>(projected.bypass + at[2]) : Vector<Out, V>{};
  const float scale = projected.scale;
  const auto factor = [&](int i) { return !drops ? 1.f : keep_mask.at[i] ? scale : 0.f; };
  const auto found = Gate(constants).backward(load_vector<V>(first + at[3]), load_vector<V>(second + at[4]),
                                              load_vector<V>(upstream + at[2]), factor,
                                              kIsProjected ? &bypass : nullptr);
  store_vector(first_grad + at[0], found.first);
  store_vector(second_grad + at[1], found.second);
  if (kIsProjected && projected.gates) store_vector(projected.gates + at[2], found.gates);
}

// The number of elements that a thread takes: a whole vector if every tensor allows it, and otherwise one.
template <int N, typename... Elements>
int width_for(const Layout<N>& layout, Elements*... tensors) {
  bool wide = layout.size[0] % kWide == 0 && (is_aligned(tensors, 16) && ...);
  for (int n = 0; n < N; ++n) wide &= layout.stride[n][0] == 1 && layout.steps_by(n, kWide, 1);
  return wide ? kWide : 1;
}

FUSED_DEFINE(forward, cudaStream_t stream, Out* out, const First* first, const Second* second, const float* constants,
             Layout<3> layout) {
  const int width = width_for(layout, out, first, second);
  const int64_t vectors = layout.count() / width;
  const auto kernel = width > 1 ? gate_forward<kWide> : gate_forward<1>;
  kernel<<<ceil_div(vectors, kThreads), kThreads, 0, stream>>>(out, first, second, constants, Indexer(layout), vectors);
}

FUSED_DEFINE(backward, cudaStream_t stream, First* first_grad, Second* second_grad, const Out* upstream,
             const First* first, const Second* second, const float* constants, Layout<5> layout,
             Projected<Out> projected) {
  const int width = width_for(layout, first_grad, second_grad, upstream, first, second, projected.gates,
                              projected.keep_mask, projected.bypass);
  const int64_t vectors = layout.count() / width;
  const auto plain = width > 1 ? gate_backward<kWide, false> : gate_backward<1, false>;
  const auto general = width > 1 ? gate_backward<kWide, true> : gate_backward<1, true>;
  const auto kernel = projected.gates || projected.keep_mask || projected.bypass ? general : plain;
  kernel<<<ceil_div(vectors, kThreads), kThreads, 0, stream>>>(
      first_grad, second_grad, upstream, first, second, constants, Indexer(layout), vectors, projected);
}

}  // namespace fused
