// Attention while sampling: a block for each new token and head. The time goes on waiting for the
// cache, so many warps take a few keys each, and keep a softmax of their own until the end.
// Defines: floatX; D, the head size; RELU.
#include "common.cuh"

constexpr int EACH = ceil_div(D, 32), KEYS = EACH <= 4 ? 4 : 1, WARPS = EACH <= 4 ? 32 : 1;

KERNEL(32 * WARPS)
attention_cached(floatX* out /* T, H, D */, floatX* cache /* capacity, 2, H, D */,
                 const floatX* qkv /* T, 3, H, D */, const int* start /* 1 */, int capacity, int T,
                 int H, float scale, float alpha) {
    __shared__ float peaks[WARPS], totals[WARPS], sums[WARPS][D];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, old = *start,
              position = old + blockIdx.x;
    const i64 C = H * D;
    cache += blockIdx.y * D, qkv += blockIdx.y * D;
    auto at = [&](const floatX* head, int i) {
        return lane + 32 * i < D ? float(head[lane + 32 * i]) : 0.f;
    };
    float q[EACH], y[EACH] = {}, peak = -1e30f, total = 0;
    for (int i = 0; i < EACH; i++) q[i] = at(qkv + blockIdx.x * 3 * C, i) * scale;
    for (int first = warp * KEYS; first <= position; first += WARPS * KEYS) {
        float s[KEYS] = {}, v[KEYS][EACH];
        UNROLL for (int n = 0; n < KEYS; n++) {
            // New keys are read from qkv: other blocks may not have cached them yet.
            const int j = min(first + n, position);
            const floatX* k = j < old ? cache + j * 2 * C : qkv + (j - old) * 3 * C + C;
            for (int i = 0; i < EACH; i++) s[n] += q[i] * at(k, i), v[n][i] = at(k + C, i);
        }
        UNROLL for (int n = 0; n < KEYS; n++) {
            const float score = warp_reduce(s[n]), new_peak = fmaxf(peak, score);
            if (first + n > position) break;
            const float shrink = RELU ? 1 : expf(peak - new_peak);
            const float w = RELU ? (score < 0 ? 0 : score) : expf(score - new_peak);
            for (int i = 0; i < EACH; i++) y[i] = y[i] * shrink + w * v[n][i];
            peak = new_peak, total = total * shrink + w;
        }
    }
    if (lane == 0) peaks[warp] = peak, totals[warp] = total;
    __syncthreads();
    const float highest = warp_reduce(peaks[lane % WARPS], Max());
    const float all = warp_reduce(lane < WARPS ? totals[lane] * expf(peaks[lane] - highest) : 0);
    const float factor = RELU ? powf(position + 1, -alpha) : expf(peak - highest) / all;
    for (int i = 0; i < EACH && lane + 32 * i < D; i++) sums[warp][lane + 32 * i] = y[i] * factor;
    __syncthreads();
    for (int d = threadIdx.x; d < D; d += 32 * WARPS) {
        float sum = 0;
        for (int w = 0; w < WARPS; w++) sum += sums[w][d];
        out[blockIdx.x * C + blockIdx.y * D + d] = floatX(sum);
        for (int part = 0; part < 2; part++) {
            cache[(2 * position + part) * C + d] = qkv[(3 * blockIdx.x + 1 + part) * C + d];
        }
    }
}
