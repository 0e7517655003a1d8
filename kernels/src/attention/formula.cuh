// The attention's formula, as functions that all attention kernels share. formula_code.py writes
// their bodies from the formula's tree.
//
// They take x = q . k, before any scale. The numerator and each of its slopes come in two parts:
// one for each score, and a factor that a whole row shares, which a kernel applies only once.
//
// Defines: FORM; LEARNED, the number of learned scalars; CONSTANTS; FAST, for approximations that
// are good enough for bf16; PACKED, for pair.cuh; and the bodies.
#pragma once
#include "common.cuh"

enum Form { BARE, SUM, SOFTMAX };   // the weight is F, F / (C + sum) or softmax(F)
constexpr float LOWEST = -3.4e38f;  // a first maximum, finite so that F may be -inf for some keys

// What a formula may read besides the score.
struct Place {
    float i, j;      // the query's position and the key's
    float distance;  // i - j, which many of a thread's scores have in common
    float h, H;
    float scale;                     // s = x * scale
    float learned[LEARNED + 1];      // one spare, as an array cannot be empty
    float constants[CONSTANTS + 1];  // the formula's branches that a whole head shares
};

// The functions of the language. As in NumPy, none of them hides a NaN.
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
// These two start alike, as one is the other's slope. Past 30 they are 1 and x, to fp32's last bit.
INLINE float sigmoid(float x) {
    const float e = exp(min(x, 30));
    return divide(e, 1 + e);
}
INLINE float softplus(float x) { return max(x, log1p(exp(min(x, 30)))); }
INLINE float where(float condition, float a, float b) { return condition != 0 ? a : b; }

}  // namespace language

// The same where positions decide: each result is the nearest float, so that all back ends pick the
// same keys. The long ones are calls, which the compiler lifts out of a loop where it can.
namespace exact {

using language::abs, language::max, language::min, language::relu, language::where;
using language::add, language::multiply, language::subtract;
INLINE float divide(float a, float b) { return a / b; }
INLINE float sqrt(float x) { return sqrtf(x); }
PURE_CALL float exp(double x) { return ::exp(x); }
PURE_CALL float log(double x) { return ::log(x); }
PURE_CALL float tanh(double x) { return ::tanh(x); }
PURE_CALL float power(double a, double b) { return ::pow(a, b); }
PURE_CALL float sigmoid(double x) { return 1 / (1 + ::exp(-x)); }
PURE_CALL float softplus(double x) { return x > 40 ? x : ::log1p(::exp(x)); }

}  // namespace exact

// `learned` is (LEARNED, H).
INLINE Place place_of_head(int head, int H, float scale, const float* learned) {
    Place at = {0, 0, 0, float(head), float(H), scale};
    UNROLL for (int k = 0; k < LEARNED; k++) at.learned[k] = learned[k * H + head];
    [[maybe_unused]] float* out = at.constants;
    CONSTANT_VALUES;
    return at;
}

// F = numerator * numerator_factor. Under a softmax the factor is positive.
INLINE float numerator(float x, const Place& at) { NUMERATOR; }
INLINE float numerator_factor(const Place& at) { NUMERATOR_FACTOR; }

// dF/dx = slope * slope_factor. Under a softmax a whole head shares the factor.
INLINE float slope(float x, const Place& at) { SLOPE; }
INLINE float slope_factor(const Place& at) { SLOPE_FACTOR; }

// The same for each learned scalar.
INLINE void learned_slopes(float* out, float x, const Place& at) { LEARNED_SLOPES; }
INLINE void learned_factors(float* out, const Place& at) { LEARNED_FACTORS; }

// The C of F / (C + sum). Where it is learned, it is scalar number LEARNED_OFFSET; else that is -1.
INLINE float offset(const Place& at) { OFFSET; }
