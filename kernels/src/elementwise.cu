// Any elementwise formulas over arrays (rows, H, D): a value, or its gradients. See elementwise.py.
//
// A thread takes VEC channels of one head down a slab of rows. So it has the previous token's
// values at hand, and sums a weight's gradient in its registers, in a fixed order.
//
// Defines: floatX; THREADS; D; VEC, which divides it; TEAM, the lanes that share a head; SLAB;
// AHEAD, the rows that a thread loads before it needs the first; the numbers of INPUTS and OUTPUTS;
// KINDS, of each view; FORMULA, which fills `out` from `at.in`; and those of language.cuh.
#include "language.cuh"

// The inputs, the outputs, and then the edges of each, which have a row for each slab. An input's
// edge is the row before the slab, and an output's is what the slab has to add to that row.
constexpr int EDGE = INPUTS + OUTPUTS;
struct Views {
    struct {
        i64 address, stride;  // from one row to the next
    } of[2 * EDGE];
};

enum Kind { GIVEN = 1, BY_TOKEN = 2, BY_CHANNEL = 4, IS_FLOAT = 8, ADDS = 16 };
constexpr bool is(int view, Kind kind) {
    constexpr int kinds[] = {KINDS};
    return kinds[view] & kind;
}

typedef Pack<float, VEC> Values;

// A thread's channels in any view. Spare lanes read a neighbour's, and write nothing.
struct Channels {
    const Views& views;
    int head, first;

    template <class T>
    INLINE T* at(int view, i64 row) const {
        const int column = is(view, BY_CHANNEL) ? head * D + min(first, D - VEC) : head;
        return reinterpret_cast<T*>(views.of[view].address) + row * views.of[view].stride + column;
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
};

// `follows` says of each token whether it has a previous one. An output may be an input. One that
// is not by token has a row for each slab, and gets that slab's sum.
KERNEL(THREADS) elementwise(const Views views, const int* follows /* rows */, int rows, int H) {
    const int team = (blockIdx.x * THREADS + threadIdx.x) / TEAM;
    const int slab = team / H;
    const int start = slab * SLAB;
    for (int channel = 0; channel < D; channel += TEAM * VEC) {
        const Channels own = {views, team % H, channel + int(threadIdx.x % TEAM) * VEC};
        Values last[INPUTS];           // the previous row, or a weight
        Values pending[OUTPUTS] = {};  // the previous row, to which this one adds, or a sum
        UNROLL for (int k = 0; k < INPUTS; k++) {
            const int row = min(start, rows - 1);
            last[k] = is(EDGE + k, GIVEN) ? own.read(EDGE + k, row / SLAB)
                                          : own.read(k, is(k, BY_TOKEN) ? max(row - 1, 0) : 0);
        }
        int row = start;
#pragma unroll 1
        while (row < start + min(SLAB, rows)) {
            Values x[AHEAD][INPUTS];
            bool has_previous[AHEAD];
            UNROLL for (int r = 0; r < AHEAD; r++) {
                has_previous[r] = follows && row + r < rows && follows[row + r];
                UNROLL for (int k = 0; k < INPUTS; k++) {
                    x[r][k] = is(k, BY_TOKEN) ? own.read(k, min(row + r, rows - 1)) : last[k];
                }
            }
            UNROLL for (int r = 0; r < AHEAD; r++, row++) {
                Values result[OUTPUTS];
                UNROLL for (int i = 0; i < VEC; i++) {
                    struct {
                        float in[2 * INPUTS];
                    } at;
                    UNROLL for (int k = 0; k < INPUTS; k++) {
                        at.in[2 * k] = x[r][k][i];
                        at.in[2 * k + 1] = has_previous[r] ? last[k][i] : 0;
                        last[k][i] = x[r][k][i];
                    }
                    float out[2 * OUTPUTS];  // each one's value, and its share for the previous row
                    FORMULA;
                    UNROLL for (int n = 0; n < OUTPUTS; n++) {
                        result[n][i] = out[2 * n];
                        if (!is(INPUTS + n, BY_TOKEN) && row < rows) pending[n][i] += out[2 * n];
                        if (is(EDGE + INPUTS + n, GIVEN) && has_previous[r])
                            pending[n][i] += out[2 * n + 1];
                    }
                }
                UNROLL for (int n = 0, view = INPUTS; n < OUTPUTS; n++, view++) {
                    if (is(EDGE + view, GIVEN)) {
                        if (row == start) own.write(EDGE + view, slab, pending[n], row < rows);
                        if (row > start) own.write(view, row - 1, pending[n], row <= rows);
                        pending[n] = result[n];
                    } else if (is(view, BY_TOKEN)) {
                        own.write(view, row, result[n], row < rows);
                    }
                }
            }
        }
        UNROLL for (int n = 0, view = INPUTS; n < OUTPUTS; n++, view++) {
            if (is(EDGE + view, GIVEN)) own.write(view, row - 1, pending[n], row <= rows);
            if (!is(view, BY_TOKEN)) own.write(view, slab, pending[n], start < rows);
        }
    }
}
