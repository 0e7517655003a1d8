// The bf16 matmuls that end in an elementwise pass: the rotation of q and k, GELU, and GELU's
// backward. Defines: HIDDEN, the MLP's width; FP8, for matmul_qkv alone to take e4m3; those of
// matmul.cuh.
#include "gelu.cuh"
#include "matmul.cuh"

// qkv = x weight' + bias, with q and k rotated unless `rotary` is null. It is for heads of 64, so
// that a Block is one head.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_qkv(TILES qkv /* rows, 3*C */, TILES x /* rows, C/(1+FP8) */,
           TILES weight /* 3*C, C/(1+FP8) */, const float* x_scale /* 4 */,
           const float* weight_scale /* 4 */, const bf16* __restrict__ bias /* 3*C */,
           const float* __restrict__ rotary /* T, 32, 2 */, int rows, int T) {
    const float factor = FP8 ? x_scale[0] * weight_scale[0] : 1;
    Rotation<64> rotation;  // of the next 64 rows, fetched ahead of its use
    auto is_rotated = [&](int column) { return rotary && column < 2 * C; };
    auto fetch_angles = [&](int row, int column) {
        auto position = [&](int offset) { return u32(row + offset) % T; };
        if (is_rotated(column)) rotation.fetch(rotary, position);
    };
    auto finish = [&](float* sums, int block, int row, int column, int) {
        UNROLL for (int i = 0; i < 32; i++) sums[i] *= factor;
        add_bias<3 * C>(sums, bias, column);
        if (is_rotated(column)) rotation.turn(sums, 1);
        if (block == ACROSS - 1) fetch_angles(row + 64, column - 64 * block);  // for the lower half

        Operand rounded;
        round_to(rounded, sums);
        store_block(qkv, rounded, block, row, column);
    };
    persistent_matmul<3 * C, false, FP8 ? E4M3 : BF16>(x, weight, rows, fetch_angles, finish);
}

// out = gelu(x weight' + bias), and GELU's slope there, for the backward.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_gelu(TILES out /* rows, HIDDEN */, TILES slope /* rows, HIDDEN */, TILES x /* rows, C */,
            TILES weight /* HIDDEN, C */, const bf16* __restrict__ bias /* HIDDEN */, int rows) {
    auto finish = [&](float* sums, int block, int row, int column, int) {
        add_bias<HIDDEN>(sums, bias, column);
        Operand values, slopes;
        UNROLL for (int p = 0; p < 16; p++) {
            const Gelu low = gelu<true>(sums[2 * p]);
            const Gelu high = gelu<true>(sums[2 * p + 1]);
            values[p] = pack_bf16(low.value, high.value);
            slopes[p] = pack_bf16(low.slope, high.slope);
        }

        // Each Block takes two of the four output tiles.
        const u32 tile = output_tile(2 * block);
        store_operand(tile, values);
        store_operand(tile + TILE_BYTES, slopes);
        sync_outputs();
        if (leader()) {
            tma_store(out, row, column, tile);
            tma_store(slope, row, column, tile + TILE_BYTES);
        }
    };
    persistent_matmul<HIDDEN, false>(x, weight, rows, Nothing(), finish);
}

// slope *= dout weight, which makes it the gradient of GELU's input. Its column sums over each 64
// rows go to `bias_sums`.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_gelu_backward(TILES slope /* rows, HIDDEN */, float* bias_sums /* (rows+63)/64, HIDDEN */,
                     TILES dout /* rows, C */, TILES weight /* C, HIDDEN */, int rows) {
    auto fetch_slopes = [&](int row, int column) { fetch_inputs(slope, row, column); };
    auto finish = [&](float* sums, int block, int row, int column, int lap) {
        const u32 tile = output_tile(block);
        Operand x;
        barrier_wait(input_barrier(block), lap);
        load_operand(x, tile);
        UNROLL for (int p = 0; p < 16; p++) {
            x[p] = pack_bf16(low_of(x[p]) * sums[2 * p], high_of(x[p]) * sums[2 * p + 1]);
        }
        store_block(slope, x, block, row, column);
        if (row < rows) sum_columns(bias_sums + row / 64 * i64(HIDDEN) + column, tile);
    };
    persistent_matmul<HIDDEN, true>(dout, weight, rows, fetch_slopes, finish);
}
