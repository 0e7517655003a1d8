// Rounding to FP8 and storing it in both layouts, for the kernels that write it.
#pragma once
#include "common.cuh"

// Rounds two or eight values to the nearest codes, and writes them to global memory.
template <bool E5M2, int N>
INLINE void store_fp8(u8* to, const Pack<float, N>& x) {
    if constexpr (N == 2) {
        *reinterpret_cast<u16*>(to) = pack_fp8<E5M2>(x[0], x[1], 0, 0);
    } else if constexpr (N == 8) {
        const u32 first = pack_fp8<E5M2>(x[0], x[1], x[2], x[3]);
        const u32 second = pack_fp8<E5M2>(x[4], x[5], x[6], x[7]);
        *reinterpret_cast<Pack<u32, 2>*>(to) = {first, second};
    }
}

// Rounds to e5m2's digits, so as to be right on average over the values of `key`. Noise is added to
// the 21 bits that e5m2 lacks, which are then cut off. Key 0 adds none, and so is safe for a NaN.
template <class Eight>
INLINE Eight dithered(Eight x, u32 key) {
    const u32 noise = key * 0x9e3779b9 >> 11;  // 2^32 over the golden ratio spreads keys evenly
    UNROLL for (int i = 0; i < 8; i++) {
        x[i] = __uint_as_float((__float_as_uint(x[i]) + noise) & 0xffe00000);
    }
    return x;
}

// Raises `amax` to the warp's `highest`. `known` is an earlier reading, which spares most atomics.
// Positive floats are ordered as their bits are, and a maximum is the same in any order.
INLINE void raise_amax(float* amax, float known, float highest) {
    highest = warp_reduce(highest, Max());
    if (threadIdx.x % 32 == 0 && highest > known) {
        atomicMax(reinterpret_cast<u32*>(amax), __float_as_uint(highest));
    }
}

// A matrix in FP8, as arrays.py describes it. Its rows and columns are multiples of 16.
struct Fp8 {
    u8 *codes, *transposed;
    const float* scale;
    float* amax;
    i64 rows, columns;
};

// One thread's cast of 16 rows of N columns: `take` each row in order, and then `finish`. It
// transposes them in its registers, where the 16 codes of a column make one store.
template <bool E5M2, int N>
struct Cast {
    Fp8 out;
    i64 row, column;  // of its first value
    bool inside;      // if not, it writes nothing
    float per_scale = 1 / out.scale[0];
    float known_amax = out.amax[0];
    float highest = 0;
    Pack<float, N> sums = {};  // of the columns
    Pack<float, N> four[4];    // the latest rows, over the scale
    uint4 of_column[N] = {};

    INLINE void take(int r, const Pack<float, N>& values) {
        UNROLL for (int i = 0; i < N; i++) {
            highest = fmaxf(highest, fabsf(values[i]));
            sums[i] += values[i];
            four[r % 4][i] = values[i] * per_scale;
        }
        u8* to = out.codes + (row + r) * out.columns + column;
        if (inside) store_fp8<E5M2>(to, four[r % 4]);

        // Every four rows make one word of each column.
        if (r % 4 < 3) return;
        UNROLL for (int i = 0; i < N; i++) {
            u32* words = reinterpret_cast<u32*>(of_column + i);
            words[r / 4] = pack_fp8<E5M2>(four[0][i], four[1][i], four[2][i], four[3][i]);
        }
    }

    INLINE void store_transposed() {
        UNROLL for (int i = 0; i < N; i++) {
            u8* to = out.transposed + (column + i) * out.rows + row;
            if (inside) __stwb(reinterpret_cast<uint4*>(to), of_column[i]);
        }
    }
    // All lanes of a warp must call this together.
    INLINE void finish() {
        store_transposed();
        raise_amax(out.amax, known_amax, inside ? highest : 0);
    }

    // For a cast from `share_of_tile`: joins the warp's column sums. They go to a tensor that has
    // one row for each 64 of out's. A thread that is not inside must have taken only zeros.
    INLINE void store_sums(float* to) {
        UNROLL for (int i = 0; i < N; i++) {
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], 8);
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], 16);
        }
        if (inside && row % 64 == 0) store(to + row / 64 * out.columns + column, sums);
    }
};

// Where a thread's share starts, in the tile of 64 x 64 that its warp casts. The warp is 4 threads
// down and 8 across, and so stores 64 neighbouring bytes in either layout.
INLINE u32 row_in_tile() { return threadIdx.x % 32 / 8 * 16; }
INLINE u32 column_in_tile() { return threadIdx.x % 8 * 8; }

template <bool E5M2>
INLINE Cast<E5M2, 8> share_of_tile(const Fp8& out, i64 row, i64 column) {
    row += row_in_tile();
    column += column_in_tile();
    return {out, row, column, row < out.rows && column < out.columns};
}
