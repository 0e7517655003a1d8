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

// The same with rotary.cu's work, in bf16, where each lane has one pack of the head. It reads q
// from `q_from`, which may be qkv. If `norms` is null, it only rotates.
KERNEL(THREADS)
rotary_qk_norm(floatX* qkv /* tokens, 3, H, D */, const floatX* q_from /* tokens, 3, H, D */,
               float* norms /* tokens, 2, H */, const float* table /* T, D/2, 2 */, int T,
               i64 tokens, int H) {
    for_own_head(tokens, H, [&](i64 at, i64 head, bool exists) {
        const int d = min(int(threadIdx.x % TEAM * VEC), D - VEC);
        const int partner = d < D / 2 ? d + D / 2 : d - D / 2;
        const floatX* from = (head % (2 * H) < H ? q_from : qkv) + at;
        const auto x = load<VEC>(from + d), other = load<VEC>(from + partner);
        const u32 position = u32(head / (2 * H)) % T;
        const auto angles = load<2 * VEC>(table + i64(position) * D + 2 * min(d, partner));
        const float inverse = norms ? rsqrtf(mean_product(from, from) + EPSILON) : 1;
        Pack<float, VEC> turned;
        UNROLL for (int i = 0; i < VEC; i++) {
            const float sin = d < partner ? -angles[2 * i + 1] : angles[2 * i + 1];
            turned[i] = (x[i] * angles[2 * i] + other[i] * sin) * inverse;
        }
        __syncwarp();  // all lanes have read their partner's pack
        if (!exists || threadIdx.x % TEAM * VEC >= D) return;
        store(qkv + at + d, turned);
        if (norms) norms[head] = inverse;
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
