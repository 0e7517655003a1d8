// The embedding and its gradient.
// Defines: floatX; THREADS; VEC, a number of neighbouring columns that divides C.
#include "common.cuh"

// Each token's row of wte, plus its position's where there is such a table. A block takes a token.
KERNEL(THREADS)
embedding_forward(floatX* out /* B, T, C */, const int* tokens /* B, T */, const floatX* wte,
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

// dtable[tokens[row]] += dout[row]. A token may occur many times, and threads that added to its
// row at once would lose each other's terms. Atomic additions would lose none, but their order, and
// so their rounding, would differ on every run.
//
// So each number of the table has one owner: a thread takes one column for every gridDim.y-th id,
// and goes through the rows in order. embedding_sorted.cu does the same faster, by sorting them.
KERNEL(THREADS)
embedding_backward(float* dtable, const floatX* dout /* N, C */, const int* tokens /* N */, int N,
                   i64 C) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= C) return;
    for (int row = 0; row < N; row++) {
        const int token = tokens[row];
        if (token % gridDim.y == blockIdx.y) dtable[token * C + column] += dout[row * C + column];
    }
}
