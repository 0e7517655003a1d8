// The vocabulary of the tensor-core kernels. They work on squares of 64 x 64, each of which belongs
// to a warpgroup: four warps, with 16 rows each. A square takes one of three forms:
//   tile     bf16 in shared memory, known by its address
//   Block    fp32 in registers, 32 elements a thread: the result of a matmul
//   Operand  bf16 in registers: the left side of a matmul. Pair p has elements 2p and 2p + 1.
//
// Defines: HOPPER, for wgmma in place of mma; STAGES, the length of the Ring.
#pragma once
#include "common.cuh"

constexpr int TILE_BYTES = 64 * 64 * 2;
typedef float Block[32];
typedef u32 Operand[16];

// A thread's place in its warp, the warp's in its warpgroup, and the warpgroup's in its block. The
// shuffle tells the compiler that the last is the same in every lane.
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32 % 4; }
INLINE int warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }
// Off Hopper a block is one warpgroup. A barrier named by a register would reserve all 16 there.
INLINE void sync_warpgroup() {
    if constexpr (HOPPER) return sync_threads(1 + threadIdx.x / 128, 128);
    __syncthreads();
}

// Where element i of this thread's Block lies. A thread has parts of two rows, eight apart, which
// are its sides 0 and 1. It shares them with three neighbouring lanes.
constexpr int side_of(int i) { return i / 2 % 2; }
INLINE int row_of(int i) { return 16 * warp() + lane() / 4 + 8 * side_of(i); }
INLINE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// A tile's row is eight chunks of 16 bytes. They are swizzled, that is shuffled by the row's
// number, so that a column of chunks lies in all the banks of shared memory and is read at once.
INLINE u32 chunk_at(u32 tile, int row, int chunk) {
    return tile + 128 * row + 16 * (chunk ^ row % 8);
}
// The chunk that this lane names when its warp moves an Operand's pairs p to p + 3.
INLINE u32 operand_chunk(u32 tile, int p) {
    return chunk_at(tile, 16 * warp() + lane() % 16, p / 2 + lane() / 16);
}

// From a tile to an Operand, and back.
INLINE void load_operand(Operand& x, u32 tile) {
    UNROLL for (int p = 0; p < 16; p += 4) load_matrices<false>(x + p, operand_chunk(tile, p));
}

INLINE void store_operand(u32 tile, const Operand& x) {
    UNROLL for (int p = 0; p < 16; p++) {
        if (!HOPPER)
            *shared_pointer<u32>(chunk_at(tile, row_of(2 * p), p / 2) + lane() % 4 * 4) = x[p];
        else if (p % 4 == 0)
            store_matrices(operand_chunk(tile, p), x + p);
    }
}

// From a Block to an Operand.
INLINE void round_to(Operand& pairs, const float* x) {
    UNROLL for (int p = 0; p < 16; p++) pairs[p] = pack_bf16(x[2 * p], x[2 * p + 1]);
}

// A wgmma operand, 16 k further along its depth.
template <bool DEEP_ROWS>
INLINE u64 deeper(u64 operand, int k) {
    return operand + k * (DEEP_ROWS ? 128 : 2);
}

// d = a b if DEEP_ROWS, else a times b transposed; plus d if `add`. b is a tile. The depth, up to
// 64, is taken in steps of 16. On Hopper the matmul is still under way until `await`.
template <bool DEEP_ROWS>
INLINE void multiply(Block& d, const Operand& a, u32 b, bool add, int depth = 64) {
    if constexpr (HOPPER) {
        const u64 operand = wgmma_operand(b);
        UNROLL for (int k = 0; k < 4 && 16 * k < depth; k++)
            wgmma<DEEP_ROWS>(d, a + 4 * k, deeper<DEEP_ROWS>(operand, k), add || k);
    } else {
        // Each warp multiplies its own 16 rows by one 16 x 16 part of b after the other.
        UNROLL for (int i = 0; i < 32; i++) d[i] = add ? d[i] : 0;
        UNROLL for (int k = 0; k < 4 && 16 * k < depth; k++) {
            UNROLL for (int n = 0; n < 4; n++) {
                u32 part[4];
                if constexpr (DEEP_ROWS) {
                    const int row = 16 * k + lane() % 16;
                    load_matrices<true>(part, chunk_at(b, row, 2 * n + lane() / 16));
                } else {
                    const int row = 16 * n + lane() / 16 * 8 + lane() % 8;
                    load_matrices<false>(part, chunk_at(b, row, 2 * k + lane() / 8 % 2));
                }
                mma(d + 8 * n, a + 4 * k, part);
                mma(d + 8 * n + 4, a + 4 * k, part + 2);
            }
        }
    }
}

