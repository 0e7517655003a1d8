// The residual add with its biases. Every mode is one formula, in which a null input takes no part:
//     hidden += attention_share * attention + share * (residual + attention_bias + final_bias)
// Defines: floatX; VEC, a number of neighbouring columns that divides the width.
#include "common.cuh"

constexpr int THREADS = 256, DOWN = THREADS / 32;
constexpr int SLAB = 128,
              BATCH =
                  4;  // the backward's rows per block; rows that a thread loads before it needs one

// One pack for each thread: blocks so short move through memory in order, as a copy does.
KERNEL(THREADS, 4)
residual_forward(floatX* hidden /* rows, width */, const floatX* residual /* rows, width */,
                 const floatX* attention /* rows, width */,
                 const floatX* attention_bias /* width */, const floatX* final_bias /* width */,
                 i64 rows, i64 width, float share, float attention_share) {
    const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC, column = at % width;
    if (at >= rows * width) return;
    auto read = [](const floatX* x, i64 offset) {
        return x ? load<VEC>(x + offset) : Pack<floatX, VEC>{};
    };
    const auto h = load<VEC>(hidden + at), r = load<VEC>(residual + at), a = read(attention, at);
    const auto ba = read(attention_bias, column), bf = read(final_bias, column);
    Pack<float, VEC> sum;
    UNROLL for (int i = 0; i < VEC; i++) sum[i] =
        h[i] + attention_share * a[i] + share * (r[i] + ba[i] + bf[i]);
    store(hidden + at, sum);
}

// One reading of dout gives each gradient that is not null. A block takes 32 packs across and a
// slab of rows, and leaves the slab's part of a bias gradient in a row of `partial`, so the order
// of the sum is fixed.
KERNEL(THREADS)
residual_backward(floatX* dhidden /* rows, width */, floatX* dresidual /* rows, width */,
                  floatX* dattention /* rows, width */, float* partial /* slabs, width */,
                  const floatX* dout /* rows, width */, i64 rows, i64 width, i64 slabs, float share,
                  float attention_share) {
    __shared__ Pack<float, VEC> of_warp[DOWN][32];
    const u32 across = ceil_div(width, 32 * VEC), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 slab = blockIdx.x / across, column = (i64(blockIdx.x % across) * 32 + lane) * VEC;
    const i64 end = column < width ? min(rows, (slab + 1) * SLAB) : 0;
    Pack<float, VEC> sums = {};
    for (i64 row = slab * SLAB + warp; row < end; row += BATCH * DOWN) {
        Pack<floatX, VEC> d[BATCH];
        UNROLL for (int n = 0; n < BATCH; n++) d[n] =
            load<VEC>(dout + min(row + n * DOWN, end - 1) * width + column);
        UNROLL for (int n = 0; n < BATCH; n++) {
            if (row + n * DOWN >= end) continue;
            auto write = [&](floatX* gradient, float factor) {
                Pack<float, VEC> scaled;
                UNROLL for (int i = 0; i < VEC; i++) scaled[i] =
                    factor ? factor * d[n][i] : 0;  // even for a NaN
                store(gradient + (row + n * DOWN) * width + column, scaled);
            };
            if (dhidden) write(dhidden, 1);
            if (dresidual) write(dresidual, share);
            if (dattention) write(dattention, attention_share);
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += share * d[n][i];
        }
    }
    of_warp[warp][lane] = sums;
    __syncthreads();
    if (warp || column >= width) return;
    for (int other = 1; other < DOWN; other++) {
        UNROLL for (int i = 0; i < VEC; i++) sums[i] += of_warp[other][lane][i];
    }
    store(partial + slab * width + column, sums);
}
