// Attention's weights and their backward, on whole matrices of x = q . k in fp32: a warp for each
// row. attention_dq.cu has the equations.
// Defines: WARPS, the rows of a block; and those of formula.cuh.
#include "formula.cuh"

// One query's row of x, and what its weights need of the whole row.
struct Row {
    const float* x;
    Place at;
    int i;
    float peak;              // softmax's highest numerator
    float offset_share = 1;  // what the offset adds to the divisor when it grows by 1
    float divisor = 1;

    INLINE Row(const float* scores, const Place& head, int query)
        : x(scores), at(place_of_pair(head, query, query)), i(query) {
        const int lane = threadIdx.x % 32;
        if constexpr (FORM == SOFTMAX) {
            const float sink = clamped(offset(at) / numerator_factor(at));
            peak = sink;
            for (int j = lane; j <= i; j += 32) peak = fmaxf(peak, numerator(x[j], key(j)));
            peak = warp_reduce(peak, Max());
            offset_share = expf((sink - peak) * numerator_factor(at));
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
        if constexpr (FORM == SOFTMAX) return expf((value - peak) * numerator_factor(at));
        return value * numerator_factor(at);
    }
    INLINE float weight(int j) const { return f(j) / divisor; }
};

KERNEL(32 * WARPS)
weights_forward(float* weights /* H, T, T */, const float* scores /* H, T, T */,
                const float* learned /* LEARNED, H */, const int* documents /* T */, int layer,
                int layers, int H, int T, float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    const Place head = place_of_head(index / T, H, layer, layers, scale, learned, documents);
    const Row row(scores + index * T, head, index % T);
    for (int j = threadIdx.x % 32; j < T; j += 32) {
        weights[index * T + j] = j <= row.i ? row.weight(j) : 0;
    }
}

// The weights' gradient becomes that of x. `learned_sums` gets each row's share of dtheta.
KERNEL(32 * WARPS)
weights_backward(float* gradient /* H, T, T */, float* learned_sums /* T, LEARNED, H */,
                 const float* scores /* H, T, T */, const float* learned /* LEARNED, H */,
                 const int* documents /* T */, int layer, int layers, int H, int T, float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    const int lane = threadIdx.x % 32;
    const Place head = place_of_head(index / T, H, layer, layers, scale, learned, documents);
    const Row row(scores + index * T, head, index % T);
    float* dw = gradient + index * T;

    // E, the weights' mean of dw.
    float expected = 0;
    if constexpr (FORM != BARE) {
        for (int j = lane; j <= row.i; j += 32) expected += row.weight(j) * dw[j];
        expected = warp_reduce(expected);
    }

    // Through the divisor, and then along each slope.
    float dlearned[LEARNED + 1] = {};
    for (int j = lane; j < T; j += 32) {
        float chain = 0;
        if (j <= row.i) chain = FORM == SOFTMAX ? row.weight(j) : 1 / row.divisor;
        float dx = 0;
        if (chain != 0) {  // a hidden key's slope may be infinite
            const float x = row.x[j];
            const Place at = row.key(j);
            const float factor = slope_factor(at) * chain;
            dx = factor * (dw[j] - expected) * slope(x, at);
            if (OWN_TERM) dx = factor * (dw[j] * slope(x, at) - expected * term_slope(x, at));
            add_dlearned(dlearned, x, at, chain, dw[j], expected);
        }
        dw[j] = dx;
    }
    float factors[LEARNED + 1], of_offset[LEARNED + 1];
    learned_factors(factors, row.at);
    learned_offset_slopes(of_offset, row.at);
    UNROLL for (int n = 0; n < LEARNED; n++) {
        float sum = warp_reduce(dlearned[n]) * factors[n];
        if (of_offset[n] != 0) sum -= expected * row.offset_share * of_offset[n] / row.divisor;
        if (lane == 0) learned_sums[(row.i * LEARNED + n) * H + index / T] = sum;
    }
}
