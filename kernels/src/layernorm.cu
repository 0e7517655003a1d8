// LayerNorm, fused with the residual add before it and with that add's bias and dropout. A thread
// keeps the same eight columns for all rows, so the backward sums three gradients in registers
// while it reads each tensor once. The last rows go first: the matmul before has just left them in
// the L2 cache.
// Defines: floatX; C, the width; THREADS, at least C / 8; ROWS, how many a block has in flight;
// RESIDENT, the backward's blocks on a multiprocessor; EPSILON; FP8, for the forward to write
// `codes` in place of `out`; and those of dropout.cuh.
#include "common.cuh"
#include "dropout.cuh"
#include "fp8.cuh"

constexpr bool ALIGNED = C % 8 == 0;  // whether eight columns can move as one, or only singly
typedef Pack<float, 8> Values;        // a thread's columns of one row, to compute with
typedef Pack<floatX, 8> Stored;       // the same, as they are in memory

// Whether this thread's column i lies within the row.
INLINE bool is_column(int i) { return C == 8 * THREADS || 8 * threadIdx.x + i < C; }

// This thread's columns of a row, or zeros where there is no such tensor, row or column.
INLINE Stored load_row(const floatX* x, i64 row = 0, i64 rows = 1) {
    Stored values = {};
    const bool exists = x && row < rows;
    x += row * C + 8 * threadIdx.x;
    if (ALIGNED && exists && is_column(0)) values = load<8>(x);
    UNROLL for (int i = 0; i < 8; i++) {
        if (!ALIGNED && exists && is_column(i)) values.set(i, x[i]);
    }
    return values;
}

template <class T>
INLINE void store_row(T* x, const Values& values, i64 row, i64 rows) {
    if (row >= rows) return;
    x += row * C + 8 * threadIdx.x;
    if (ALIGNED && is_column(0)) store(x, values);
    UNROLL for (int i = 0; i < 8; i++) {
        if (!ALIGNED && is_column(i)) x[i] = T(values[i]);
    }
}

KERNEL(THREADS)
layernorm_forward(floatX* out /* rows, C */, float* stats /* rows, 2 */, floatX* x /* rows, C */,
                  const floatX* skip /* rows, C */, const floatX* x_bias /* C */,
                  const floatX* gain /* C */, const floatX* bias /* C */, i64 rows,
                  const u32* counters /* 3 */, u32 place, u32 seq, u8* codes /* rows, C */,
                  const float* fp8_scale /* 4 */, float* amax /* 1 */) {
    // Start every load before using any.
    const i64 first = i64(gridDim.x - 1 - blockIdx.x) * ROWS;
    Stored xs[ROWS];
    Stored skips[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        xs[r] = load_row(x, first + r, rows);
        skips[r] = load_row(skip, first + r, rows);
    }
    const Stored x_biases = load_row(x_bias);
    const Stored gains = load_row(gain);
    const Stored biases = load_row(bias);
    const float per_scale = FP8 ? 1 / fp8_scale[0] : 1;
    const float known_amax = FP8 ? amax[0] : 0;

    // The residual add, and each row's sum.
    Values values[ROWS];
    float sum[ROWS] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
        if constexpr (DROPOUT > 0) {
            const Values kept = dropout_factors(counters, place, seq, first + r, threadIdx.x);
            UNROLL for (int i = 0; i < 8; i++) {
                values[r][i] = (xs[r][i] + x_biases[i]) * kept[i] + skips[r][i];
            }
        } else {
            UNROLL for (int i = 0; i < 8; i++) {
                values[r][i] = xs[r][i] + (skips[r][i] + x_biases[i]);
            }
        }
        if (skip || DROPOUT > 0) store_row(x, values[r], first + r, rows);
        // The statistics must be those of the rounded x, which the backward will read.
        xs[r].round(values[r]);
        UNROLL for (int i = 0; i < 8; i++) {
            values[r][i] = xs[r][i];
            sum[r] += values[r][i];
        }
    }
    block_reduce<THREADS>(sum);

    // Take the mean away, and sum the squares of what is left.
    float squares[ROWS] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int i = 0; i < 8; i++) {
            values[r][i] -= sum[r] * (1.f / C);
            if (is_column(i)) squares[r] += values[r][i] * values[r][i];
        }
    }
    block_reduce<THREADS>(squares);

    // Divide by the deviation, and apply the gain and the bias.
    UNROLL for (int r = 0; r < ROWS; r++) {
        const float mean = sum[r] * (1.f / C);
        const float scale = rsqrtf(squares[r] * (1.f / C) + EPSILON);
        UNROLL for (int i = 0; i < 8; i++) {
            values[r][i] = values[r][i] * scale * gains[i] + biases[i];
        }
        if (!FP8) store_row(out, values[r], first + r, rows);
        if (threadIdx.x == 0 && first + r < rows) {
            store(stats + 2 * (first + r), Pack<float, 2>{mean, scale});
        }
    }

    if constexpr (FP8) {
        float highest = 0;
        UNROLL for (int r = 0; r < ROWS; r++) {
            if (first + r >= rows || !is_column(0)) continue;
            UNROLL for (int i = 0; i < 8; i++) {
                highest = fmaxf(highest, fabsf(values[r][i]));
                values[r][i] *= per_scale;
            }
            store_fp8<false>(codes + (first + r) * C + 8 * threadIdx.x, values[r]);
        }
        raise_amax(amax, known_amax, highest);
    }
}

