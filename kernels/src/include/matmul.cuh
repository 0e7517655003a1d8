// A persistent matmul for Hopper, for where an elementwise pass would otherwise follow cuBLASLt's.
// That pass is its epilogue: see matmul.cu, matmul_fp8.cu and matmul_exp.cu.
//
// - The result is cut into patches of 128 x 128, four Blocks each.
// - One producer thread keeps TMA loads of both operands some stages ahead.
// - These matmuls are only C deep, so an epilogue takes almost as long as its multiplication. Two
//   consumer warpgroups therefore take turns, as in CUTLASS's ping-pong kernel: while one has the
//   tensor cores, the other runs its epilogue.
// - The two blocks of a cluster work on neighbouring rows of the same columns, so each loads half
//   the weights, and multicasts them to both.
// - TMA moves FP8 as if two codes were one bf16, so a tile of it is 128 deep.
//
// Defines: C; THREADS; CLUSTER; STAGES; SHARED_BYTES.
#pragma once
#define HOPPER 1
#include "tiles.cuh"

constexpr int DOWN = 2;    // Blocks down a patch
constexpr int ACROSS = 2;  // and across it
constexpr int BLOCKS = DOWN * ACROSS;

// Shared memory holds the stages, an output tile for each Block of each of the two warpgroups, the
// ring's barriers, and 64 bytes of barriers for each of the two warpgroups.
constexpr int STAGE_BYTES = (DOWN + ACROSS) * TILE_BYTES;
constexpr int OUTPUTS_AT = STAGES * STAGE_BYTES;
constexpr int BARRIERS_AT = OUTPUTS_AT + 2 * BLOCKS * TILE_BYTES;
static_assert(BARRIERS_AT + Ring::BYTES + 2 * 64 <= SHARED_BYTES);
static_assert(C % 64 == 0 && THREADS == 3 * 128 && CLUSTER == 2);

// The thread that speaks to TMA for its warpgroup.
INLINE bool leader() { return threadIdx.x % 128 == 0; }

INLINE u32 output_tile(int i) {
    return dynamic_shared() + OUTPUTS_AT + (threadIdx.x / 128 * BLOCKS + i % BLOCKS) * TILE_BYTES;
}
// Tells a warpgroup that the tensor cores are its own.
INLINE u32 turn_barrier(int group) {
    return dynamic_shared() + BARRIERS_AT + Ring::BYTES + 64 * group;
}
// Tells this warpgroup that an input has arrived in one of its output tiles.
INLINE u32 input_barrier(int block) { return turn_barrier(threadIdx.x / 128) + 8 + 8 * block; }

// After this the leader may store the output tiles just written, and all others are free again.
INLINE void sync_outputs() {
    tma_fence();
    if (leader()) tma_store_wait<0>();
    sync_warpgroup();
}

// Stores a Block of the result, by way of its output tile.
INLINE void store_block(const Tiles& to, const Operand& values, int block, int row, int column) {
    store_operand(output_tile(block), values);
    sync_outputs();
    if (leader()) tma_store(to, row, column, output_tile(block));
}

// Brings a patch of a tensor to the output tiles, while the matmul is still under way.
INLINE void fetch_inputs(const Tiles& from, int row, int column) {
    sync_outputs();
    for (int block = 0; leader() && block < BLOCKS; block++) {
        const u32 barrier = input_barrier(block);
        barrier_expect(barrier, TILE_BYTES);
        tma_load(output_tile(block), from, 0, row + block / ACROSS * 64,
                 column + block % ACROSS * 64, barrier);
    }
}

// A job is a patch for each block of a cluster, from this corner.
constexpr int JOB_ROWS = 64 * DOWN * CLUSTER;
constexpr int JOB_COLUMNS = 64 * ACROSS;
struct Corner {
    int row, column;
};

// The jobs go along the rows of a result with N columns, unless the weights are a vocabulary's, and
// too large for the cache.
template <int N>
INLINE Corner corner_of(int job, int rows) {
    const int down = ceil_div(rows, JOB_ROWS);
    const int across = ceil_div(N, JOB_COLUMNS);
    if (N <= 8 * C) return {job / across * JOB_ROWS, job % across * JOB_COLUMNS};
    return {job % down * JOB_ROWS, job / down * JOB_COLUMNS};
}

// Fills one stage after the other with what a patch needs: this block's rows of x, and the half of
// the weights that it fetches for the whole cluster.
template <bool DEEP_ROWS, int STEPS>
INLINE void fetch_patch(Ring& ring, const Tiles& x, const Tiles& weight, Corner corner, int rank) {
    const int row = corner.row + 128 * rank;
    const int column = corner.column + 64 * rank;
    for (int k = 0; k < 64 * STEPS; k += 64) {
        const u32 stage = dynamic_shared() + ring.stage * STAGE_BYTES;
        ring.wait_until_empty();
        barrier_expect(ring.full(), STAGE_BYTES);
        UNROLL for (int m = 0; m < DOWN; m++) {
            tma_load(stage + m * TILE_BYTES, x, 0, row + 64 * m, k, ring.full());
        }
        const u32 to = stage + (DOWN + rank) * TILE_BYTES;
        tma_load_for_both(to, weight, DEEP_ROWS ? k : column, DEEP_ROWS ? column : k, ring.full());
        ring.advance();
    }
}

