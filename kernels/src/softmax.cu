// Causal softmax on whole matrices of scores, in place, for the plain attention: a warp for each
// row.
#include "common.cuh"

KERNEL(128) softmax_forward(float* scores /* rows, T */, i64 rows, int T, float scale) {
    const i64 row = blockIdx.x * 4ll + threadIdx.x / 32;
    if (row >= rows) return;
    const int lane = threadIdx.x % 32, i = row % T;
    float *s = scores + row * T, peak = -INF, total = 0;
    for (int j = lane; j <= i; j += 32) peak = fmaxf(peak, s[j]);
    peak = warp_reduce(peak, Max());
    for (int j = lane; j <= i; j += 32) total += s[j] = expf((s[j] - peak) * scale);
    total = warp_reduce(total);
    for (int j = lane; j < T; j += 32) s[j] = j <= i ? s[j] / total : 0;
}

// The weights' gradient becomes the scores'.
KERNEL(128)
softmax_backward(float* gradient /* rows, T */, const float* weights /* rows, T */, i64 rows, int T,
                 float scale) {
    const i64 row = blockIdx.x * 4ll + threadIdx.x / 32;
    if (row >= rows) return;
    const int lane = threadIdx.x % 32, i = row % T;
    const float* w = weights + row * T;
    float *dw = gradient + row * T, expected = 0;
    for (int j = lane; j <= i; j += 32) expected += w[j] * dw[j];
    expected = warp_reduce(expected);
    for (int j = lane; j < T; j += 32) dw[j] = j <= i ? scale * w[j] * (dw[j] - expected) : 0;
}
