// out = formula(first, second), element by element, and both gradients in one pass.
//
// Bound by memory. A thread moves one vector of each tensor: 16 bytes of the narrowest type where
// every tensor allows it, else one element.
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

template <int V>
__global__ void __launch_bounds__(kThreads)
    gate_backward(First* __restrict__ first_grad, Second* __restrict__ second_grad,
                  const Out* __restrict__ upstream, const First* __restrict__ first,
                  const Second* __restrict__ second, const float* constants, Indexer<5> indexer,
                  int64_t vectors) {
  if (thread_index() >= vectors) return;
  int64_t at[5];
  indexer.offsets(thread_index() * V, at);
  const auto g = load_vector<V>(upstream + at[2]);
  const auto a = load_vector<V>(first + at[3]);
  const auto b = load_vector<V>(second + at[4]);
  Vector<First, V> da;
  Vector<Second, V> db;
  Gate gate(constants);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const float2 dx = gate.gradient(float(a.at[i]), float(b.at[i]), float(g.at[i]));
    da.at[i] = First(dx.x);
    db.at[i] = Second(dx.y);
  }
  store_vector(first_grad + at[0], da);
  store_vector(second_grad + at[1], db);
}

// Takes the kernel for vectors if every tensor allows them, and otherwise that for single elements.
template <typename Kernel, int N, typename... Elements>
void launch(cudaStream_t stream, Kernel for_vectors, Kernel for_elements, const float* constants,
            const Layout<N>& layout, Elements*... tensors) {
  bool wide = layout.size[0] % kWide == 0 && (is_aligned(tensors, 16) && ...);
  for (int n = 0; n < N; ++n) wide &= layout.stride[n][0] == 1 && layout.steps_by(n, kWide, 1);
  const int64_t vectors = layout.count() / (wide ? kWide : 1);
  const auto kernel = wide ? for_vectors : for_elements;
  kernel<<<ceil_div(vectors, kThreads), kThreads, 0, stream>>>(tensors..., constants, Indexer(layout), vectors);
}

FUSED_DEFINE(forward, cudaStream_t stream, Out* out, const First* first, const Second* second, const float* constants,
             Layout<3> layout) {
  launch(stream, gate_forward<kWide>, gate_forward<1>, constants, layout, out, first, second);
}

FUSED_DEFINE(backward, cudaStream_t stream, First* first_grad, Second* second_grad, const Out* upstream,
             const First* first, const Second* second, const float* constants, Layout<5> layout) {
  launch(stream, gate_backward<kWide>, gate_backward<1>, constants, layout, first_grad, second_grad, upstream, first,
         second);
}

}  // namespace fused
