// QK-norm, in place: each head of q and of k is divided by the root of its mean square. A rotation
// changes no length, so this may come after it. Fused attention does the backward itself.
//
// Defines: floatX; THREADS; D, the head size; VEC, which divides it; TEAM, the lanes that share a
// head; EPSILON.
#include "common.cuh"

// Calls work(offset of a head in qkv, its number in `norms`, whether it exists) for these lanes.
template <class Work>
INLINE void for_own_head(i64 tokens, int H, Work work) {
    const i64 heads = tokens * 2 * H;
    const i64 wanted = (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
    const i64 head = min(wanted, heads - 1);  // spare lanes still take part in their warp's sums
    work((head + head / (2 * H) * H) * D, head, wanted < heads);
}

// The mean of a times b over a head.
INLINE float mean_product(const floatX* a, const floatX* b) {
    float sum = 0;
    for (int d = threadIdx.x % TEAM * VEC; d < D; d += TEAM * VEC) {
        const auto left = load<VEC>(a + d), right = load<VEC>(b + d);
        UNROLL for (int i = 0; i < VEC; i++) sum += left[i] * right[i];
    }
    return warp_reduce<TEAM>(sum) / D;
}

// x = (x - share * other) * factor
INLINE void update(floatX* x, const floatX* other, float share, float factor) {
    for (int d = threadIdx.x % TEAM * VEC; d < D; d += TEAM * VEC) {
        const auto left = load<VEC>(x + d), right = load<VEC>(other + d);
        Pack<float, VEC> result;
        UNROLL for (int i = 0; i < VEC; i++) result[i] = (left[i] - share * right[i]) * factor;
        store(x + d, result);
    }
}

// `norms` gets what each head was multiplied by.
KERNEL(THREADS)
qk_norm_forward(floatX* qkv /* tokens, 3, H, D */, float* norms /* tokens, 2, H */, i64 tokens,
                int H) {
    for_own_head(tokens, H, [&](i64 at, i64 head, bool exists) {
        const float inverse = rsqrtf(mean_product(qkv + at, qkv + at) + EPSILON);
        if (!exists) return;
        update(qkv + at, qkv + at, 0, inverse);
        norms[head] = inverse;
    });
}

// The part of the gradient that lies along the head itself changes only its length, and is lost.
KERNEL(THREADS)
qk_norm_backward(floatX* dqkv /* tokens, 3, H, D */, const floatX* qkv /* tokens, 3, H, D */,
                 const float* norms /* tokens, 2, H */, i64 tokens, int H) {
    for_own_head(tokens, H, [&](i64 at, i64 head, bool exists) {
        const float along = mean_product(dqkv + at, qkv + at);
        if (exists) update(dqkv + at, qkv + at, along, norms[head]);
    });
}
