// The head's matmul on Hopper, with head.cu's head_exp as its epilogue. The logits stay in
// registers. Defines: FP8, for x and the weights in e4m3; those of head.cuh and matmul.cuh.
#include "head.cuh"
#include "matmul.cuh"

static_assert(PATCH == 64 * ACROSS);

CLUSTER_KERNEL(CLUSTER, THREADS, 1)
matmul_exp(TILES p /* rows, PADDED */, float* patches /* rows, PADDED/128, 2 */,
           float* exponents /* rows */, TILES x /* rows, C/(1+FP8) */,
           TILES weight /* PADDED, C/(1+FP8) */, const float* x_scale /* 4 */,
           const float* weight_scale /* 4 */, const float* __restrict__ log_counts /* PADDED/128 */,
           const int* __restrict__ targets /* rows */, int vocab, int rows) {
    const float to_bits = (FP8 ? x_scale[0] * weight_scale[0] : 1) * LOG2E;
    int own_targets[DOWN][2];  // of this thread's rows
    float count;
    auto fetch_targets = [&](int row, int column) {
        count = count_in_bits(log_counts, column);
        UNROLL for (int n = 0; n < 2 * DOWN; n++) {
            const int own = row + n / 2 * 64 + row_of(n % 2 * 2);
            own_targets[n / 2][n % 2] = own < rows ? targets[own] : -1;
        }
    };

    // A patch's two Blocks of the same rows lie side by side in `logits`.
    float reference[2], sum[2];
    auto choose_references = [&](float* logits, int column) {
        if (column + PATCH > vocab) {
            UNROLL for (int i = 0; i < 64; i++) {
                if (column + column_of(i) >= vocab) logits[i] = -INF;
            }
        }
        float highest[2] = {logits[0], logits[2]};
        UNROLL for (int i = 1; i < 64; i++) {
            highest[side_of(i)] = fmaxf(highest[side_of(i)], logits[i]);
        }
        UNROLL for (int side = 0; side < 2; side++) {
            reference[side] = reference_for(warp_reduce<4>(highest[side], Max()) * to_bits);
            sum[side] = 0;
        }
    };

    auto finish = [&](float* values, int block, int row, int column, int) {
        if (block % ACROSS == 0) choose_references(values, column);
        UNROLL for (int i = 0; i < 32; i++) {
            values[i] = fmaf(values[i], to_bits, count - reference[side_of(i)]);
        }
        UNROLL for (int side = 0; side < 2; side++) {
            const int target = own_targets[block / ACROSS][side] - column;
            if (u32(target) >= 64) continue;  // as nearly always
            UNROLL for (int i = 0; i < 32; i++) {
                const bool is_target = side_of(i) == side && column_of(i) == target;
                if (is_target) exponents[row + row_of(i)] = values[i];
            }
        }
        UNROLL for (int i = 0; i < 32; i++) {
            values[i] = fast_exp2(values[i]);
            sum[side_of(i)] += values[i];
        }
        Operand rounded;
        round_to(rounded, values);
        store_block(p, rounded, block, row, column);

        UNROLL for (int side = 0; side < 2 && block % ACROSS == ACROSS - 1; side++) {
            const Patch patch = {reference[side], warp_reduce<4>(sum[side])};
            const int own = row + row_of(2 * side);
            if (own < rows && lane() % 4 == 0) patch_at(patches, own, column) = patch;
        }
    };
    persistent_matmul<PADDED, false, FP8 ? E4M3 : BF16>(x, weight, rows, fetch_targets, finish);
}
