// The functions that a formula can call. As in NumPy, none of them hides a NaN.
//
// Defines: FAST, for approximations that are good enough for bf16; PACKED, for pair.cuh.
#pragma once
#include "common.cuh"

namespace language {

// The compiler may not join these into a multiply-add, as it would in one kernel and not the next.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float subtract(float a, float b) { return __fadd_rn(a, -b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }

#if FAST
INLINE float exp(float x) { return fast_exp2(x * LOG2E); }
INLINE float log(float x) { return multiply(fast_log2(x), 1 / LOG2E); }
INLINE float tanh(float x) { return fast_tanh(x); }
INLINE float divide(float a, float b) { return multiply(a, fast_reciprocal(b)); }
INLINE float max(float a, float b) { return max_or_nan(a, b); }
INLINE float sqrt(float x) { return fast_exp2(0.5f * fast_log2(x)); }
// For a tiny x the logarithm is off by up to 3e-7, and x itself is the better value.
INLINE float log1p(float x) { return fminf(x, log(1 + x) + 3e-7f); }
INLINE float power(float a, float b) {
    // A negative base needs a whole exponent: for any other, its logarithm gives the NaN.
    const bool whole = b == floorf(b);
    const bool odd = whole & 0.5f * b != floorf(0.5f * b);
    float result = fast_exp2(b * fast_log2(whole ? fabsf(a) : a));
    if (odd & a < 0) result = -result;
    // Without an early return, the compiler sees when many elements need the same power.
    if (b == 0) result = 1;
    if (b == 2) result = multiply(a, a);
    return result;
}
#else
INLINE float exp(float x) { return expf(x); }
INLINE float log(float x) { return logf(x); }
INLINE float tanh(float x) { return tanhf(x); }
INLINE float divide(float a, float b) { return a / b; }
INLINE float max(float a, float b) { return a > b || a != a ? a : b; }
INLINE float sqrt(float x) { return sqrtf(x); }
INLINE float log1p(float x) { return log1pf(x); }
INLINE float power(float a, float b) { return powf(a, b); }
#endif

INLINE float abs(float x) { return fabsf(x); }
INLINE float min(float a, float b) { return -max(-a, -b); }
INLINE float relu(float x) { return max(x, 0); }
// A ReLU that ends a body. If PACKED, pair.cuh applies it as it rounds.
INLINE float last_relu(float x) { return PACKED ? x : relu(x); }
// These two start alike, as one is the other's derivative. Past 30 they are 1 and x, to fp32's last
// bit.
INLINE float sigmoid(float x) {
    const float e = exp(min(x, 30));
    return divide(e, 1 + e);
}
INLINE float softplus(float x) { return max(x, log1p(exp(min(x, 30)))); }
// As in Python. The nearest whole number is the quotient or one too many, as the remainder shows.
INLINE float floor_divide(float a, float b) {
    const float nearest = rintf(a * (1 / b));
    return fmaf(-nearest, b, a) * b < 0 ? nearest - 1 : nearest;
}
INLINE float modulo(float a, float b) { return fmaf(-floor_divide(a, b), b, a); }
INLINE float where(float condition, float a, float b) { return condition != 0 ? a : b; }

}  // namespace language

// The same where positions decide: each result is the nearest float, so that all back ends pick the
// same keys. The long ones are calls, which the compiler lifts out of a loop where it can.
namespace exact {

using language::abs, language::max, language::min, language::relu, language::where;
using language::add, language::floor_divide, language::modulo, language::multiply,
    language::subtract;
INLINE float divide(float a, float b) { return a / b; }
INLINE float sqrt(float x) { return sqrtf(x); }
PURE_CALL float exp(double x) { return ::exp(x); }
PURE_CALL float log(double x) { return ::log(x); }
PURE_CALL float tanh(double x) { return ::tanh(x); }
PURE_CALL float power(double a, double b) { return ::pow(a, b); }
PURE_CALL float sigmoid(double x) { return 1 / (1 + ::exp(-x)); }
PURE_CALL float softplus(double x) { return x > 40 ? x : ::log1p(::exp(x)); }

}  // namespace exact
