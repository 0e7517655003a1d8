// Each token's row of the embedding, plus its position's where there is such a table. A block takes
// one token. The gradient is embedding.cu's.
// Defines: floatX; THREADS; VEC, a number of neighbouring columns that divides C.
#include "common.cuh"

KERNEL(THREADS)
encoder_forward(floatX* out /* B, T, C */, const int* tokens /* B, T */, const floatX* wte,
                const floatX* wpe, const int* start /* 1 */, int B, int T, i64 C) {
    const i64 token = tokens[blockIdx.x];
    const i64 position = *start + blockIdx.x % T;
    for (int column = threadIdx.x * VEC; column < C; column += THREADS * VEC) {
        const auto word = load<VEC>(wte + token * C + column);
        const auto place = wpe ? load<VEC>(wpe + position * C + column) : Pack<floatX, VEC>{};
        Pack<float, VEC> sum;
        UNROLL for (int i = 0; i < VEC; i++) sum[i] = word[i] + place[i];
        store(out + blockIdx.x * C + column, sum);
    }
}
