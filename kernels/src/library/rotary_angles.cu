// The library's rotary embedding: y = x cos + x_rot sin, from angles. A thread takes its few angles
// through all the heads, so that a sine costs little beside the bytes moved.
// Defines: floatX; THREADS; VEC, a number of neighbouring values that divides the plane.
#include "common.cuh"

typedef Pack<float, VEC> Floats;
typedef Pack<floatX, VEC> Values;

INLINE void store_turned(floatX* to, const Values& x, const Floats& cos, const Values& x_rot,
                         const Floats& sin) {
    Floats y;
    UNROLL for (int i = 0; i < VEC; i++) y[i] = x[i] * cos[i] + x_rot[i] * sin[i];
    store(to, y);
}

INLINE void store_product(floatX* to, const Values& x, const Floats& factor) {
    Floats y;
    UNROLL for (int i = 0; i < VEC; i++) y[i] = x[i] * factor[i];
    store(to, y);
}

// Calls work(offset, cos, sin) for this thread's pack in each head. `plane` is the number of values
// in one head.
template <class Work>
INLINE void for_each_head(const float* angles, i64 batch, int heads, i64 plane, Work work) {
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    if (first >= batch * plane) return;
    const Floats radians = load<VEC>(angles + first);
    Floats cos, sin;
    UNROLL for (int i = 0; i < VEC; i++) {
        // Whole turns come off in fp64: __sinf is wrong at late positions, and sinf slow.
        const double turns = radians[i] * 0.15915494309189535;  // 1 / (2 pi)
        sincospif(2 * float(turns - rint(turns)), &sin[i], &cos[i]);
    }
    i64 at = first + first / plane * (heads - 1) * plane;
#pragma unroll 1
    for (int head = 0; head < heads; head++) {
        work(at, cos, sin);
        at += plane;
    }
}

// For q and k at once. All four loads come before the first store.
KERNEL(THREADS, 8)
rotary_forward(floatX* out_q /* batch, heads, plane */, floatX* out_k /* batch, heads, plane */,
               const float* angles /* batch, plane */, const floatX* q /* batch, heads, plane */,
               const floatX* q_rot /* batch, heads, plane */,
               const floatX* k /* batch, heads, plane */,
               const floatX* k_rot /* batch, heads, plane */, i64 batch, int heads, i64 plane) {
    for_each_head(angles, batch, heads, plane, [&](i64 at, const Floats& cos, const Floats& sin) {
        const Values x[] = {load<VEC>(q + at), load<VEC>(q_rot + at), load<VEC>(k + at),
                            load<VEC>(k_rot + at)};
        store_turned(out_q + at, x[0], cos, x[1], sin);
        store_turned(out_k + at, x[2], cos, x[3], sin);
    });
}

// dx = dout cos and dx_rot = dout sin, for q and for k.
KERNEL(THREADS)
rotary_backward(floatX* dq /* batch, heads, plane */, floatX* dq_rot /* batch, heads, plane */,
                floatX* dk /* batch, heads, plane */, floatX* dk_rot /* batch, heads, plane */,
                const float* angles /* batch, plane */,
                const floatX* dout_q /* batch, heads, plane */,
                const floatX* dout_k /* batch, heads, plane */, i64 batch, int heads, i64 plane) {
    for_each_head(angles, batch, heads, plane, [&](i64 at, const Floats& cos, const Floats& sin) {
        const Values of_q = load<VEC>(dout_q + at);
        const Values of_k = load<VEC>(dout_k + at);
        store_product(dq + at, of_q, cos);
        store_product(dq_rot + at, of_q, sin);
        store_product(dk + at, of_k, cos);
        store_product(dk_rot + at, of_k, sin);
    });
}
