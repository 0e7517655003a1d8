// Attention's weights and their backward, on whole matrices of x = q . k in fp32: a warp for each
// row. attention_dq.cu has the equations.
// Defines: WARPS, the rows of a block; and those of formula.cuh.
#include "formula.cuh"

// One query's row of x, and what its weights need of the whole row.
struct Row {
    const float* x;
    Place at;
    int i;
    float row_max;           // softmax's highest numerator
    float offset_share = 1;  // what the offset adds to the divisor when it grows by 1
    float divisor = 1;

    INLINE Row(const float* scores, const Place& head, int query)
        : x(scores), at(place_of_pair(head, query, query)), i(query) {
        const int lane = threadIdx.x % 32;
        if constexpr (FORM == SOFTMAX) {
            const float sink = clamped(offset(at) / numerator_factor(at));
            row_max = sink;
            for (int j = lane; j <= i; j += 32) row_max = fmaxf(row_max, numerator(x[j], key(j)));
            row_max = warp_reduce(row_max, Max());
            offset_share = expf((sink - row_max) * numerator_factor(at));
        }
        if constexpr (FORM != BARE) {
            float total = 0;
            for (int j = lane; j <= i; j += 32) total += OWN_TERM ? term(x[j], key(j)) : f(j);
            divisor = (FORM == SOFTMAX ? offset_share : offset(at)) + warp_reduce(total);
        }
    }
    INLINE Place key(int j) const { return place_of_pair(at, i, j); }
    INLINE float f(int j) const {
        const float value = numerator(x[j], key(j));
        if constexpr (FORM == SOFTMAX) return expf((value - row_max) * numerator_factor(at));
        return value * numerator_factor(at);
    }
    INLINE float weight(int j) const { return f(j) / divisor; }
};

KERNEL(32 * WARPS)
weights_forward(float* weights /* H, T, T */, const float* scores /* H, T, T */,
                const float* learned /* LEARNED, H */, const int* documents /* T */,
                const float* sums /* H, (T+63)/64*64, 2 */, int layer, int layers, int H, int T,
                float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    sums += index / T * ceil_div(T, 64) * 128;
    const Place head = place_of_head(index / T, H, layer, layers, scale, learned, documents, sums);
    const Row row(scores + index * T, head, index % T);
    for (int j = threadIdx.x % 32; j < T; j += 32) {
        weights[index * T + j] = j <= row.i ? row.weight(j) : 0;
    }
}

// The weights' gradient becomes that of x. `learned_sums` gets each row's share of dtheta.
// If the formula FORGETS, the scores become forget's gradient.
KERNEL(32 * WARPS)
weights_backward(float* gradient /* H, T, T */, float* learned_sums /* T, LEARNED, H */,
                 float* scores /* H, T, T */, const float* learned /* LEARNED, H */,
                 const int* documents /* T */, const float* sums /* H, (T+63)/64*64, 2 */,
                 int layer, int layers, int H, int T, float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    const int lane = threadIdx.x % 32;
    sums += index / T * ceil_div(T, 64) * 128;
    const Place head = place_of_head(index / T, H, layer, layers, scale, learned, documents, sums);
    const Row row(scores + index * T, head, index % T);
    float* dw = gradient + index * T;

    // delta, the weights' mean of dw.
    float delta = 0;
    if constexpr (FORM != BARE) {
        for (int j = lane; j <= row.i; j += 32) delta += row.weight(j) * dw[j];
        delta = warp_reduce(delta);
    }

    // Through the divisor, and then along each derivative.
    float dlearned[LEARNED + 1] = {};
    for (int j = lane; j < T; j += 32) {
        float chain = 0;
        if (j <= row.i) chain = FORM == SOFTMAX ? row.weight(j) : 1 / row.divisor;
        float dx[GRADS] = {};
        if (chain != 0) {  // a hidden key's derivative may be infinite
            const float x = row.x[j];
            const Place at = row.key(j);
            UNROLL for (int n = 0; n < GRADS; n++) {
                dx[n] = chain * (dw[j] - delta) * grad(n, x, at);
                if (OWN_TERM)
                    dx[n] = chain * (dw[j] * grad(n, x, at) - delta * term_grad(n, x, at));
            }
            float of_f[LEARNED + 1], of_g[LEARNED + 1];
            learned_grads(of_f, x, at);
            learned_term_grads(of_g, x, at);
            UNROLL for (int n = 0; n < LEARNED; n++) {
                if (OWN_TERM) dlearned[n] += chain * (dw[j] * of_f[n] - delta * of_g[n]);
                if (!OWN_TERM) dlearned[n] += chain * (dw[j] - delta) * of_f[n];
            }
        }
        dw[j] = chained(dx[0], grad_factor(row.at));
        if (FORGETS) scores[index * T + j] = chained(dx[GRADS - 1], forget_factor(row.at));
    }
    float factors[LEARNED + 1], of_offset[LEARNED + 1];
    learned_factors(factors, row.at);
    learned_offset_grads(of_offset, row.at);
    UNROLL for (int n = 0; n < LEARNED; n++) {
        float sum = warp_reduce(dlearned[n]) * factors[n];
        sum += chained(-delta * row.offset_share / row.divisor, of_offset[n]);
        if (lane == 0) learned_sums[(row.i * LEARNED + n) * H + index / T] = sum;
    }
}

// A running sum's gradient is its row's sum of forget's gradient, less its column's.
KERNEL(32 * WARPS)
sums_backward(const float* dforget /* H, T, T */, float* dsums /* H, T */, int H, int T) {
    const int index = blockIdx.x * 32 * WARPS + threadIdx.x;
    if (index >= H * T) return;
    const i64 t = index % T;
    dforget += (index - t) * T;
    double sum = 0;
    for (i64 j = 0; j < t; j++) sum += dforget[t * T + j];
    for (i64 i = t + 1; i < T; i++) sum -= dforget[i * T + t];
    dsums[index] = sum;
}
