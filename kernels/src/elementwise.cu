// Any elementwise formulas over arrays (rows, H, D): a value, or its gradients. See elementwise.py.
//
// A thread takes VEC channels of one head down a slab of rows. So it has the previous token's
// values at hand, and sums a weight's gradient in its registers, in a fixed order.
//
// Defines: floatX; THREADS; D; VEC, which divides it; TEAM, the lanes that share a head; SLAB;
// AHEAD, the rows that a thread loads before it needs the first; the numbers of INPUTS and OUTPUTS;
// KINDS, of each view; FORMULA, which fills `out` from `at.in`; and those of language.cuh.
#include "fp8.cuh"
#include "language.cuh"

// The inputs; the outputs; each input's row before its first; and for an output in FP8, its
// transpose, its scale and its amax.
constexpr int BEFORE = INPUTS + OUTPUTS;
constexpr int TRANSPOSED = BEFORE + INPUTS;
struct Views {
    struct {
        i64 address, stride;  // from one row to the next
    } of[TRANSPOSED + 3];

    template <class T>
    INLINE T* start(int view) const {
        return reinterpret_cast<T*>(of[view].address);
    }
};

enum Kind {
    GIVEN = 1,
    BY_TOKEN = 2,
    BY_CHANNEL = 4,
    IS_FLOAT = 8,
    IS_FP8 = 16,
    ADDS = 32,
    IS_LATE = 64
};
constexpr bool is(int view, Kind kind) {
    constexpr int kinds[] = {KINDS};
    return kinds[view] & kind;
}

static_assert(!is(INPUTS, IS_FP8) || (VEC == 8 && SLAB == 16));

constexpr int FURTHER = 3;  // rows beyond those AHEAD that a cast prefetches

typedef Pack<float, VEC> Values;

// A thread's channels in any view. Spare lanes read a neighbour's, and write nothing.
struct Channels {
    const Views& views;
    int head, first;

    template <class T>
    INLINE T* at(int view, i64 row) const {
        const int column = is(view, BY_CHANNEL) ? head * D + min(first, D - VEC) : head;
        return views.start<T>(view) + row * views.of[view].stride + column;
    }
    template <class T>
    INLINE Values read_as(int view, i64 row) const {
        const T* from = at<T>(view, row);
        const auto stored = is(view, BY_CHANNEL) ? load<VEC>(from) : Pack<T, VEC>{};
        Values values;
        UNROLL for (int i = 0; i < VEC; i++) values[i] =
            is(view, BY_CHANNEL) ? stored[i] : float(*from);
        return values;
    }
    // A view with one value for each head gets the sum over the head's channels.
    template <class T>
    INLINE void write_as(int view, i64 row, const Values& values, bool wanted) const {
        T* to = at<T>(view, row);
        if (is(view, BY_CHANNEL)) return wanted && first < D ? store(to, values) : void();
        float sum = 0;
        UNROLL for (int i = 0; i < VEC; i++) sum += first < D ? values[i] : 0;
        sum = warp_reduce<TEAM>(sum);
        if (wanted && threadIdx.x % TEAM == 0) *to = T(first || is(view, ADDS) ? *to + sum : sum);
    }
    INLINE Values read(int view, i64 row) const {
        return is(view, IS_FLOAT) ? read_as<float>(view, row) : read_as<floatX>(view, row);
    }
    INLINE void write(int view, i64 row, const Values& values, bool wanted) const {
        if (is(view, IS_FLOAT)) return write_as<float>(view, row, values, wanted);
        write_as<floatX>(view, row, values, wanted);
    }
    INLINE void prefetch_inputs(i64 row) const {
        UNROLL for (int k = 0; k < INPUTS; k++) {
            if (is(k, BY_TOKEN) && !is(k, IS_FLOAT)) prefetch(at<floatX>(k, row));
        }
    }
    // Adds up the slabs of this block, whose threads all call it.
    INLINE void write_sum(int view, i64 row, const Values& values) const {
        __shared__ Values of_thread[THREADS];
        __syncthreads();  // the last call may still be reading it
        of_thread[threadIdx.x] = values;
        __syncthreads();
        if (threadIdx.x >= 32) return;
        Values sum = {};
        for (int thread = threadIdx.x % TEAM; thread < THREADS; thread += TEAM) {
            UNROLL for (int i = 0; i < VEC; i++) sum[i] += of_thread[thread][i];
        }
        write(view, row, sum, threadIdx.x < TEAM);
    }
    // For the first output, if that is a gradient in FP8.
    INLINE Cast<true, VEC> cast(int row, int rows) const {
        if (!is(INPUTS, IS_FP8)) return {{}, 0, 0, false, 0, 0};
        const Fp8 out = {views.start<u8>(INPUTS),
                         views.start<u8>(TRANSPOSED),
                         views.start<float>(TRANSPOSED + 1),
                         views.start<float>(TRANSPOSED + 2),
                         rows,
                         views.of[INPUTS].stride};
        return {out, row, head * D + first, row < rows && first < D};
    }
};

