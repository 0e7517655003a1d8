// Dropout as a pass of its own: out = (x + bias) * mask. A block takes a row, and a thread eight
// columns at a time. The fast path does this inside layernorm.cu.
// Defines: floatX; THREADS; those of dropout.cuh.
#include "dropout.cuh"

KERNEL(THREADS)
dropout(floatX* out /* rows, C */, const floatX* x /* rows, C */, const floatX* bias /* C */,
        const u32* counters /* 3 */, u32 place, u32 seq, int rows, i64 C) {
    for (int first = 8 * threadIdx.x; first < C; first += 8 * THREADS) {
        const auto factors = dropout_factors(counters, place, seq, blockIdx.x, first / 8);
        UNROLL for (int i = 0; i < 8 && first + i < C; i++) {
            const i64 at = blockIdx.x * C + first + i;
            out[at] = floatX((x[at] + (bias ? float(bias[first + i]) : 0.f)) * factors[i]);
        }
    }
}
