// The loss of a row of logits and, in their place, its gradient. The second pass needs the first
// one's total, so the row waits in shared memory, as far as it fits: device memory is read once and
// written once. Defines: floatX.
#include "common.cuh"

constexpr int THREADS = 512, VEC = 16 / sizeof(floatX), IN_FLIGHT = 4;
typedef Pack<floatX, VEC> Logits;

KERNEL(THREADS, 2)
cross_entropy(float* losses /* rows */, floatX* logits /* rows, padded */,
              const int* targets /* rows */, int rows, int vocab, int padded, int kept,
              float scale) {
    floatX* row = logits + i64(blockIdx.x) * padded;
    auto waiting = [](int first) {
        return shared_pointer<floatX>(dynamic_shared() + first * sizeof(floatX));
    };
    auto without_padding = [&](Logits x, int first) {
        if (first + VEC > vocab) {
            UNROLL for (int i = 0; i < VEC; i++) if (first + i >= vocab) x.set(i, floatX(-INF));
        }
        return x;
    };
    const int target = targets[blockIdx.x];
    const float target_logit = row[max(target, 0)];
    float peak = -1e30f,
          total = 0;  // in units of log 2; finite, for threads that meet only padding
    for (int start = threadIdx.x * VEC; start < padded; start += IN_FLIGHT * THREADS * VEC) {
        Logits loaded[IN_FLIGHT];
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            loaded[n] = load<VEC>(row + min(start + n * THREADS * VEC, padded - VEC));
        }
        UNROLL for (int n = 0; n < IN_FLIGHT; n++) {
            const int first = start + n * THREADS * VEC;
            if (first >= padded) break;
            if (first < kept) *reinterpret_cast<Logits*>(waiting(first)) = loaded[n];
            const Logits x = without_padding(loaded[n], first);
            float highest = x[0];
            UNROLL for (int i = 1; i < VEC; i++) highest = fmaxf(highest, x[i]);
            const float new_peak = fmaxf(peak, highest * LOG2E);
            total *= fast_exp2(peak - new_peak), peak = new_peak;
            UNROLL for (int i = 0; i < VEC; i++) total += fast_exp2(x[i] * LOG2E - peak);
        }
    }
    const float row_peak = block_reduce<THREADS>(peak, Max());
    const float lse = row_peak + log2f(block_reduce<THREADS>(total * fast_exp2(peak - row_peak)));
    if (threadIdx.x == 0) losses[blockIdx.x] = target < 0 ? 0 : lse / LOG2E - target_logit;
    if (target < 0) scale = 0;
    for (int first = threadIdx.x * VEC; first < padded; first += THREADS * VEC) {
        const Logits x = without_padding(
            first < kept ? load<VEC>(waiting(first)) : load<VEC>(row + first), first);
        Pack<float, VEC> gradient;
        UNROLL for (int i = 0; i < VEC; i++) gradient[i] = scale * fast_exp2(x[i] * LOG2E - lse);
        if (u32(target - first) < VEC) {
            UNROLL for (int i = 0; i < VEC; i++) if (first + i == target) gradient[i] -= scale;
        }
        store(row + first, gradient);
    }
}
