// GELU as a pass of its own, where matmul.cu does not run. The MLP's width is a multiple of 4.
// Defines: floatX.
#include "gelu.cuh"

KERNEL(256) gelu_forward(floatX* x /* size */, floatX* slope /* size */, i64 size) {
    const i64 first = (blockIdx.x * 256ll + threadIdx.x) * 4;
    if (first >= size) return;
    const auto u = load<4>(x + first);
    Pack<float, 4> values, slopes;
    UNROLL for (int i = 0; i < 4; i++) {
        const Gelu y = gelu<false>(u[i]);
        values[i] = y.value, slopes[i] = y.slope;
    }
    store(x + first, values), store(slope + first, slopes);
}

KERNEL(256) gelu_backward(floatX* slope /* size */, const floatX* dout /* size */, i64 size) {
    const i64 first = (blockIdx.x * 256ll + threadIdx.x) * 4;
    if (first >= size) return;
    const auto slopes = load<4>(slope + first), gradients = load<4>(dout + first);
    Pack<float, 4> products;
    UNROLL for (int i = 0; i < 4; i++) products[i] = slopes[i] * gradients[i];
    store(slope + first, products);
}
