// The functions that a generated formula calls. Each mirrors an entry in fused_backend/formula/grammar.py. They
// also compile for the host, where the tests compare them with torch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#undef NDEBUG  // an index out of range must stop the program
#include <cassert>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#define FUSED_MATH __host__ __device__ __forceinline__

namespace fused::math {

#ifdef __CUDA_ARCH__
// Never contracted into a multiply-add: identical boxes must have an IoU of exactly 1, as in eager.
FUSED_MATH float mul(float a, float b) { return __fmul_rn(a, b); }
// ex2.approx.ftz flushes subnormal results to zero, so this computes exp(x / 2) and squares it. __expf would take
// five instructions.
FUSED_MATH float exp(float x) {
  float root;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(mul(x, .72134752044448170f)));
  return mul(root, root);
}
// Both instructions flush subnormal numbers to zero. That does not matter to the result, and guarding against it
// would double the instruction count.
FUSED_MATH float sigmoid(float x) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(mul(x, -1.4426950408889634f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.f + power));
  return inverse;
}

// torch propagates a NaN, whereas fmaxf and fminf return the other operand.
FUSED_MATH float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
FUSED_MATH float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
#else
FUSED_MATH float mul(float a, float b) { return a * b; }
FUSED_MATH float exp(float x) { return expf(x); }
FUSED_MATH float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
FUSED_MATH float maximum(float a, float b) { return a > b || a != a ? a : b; }
FUSED_MATH float minimum(float a, float b) { return a < b || a != a ? a : b; }
#endif

FUSED_MATH float add(float a, float b) { return a + b; }
FUSED_MATH float sub(float a, float b) { return a - b; }
FUSED_MATH float neg(float x) { return -x; }
FUSED_MATH float abs(float x) { return fabsf(x); }
FUSED_MATH float sign(float x) { return float(x > 0.f) - float(x < 0.f); }
FUSED_MATH float reciprocal(float x) { return 1.f / x; }
FUSED_MATH float sqrt(float x) { return sqrtf(x); }
FUSED_MATH float rsqrt(float x) { return 1.f / sqrtf(x); }
FUSED_MATH float expm1(float x) { return expm1f(x); }
FUSED_MATH float log(float x) { return logf(x); }
FUSED_MATH float log1p(float x) { return log1pf(x); }
FUSED_MATH float sin(float x) { return sinf(x); }
FUSED_MATH float cos(float x) { return cosf(x); }
FUSED_MATH float asin(float x) { return asinf(x); }
FUSED_MATH float acos(float x) { return acosf(x); }
FUSED_MATH float atan(float x) { return atanf(x); }
FUSED_MATH float erf(float x) { return erff(x); }
FUSED_MATH float tanh(float x) { return tanhf(x); }

// The exponent is a compile-time constant, so only one branch is compiled. The branches are torch's own special
// cases, plus the next few integer powers, which repeated multiplication gives to within 4 ulp.
FUSED_MATH float pow(float x, float exponent) {
  if (exponent == 0.f) return 1.f;
  if (exponent == 1.f) return x;
  if (exponent == 2.f) return mul(x, x);
  if (exponent == 3.f) return mul(mul(x, x), x);
  if (exponent == 4.f) return mul(mul(x, x), mul(x, x));
  if (exponent == 5.f) return mul(mul(mul(x, x), mul(x, x)), x);
  if (exponent == 6.f) return mul(mul(mul(x, x), mul(x, x)), mul(x, x));
  if (exponent == .5f) return sqrt(x);
  if (exponent == -.5f) return rsqrt(x);
  if (exponent == -1.f) return 1.f / x;
  if (exponent == -2.f) return 1.f / mul(x, x);
  return powf(x, exponent);
}

