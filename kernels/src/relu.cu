// Causal ReLU on stored scores: weights = max(scale * s, 0) / (i + 1)^alpha where j <= i, and 0
// above the diagonal. A warp takes a row, so the power is computed once for many elements, and
// nothing above the diagonal is read. Defines: floatX; VEC, a number of neighbouring columns that
// divides the length.
#include "common.cuh"

constexpr int WARPS = 4,
              BATCH = 4;  // rows of a block; packs that a thread loads before it needs the first

// out = factor * x where the score is positive. `out` may be either input: a thread reads its packs
// before it writes.
template <bool X_IS_SCORES>
INLINE void gate_row(floatX* out, const floatX* x, const floatX* scores, i64 rows, int seq,
                     float scale, float alpha) {
    const i64 row = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (row >= rows) return;
    const int i = row % seq;
    const float factor = scale * powf(i + 1, -alpha);
    out += row * seq, x += row * seq, scores += row * seq;
    for (int first = threadIdx.x % 32 * VEC; first < seq; first += BATCH * 32 * VEC) {
        Pack<floatX, VEC> s[BATCH] = {}, values[BATCH] = {};
        UNROLL for (int n = 0, j = first; n < BATCH; n++, j += 32 * VEC) {
            if (j <= i)
                s[n] = load<VEC>(scores + j), values[n] = X_IS_SCORES ? s[n] : load<VEC>(x + j);
        }
        UNROLL for (int n = 0, j = first; n < BATCH; n++, j += 32 * VEC) {
            Pack<float, VEC> gated;
            UNROLL for (int k = 0; k < VEC; k++) {
                const float score = s[n][k], product = factor * values[n][k],
                            kept = score > 0 ? product : score;
                gated[k] = j + k > i || score <= 0
                               ? 0
                               : kept;  // a NaN fails both comparisons, and is handed on
            }
            if (j < seq) store(out + j, gated);
        }
    }
}

KERNEL(WARPS * 32)
relu_forward(floatX* weights /* rows, seq */, const floatX* scores /* rows, seq */, i64 rows,
             int seq, float scale, float alpha) {
    gate_row<true>(weights, scores, scores, rows, seq, scale, alpha);
}

KERNEL(WARPS * 32)
relu_backward(floatX* dscores /* rows, seq */, const floatX* dweights /* rows, seq */,
              const floatX* scores /* rows, seq */, i64 rows, int seq, float scale, float alpha) {
    gate_row<false>(dscores, dweights, scores, rows, seq, scale, alpha);
}
