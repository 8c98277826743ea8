// The boundary between Python and a kernel library.
//
// FUSED_DEFINE(name, cudaStream_t stream, ...) begins the definition of an entry point: a void function that is
// exported with a plain C signature. FUSED_ENTRY(name, function) exports an existing function, such as a template
// instantiation. Python packs the arguments into 8-byte slots. The library also exports the number of slots that
// the function's parameters take, so the two sides cannot disagree on it.
//
// A parameter is a double, an int64_t, a pointer, or an aggregate of int64_t and pointers. An entry point reports
// an error by throwing a cudaError_t, or through a launch that fails.
//
// Python does not call the entry points one by one. It calls `fused_walk`, which every library exports, and that
// calls all the entry points of a pass.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>  // entry points use std::min to limit their grids
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

namespace fused {

// A double inside an aggregate argument. Python can fill an aggregate only with integers, so it passes the bits.
struct Real {
  int64_t bits;

  __device__ __forceinline__ operator double() const { return __longlong_as_double(bits); }
};

constexpr int kMostSlots = 256;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw status;
}

template <typename T>
T take_argument(const char*& slots) {
  static_assert(sizeof(T) % 8 == 0 && std::is_trivially_copyable_v<T>, "arguments fill 8-byte slots");
  T value;
  std::memcpy(&value, slots, sizeof(T));
  slots += sizeof(T);
  return value;
}

template <typename... Args>
int call_entry(void (*function)(cudaStream_t, Args...), const char* slots) {
  const auto stream = take_argument<cudaStream_t>(slots);
  std::tuple<Args...> args{take_argument<Args>(slots)...};  // braces evaluate left to right
  try {
    std::apply([&](Args... a) { function(stream, a...); }, args);
    return cudaGetLastError();
  } catch (cudaError_t status) {
    cudaGetLastError();  // clears the error, or the next launch would report it again
    return status;
  }
}

template <typename... Args>
constexpr int slot_count(void (*)(Args...)) {
  constexpr int count = (sizeof(Args) + ...) / 8;
  static_assert(count <= kMostSlots);
  return count;
}

inline int multiprocessor_count() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fused

#define FUSED_EXPORT extern "C" __attribute__((visibility("default")))

#define FUSED_ENTRY(name, function)                                                               \
  FUSED_EXPORT int fused_##name(const char* slots) { return fused::call_entry(function, slots); } \
  FUSED_EXPORT int fused_##name##_slots() { return fused::slot_count(function); }

#define FUSED_DEFINE(name, ...) \
  void name(__VA_ARGS__);       \
  FUSED_ENTRY(name, name) void name(__VA_ARGS__)

// Runs the launches in `program` on the tensors at `addresses`. fused_backend/ops/plan/program.py describes the
// encoding. Returns 0 on success. Otherwise the upper 32 bits hold the index of the launch that failed, and the
// lower 32 bits its CUDA error.
FUSED_EXPORT int64_t fused_walk(const char* program, const char* addresses) {
  const auto take = [&] { return fused::take_argument<int64_t>(program); };
  for (int64_t launch = 0, launches = take(); launch < launches; ++launch) {
    const auto entry = reinterpret_cast<int (*)(const char*)>(take());
    const int64_t slot_count = take(), pointer_count = take();
    int64_t slots[fused::kMostSlots];
    for (int64_t slot = 0; slot < slot_count; ++slot) slots[slot] = take();
    for (int64_t pointer = 0; pointer < pointer_count; ++pointer) {
      const int64_t slot = take();
      const char* address = addresses + 8 * take();
      slots[slot] += fused::take_argument<int64_t>(address);
    }
    if (const int status = entry(reinterpret_cast<const char*>(slots))) return launch << 32 | status;
  }
  return 0;
}

FUSED_EXPORT const char* fused_error_text(int status) {
  return cudaGetErrorString(static_cast<cudaError_t>(status));
}
