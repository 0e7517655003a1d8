// Attention while sampling: a block for each new token and head. The time goes on waiting for the
// cache, so many warps take a few keys each, and keep sums of their own until the end.
// Defines: floatX; D, the head size; WARPS, in a block; and those of formula.cuh.
#include "formula.cuh"

constexpr int EACH = ceil_div(D, 32);    // a lane's share of a head's columns
constexpr int KEYS = EACH <= 4 ? 4 : 1;  // that a warp has in flight

// Column lane + 32 i of a head.
INLINE float column(const floatX* head, int i) {
    const int d = threadIdx.x % 32 + 32 * i;
    return d < D ? float(head[d]) : 0.f;
}

KERNEL(32 * WARPS, 1)
attention_cached(floatX* out /* T, H, D */, floatX* cache /* capacity, 2, H, D */,
                 const floatX* qkv /* T, 3, H, D */, const float* learned /* LEARNED, H */,
                 const int* documents /* capacity */,
                 const float* running_sums /* H, (capacity+63)/64*64, 2 */, int layer, int layers,
                 const int* start /* 1 */, int capacity, int T, int H, float scale) {
    __shared__ float maxima[WARPS], totals[WARPS], sums[WARPS][D];
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    const int cached = *start;
    const int position = cached + blockIdx.x;
    const i64 C = H * D;
    cache += blockIdx.y * D;
    qkv += blockIdx.y * D;
    running_sums += i64(blockIdx.y) * ceil_div(capacity, 64) * 128;
    Place at = place_of_head(blockIdx.y, H, layer, layers, scale, learned, documents, running_sums);
    at.i = position;
    const float factor = numerator_factor(at);

    float q[EACH], y[EACH] = {};
    for (int i = 0; i < EACH; i++) q[i] = column(qkv + blockIdx.x * 3 * C, i);
    float row_max = LOWEST;
    float total = 0;
    for (int first = warp * KEYS; first <= position; first += WARPS * KEYS) {
        // Load a few keys and values. New ones come from qkv: their blocks may not have run yet.
        float x[KEYS] = {}, v[KEYS][EACH];
        UNROLL for (int n = 0; n < KEYS; n++) {
            const int j = min(first + n, position);
            const floatX* k = j < cached ? cache + j * 2 * C : qkv + (j - cached) * 3 * C + C;
            for (int i = 0; i < EACH; i++) {
                x[n] += q[i] * column(k, i);
                v[n][i] = column(k + C, i);
            }
        }
        // y += f v. Softmax's f is exp(F - maximum), so the sums shrink when the maximum grows.
        UNROLL for (int n = 0; n < KEYS && first + n <= position; n++) {
            at = place_of_pair(at, position, first + n);
            const float product = warp_reduce(x[n]);
            float f = __fmul_rn(numerator(product, at), factor);
            float shrink = 1;
            if constexpr (FORM == SOFTMAX) {
                const float new_max = fmaxf(row_max, f);
                shrink = expf(row_max - new_max);
                f = expf(f - new_max);
                row_max = new_max;
            }
            for (int i = 0; i < EACH; i++) y[i] = y[i] * shrink + f * v[n][i];
            total = total * shrink + (OWN_TERM ? term(product, at) : f);
        }
    }

    // Bring the warps to one maximum, and divide. Outside a softmax no maximum has moved.
    if (lane == 0) {
        maxima[warp] = row_max;
        totals[warp] = total;
    }
    __syncthreads();
    const float sink = FORM == SOFTMAX ? clamped(offset(at)) : LOWEST;
    const float highest = fmaxf(warp_reduce(maxima[lane % WARPS], Max()), sink);
    const float sum = warp_reduce(lane < WARPS ? totals[lane] * expf(maxima[lane] - highest) : 0);
    const float divisor = (FORM == SOFTMAX ? expf(sink - highest) : offset(at)) + sum;
    const float share = FORM == BARE ? 1 : expf(row_max - highest) / divisor;
    for (int i = 0; i < EACH && lane + 32 * i < D; i++) sums[warp][lane + 32 * i] = y[i] * share;
    __syncthreads();

    // Add up the warps' shares, and put this token's key and value in the cache.
    for (int d = threadIdx.x; d < D; d += 32 * WARPS) {
        float whole = 0;
        for (int w = 0; w < WARPS; w++) whole += sums[w][d];
        out[blockIdx.x * C + blockIdx.y * D + d] = floatX(whole);
        for (int part = 0; part < 2; part++) {
            cache[(2 * position + part) * C + d] = qkv[(3 * blockIdx.x + 1 + part) * C + d];
        }
    }
}