// `follows` says of each token whether it has a previous one. An output that is not by token has a
// row for each block's rows, and gets their sum. The last rows go first: the kernel before has just
// left them in the L2 cache.
KERNEL(THREADS) elementwise(const Views views, const int* follows /* rows */, int rows, int H) {
    const int block = (gridDim.x - 1 - blockIdx.x) / H;
    const int start = (block * THREADS + threadIdx.x) / TEAM * SLAB;
    for (int channel = 0; channel < D; channel += TEAM * VEC) {
        const Channels own = {views, int(blockIdx.x) % H, channel + int(threadIdx.x % TEAM) * VEC};
        Values last[INPUTS];  // the previous row, or a weight
        UNROLL for (int k = 0; k < INPUTS; k++) {
            const int row = is(k, BY_TOKEN) ? max(min(start, rows) - 1, 0) : 0;
            const bool is_before = is(BEFORE + k, GIVEN) && start == 0;
            last[k] = is_before ? own.read(BEFORE + k, 0) : own.read(k, row);
        }
        auto cast = own.cast(start, rows);
        Values x[AHEAD][INPUTS], pending[OUTPUTS] = {}, sums[OUTPUTS] = {};
        bool has_previous[AHEAD];

        // Where a row adds to the gradient of the one before, that is finished one turn late. So
        // the thread also reads the first row of the next slab.
        UNROLL for (int r = 0; r <= SLAB; r++) {
            UNROLL for (int a = 0; a < AHEAD && r % AHEAD == 0 && r + a <= SLAB; a++) {
                const int row = start + r + a;
                has_previous[a] = follows && row < rows && follows[row];
                UNROLL for (int k = 0; k < INPUTS; k++) {
                    x[a][k] = is(k, BY_TOKEN) ? own.read(k, min(row, rows - 1)) : last[k];
                }
            }
            // A cast leaves few registers for loads, so it has the next rows wait in the L2 cache.
            UNROLL for (int a = r ? FURTHER - 1 : 0; a < FURTHER && is(INPUTS, IS_FP8); a++) {
                if (r + AHEAD + a <= SLAB)
                    own.prefetch_inputs(min(start + r + AHEAD + a, rows - 1));
            }
            Values finished[OUTPUTS];
            UNROLL for (int i = 0; i < VEC; i++) {
                struct {
                    float in[2 * INPUTS];
                } at;
                UNROLL for (int k = 0; k < INPUTS; k++) {
                    at.in[2 * k] = x[r % AHEAD][k][i];
                    at.in[2 * k + 1] = has_previous[r % AHEAD] ? last[k][i] : 0;
                    last[k][i] = at.in[2 * k];
                }
                float out[2 * OUTPUTS];  // each one's value, and its share for the previous row
                FORMULA;
                UNROLL for (int n = 0; n < OUTPUTS; n++) {
                    const float owed = has_previous[r % AHEAD] ? out[2 * n + 1] : 0;
                    finished[n][i] = is(INPUTS + n, IS_LATE) ? pending[n][i] + owed : out[2 * n];
                    pending[n][i] = out[2 * n];
                }
            }
            UNROLL for (int n = 0, view = INPUTS; n < OUTPUTS; n++, view++) {
                const int turn = r - is(view, IS_LATE);
                const int row = start + turn;
                if (turn < 0 || turn == SLAB) continue;
                if (is(view, IS_FP8)) {
                    cast.take(turn, finished[n]);
                } else if (is(view, BY_TOKEN)) {
                    own.write(view, row, finished[n], row < rows);
                } else if (row < rows) {
                    UNROLL for (int i = 0; i < VEC; i++) sums[n][i] += finished[n][i];
                }
            }
        }
        if (is(INPUTS, IS_FP8)) cast.finish();
        UNROLL for (int n = 0; n < OUTPUTS; n++) {
            if (!is(INPUTS + n, BY_TOKEN)) own.write_sum(INPUTS + n, block, sums[n]);
        }
    }
}
