// The residual add with its biases. It is one formula, in which a null input takes no part:
//
//     hidden += attention_share * attention + share * (residual + attention_bias + final_bias)
//
// The model's case is hidden += residual + final_bias. The rest serves kernels/library.
//
// Defines: floatX; THREADS; SLAB, the rows of a block in the backward; VEC, a number of
// neighbouring columns that divides the width.
#include "common.cuh"

static_assert(THREADS % 32 == 0);
constexpr int WARPS = THREADS / 32;
constexpr int AHEAD = 4;  // rows that a thread loads before it needs the first

// One pack for each thread: blocks so short move through memory in order, as a copy does.
KERNEL(THREADS, 4)
residual_forward(floatX* hidden /* rows, width */, const floatX* residual /* rows, width */,
                 const floatX* attention /* rows, width */,
                 const floatX* attention_bias /* width */, const floatX* final_bias /* width */,
                 i64 rows, i64 width, float share, float attention_share) {
    const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    const i64 column = at % width;
    if (at >= rows * width) return;
    auto load_or_zeros = [](const floatX* x, i64 offset) {
        return x ? load<VEC>(x + offset) : Pack<floatX, VEC>{};
    };
    const auto old = load<VEC>(hidden + at);
    const auto skipped = load<VEC>(residual + at);
    const auto attended = load_or_zeros(attention, at);
    const auto bias1 = load_or_zeros(attention_bias, column);
    const auto bias2 = load_or_zeros(final_bias, column);
    Pack<float, VEC> sum;
    UNROLL for (int i = 0; i < VEC; i++) {
        sum[i] =
            old[i] + attention_share * attended[i] + share * (skipped[i] + bias1[i] + bias2[i]);
    }
    store(hidden + at, sum);
}

// One reading of dout gives each gradient that is not null. A block takes 32 packs across and a
// slab of rows. It leaves the slab's part of a bias's gradient in a row of `partial`, so that the
// order of the sum is fixed.
KERNEL(THREADS)
residual_backward(floatX* dhidden /* rows, width */, floatX* dresidual /* rows, width */,
                  floatX* dattention /* rows, width */, float* partial /* slabs, width */,
                  const floatX* dout /* rows, width */, i64 rows, i64 width, i64 slabs, float share,
                  float attention_share) {
    __shared__ Pack<float, VEC> of_warp[WARPS][32];
    const u32 blocks_across = ceil_div(width, 32 * VEC);
    const u32 lane = threadIdx.x % 32;
    const u32 warp = threadIdx.x / 32;
    const i64 slab = blockIdx.x / blocks_across;
    const i64 column = (i64(blockIdx.x % blocks_across) * 32 + lane) * VEC;
    const i64 end = column < width ? min(rows, (slab + 1) * SLAB) : 0;

    // The warps take the slab's rows in turn.
    Pack<float, VEC> sums = {};
    for (i64 row = slab * SLAB + warp; row < end; row += AHEAD * WARPS) {
        Pack<floatX, VEC> douts[AHEAD];
        UNROLL for (int n = 0; n < AHEAD; n++) {
            douts[n] = load<VEC>(dout + min(row + n * WARPS, end - 1) * width + column);
        }
        UNROLL for (int n = 0; n < AHEAD; n++) {
            if (row + n * WARPS >= end) continue;
            // A factor of 0 gives 0, even for a NaN.
            auto write = [&](floatX* gradient, float factor) {
                Pack<float, VEC> scaled;
                UNROLL for (int i = 0; i < VEC; i++) scaled[i] = factor ? factor * douts[n][i] : 0;
                store(gradient + (row + n * WARPS) * width + column, scaled);
            };
            if (dhidden) write(dhidden, 1);
            if (dresidual) write(dresidual, share);
            if (dattention) write(dattention, attention_share);
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += share * douts[n][i];
        }
    }

    // The first warp adds the others' sums to its own.
    of_warp[warp][lane] = sums;
    __syncthreads();
    if (warp > 0 || column >= width) return;
    for (int other = 1; other < WARPS; other++) {
        UNROLL for (int i = 0; i < VEC; i++) sums[i] += of_warp[other][lane][i];
    }
    store(partial + slab * width + column, sums);
}
