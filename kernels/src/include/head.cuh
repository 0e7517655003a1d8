// The head: from a row's logits to its cross-entropy and their gradient. Logits are never rounded
// to bf16, as OpenAI's lie near -100, where that would move them by up to 0.25. What is stored is
//
//     P = exp(logit - reference)
//
// which bf16 holds to 1 part in 500 at any size. With Z a row's sum of P, the logits' gradient is
//
//     (P, less Z at the target) / Z
//
// and 1 / Z goes to the narrow side of the backward's two matmuls, or into FP8's cast.
//
// The row's maximum is not known in time to be its reference. So each patch of 128 logits takes the
// multiple of 120 bits that is nearest to its own maximum. As a rule all of a row's patches agree,
// and where they do not, head_losses rescales the lower ones.
//
// Defines: PADDED, the vocabulary in whole patches.
#pragma once
#include "common.cuh"

constexpr int PATCH = 128;
constexpr int PATCHES = PADDED / PATCH;

// Exponents are in bits, as the hardware's exponential has base 2.
INLINE float reference_for(float highest) { return 120 * rintf(highest * (1.f / 120)); }

// What a sampled softmax adds to a patch's exponents. It is too small to matter to the reference.
INLINE float count_in_bits(const float* log_counts, int column) {
    return log_counts && column < PADDED ? log_counts[column / PATCH] * LOG2E : 0;
}

// What a patch of a row leaves beside its P.
struct alignas(8) Patch {
    float reference, sum;
};

INLINE Patch& patch_at(float* patches, i64 row, int column) {
    return reinterpret_cast<Patch*>(patches)[row * PATCHES + column / PATCH];
}
