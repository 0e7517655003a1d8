// LayerNorm, fused with the residual add before it and with that add's bias. A thread keeps the
// same eight columns for all rows, so the backward sums three gradients in registers while it reads
// each tensor once. The last rows go first: the product before has just left them in the L2 cache.
// Defines: floatX; C, the width; THREADS, at least C / 8; ROWS, how many a block has in flight.
#include "common.cuh"

constexpr float EPSILON = 1e-5f;
typedef Pack<float, 8> Values;
typedef Pack<floatX, 8> Stored;

INLINE bool is_column(int i) { return C == 8 * THREADS || 8 * threadIdx.x + i < C; }

// This thread's columns of a row, or zeros where there is no such tensor, row or column.
INLINE Stored load_row(const floatX* x, i64 row = 0, i64 rows = 1) {
    Stored values = {};
    const bool exists = x && row < rows;
    x += row * C + 8 * threadIdx.x;
    if (C % 8 == 0 && exists && is_column(0)) values = load<8>(x);
    UNROLL for (int i = 0; i < 8; i++) if (C % 8 && exists && is_column(i)) values.set(i, x[i]);
    return values;
}

template <class T>
INLINE void store_row(T* x, const Values& values, i64 row, i64 rows) {
    if (row >= rows) return;
    x += row * C + 8 * threadIdx.x;
    if (C % 8 == 0 && is_column(0)) store(x, values);
    UNROLL for (int i = 0; i < 8; i++) if (C % 8 && is_column(i)) x[i] = T(values[i]);
}

KERNEL(THREADS)
layernorm_forward(floatX* out /* rows, C */, float* stats /* rows, 2 */, floatX* x /* rows, C */,
                  const floatX* skip /* rows, C */, const floatX* x_bias /* C */,
                  const floatX* gain /* C */, const floatX* bias /* C */, i64 rows) {
    const i64 first = i64(gridDim.x - 1 - blockIdx.x) * ROWS;
    Stored branches[ROWS], skips[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        branches[r] = load_row(x, first + r, rows), skips[r] = load_row(skip, first + r, rows);
    }
    const Stored x_biases = load_row(x_bias), gains = load_row(gain), biases = load_row(bias);
    Values values[ROWS];
    float sum[ROWS] = {}, squares[ROWS] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int i = 0; i < 8; i++) values[r][i] =
            branches[r][i] + (skips[r][i] + x_biases[i]);
        if (skip) store_row(x, values[r], first + r, rows);
        branches[r].round(
            values[r]);  // the statistics must be those of the x that the backward will read
        UNROLL for (int i = 0; i < 8; i++) sum[r] += values[r][i] = branches[r][i];
    }
    block_reduce<THREADS>(sum);
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int i = 0; i < 8; i++) {
            values[r][i] -= sum[r] * (1.f / C);
            if (is_column(i)) squares[r] += values[r][i] * values[r][i];
        }
    }
    block_reduce<THREADS>(squares);
    UNROLL for (int r = 0; r < ROWS; r++) {
        const Pack<float, 2> stat = {sum[r] * (1.f / C), rsqrtf(squares[r] * (1.f / C) + EPSILON)};
        UNROLL for (int i = 0; i < 8; i++) values[r][i] =
            values[r][i] * stat[1] * gains[i] + biases[i];
        store_row(out, values[r], first + r, rows);
        if (threadIdx.x == 0 && first + r < rows) store(stats + 2 * (first + r), stat);
    }
}

// `sums` gets each block's share of the gradients of gain, bias and x_bias. dskip may be dx, or
// null.
KERNEL(THREADS)
layernorm_backward(floatX* dx /* rows, C */, float* sums /* 3, blocks, C */,
                   const floatX* dout /* rows, C */, const floatX* dskip /* rows, C */,
                   const floatX* x /* rows, C */, const float* stats /* rows, 2 */,
                   const floatX* gain /* C */, i64 rows, int blocks) {
    const Stored gains = load_row(gain);
    Values dgain = {}, dbias = {}, dx_bias = {};
    for (i64 first = ((rows - 1) / ROWS - blockIdx.x) * ROWS; first >= 0; first -= blocks * ROWS) {
        Stored xs[ROWS], douts[ROWS], dskips[ROWS];
        Pack<float, 2> stat[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) {
            const i64 row = first + r;
            xs[r] = load_row(x, row, rows), douts[r] = load_row(dout, row, rows);
            dskips[r] = load_row(dskip, row, rows);
            stat[r] = load<2>(stats + 2 * min(row, rows - 1));
        }
        auto normed = [&](int r, int i) { return (xs[r][i] - stat[r][0]) * stat[r][1]; };
        float moments[2 * ROWS] = {};
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int i = 0; i < 8; i++) {
                const float dnormed = douts[r][i] * gains[i];
                moments[2 * r] += dnormed, moments[2 * r + 1] += dnormed * normed(r, i);
                dgain[i] += douts[r][i] * normed(r, i), dbias[i] += douts[r][i];
            }
        }
        block_reduce<THREADS>(moments);
        UNROLL for (int r = 0; r < ROWS; r++) {
            Values values;
            UNROLL for (int i = 0; i < 8; i++) {
                const float shared_part =
                    (moments[2 * r] + normed(r, i) * moments[2 * r + 1]) * (1.f / C);
                dx_bias[i] += values[i] =
                    (douts[r][i] * gains[i] - shared_part) * stat[r][1] + dskips[r][i];
            }
            store_row(dx, values, first + r, rows);
        }
    }
    store_row(sums, dgain, blockIdx.x, 3 * blocks);
    store_row(sums, dbias, blocks + blockIdx.x, 3 * blocks);
    store_row(sums, dx_bias, 2 * blocks + blockIdx.x, 3 * blocks);
}