struct Nothing {
    INLINE void operator()(int, int) const {}
};

// x (rows, C) times weight (N, C) transposed, or times weight (C, N) if DEEP_ROWS. For each patch
// it calls begin(row, column), finish(sums, block, row, column, lap) on each of its
// Blocks, and end(row, column). `lap` is 0 and 1 by turns, from a warpgroup's patch to its next.
template <int N, bool DEEP_ROWS, Format X = BF16, class Begin, class Finish, class End = Nothing>
INLINE void persistent_matmul(const Tiles& x, const Tiles& weight, int rows, Begin begin,
                              Finish finish, End end = {}) {
    // A patch takes a stage for each tile of depth.
    constexpr int STEPS = ceil_div(C, X == BF16 ? 64 : 128);

    // The clusters take the jobs in turn.
    const int group = warpgroup();
    const int rank = blockIdx.x % CLUSTER;
    const int clusters = gridDim.x / CLUSTER;
    const int jobs = ceil_div(rows, JOB_ROWS) * ceil_div(N, JOB_COLUMNS);

    // Each stage is read by four warps in each block.
    Ring ring = {dynamic_shared() + BARRIERS_AT};
    if (threadIdx.x == 0) ring.init(CLUSTER * 4);
    if (leader() && group < 2) {
        barrier_init(turn_barrier(group), 4);
        for (int block = 0; block < BLOCKS; block++) barrier_init(input_barrier(block), 1);
    }
    sync_cluster();

    if (group == 2) {
        // The producer only loads, and leaves its registers to the consumers.
        release_registers<40>();
        for (int job = blockIdx.x / CLUSTER; leader() && job < jobs; job += clusters) {
            fetch_patch<DEEP_ROWS, STEPS>(ring, x, weight, corner_of<N>(job, rows), rank);
        }
    } else {
        // The consumers take every second job, and step over each other's stages.
        claim_registers<232>();
        if (group == 1) ring.advance(STEPS);
        int lap = 0;
        for (int job = blockIdx.x / CLUSTER + group * clusters; job < jobs; job += 2 * clusters) {
            const Corner corner = corner_of<N>(job, rows);
            const int row = corner.row + 128 * rank;
            const int column = corner.column;
            begin(row, column);

            // Both blocks write into a stage, so each warp tells both when it has read one.
            u32 last_read = 0;
            auto give_back = [&] {
                if (lane() < CLUSTER) barrier_arrive_in_block(last_read, lane());
            };

            // Wait for the tensor cores, which warpgroup 0 has first, and multiply stage by stage.
            // The last step hands them on.
            float sums[DOWN][32 * ACROSS] = {};  // with no first value, NVRTC 12.8 serialises wgmma
            barrier_wait(turn_barrier(group), lap ^ group ^ 1);
#pragma unroll 1
            for (int step = 0; step < STEPS; step++) {
                const u64 a = wgmma_operand(dynamic_shared() + ring.stage * STAGE_BYTES);
                const u64 b = a + DOWN * TILE_BYTES / 16;
                ring.wait_until_full();
                wgmma_begin();
                UNROLL for (int k = 0; k < 4; k++) {
                    UNROLL for (int m = 0; m < DOWN; m++) {
                        const u64 part_of_a = deeper<false>(a + m * TILE_BYTES / 16, k);
                        wgmma<DEEP_ROWS, X>(sums[m], part_of_a, deeper<DEEP_ROWS>(b, k), step || k);
                    }
                }
                wgmma_commit();
                if (step == STEPS - 1 && lane() == 0) barrier_arrive(turn_barrier(1 - group));

                // While this step's matmuls run, the stage of the step before becomes free.
                wgmma_wait<1>();
                if (step > 0) give_back();
                last_read = ring.empty();
                ring.advance();
            }
            await<0>(sums);
            give_back();
            ring.advance(STEPS);

            UNROLL for (int block = 0; block < BLOCKS; block++) {
                const int m = block / ACROSS;
                const int n = block % ACROSS;
                finish(sums[m] + 32 * n, block, row + 64 * m, column + 64 * n, lap);
            }
            end(row, column);
            lap ^= 1;
        }
        if (leader()) tma_store_wait<0>();
    }
    sync_cluster();  // the other block may still be arriving at our barriers
}

// Adds the bias to a Block. One that lies past the last column, and is never stored, takes any.
template <int N>
INLINE void add_bias(float* sums, const bf16* bias, int column) {
    UNROLL for (int i = 0; i < 32; i += 4) {
        const auto pair = load<2>(bias + min(column, N - 64) + column_of(i));
        UNROLL for (int j = 0; j < 4; j++) sums[i + j] += pair[j % 2];
    }
}
