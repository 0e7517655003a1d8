// Rotary positions, in place. A block takes a token, and turns its q and k. A thread takes both
// halves of its pairs, so that nobody reads what another has already turned.
// Defines: floatX; THREADS; VEC, a number of neighbouring values that divides half a head.
#include "common.cuh"

// `table` has each pair's cosine and sine. A `sign` of -1 turns back, which is the backward.
KERNEL(THREADS)
rotary_qkv(floatX* qkv /* B, T, 3, H, D */, const float* table /* T, D / 2, 2 */, int B, int T,
           int H, int D, float sign) {
    // An item is one pack of a head's first half, with its partner in the second.
    const u32 packs = D / 2 / VEC;
    for (u32 item = threadIdx.x; item < 2 * H * packs; item += THREADS) {
        const int column = item % packs * VEC;
        floatX* x = qkv + (i64(blockIdx.x) * 3 * H + item / packs) * D + column;
        const auto x1 = load<VEC>(x);
        const auto x2 = load<VEC>(x + D / 2);
        const auto angles = load<2 * VEC>(table + i64(blockIdx.x % T) * D + 2 * column);
        Pack<float, VEC> y1, y2;
        UNROLL for (int i = 0; i < VEC; i++) {
            const float cos = angles[2 * i];
            const float sin = sign * angles[2 * i + 1];
            y1[i] = x1[i] * cos + x2[i] * -sin;
            y2[i] = x2[i] * cos + x1[i] * sin;
        }
        store(x, y1);
        store(x + D / 2, y2);
    }
}
