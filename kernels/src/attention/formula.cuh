// The attention's formula, as functions that all attention kernels share. formula_code.py writes
// their bodies from the formula's tree.
//
// They take x = q . k, before any scale. The numerator and each of its slopes come in two parts:
// one for each score, and a factor that a whole row shares, which a kernel applies only once.
//
// Defines: FORM; the numbers of LEARNED scalars and of CONSTANTS; whether the formula reads
// DOCUMENTS, is MASKED or has an OWN_TERM, and whether its BODY_LEARNS; the functions' bodies; and
// those of language.cuh.
#pragma once
#include "language.cuh"

enum Form { BARE, SUM, SOFTMAX };  // the weight is F, F / (C + sum) or softmax(F)
constexpr float LOWEST = -3.4e38f;

// What a formula may read besides the score. An array has one spare, as it cannot be empty.
struct Place {
    float h, H, layer, layers;
    float scale;  // s = x * scale
    float learned[LEARNED + 1];
    float constants[CONSTANTS + 1];  // the formula's branches that a whole head shares
    const int* documents;            // of this sequence's tokens

    float i, j;      // the query's position and the key's
    float distance;  // i - j, which many of a thread's scores have in common
    float same_doc;
};

// `learned` is (LEARNED, H).
INLINE Place place_of_head(int head, int H, int layer, int layers, float scale,
                           const float* learned, const int* documents) {
    Place at = {float(head), float(H), float(layer), float(layers), scale};
    UNROLL for (int k = 0; k < LEARNED; k++) at.learned[k] = learned[k * H + head];
    [[maybe_unused]] float* out = at.constants;
    CONSTANT_VALUES;
    at.documents = documents;
    return at;
}

INLINE Place place_of_pair(Place at, int query, int key) {
    at.i = query;
    at.j = key;
    at.distance = query - key;
    if (DOCUMENTS) at.same_doc = at.documents[query] == at.documents[key];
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

// dF/dx = slope * slope_factor. Under a softmax a whole head shares the factor.
INLINE float slope(float x, const Place& at) { SLOPE; }
INLINE float slope_factor(const Place& at) { SLOPE_FACTOR; }

// The same for each learned scalar.
INLINE void learned_slopes(float* out, float x, const Place& at) { LEARNED_SLOPES; }
INLINE void learned_factors(float* out, const Place& at) { LEARNED_FACTORS; }

// The G of F / (C + sum(G)), and its slopes, whose factors are those of F's. All 0 if there is
// none.
INLINE float term(float x, const Place& at) { TERM; }
INLINE float term_slope(float x, const Place& at) { TERM_SLOPE; }
INLINE void learned_term_slopes(float* out, float x, const Place& at) { LEARNED_TERM_SLOPES; }

// The C of a sum, or a softmax's sink.
INLINE float offset(const Place& at) { OFFSET; }
INLINE void learned_offset_slopes(float* out, const Place& at) { LEARNED_OFFSET_SLOPES; }

// A sink counts as one more key, whose value is 0. A softmax that has none gets one at LOWEST,
// where it matters only to a row with no other key: that row then gives 0, and not 0 / 0.
INLINE float clamped(float sink) { return language::min(language::max(sink, LOWEST), -LOWEST); }

// Adds one pair's share to the learned scalars' gradients, before the row's factors. `chain` is
// the weight under a softmax.
INLINE void add_dlearned(float* sums, float x, const Place& at, float chain, float dw,
                         float expected) {
    float of_f[LEARNED + 1], of_g[LEARNED + 1];
    learned_slopes(of_f, x, at);
    learned_term_slopes(of_g, x, at);
    UNROLL for (int n = 0; n < LEARNED; n++) {
        if constexpr (OWN_TERM) sums[n] += chain * (dw * of_f[n] - expected * of_g[n]);
        if constexpr (!OWN_TERM) sums[n] += chain * (dw - expected) * of_f[n];
    }
}
