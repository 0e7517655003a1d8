// The head in training, with no pass over the logits for the cross-entropy. The first matmul stores
// P = exp(logit - reference) and sums its rows. With Z a row's sum, the logits' gradient is
//
//     (P, less Z at the target) / Z
//
// and 1 / Z goes to the narrow side of the backward's two matmuls, or into FP8's cast.
//
// A row's maximum is not known in time to be its reference. But bf16 has the range of a float, so
// the target's own logit will do. A logit that is over 130 above that counts as 130 above it.
//
// Defines: PADDED, the vocabulary; FP8, for x and the weights in e4m3; those of product.cuh.
#include "fp8.cuh"
#include "product.cuh"

constexpr float AT_TARGET = -92;  // log2 of P there
constexpr float HIGHEST = 96;     // and of the largest P, whose row's sum must still be finite
constexpr int PATCHES = ceil_div(PADDED, 128);
constexpr int WORDS = FP8 ? C / 2 : C;  // the copy engine moves two codes as one bf16

// In the small kernels a warp takes a row.
INLINE i64 own_row() { return i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; }

// Eight values of a row. The bits of an e4m3, moved to their places in a float, are 2^120 too
// small.
INLINE Pack<float, 8> eight_of(const bf16* row, int column) {
    Pack<float, 8> values;
    if constexpr (FP8) {
        const auto codes = load<8>(reinterpret_cast<const u8*>(row) + column);
        UNROLL for (int i = 0; i < 8; i++) {
            values[i] = __uint_as_float(codes[i] / 128u << 31 | codes[i] % 128u << 20) * 0x1p120f;
        }
    } else {
        const auto stored = load<8>(row + column);
        UNROLL for (int i = 0; i < 8; i++) values[i] = stored[i];
    }
    return values;
}

KERNEL(THREADS)
head_references(float* references /* rows */, const bf16* x /* rows, C/(1+FP8) */,
                const bf16* weight /* PADDED, C/(1+FP8) */, const float* x_scale /* 4 */,
                const float* weight_scale /* 4 */, const int* targets /* rows */, int rows) {
    const i64 row = own_row();
    if (row >= rows) return;
    float logit = 0;
    for (int column = 8 * lane(); column < C; column += 8 * 32) {
        const auto a = eight_of(x + row * WORDS, column);
        const auto b = eight_of(weight + i64(max(targets[row], 0)) * WORDS, column);
        UNROLL for (int i = 0; i < 8; i++) logit += a[i] * b[i];
    }
    if (FP8) logit *= x_scale[0] * weight_scale[0];
    references[row] = warp_reduce(logit) * LOG2E - AT_TARGET;
}

// `sums` gets each patch's share of each row's Z, which is the sum of P as it was rounded.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_exp(TILES p /* rows, PADDED */, float* sums /* rows, PADDED/128 */,
           const float* __restrict__ references /* rows */, TILES x /* rows, C/(1+FP8) */,
           TILES weight /* PADDED, C/(1+FP8) */, const float* x_scale /* 4 */,
           const float* weight_scale /* 4 */, int vocab, int rows) {
    const float to_log2 = (FP8 ? x_scale[0] * weight_scale[0] : 1) * LOG2E;
    float reference[DOWN][2], total[2];  // of this thread's rows
    auto fetch_references = [&](int row, int) {
        UNROLL for (int n = 0; n < 2 * DOWN; n++) {
            reference[n / 2][n % 2] =
                references[min(row + n / 2 * 64 + row_of(n % 2 * 2), rows - 1)];
        }
    };
    auto finish = [&](float* values, int block, int row, int column, int) {
        UNROLL for (int i = 0; i < 32; i++) {
            const float below = reference[block / ACROSS][side_of(i)] - values[i] * to_log2;
            values[i] = fast_exp2(-max_or_nan(below, -HIGHEST));
        }
        if (column + 64 > vocab) {
            UNROLL for (int i = 0; i < 32; i++) values[i] *= column + column_of(i) < vocab;
        }
        Operand rounded;
        round_to(rounded, values);
        send_off(p, rounded, block, row, column);

        if (block % ACROSS == 0) total[0] = total[1] = 0;
        UNROLL for (int n = 0; n < 16; n++) total[n % 2] +=
            low_of(rounded[n]) + high_of(rounded[n]);
        UNROLL for (int side = 0; side < 2 && block % ACROSS == ACROSS - 1; side++) {
            const float sum = warp_reduce<4>(total[side]);
            const i64 own = row + row_of(2 * side);
            if (own < rows && lane() % 4 == 0) sums[own * PATCHES + column / 128] = sum;
        }
    };
    product<AllJobs<PADDED>, false, FP8 ? E4M3 : BF16>(x, weight, rows, fetch_references, finish);
}

// Each row's loss, its factor of scale / Z, and the target's share of its gradient.
KERNEL(THREADS)
head_losses(float* losses /* rows */, float* factors /* rows */, bf16* p /* rows, PADDED */,
            const float* sums /* rows, PADDED/128 */, const int* targets /* rows */, int rows,
            float scale) {
    const i64 row = own_row();
    if (row >= rows) return;
    float total = 0;
    for (int patch = lane(); patch < PATCHES; patch += 32) total += sums[row * PATCHES + patch];
    total = warp_reduce(total);
    if (lane() > 0) return;
    const bool is_scored = targets[row] >= 0;
    bf16& at_target = p[row * PADDED + max(targets[row], 0)];
    losses[row] = is_scored ? logf(total) - logf(at_target) : 0;
    factors[row] = is_scored ? scale / total : 0;
    at_target = bf16(at_target - total);
}

// out = x, with each row times its factor.
KERNEL(THREADS)
head_scale(bf16* out /* rows, C */, const bf16* x /* rows, C */, const float* factors /* rows */,
           int rows) {
    const i64 row = own_row();
    for (int column = 8 * lane(); row < rows && column < C; column += 8 * 32) {
        auto values = eight_of(x + row * C, column);
        UNROLL for (int i = 0; i < 8; i++) values[i] *= factors[row];
        store(out + row * C + column, values);
    }
}

// The gradient in e5m2, in both layouts, and dithered as in cross_entropy.cu. A warp takes a tile.
KERNEL(128, 1)
head_to_fp8(u8* codes /* rows, PADDED */, u8* transposed /* PADDED, rows */,
            const float* scale /* 4 */, float* amax /* 1 */,
            const bf16* __restrict__ p /* rows, PADDED */,
            const float* __restrict__ factors /* rows */,
            const int* __restrict__ targets /* rows */, int rows) {
    const Fp8 out = {codes, transposed, scale, amax, rows, PADDED};
    auto cast = share_of_tile<true>(out, 128 * blockIdx.y + warp() / 2 * 64,
                                    128 * blockIdx.x + warp() % 2 * 64);
    if (!cast.inside) return;
    cast.per_scale = 1;  // the factors have seen to that
    Pack<bf16, 8> stored[16];
    UNROLL for (int r = 0; r < 16; r++) stored[r] =
        load<8>(p + (cast.row + r) * PADDED + cast.column);
    const auto own_factors = load<16>(factors + cast.row);
    const auto own_targets = load<16>(targets + cast.row);
    UNROLL for (int r = 0; r < 16; r++) {
        Pack<float, 8> values;
        UNROLL for (int i = 0; i < 8; i++) values[i] = stored[r][i] * own_factors[r];
        cast.take(r, dithered(values, own_factors[r] > 0 ? cast.row + r + own_targets[r] : 0));
    }
    cast.store_transposed();
}
