// Attention's weights and their backward, on whole matrices of x = q . k in fp32: a warp for each
// row. attention_dq.cu has the equations.
// Defines: WARPS, the rows of a block; and those of formula.cuh.
#include "formula.cuh"

// One query's row of x, and what its weights need of the whole row.
struct Row {
    const float* x;
    Place at;
    int i;
    float peak = LOWEST;  // softmax's highest numerator
    float divisor = 1;

    INLINE Row(const float* scores, i64 row, int T, int H, float scale, const float* learned)
        : x(scores + row * T), at(place_of_head(row / T, H, scale, learned)), i(row % T) {
        at.i = i;
        const int lane = threadIdx.x % 32;
        if constexpr (FORM == SOFTMAX) {
            for (int j = lane; j <= i; j += 32) peak = fmaxf(peak, numerator(x[j], key(j)));
            peak = warp_reduce(peak, Max());
        }
        if constexpr (FORM != BARE) {
            float total = 0;
            for (int j = lane; j <= i; j += 32) total += f(j);
            divisor = offset(at) + warp_reduce(total);
            if (FORM == SOFTMAX && divisor == 0) divisor = 1;  // a row with no key gives 0
        }
    }
    INLINE Place key(int j) const {
        Place place = at;
        place.j = j;
        place.distance = i - j;
        return place;
    }
    INLINE float f(int j) const {
        const float value = numerator(x[j], key(j));
        if constexpr (FORM == SOFTMAX) return expf((value - peak) * numerator_factor(at));
        return value * numerator_factor(at);
    }
    INLINE float weight(int j) const { return f(j) / divisor; }
};

KERNEL(32 * WARPS)
weights_forward(float* weights /* H, T, T */, const float* scores /* H, T, T */,
                const float* learned /* LEARNED, H */, int H, int T, float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    const Row row(scores, index, T, H, scale, learned);
    for (int j = threadIdx.x % 32; j < T; j += 32) {
        weights[index * T + j] = j <= row.i ? row.weight(j) : 0;
    }
}

// The weights' gradient becomes that of x. `learned_sums` gets each row's share of dtheta.
KERNEL(32 * WARPS)
weights_backward(float* gradient /* H, T, T */, float* learned_sums /* T, LEARNED, H */,
                 const float* scores /* H, T, T */, const float* learned /* LEARNED, H */, int H,
                 int T, float scale) {
    const i64 index = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
    if (index >= i64(H) * T) return;
    const int lane = threadIdx.x % 32;
    const Row row(scores, index, T, H, scale, learned);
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
        float dx = 0;
        const float chain = FORM == SOFTMAX ? row.weight(j) : 1 / row.divisor;
        if (j <= row.i && chain != 0) {  // a hidden key's slope may be infinite
            const float centred = dw[j] - expected;
            dx = slope_factor(row.at) * chain * centred * slope(row.x[j], row.key(j));
            float slopes[LEARNED + 1];
            learned_slopes(slopes, row.x[j], row.key(j));
            UNROLL for (int n = 0; n < LEARNED; n++) dlearned[n] += chain * centred * slopes[n];
        }
        dw[j] = dx;
    }
    float factors[LEARNED + 1];
    learned_factors(factors, row.at);
    UNROLL for (int n = 0; n < LEARNED; n++) {
        float sum = warp_reduce(dlearned[n]) * factors[n];
        if (n == LEARNED_OFFSET) sum -= expected / row.divisor;
        if (lane == 0) learned_sums[(row.i * LEARNED + n) * H + index / T] = sum;
    }
}
