// The vocabulary of the tensor-core kernels. All is 64 x 64, and belongs to a warpgroup: four
// warps, 16 rows each.
//   tile     bf16 in shared memory, known by its address
//   Block    fp32 in registers: the result of a product
//   Operand  bf16 in registers: the left side of a product; pair p holds a Block's elements 2p and
//   2p + 1
// Defines: HOPPER, for wgmma in place of mma; STAGES, of the ring.
#pragma once
#include "common.cuh"

constexpr int TILE_BYTES = 64 * 64 * 2;
typedef float Block[32];
typedef u32 Operand[16];

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32 % 4; }
INLINE int warpgroup() {
    return __shfl_sync(~0u, threadIdx.x / 128, 0);
}  // so the compiler knows it is uniform
INLINE void sync_warpgroup() { sync_threads(1 + threadIdx.x / 128, 128); }

// Where element i of this thread's Block lies. A thread has two rows, and shares them with three
// neighbours.
constexpr int side_of(int i) { return i / 2 % 2; }
INLINE int row_of(int i) { return 16 * warp() + lane() / 4 + 8 * side_of(i); }
INLINE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// A row is eight chunks of 16 bytes, shuffled by the row's number so that a column of chunks meets
// every bank.
INLINE u32 chunk_at(u32 tile, int row, int chunk) {
    return tile + 128 * row + 16 * (chunk ^ row % 8);
}
INLINE u32 operand_chunk(u32 tile, int p) {
    return chunk_at(tile, 16 * warp() + lane() % 16, p / 2 + lane() / 16);
}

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

INLINE void round_to(Operand& pairs, const float* x) {
    UNROLL for (int p = 0; p < 16; p++) pairs[p] = pack_bf16(x[2 * p], x[2 * p + 1]);
}

// A wgmma operand, 16 k further along its depth.
template <bool DEEP_ROWS>
INLINE u64 deeper(u64 operand, int k) {
    return operand + k * (DEEP_ROWS ? 128 : 2);
}

// d = a b if DEEP_ROWS, else a b'; plus d if `add`. On Hopper it is under way until `await`.
template <bool DEEP_ROWS>
INLINE void multiply(Block& d, const Operand& a, u32 b, bool add) {
    if constexpr (HOPPER) {
        const u64 operand = wgmma_operand(b);
        UNROLL for (int k = 0; k < 4; k++)
            wgmma<DEEP_ROWS>(d, a + 4 * k, deeper<DEEP_ROWS>(operand, k), add || k);
    } else {
        UNROLL for (int i = 0; i < 32; i++) d[i] = add ? d[i] : 0;
        UNROLL for (int k = 0; k < 4; k++) {
            UNROLL for (int n = 0; n < 4; n++) {
                u32 part[4];
                load_matrices<DEEP_ROWS>(
                    part, DEEP_ROWS ? chunk_at(b, 16 * k + lane() % 16, 2 * n + lane() / 16)
                                    : chunk_at(b, 16 * n + lane() / 16 * 8 + lane() % 8,
                                               2 * k + lane() / 8 % 2));
                mma(d + 8 * n, a + 4 * k, part);
                mma(d + 8 * n + 4, a + 4 * k, part + 2);
            }
        }
    }
}

template <class T, int N>
INLINE void pin(T (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) pin(values[i]);
}

// Waits for all but the LATER last groups of products, among which are those into `results`.
template <int LATER, class... Results>
INLINE void await(Results&... results) {
    if constexpr (HOPPER) wgmma_wait<LATER>(), (pin(results), ...);
}

// The rotation of a head's rows, SIZE / 64 Blocks side by side. A thread holds both numbers of each
// pair that it turns.
template <int SIZE>
struct Rotation {
    Pack<float, 4> angles[SIZE / 8];  // cos and sin for two neighbouring elements

    // `position` is a function of the row.
    template <class Position>
    INLINE void fetch(const float* table, Position position) {
        UNROLL for (int i = 0; i < SIZE / 4; i += 2) {
            angles[i / 2] = load<4>(table + position(row_of(i)) * i64(SIZE) + 2 * column_of(i));
        }
    }
    INLINE void turn(float* x, int sign) const {
        UNROLL for (int i = 0; i < SIZE / 4; i++) {
            const float x1 = x[i], x2 = x[i + SIZE / 4];
            const float cos = angles[i / 2][i % 2 * 2], sin = sign * angles[i / 2][i % 2 * 2 + 1];
            x[i] = x1 * cos - x2 * sin, x[i + SIZE / 4] = x2 * cos + x1 * sin;
        }
    }
};

// The 64 sums of a tile's columns: its share of a bias's gradient.
INLINE void sum_columns(float* sums, u32 tile) {
    const int pair = 8 * warp() + lane() % 8;
    Pack<float, 2> sum = {};
    UNROLL for (int i = 0; i < 16; i++) {
        const int row = i / 2 * 8 + lane() / 8 * 2 + i % 2;  // no two lanes in one bank
        const u32 values = *shared_pointer<u32>(chunk_at(tile, row, pair / 4) + pair % 4 * 4);
        sum[0] += low_of(values), sum[1] += high_of(values);
    }
    UNROLL for (int i = 0; i < 4; i++) sum[i % 2] += __shfl_xor_sync(~0u, sum[i % 2], 8 << i / 2);
    if (lane() < 8) store(sums + 2 * pair, sum);
}

// A place in a ring of stages that Hopper's copy engine fills and warpgroups empty, with two
// mbarriers for each.
struct Ring {
    static constexpr int BYTES = 16 * STAGES;
    u32 barriers, stage = 0, lap = 0;
    INLINE u32 full() const { return barriers + 16 * stage; }
    INLINE u32 empty() const { return full() + 8; }
    INLINE void init(int readers) const {
        for (int i = 0; i < STAGES; i++)
            barrier_init(full() + 16 * i, 1), barrier_init(empty() + 16 * i, readers);
    }
    INLINE void wait_until_full() const { barrier_wait(full(), lap); }
    INLINE void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
    INLINE void advance(int steps = 1) {
        stage += steps % STAGES, lap ^= steps / STAGES % 2;
        if (stage >= STAGES) stage -= STAGES, lap ^= 1;
    }
};
