// The FP8 matmuls that end in GELU or its backward, and in the cast for the next matmul. A patch
// is rounded to bf16 in the warpgroup's four output tiles. From there it is cast, as fp8.cu casts
// tiles from global memory.
// Defines: HIDDEN, the MLP's width; those of matmul.cuh.
#include "fp8.cuh"
#include "gelu.cuh"
#include "matmul.cuh"

// Puts a Block in its output tile.
INLINE void stage_block(const float* sums, int block) {
    Operand rounded;
    round_to(rounded, sums);
    store_operand(output_tile(block), rounded);
}

// Casts a patch that is in the output tiles, or GELU of it. Each warp takes one of the output
// tiles.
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
matmul_gelu_fp8(u8* codes /* rows, HIDDEN */, u8* transposed /* HIDDEN, rows */,
                const float* scale /* 4 */, float* amax /* 1 */, TILES hidden /* rows, HIDDEN */,
                const bf16* __restrict__ bias /* HIDDEN */, TILES x /* rows, C/2 */,
                TILES weight /* HIDDEN, C/2 */, const float* x_scale /* 4 */,
                const float* weight_scale /* 4 */, int rows) {
    const Fp8 out = {codes, transposed, scale, amax, rows, HIDDEN};
    const float factor = x_scale[0] * weight_scale[0];
    auto free_tiles = [](int, int) { sync_outputs(); };
    auto finish = [&](float* sums, int block, int, int column, int) {
        UNROLL for (int i = 0; i < 32; i++) sums[i] *= factor;
        add_bias<HIDDEN>(sums, bias, column);
        stage_block(sums, block);
    };
    auto store_and_cast = [&](int row, int column) {
        sync_outputs();
        for (int b = 0; leader() && b < BLOCKS; b++) {
            tma_store(hidden, row + b / ACROSS * 64, column + b % ACROSS * 64, output_tile(b));
        }
        cast_patch<false, true>(out, row, column);
    };
    persistent_matmul<HIDDEN, false, E4M3>(x, weight, rows, free_tiles, finish, store_and_cast);
}

// dout weight', times GELU's slope at `hidden`, in e5m2: the gradient of `hidden`. Its column sums
// over each 64 rows go to `bias_sums`.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_gelu_backward_fp8(u8* codes /* rows, HIDDEN */, u8* transposed /* HIDDEN, rows */,
                         const float* scale /* 4 */, float* amax /* 1 */,
                         TILES hidden /* rows, HIDDEN */,
                         float* bias_sums /* (rows+63)/64, HIDDEN */, TILES dout /* rows, C/2 */,
                         TILES weight /* HIDDEN, C/2 */, const float* dout_scale /* 4 */,
                         const float* weight_scale /* 4 */, int rows) {
    const Fp8 out = {codes, transposed, scale, amax, rows, HIDDEN};
    const float factor = dout_scale[0] * weight_scale[0];

    auto fetch_hiddens = [&](int row, int column) { fetch_inputs(hidden, row, column); };
    auto finish = [&](float* sums, int block, int, int, int lap) {
        Operand x;
        barrier_wait(input_barrier(block), lap);
        load_operand(x, output_tile(block));
        UNROLL for (int p = 0; p < 16; p++) {
            sums[2 * p] *= factor * gelu<true>(low_of(x[p])).slope;
            sums[2 * p + 1] *= factor * gelu<true>(high_of(x[p])).slope;
        }
        stage_block(sums, block);
    };
    auto cast_and_sum = [&](int row, int column) {
        sync_outputs();
        cast_patch<true, false>(out, row, column).store_sums(bias_sums);
    };
    persistent_matmul<HIDDEN, false, E5M2>(dout, weight, rows, fetch_hiddens, finish, cast_and_sum);
}
