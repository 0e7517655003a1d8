// The FP8 products that end in GELU or its backward, and in the cast for the next product. A patch
// is rounded to bf16 in the warpgroup's four output tiles. From there it is cast, as fp8.cu casts
// tiles from global memory.
// Defines: those of product.cuh.
#include "fp8.cuh"
#include "gelu.cuh"
#include "product.cuh"

// Puts a Block in its output tile.
INLINE void set_down(const float* sums, int block) {
    Operand rounded;
    round_to(rounded, sums);
    store_operand(output_tile(block), rounded);
}

// Casts a published patch, or GELU of it. Each warp takes one of the output tiles.
template <bool E5M2, bool GELU>
INLINE auto cast_patch(const Fp8& out, int row, int column) {
    row += warp() / ACROSS * 64;
    column += warp() % ACROSS * 64;
    auto cast = share_of_tile<E5M2>(out, row, column);
    if (cast.inside) {
        UNROLL for (int r = 0; r < 16; r++) {
            const u32 chunk =
                chunk_at(output_tile(warp()), row_in_tile() + r, column_in_tile() / 8);
            const auto x = load<8>(shared_pointer<bf16>(chunk));
            Pack<float, 8> values;
            UNROLL for (int i = 0; i < 8; i++) values[i] = GELU ? gelu<true>(x[i]).value : x[i];
            cast.take(r, values);
        }
    }
    cast.finish();
    return cast;
}

// hidden = x weight' + bias, and GELU of that in e4m3.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_gelu_fp8(u8* codes /* rows, 4*C */, u8* transposed /* 4*C, rows */,
                const float* unit /* 4 */, float* peak /* 1 */, TILES hidden /* rows, 4*C */,
                const bf16* __restrict__ bias /* 4*C */, TILES x /* rows, C/2 */,
                TILES weight /* 4*C, C/2 */, const float* x_unit /* 4 */,
                const float* weight_unit /* 4 */, int rows) {
    const Fp8 out = {codes, transposed, unit, peak, rows, 4 * C};
    const float scale = x_unit[0] * weight_unit[0];
    auto free_tiles = [](int, int) { publish(); };
    auto finish = [&](float* sums, int block, int, int column, int) {
        UNROLL for (int i = 0; i < 32; i++) sums[i] *= scale;
        add_bias<4 * C>(sums, bias, column);
        set_down(sums, block);
    };
    auto store_and_cast = [&](int row, int column) {
        publish();
        for (int b = 0; leader() && b < BLOCKS; b++) {
            tma_store(hidden, row + b / ACROSS * 64, column + b % ACROSS * 64, output_tile(b));
        }
        cast_patch<false, true>(out, row, column);
    };
    product<4 * C, false, E4M3>(x, weight, rows, free_tiles, finish, store_and_cast);
}

// dout weight', times GELU's slope at `hidden`, in e5m2: the gradient of `hidden`. Its column sums
// over each 64 rows go to `bias_sums`.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_gelu_backward_fp8(u8* codes /* rows, 4*C */, u8* transposed /* 4*C, rows */,
                         const float* unit /* 4 */, float* peak /* 1 */,
                         TILES hidden /* rows, 4*C */, float* bias_sums /* (rows+63)/64, 4*C */,
                         TILES dout /* rows, C/2 */, TILES weight /* 4*C, C/2 */,
                         const float* dout_unit /* 4 */, const float* weight_unit /* 4 */,
                         int rows) {
    const Fp8 out = {codes, transposed, unit, peak, rows, 4 * C};
    const float scale = dout_unit[0] * weight_unit[0];

    auto fetch_hiddens = [&](int row, int column) { fetch_inputs(hidden, row, column); };
    auto finish = [&](float* sums, int block, int, int, int lap) {
        Operand x;
        barrier_wait(input_barrier(block), lap);
        load_operand(x, output_tile(block));
        UNROLL for (int p = 0; p < 16; p++) {
            sums[2 * p] *= scale * gelu<true>(low_of(x[p])).slope;
            sums[2 * p + 1] *= scale * gelu<true>(high_of(x[p])).slope;
        }
        set_down(sums, block);
    };
    auto cast_and_sum = [&](int row, int column) {
        publish();
        cast_patch<true, false>(out, row, column).store_sums(bias_sums);
    };
    product<4 * C, false, E5M2>(dout, weight, rows, fetch_hiddens, finish, cast_and_sum);
}