// ptx.cuh's pin, for a whole array.
template <class T, int N>
INLINE void pin(T (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) pin(values[i]);
}

// Waits for all but the LATER last groups of matmuls, among which are those into `results`.
template <int LATER, class... Results>
INLINE void await(Results&... results) {
    if constexpr (HOPPER) {
        wgmma_wait<LATER>();
        (pin(results), ...);
    }
}

// Rotary positions for 64 rows of a head, which are SIZE / 64 Blocks side by side. A column of the
// first half turns with the same column of the second half, and one thread holds both.
template <int SIZE>
struct Rotation {
    Pack<float, 4> angles[SIZE / 8];  // cos and sin for two neighbouring elements

    // Reads the table of cos and sin. position(row) is the row's place in its sequence.
    template <class Position>
    INLINE void fetch(const float* table, Position position) {
        UNROLL for (int i = 0; i < SIZE / 4; i += 2) {
            angles[i / 2] = load<4>(table + position(row_of(i)) * i64(SIZE) + 2 * column_of(i));
        }
    }
    // A `sign` of -1 turns back.
    INLINE void turn(float* x, int sign) const {
        UNROLL for (int i = 0; i < SIZE / 4; i++) {
            const float x1 = x[i];
            const float x2 = x[i + SIZE / 4];
            const float cos = angles[i / 2][i % 2 * 2];
            const float sin = sign * angles[i / 2][i % 2 * 2 + 1];
            x[i] = x1 * cos - x2 * sin;
            x[i + SIZE / 4] = x2 * cos + x1 * sin;
        }
    }
};

// The sums of a tile's first `columns`: its share of a bias's gradient.
INLINE void sum_columns(float* sums, u32 tile, int columns = 64) {
    // Four lanes, eight apart, share a pair of columns. Each sums 16 of its rows.
    const int pair = 8 * warp() + lane() % 8;
    Pack<float, 2> sum = {};
    UNROLL for (int i = 0; i < 16; i++) {
        const int row = i / 2 * 8 + lane() / 8 * 2 + i % 2;  // no two lanes in one bank
        const u32 values = *shared_pointer<u32>(chunk_at(tile, row, pair / 4) + pair % 4 * 4);
        sum[0] += low_of(values);
        sum[1] += high_of(values);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        sum[i % 2] += __shfl_xor_sync(ALL_LANES, sum[i % 2], 8 << i / 2);  // 8, then 16 apart
    }
    if (lane() < 8 && (columns >= 64 || 2 * pair < columns)) store(sums + 2 * pair, sum);
}

// A place in a ring of stages: buffers in shared memory that Hopper's TMA fills and
// warpgroups empty. Each stage has two mbarriers, one for "full" and one for "empty".
struct Ring {
    static constexpr int BYTES = 16 * STAGES;  // of the barriers
    u32 barriers;                              // their address
    u32 stage = 0;
    u32 lap = 0;  // whether it has been round the ring an odd number of times

    INLINE u32 full() const { return barriers + 16 * stage; }
    INLINE u32 empty() const { return full() + 8; }
    // One thread calls this, at stage 0. A stage is empty once `readers` arrivals have said so.
    INLINE void init(int readers) const {
        for (int i = 0; i < STAGES; i++) {
            barrier_init(full() + 16 * i, 1);
            barrier_init(empty() + 16 * i, readers);
        }
    }
    INLINE void wait_until_full() const { barrier_wait(full(), lap); }
    INLINE void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
    INLINE void advance(int steps = 1) {
        stage += steps % STAGES;
        lap ^= steps / STAGES % 2;
        if (stage >= STAGES) {
            stage -= STAGES;
            lap ^= 1;
        }
    }
};
