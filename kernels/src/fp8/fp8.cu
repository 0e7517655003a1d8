// Makes an operand of the FP8 matmuls: a matrix over its scale, as it is and transposed, and the
// largest magnitude in it. GELU or its backward may come first, or taking off a mean row.
// Defines: MODE; IS_E5M2, or else e4m3; WARPS_DOWN and WARPS_ACROSS, in a block.
#include "fp8.cuh"
#include "gelu.cuh"

enum Mode { CAST, CENTRE, GELU, GELU_BACKWARD };

// Where this warp's tile starts.
INLINE i64 tile_row() { return 64 * (blockIdx.y * WARPS_DOWN + threadIdx.x / 32 / WARPS_ACROSS); }
INLINE i64 tile_column() {
    return 64 * (blockIdx.x * WARPS_ACROSS + threadIdx.x / 32 % WARPS_ACROSS);
}

// To centre, `sums` has the column sums of `summed` rows. GELU_BACKWARD writes there.
KERNEL(32 * WARPS_DOWN * WARPS_ACROSS, 1)
to_fp8(u8* codes /* rows, columns */, u8* transposed /* columns, rows */,
       const float* scale /* 4 */, float* amax /* 1 */, float* sums,
       const bf16* __restrict__ x /* rows, columns */,
       const bf16* __restrict__ dgelu /* rows, columns */, i64 summed, i64 rows, i64 columns) {
    const Fp8 out = {codes, transposed, scale, amax, rows, columns};
    auto cast = share_of_tile<IS_E5M2>(out, tile_row(), tile_column());

    // Start every load before using any.
    Pack<bf16, 8> xs[16] = {};
    Pack<bf16, 8> dgelus[16] = {};
    Pack<float, 8> totals = {};
    if (cast.inside) {
        UNROLL for (int r = 0; r < 16; r++) {
            const i64 start = (cast.row + r) * columns + cast.column;
            xs[r] = load<8>(x + start);
            if (MODE == GELU_BACKWARD) dgelus[r] = load<8>(dgelu + start);
        }
        if (MODE == CENTRE) totals = load<8>(sums + cast.column);
    }

    UNROLL for (int r = 0; r < 16; r++) {
        Pack<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++) {
            const float given = xs[r][i];
            if (MODE == CAST) values[i] = given;
            if (MODE == CENTRE) values[i] = given - totals[i] * (1.f / summed);
            if (MODE == GELU) values[i] = gelu<true>(given).value;
            if (MODE == GELU_BACKWARD) values[i] = gelu<true>(given).slope * dgelus[r][i];
        }
        cast.take(r, values);
    }
    cast.finish();
    if (!cast.inside) cast.sums = {};  // a formula's slope at 0 may be infinite, and 0 times it NaN
    if (MODE == GELU_BACKWARD) cast.store_sums(sums);
}

// For codes that a kernel wrote only as they are. The threads share a tile as in a cast.
KERNEL(32 * WARPS_DOWN * WARPS_ACROSS, 1)
transpose_fp8(u8* transposed /* columns, rows */, const u8* __restrict__ codes /* rows, columns */,
              i64 rows, i64 columns) {
    const i64 row = tile_row() + row_in_tile();
    const i64 column = tile_column() + column_in_tile();
    if (row >= rows || column >= columns) return;
    u64 of_row[16];
    UNROLL for (int r = 0; r < 16; r++) {
        of_row[r] = *reinterpret_cast<const u64*>(codes + (row + r) * columns + column);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        Pack<u32, 4> words = {};
        UNROLL for (int r = 0; r < 16; r++) {
            const u32 code = u8(of_row[r] >> 8 * i);
            words[r / 4] |= code << 8 * (r % 4);
        }
        store(reinterpret_cast<u32*>(transposed + (column + i) * rows + row), words);
    }
}

// The logits' gradient, from head.cuh's P and the rows' factors, which have the scale in them.
KERNEL(32 * WARPS_DOWN * WARPS_ACROSS, 1)
head_to_fp8(u8* codes /* rows, columns */, u8* transposed /* columns, rows */,
            const float* scale /* 4 */, float* amax /* 1 */,
            const bf16* __restrict__ p /* rows, columns */,
            const float* __restrict__ factors /* rows */,
            const int* __restrict__ targets /* rows */, i64 rows, i64 columns) {
    const Fp8 out = {codes, transposed, scale, amax, rows, columns};
    auto cast = share_of_tile<true>(out, tile_row(), tile_column());
    if (!cast.inside) return;
    cast.per_scale = 1;
    Pack<bf16, 8> stored[16];
    UNROLL for (int r = 0; r < 16; r++) {
        stored[r] = load<8>(p + (cast.row + r) * columns + cast.column);
    }
    const auto own_factors = load<16>(factors + cast.row);
    const auto own_targets = load<16>(targets + cast.row);
    UNROLL for (int r = 0; r < 16; r++) {
        Pack<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++) values[i] = stored[r][i] * own_factors[r];
        cast.take(r, dithered(values, own_factors[r] > 0 ? cast.row + r + own_targets[r] : 0));
    }
    cast.store_transposed();
}
