// GELU as a pass of its own, where matmul.cu does not run. The forward stores the slope in place of
// the input, so the backward is one multiplication. Each thread takes one pack.
//
// Defines: floatX; THREADS; VEC, a number of neighbouring values that divides the size.
#include "gelu.cuh"

// x = gelu(x), and slope = gelu'(x).
KERNEL(THREADS) gelu_forward(floatX* x /* size */, floatX* slope /* size */, i64 size) {
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    if (first >= size) return;
    const auto inputs = load<VEC>(x + first);
    Pack<float, VEC> values, slopes;
    UNROLL for (int i = 0; i < VEC; i++) {
        const Gelu y = gelu<false>(inputs[i]);
        values[i] = y.value;
        slopes[i] = y.slope;
    }
    store(x + first, values);
    store(slope + first, slopes);
}

// slope *= dout.
KERNEL(THREADS) gelu_backward(floatX* slope /* size */, const floatX* dout /* size */, i64 size) {
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    if (first >= size) return;
    const auto slopes = load<VEC>(slope + first);
    const auto gradients = load<VEC>(dout + first);
    Pack<float, VEC> products;
    UNROLL for (int i = 0; i < VEC; i++) products[i] = slopes[i] * gradients[i];
    store(slope + first, products);
}
