// Causal ReLU with its temperature, on stored scores:
//
//     weights[i, j] = max(scores[i, j] / temperature, 0) / (i + 1)^alpha   if j <= i, and else 0
//
// A warp takes a row, so the power is computed once for many elements, and nothing above the
// diagonal is read. The backward is the same gate, with dweights passing through it.
//
// Defines: floatX; WARPS, in a block; VEC, a number of neighbouring columns that divides `seq`.
#include "common.cuh"

constexpr int AHEAD = 4;          // packs that a thread loads before it needs the first
constexpr int STRIDE = 32 * VEC;  // columns from one of a thread's packs to its next

// out = factor * x where the score is positive. `out` may be either input, since a thread reads its
// packs before it writes them.
template <bool X_IS_SCORES>
INLINE void gate_row(floatX* out, const floatX* x, const floatX* scores, i64 rows, int seq,
                     float temperature, float alpha) {
    const i64 row = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (row >= rows) return;
    const int i = row % seq;
    const float factor = powf(i + 1, -alpha) / temperature;
    out += row * seq;
    x += row * seq;
    scores += row * seq;

    for (int first = threadIdx.x % 32 * VEC; first < seq; first += AHEAD * STRIDE) {
        // Start all the loads, so that their waits overlap.
        Pack<floatX, VEC> s[AHEAD] = {};
        Pack<floatX, VEC> values[AHEAD] = {};
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const int j = first + n * STRIDE;
            if (j > i) continue;
            s[n] = load<VEC>(scores + j);
            values[n] = X_IS_SCORES ? s[n] : load<VEC>(x + j);
        }
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const int j = first + n * STRIDE;
            Pack<float, VEC> gated;
            UNROLL for (int k = 0; k < VEC; k++) {
                // A NaN score fails both comparisons, and is handed on.
                const float score = s[n][k];
                const float product = factor * values[n][k];
                const float kept = score > 0 ? product : score;
                gated[k] = j + k > i || score <= 0 ? 0 : kept;
            }
            if (j < seq) store(out + j, gated);
        }
    }
}

KERNEL(WARPS * 32)
relu_forward(floatX* weights /* rows, seq */, const floatX* scores /* rows, seq */, i64 rows,
             int seq, float temperature, float alpha) {
    gate_row<true>(weights, scores, scores, rows, seq, temperature, alpha);
}

KERNEL(WARPS * 32)
relu_backward(floatX* dscores /* rows, seq */, const floatX* dweights /* rows, seq */,
              const floatX* scores /* rows, seq */, i64 rows, int seq, float temperature,
              float alpha) {
    gate_row<false>(dscores, dweights, scores, rows, seq, temperature, alpha);
}