// `sums` gets each block's share of the gradients of gain, bias and x_bias. dskip may be dx, or
// null. With dropout, `dropped` gets the gradient of the values before they were dropped.
// Only then must the compiler be told how many blocks share the registers.
KERNEL(THREADS, DROPOUT > 0 ? RESIDENT : 0)
layernorm_backward(floatX* dx /* rows, C */, float* sums /* 3, blocks, C */,
                   const floatX* dout /* rows, C */, const floatX* dskip /* rows, C */,
                   const floatX* x /* rows, C */, const float* stats /* rows, 2 */,
                   const floatX* gain /* C */, i64 rows, int blocks, floatX* dropped /* rows, C */,
                   const u32* counters /* 3 */, u32 place, u32 seq) {
    const Stored gains = load_row(gain);
    Values dgain = {};
    Values dbias = {};
    Values dx_bias = {};
    for (i64 first = ((rows - 1) / ROWS - blockIdx.x) * ROWS; first >= 0; first -= blocks * ROWS) {
        Stored xs[ROWS];
        Stored douts[ROWS];
        Stored dskips[ROWS];
        Pack<float, 2> stat[ROWS];  // the mean, and 1 / deviation
        UNROLL for (int r = 0; r < ROWS; r++) {
            const i64 row = first + r;
            xs[r] = load_row(x, row, rows);
            douts[r] = load_row(dout, row, rows);
            dskips[r] = load_row(dskip, row, rows);
            stat[r] = load<2>(stats + 2 * min(row, rows - 1));
        }
        auto normed = [&](int r, int i) { return (xs[r][i] - stat[r][0]) * stat[r][1]; };

        // Each x also moves its row's mean and deviation. That takes two sums along each row.
        float row_sums[2 * ROWS] = {};
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int i = 0; i < 8; i++) {
                const float dnormed = douts[r][i] * gains[i];
                row_sums[2 * r] += dnormed;
                row_sums[2 * r + 1] += dnormed * normed(r, i);
                dgain[i] += douts[r][i] * normed(r, i);
                dbias[i] += douts[r][i];
            }
        }
        block_reduce<THREADS>(row_sums);

        UNROLL for (int r = 0; r < ROWS; r++) {
            Values values;
            UNROLL for (int i = 0; i < 8; i++) {
                const float by_row =
                    (row_sums[2 * r] + normed(r, i) * row_sums[2 * r + 1]) * (1.f / C);
                values[i] = (douts[r][i] * gains[i] - by_row) * stat[r][1] + dskips[r][i];
                if (DROPOUT == 0) dx_bias[i] += values[i];
            }
            store_row(dx, values, first + r, rows);
            if constexpr (DROPOUT > 0) {
                const Values kept = dropout_factors(counters, place, seq, first + r, threadIdx.x);
                UNROLL for (int i = 0; i < 8; i++) {
                    values[i] *= kept[i];
                    dx_bias[i] += values[i];
                }
                store_row(dropped, values, first + r, rows);
            }
        }
    }
    store_row(sums, dgain, blockIdx.x, 3 * blocks);
    store_row(sums, dbias, blocks + blockIdx.x, 3 * blocks);
    store_row(sums, dx_bias, 2 * blocks + blockIdx.x, 3 * blocks);
}
