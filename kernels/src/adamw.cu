// Clipping and AdamW over all weights at once. The norm never visits the host: each block of the
// update adds up the first kernel's few partial sums for itself, all in the same order.
// Defines: floatX; THREADS; VEC, the weights that a thread takes at a time; CHUNK, the weights that
// share a decay flag; SUBSET, whether m and v are only for the chunks of weights in `chunks`.
#include "common.cuh"

struct Settings {  // AdamWSettings of kernels/adamw.py
    float lr, decay, beta1, beta2, correction1, correction2, epsilon, max_norm, scale;
};

// The grid walks over the weights: this thread's first, and the distance to its next.
INLINE i64 first_weight() { return (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC; }
INLINE i64 stride() { return i64(gridDim.x) * THREADS * VEC; }

// Each block's share of the gradient's sum of squares.
KERNEL(THREADS)
gradient_norm(float* squares /* blocks */, const float* grads /* size */, i64 size, int blocks) {
    static_assert(VEC == 4, "the sum below has four terms");
    float sum = 0;
#pragma unroll 4
    for (i64 first = first_weight(); first < size; first += stride()) {
        const auto g = load<VEC>(grads + first);
        sum += g[0] * g[0] + g[1] * g[1] + g[2] * g[2] + g[3] * g[3];
    }
    sum = block_reduce<THREADS>(sum);
    if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

KERNEL(THREADS)
adamw(floatX* params /* size */, float* master /* size */, float* m /* count */,
      float* v /* count */, float* norm /* 1 */, const float* grads /* size */,
      const u8* decayed /* count/CHUNK */, const float* settings /* 9 */,
      const float* squares /* blocks */, i64 size, int blocks, const int* chunks /* count/CHUNK */,
      i64 count) {
    const Settings s = *reinterpret_cast<const Settings*>(settings);

    // Finish the norm. If it is infinite or NaN, no weight may change.
    float sum = 0;
    for (int i = threadIdx.x; i < blocks; i += THREADS) sum += squares[i];
    const float length = s.scale * sqrtf(block_reduce<THREADS>(sum));
    if (first_weight() == 0) *norm = length;
    if (!(length < INF)) return;

    const float scale = s.scale * s.max_norm / fmaxf(length, s.max_norm);  // with clipping
    const float unbias1 = 1 / s.correction1;
    const float unbias2 = 1 / s.correction2;
    for (i64 first = first_weight(); first < (SUBSET ? count : size); first += stride()) {
        // `first` counts in m and v, and `at` in the weights.
        const i64 at = SUBSET ? i64(chunks[first / CHUNK]) * CHUNK + first % CHUNK : first;
        auto weight = load<VEC>(master + at);
        auto mean = load<VEC>(m + first);
        auto square = load<VEC>(v + first);
        const auto gradient = load<VEC>(grads + at);
        const float decay = decayed[first / CHUNK] * s.decay;
        UNROLL for (int i = 0; i < VEC; i++) {
            const float g = gradient[i] * scale;
            mean[i] += (1 - s.beta1) * (g - mean[i]);
            square[i] += (1 - s.beta2) * (g * g - square[i]);
            const float step =
                __fdividef(mean[i] * unbias1, sqrtf(square[i] * unbias2) + s.epsilon);
            weight[i] -= s.lr * (step + decay * weight[i]);
        }
        store(master + at, weight);
        store(m + first, mean);
        store(v + first, square);
        store(params + at, weight);  // rounded to floatX
    }
}

KERNEL(THREADS) round_weights(floatX* params /* size */, const float* master /* size */, i64 size) {
    for (i64 first = first_weight(); first < size; first += stride()) {
        store(params + first, load<VEC>(master + first));
    }
}
