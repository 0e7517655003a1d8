// The running sums of the forget gate's rates, and their gradient. A block takes one head of one
// sequence, and each thread a stretch of its tokens. forget.py says why the sums are in fp64.
// Defines: THREADS; MAX_RATE.
#include "common.cuh"

// Calls store(t, first + term(0) + ... + term(t)) for each t below `count`. A thread starts from
// exactly the sum at which the one before it ends, so that no sum is below the one before.
template <class Term, class Store>
INLINE void running_sums(double first, int count, Term term, Store store) {
    __shared__ double of_thread[THREADS];
    const int begin = threadIdx.x * ceil_div(count, THREADS);
    const int end = min(begin + ceil_div(count, THREADS), count);
    double own = 0;
#pragma unroll 8
    for (int t = begin; t < end; t++) own += term(t);
    of_thread[threadIdx.x] = own;
    __syncthreads();
    for (int thread = 0; thread < threadIdx.x; thread++) first += of_thread[thread];
    own = 0;
#pragma unroll 8
    for (int t = begin; t < end; t++) store(t, first + (own += term(t)));
}

KERNEL(THREADS)
forget_forward(float* __restrict__ sums /* B, H, padded, 2 */,
               const float* __restrict__ rates /* B, T, H */, const int* start /* 1 */, int B,
               int T, int H, int padded) {
    const int position = *start;
    sums += 2 * (i64(blockIdx.x) * padded + position);
    rates += i64(blockIdx.x / H) * T * H + blockIdx.x % H;
    auto rate = [&](int t) {
        const float given = t < T ? rates[i64(t) * H] : 0;
        return given < 0 ? INF - INF : given > MAX_RATE ? MAX_RATE : given;
    };
    auto store_sum = [&](int t, double sum) {
        store(sums + 2 * t, Pack<float, 2>{float(sum), float(sum - float(sum))});
    };
    const int to_end_of_tile = ceil_div(position + T, 64) * 64 - position;
    running_sums(position ? double(sums[-2]) + sums[-1] : 0, to_end_of_tile, rate, store_sum);
}

// A rate is in every sum from its own on. The first token's lies between no two tokens.
KERNEL(THREADS)
forget_backward(float* __restrict__ drates /* B, T, H */,
                const float* __restrict__ dsums /* B, H, T */,
                const float* __restrict__ rates /* B, T, H */, int B, int T, int H) {
    auto from_the_end = [&](int n) { return dsums[i64(blockIdx.x) * T + T - 1 - n]; };
    running_sums(0, T, from_the_end, [&](int n, double sum) {
        const i64 at = (i64(blockIdx.x / H) * T + T - 1 - n) * H + blockIdx.x % H;
        drates[at] = n == T - 1 || rates[at] > MAX_RATE ? 0 : sum;
    });
}
