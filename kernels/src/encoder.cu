// Each token's row of the embedding, plus its position's where there is such a table. The gradient
// is embedding.cu's. Defines: floatX; VEC, a number of neighbouring columns that divides C.
#include "common.cuh"

KERNEL(128)
encoder_forward(floatX* out /* B, T, C */, const int* tokens /* B, T */, const floatX* wte,
                const floatX* wpe, const int* start /* 1 */, int B, int T, i64 C) {
    const i64 token = tokens[blockIdx.x], position = *start + blockIdx.x % T;
    for (int column = threadIdx.x * VEC; column < C; column += 128 * VEC) {
        const auto word = load<VEC>(wte + token * C + column);
        const auto place = wpe ? load<VEC>(wpe + position * C + column) : Pack<floatX, VEC>{};
        Pack<float, VEC> sum;
        UNROLL for (int i = 0; i < VEC; i++) sum[i] = word[i] + place[i];
        store(out + blockIdx.x * C + column, sum);
    }
}
