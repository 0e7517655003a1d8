// Muon's products of C x C matrices whose result is symmetric. Only the patches up to the diagonal
// are multiplied, and those below it are also stored transposed.
// Defines: those of product.cuh.
#include "product.cuh"

// A stack is multiplied as one tall matrix, so a matrix's rows and columns both start at its first
// row. Its band b, of 256 rows, has 2 (b + 1) jobs.
struct LowerJobs {
    static constexpr int EACH = C / 256 * (C / 256 + 1);
    static_assert(C % 256 == 0);

    static INLINE int count(int rows) { return rows / C * EACH; }
    static INLINE Corner corner(int job, int) {
        Corner at = {0, job % EACH * 128};
        while (at.column >= at.row + 256) {
            at.row += 256;
            at.column -= at.row;
        }
        return {job / EACH * C + at.row, job / EACH * C + at.column};
    }
};

// out = scale x y' + plus x + diagonal I, for each matrix of a stack.
CLUSTER_KERNEL(CLUSTER, THREADS, 1)
symmetric_product(TILES out /* rows, C */, TILES x /* rows, C */, TILES y /* rows, C */, int rows,
                  float scale, float plus, float diagonal) {
    auto fetch_x = [&](int row, int column) {
        if (plus != 0) fetch_inputs(x, row, column % C);
    };
    auto finish = [&](float* sums, int block, int row, int column, int lap) {
        Operand values = {};
        if (plus != 0) {
            barrier_wait(input_barrier(block), lap);
            load_operand(values, output_tile(block));
        }
        UNROLL for (int i = 0; i < 32; i++) {
            sums[i] =
                scale * sums[i] + plus * (i % 2 ? high_of(values[i / 2]) : low_of(values[i / 2]));
            if (row + row_of(i) == column + column_of(i)) sums[i] += diagonal;
        }
        round_to(values, sums);
        send_off(out, values, block, row, column % C);
    };
    auto mirror = [&](int row, int column) {
        if (row / 256 == column / 256) return;
        Operand transposed[BLOCKS];
        UNROLL for (int n = 0; n < 4 * BLOCKS; n++) {
            const int line = 16 * (n % 4) + lane() / 16 * 8 + lane() % 8;
            const u32 chunk = chunk_at(output_tile(n / 4), line, 2 * warp() + lane() / 8 % 2);
            load_matrices<true>(transposed[n / 4] + 4 * (n % 4), chunk);
        }
        publish();
        UNROLL for (int b = 0; b < BLOCKS; b++) {
            send_off(out, transposed[b], b, column + b % ACROSS * 64, row % C + b / ACROSS * 64);
        }
    };
    product<LowerJobs, false>(x, y, rows, fetch_x, finish, mirror);
}
