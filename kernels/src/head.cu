// The head's passes, which head.cuh explains.
// Defines: floatX; THREADS; VEC, a number of neighbouring columns that divides the model's width;
// and those of head.cuh.
#include "head.cuh"

// From fp32 logits to P. A warp takes a patch. `exponents` gets the log2 of each target's P.
// On Hopper, matmul_exp.cu does this in the matmul's epilogue.
KERNEL(THREADS)
head_exp(floatX* p /* rows, PADDED */, float* patches /* rows, PADDED/128, 2 */,
         float* exponents /* rows */, const float* logits /* rows, PADDED */,
         const float* log_counts /* PADDED/128 */, const int* targets /* rows */, int vocab,
         int rows) {
    const i64 first = 4 * (i64(blockIdx.x) * THREADS + threadIdx.x);
    const i64 row = first / PADDED;
    const int column = first % PADDED;
    if (row >= rows) return;

    Pack<float, 4> values = load<4>(logits + first);
    float highest = -INF;
    UNROLL for (int i = 0; i < 4; i++) {
        if (column + i >= vocab) values[i] = -INF;
        highest = fmaxf(highest, values[i]);
    }
    const float reference = reference_for(warp_reduce(highest, Max()) * LOG2E);
    const float offset = count_in_bits(log_counts, column) - reference;

    float sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        const float exponent = fmaf(values[i], LOG2E, offset);
        if (column + i == targets[row]) exponents[row] = exponent;
        values[i] = fast_exp2(exponent);
        sum += values[i];
    }
    store(p + first, values);
    sum = warp_reduce(sum);
    if (threadIdx.x % 32 == 0) patch_at(patches, row, column) = {reference, sum};
}

INLINE void rescale_patch(floatX* p, float factor) {
    for (int first = 0; first < PATCH; first += 8) {
        const auto stored = load<8>(p + first);
        Pack<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++) values[i] = stored[i] * factor;
        store(p + first, values);
    }
}

// Each row's loss, its factor of scale / Z, and the target's share of its gradient. A block takes a
// row. A target of -1 is not scored.
KERNEL(THREADS)
head_losses(float* losses /* rows */, float* factors /* rows */, floatX* p /* rows, PADDED */,
            float* patches /* rows, PADDED/128, 2 */, const float* exponents /* rows */,
            const int* targets /* rows */, int rows, float scale) {
    const i64 row = blockIdx.x;
    p += row * PADDED;

    // Bring all patches to the highest of their references, and add up their sums.
    float reference = -INF;
    for (int column = threadIdx.x * PATCH; column < PADDED; column += THREADS * PATCH) {
        reference = fmaxf(reference, patch_at(patches, row, column).reference);
    }
    reference = block_reduce<THREADS>(reference, Max());
    float total = 0;
    for (int column = threadIdx.x * PATCH; column < PADDED; column += THREADS * PATCH) {
        const Patch patch = patch_at(patches, row, column);
        const float factor = fast_exp2(patch.reference - reference);
        if (patch.reference < reference) rescale_patch(p + column, factor);
        total += factor * patch.sum;
    }
    total = block_reduce<THREADS>(total);

    const int target = targets[row];
    if (threadIdx.x > 0) return;
    if (target < 0) {
        losses[row] = factors[row] = 0;
        return;
    }
    const float exponent = exponents[row] + (patch_at(patches, row, target).reference - reference);
    losses[row] = (log2f(total) - exponent) / LOG2E;
    factors[row] = scale / total;
    p[target] = floatX(fast_exp2(exponent) - total);
}

// out = x, with each row times its factor.
KERNEL(THREADS)
head_scale(floatX* out /* rows, C */, const floatX* x /* rows, C */,
           const float* factors /* rows */, int rows, int C) {
    const u32 first = VEC * (blockIdx.x * THREADS + threadIdx.x);
    if (first / C >= rows) return;
    const auto stored = load<VEC>(x + first);
    Pack<float, VEC> values;
    UNROLL for (int i = 0; i < VEC; i++) values[i] = stored[i] * factors[first / C];
    store(out + first, values);
}