FUSED_MATH float clamp_min(float x, float low) { return maximum(x, low); }
FUSED_MATH float clamp_max(float x, float high) { return minimum(x, high); }
FUSED_MATH float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }
FUSED_MATH float hardtanh(float x, float low, float high) { return clamp(x, low, high); }
FUSED_MATH float relu(float x) { return maximum(x, 0.f); }
FUSED_MATH float leaky_relu(float x, float slope) { return x > 0.f ? x : mul(x, slope); }
FUSED_MATH float sigmoid_gate(float x, float y) { return mul(x, sigmoid(y)); }
FUSED_MATH float silu(float x) { return sigmoid_gate(x, x); }
FUSED_MATH float elu(float x, float alpha) { return x <= 0.f ? mul(alpha, expm1(x)) : x; }
FUSED_MATH float hardsigmoid(float x) { return mul(clamp(x + 3.f, 0.f, 6.f), 1.f / 6.f); }
FUSED_MATH float hardswish(float x) { return mul(x, hardsigmoid(x)); }
FUSED_MATH float softplus(float x, float beta, float threshold) {
  return x * beta > threshold ? x : log1p(expf(x * beta)) / beta;
}
// Evaluates log1p(t) as t times a polynomial, which is accurate to 2 ulp for t up to 1. log1pf would take twice the
// instructions.
FUSED_MATH float logsigmoid(float x) {
  const float t = exp(-abs(x));
  float quotient = 0;
  for (const float coefficient : {0.00521882996f, -0.0294774547f, 0.078241013f, -0.1367165f, 0.191149116f,
                                  -0.248472974f, 0.33320111f, -0.499995977f, 1.f}) {
    quotient = fmaf(quotient, t, coefficient);
  }
  return fmaf(-t, quotient, minimum(x, 0.f));
}
FUSED_MATH float logistic_loss(float x, float target, float pos_weight) {
  return mul(1.f - target, x) - mul(mul(pos_weight - 1.f, target) + 1.f, logsigmoid(x));
}
FUSED_MATH float xlogy(float x, float y) { return x == 0.f && y == y ? 0.f : mul(x, log(y)); }
FUSED_MATH float logaddexp(float a, float b) {
  return a == b && abs(a) == INFINITY ? a : maximum(a, b) - logsigmoid(abs(a - b));
}
FUSED_MATH float mish(float x) { return mul(x, tanh(log1p(expf(x)))); }
FUSED_MATH float gelu(float x) { return mul(.5f * x, 1.f + erf(x * .70710678118654752f)); }
FUSED_MATH float gelu_tanh(float x) {
  return mul(.5f * x, 1.f + tanh(.79788456080286536f * (x + .044715f * x * x * x)));
}

FUSED_MATH bool lt(float a, float b) { return a < b; }
FUSED_MATH bool le(float a, float b) { return a <= b; }
FUSED_MATH bool gt(float a, float b) { return a > b; }
FUSED_MATH bool ge(float a, float b) { return a >= b; }
FUSED_MATH bool eq(float a, float b) { return a == b; }
FUSED_MATH bool ne(float a, float b) { return a != b; }
FUSED_MATH bool logical_and(bool a, bool b) { return a && b; }
FUSED_MATH bool logical_or(bool a, bool b) { return a || b; }
FUSED_MATH bool logical_not(bool a) { return !a; }
FUSED_MATH float where(bool condition, float a, float b) { return condition ? a : b; }

FUSED_MATH int64_t int_add(int64_t a, int64_t b) { return uint64_t(a) + b; }
FUSED_MATH int64_t int_sub(int64_t a, int64_t b) { return uint64_t(a) - b; }
FUSED_MATH int64_t int_mul(int64_t a, int64_t b) { return uint64_t(a) * b; }
FUSED_MATH int64_t int_abs(int64_t x) { return x < 0 ? int_sub(0, x) : x; }
FUSED_MATH int64_t int_where(bool condition, int64_t a, int64_t b) { return condition ? a : b; }
FUSED_MATH bool int_eq(int64_t a, int64_t b) { return a == b; }
FUSED_MATH bool int_lt(int64_t a, int64_t b) { return a < b; }
// Asserts that `index` is in [0, size), and returns it in 32 bits. That is enough for a column index, and lets a
// comparison take one instruction. -2^62 is grammar.py's NO_INDEX, which passes the assertion and becomes -1.
FUSED_MATH int checked_index(int64_t index, int64_t size) {
  const bool index_is_in_range = uint64_t(index) < uint64_t(size);
  assert(index_is_in_range || index == -(1LL << 62));
  return index_is_in_range ? int(index) : -1;
}

FUSED_MATH float detach(float x) { return x; }
FUSED_MATH float round_float16(float x) { return __half2float(__float2half(x)); }
FUSED_MATH float round_bfloat16(float x) { return __bfloat162float(__float2bfloat16(x)); }

// A generated formula takes its division operator as an argument. This one is IEEE division.
struct Divide {
  FUSED_MATH float operator()(float a, float b) const { return a / b; }
};

#ifdef __CUDACC__
// A division without branches, which is exact wherever the quotient is representable. IEEE division takes a slow
// path for each zero numerator, and in an IoU most overlaps are zero. The results are valid only if `in_range` is
// still true afterwards; if it is not, the caller computes them again with CarefulDivide.
struct QuickDivide {
  bool in_range = true;

  __device__ __forceinline__ float operator()(float a, float b) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    const float estimate = a * inverse, quotient = fmaf(fmaf(-b, estimate, a), inverse, estimate);
    in_range &= fabsf(quotient) < INFINITY & fabsf(b) < 0x1p126f;
    return quotient;
  }
};

// Gives QuickDivide's bits wherever those are valid, and IEEE division's elsewhere. A result therefore does not
// depend on whether a neighbouring element forced the recomputation.
struct CarefulDivide {
  __device__ __forceinline__ float operator()(float a, float b) const {
    QuickDivide quick;
    const float quotient = quick(a, b);
    return quick.in_range ? quotient : a / b;
  }
};
#endif

}  // namespace fused::math
