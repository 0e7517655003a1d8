// The attention's formula, as functions that all attention kernels share. formula/code.py writes
// their bodies from the formula's tree.
//
// They take x = q . k, before any scale. The numerator and each of its derivatives come in two
// parts: one for each score, and a factor that a whole row shares, which a kernel applies only
// once.
//
// Defines: FORM; the numbers of LEARNED scalars and of CONSTANTS; whether the formula reads
// DOCUMENTS, FORGETS, is MASKED or has an OWN_TERM, and whether its BODY_LEARNS; the functions'
// bodies; and those of language.cuh.
#pragma once
#include "language.cuh"

enum Form { BARE, SUM, SOFTMAX };  // the weight is F, F / (C + sum) or softmax(F)
constexpr float LOWEST = -3.4e38f;

// A value for each token and head, in two floats: its rounding, and what that lacks.
typedef Pack<float, 2> RunningSum;
INLINE float difference(RunningSum a, RunningSum b) { return __fadd_rn(a[0] - b[0], a[1] - b[1]); }

// What a formula may read besides the score. An array has one spare, as it cannot be empty.
struct Place {
    float h, H, layer, layers;
    float scale;  // s = x * scale
    float learned[LEARNED + 1];
    float constants[CONSTANTS + 1];  // the formula's branches that a whole head shares
    const int* documents;            // of this sequence's tokens
    const RunningSum* sums;          // of this head's rates of forgetting
    RunningSum own_sums[2];          // in a fused kernel, those of this thread's two rows

    float i, j;      // the query's position and the key's
    float distance;  // i - j, which many of a thread's scores have in common
    float same_doc, forget;
};

// `learned` is (LEARNED, H). `documents` and `sums` are this sequence's and this head's own.
INLINE Place place_of_head(int head, int H, int layer, int layers, float scale,
                           const float* learned, const int* documents, const float* sums) {
    Place at = {float(head), float(H), float(layer), float(layers), scale};
    UNROLL for (int k = 0; k < LEARNED; k++) at.learned[k] = learned[k * H + head];
    [[maybe_unused]] float* out = at.constants;
    CONSTANT_VALUES;
    at.documents = documents;
    at.sums = reinterpret_cast<const RunningSum*>(sums);
    return at;
}

INLINE Place place_of_pair(Place at, int query, int key) {
    at.i = query;
    at.j = key;
    at.distance = query - key;
    if (DOCUMENTS) at.same_doc = at.documents[query] == at.documents[key];
    if (FORGETS) at.forget = difference(at.sums[query], at.sums[key]);
    return at;
}

// In softmax(where(C, F, -inf)), this is C. The fused kernels apply it as they do the causal mask.
INLINE bool visible(const Place& at) { VISIBLE; }

// F = numerator * numerator_factor. Under a softmax the factor is positive.
INLINE float numerator(float x, const Place& at) {
    if (MASKED && !FAST && !visible(at)) return -INF;
    NUMERATOR;
}
INLINE float numerator_factor(const Place& at) { NUMERATOR_FACTOR; }

// dF/dx = grad(0) * grad_factor, and dF/dforget = grad(GRADS - 1) * forget_factor. Under a softmax,
// and if the formula FORGETS, a whole head shares the factors. term_grad is the same for G.
INLINE float grad(int which, float x, const Place& at, bool of_term = false) {
    float out[2 * GRADS];
    GRAD_VALUES;
    return out[2 * which + of_term];
}
INLINE float term_grad(int which, float x, const Place& at) { return grad(which, x, at, true); }
INLINE float grad_factor(const Place& at) { GRAD_FACTOR; }
INLINE float forget_factor(const Place& at) { FORGET_FACTOR; }

// The same for each learned scalar.
INLINE void learned_grads(float* out, float x, const Place& at) { LEARNED_GRADS; }
INLINE void learned_factors(float* out, const Place& at) { LEARNED_FACTORS; }

// The G of F / (C + sum(G)), and its derivatives, whose factors are those of F's. All 0 if there is
// none.
INLINE float term(float x, const Place& at) { TERM; }
INLINE void learned_term_grads(float* out, float x, const Place& at) { LEARNED_TERM_GRADS; }

// The C of a sum, or a softmax's sink.
INLINE float offset(const Place& at) { OFFSET; }
INLINE void learned_offset_grads(float* out, const Place& at) { LEARNED_OFFSET_GRADS; }

// A sink counts as one more key, whose value is 0. A softmax that has none gets one at LOWEST,
// where it matters only to a row with no other key: that row then gives 0, and not 0 / 0.
INLINE float clamped(float sink) { return language::min(language::max(sink, LOWEST), -LOWEST); }

// A gradient of 0 stays 0, though the derivative be infinite, as that of a sink at -inf may be.
INLINE float chained(float gradient, float grad) { return gradient == 0 ? 0 : gradient * grad; }
