// The loss of a row of logits and, in their place, its gradient. A block takes one row, in two
// passes. The second needs the first one's total, so the row's first `kept` logits wait in shared
// memory, and only the others are read twice. On an H100 all of GPT-2's fit.
// Defines: floatX, the type of the logits; THREADS; BLOCKS, how many share a multiprocessor; FP8,
// to write the gradient to `codes` instead.
#include "common.cuh"
#include "fp8.cuh"

constexpr int VEC = 16 / sizeof(floatX);  // logits in one load
constexpr int IN_FLIGHT = 4;              // loads that a thread starts before it waits for one
typedef Pack<floatX, VEC> Logits;

// The place in shared memory of the logits from column `first`.
INLINE floatX* waiting(int first) {
    return shared_pointer<floatX>(dynamic_shared() + first * sizeof(floatX));
}

// Columns past the vocabulary get minus infinity, and so a probability of 0.
INLINE Logits without_padding(Logits x, int first, int vocab) {
    if (first + VEC > vocab) {
        UNROLL for (int i = 0; i < VEC; i++) {
            if (first + i >= vocab) x.set(i, floatX(-INF));
        }
    }
    return x;
}

KERNEL(THREADS, BLOCKS)
cross_entropy(float* losses /* rows */, floatX* logits /* rows, padded */,
              u8* codes /* rows, padded */, const int* targets /* rows */, int rows, int vocab,
              int padded, int kept, float scale) {
    floatX* row = logits + i64(blockIdx.x) * padded;
    const int target = targets[blockIdx.x];  // -1 is not scored
    // Read before the second pass overwrites it: block_reduce makes all threads wait in between.
    const float target_logit = row[max(target, 0)];

    // First pass: each thread keeps its largest logit so far, and its sum of exp(logit - peak).
    // Logits are multiplied by log2(e), as the hardware's exponential has base 2.
    float peak = -1e30f;  // finite, for threads that meet only padding
    float total = 0;
    for (int start = threadIdx.x * VEC; start < padded; start += IN_FLIGHT * THREADS * VEC) {
        // A load that would start past the row's end reads its last logits, and is not used.
        Logits loaded[IN_FLIGHT];
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            loaded[n] = load<VEC>(row + min(start + n * THREADS * VEC, padded - VEC));
        }
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            const int first = start + n * THREADS * VEC;
            if (first >= padded) break;
            if (first < kept) *reinterpret_cast<Logits*>(waiting(first)) = loaded[n];
            const Logits x = without_padding(loaded[n], first, vocab);
            float highest = x[0];
            UNROLL for (int i = 1; i < VEC; i++) highest = fmaxf(highest, x[i]);
            const float new_peak = fmaxf(peak, highest * LOG2E);
            total *= fast_exp2(peak - new_peak);  // the sum so far, measured from the new peak
            peak = new_peak;
            UNROLL for (int i = 0; i < VEC; i++) total += fast_exp2(x[i] * LOG2E - peak);
        }
    }

    // Join the threads' sums into the base-2 log of softmax's denominator.
    const float row_peak = block_reduce<THREADS>(peak, Max());
    const float row_total = block_reduce<THREADS>(total * fast_exp2(peak - row_peak));
    const float log_total = row_peak + log2f(row_total);
    if (threadIdx.x == 0) losses[blockIdx.x] = target < 0 ? 0 : log_total / LOG2E - target_logit;
    if (target < 0) scale = 0;

    // Second pass: the gradient is the probabilities, less 1 at the target.
    for (int first = threadIdx.x * VEC; first < padded; first += THREADS * VEC) {
        const Logits loaded = first < kept ? load<VEC>(waiting(first)) : load<VEC>(row + first);
        const Logits x = without_padding(loaded, first, vocab);
        Pack<float, VEC> gradient;
        UNROLL for (int i = 0; i < VEC; i++) gradient[i] =
            scale * fast_exp2(x[i] * LOG2E - log_total);
        if (u32(target - first) < VEC) {  // in one comparison: first <= target < first + VEC
            UNROLL for (int i = 0; i < VEC; i++) {
                if (first + i == target) gradient[i] -= scale;
            }
        }
        if constexpr (FP8) {
            const u32 key = log_total < INF ? blockIdx.x + target : 0;
            store_fp8<true>(codes + i64(blockIdx.x) * padded + first, dithered(gradient, key));
        } else {
            store(row + first, gradient);
        }
    }
}
