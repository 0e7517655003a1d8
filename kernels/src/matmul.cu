// Hopper's own matrix product, for the three places where an elementwise pass would otherwise
// follow cuBLASLt's.
//
// These products are only C deep, so what follows each tile takes almost as long as the tile. Two
// warpgroups therefore take turns: while one has the tensor cores, the other finishes its last
// tile. One more thread keeps the copy engine ahead of both, and the two blocks of a cluster work
// on neighbouring rows, so each fetches half the weights for both. Defines: C.
#define HOPPER 1
#define STAGES 5
#include "gelu.cuh"
#include "tiles.cuh"

static_assert(C % 64 == 0);
constexpr int DOWN = 2, ACROSS = 2, BLOCKS = DOWN * ACROSS;  // in a warpgroup's tile
constexpr int DEPTH = C / 64, STAGE_BYTES = (DOWN + ACROSS) * TILE_BYTES;
// Shared memory: the stages, a tile for each Block of each warpgroup, the ring's barriers, then
// each warpgroup's.
constexpr int OUTPUTS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = OUTPUTS_AT + 8 * TILE_BYTES;

INLINE bool leader() { return threadIdx.x % 128 == 0; }
INLINE u32 output_tile(int i) {
    return dynamic_shared() + OUTPUTS_AT + (threadIdx.x / 128 * 4 + i % 4) * TILE_BYTES;
}
INLINE u32 turn_barrier(int group) {
    return dynamic_shared() + BARRIERS_AT + Ring::BYTES + 64 * group;
}
INLINE u32 input_barrier(int block) { return turn_barrier(threadIdx.x / 128) + 8 + 8 * block; }

// After this the leader may send off the tiles just written, and all others are free again.
INLINE void publish() {
    tma_fence();
    if (leader()) tma_store_wait<0>();
    sync_warpgroup();
}

// x (rows, C) times weight (N, C) transposed, or times weight (C, N) if DEEP_ROWS. Calls begin(row,
// column) ahead of each tile and finish(x, block, row, column, lap) on each of its Blocks.
template <int N, bool DEEP_ROWS, class Begin, class Finish>
INLINE void product(const Tiles& x, const Tiles& weight, int rows, Begin begin, Finish finish) {
    constexpr int COLUMN_TILES = ceil_div(N, 64 * ACROSS);
    const int group = warpgroup(), rank = blockIdx.x % 2, clusters = gridDim.x / 2;
    const int tiles = ceil_div(rows, 2 * 64 * DOWN) * COLUMN_TILES;
    auto first_row = [&](int tile) { return (tile / COLUMN_TILES * 2 + rank) * 64 * DOWN; };
    auto first_column = [&](int tile) { return tile % COLUMN_TILES * 64 * ACROSS; };
    Ring ring = {dynamic_shared() + BARRIERS_AT};
    if (threadIdx.x == 0) ring.init(2 * 4);
    if (leader() && group < 2) {
        barrier_init(turn_barrier(group), 4);
        for (int block = 0; block < BLOCKS; block++) barrier_init(input_barrier(block), 1);
    }
    sync_cluster();
    if (group == 2) {
        release_registers<40>();
        for (int tile = blockIdx.x / 2; leader() && tile < tiles; tile += clusters) {
            const int row = first_row(tile), column = first_column(tile) + 64 * rank;
            for (int k = 0; k < C; k += 64, ring.advance()) {
                const u32 stage = dynamic_shared() + ring.stage * STAGE_BYTES;
                ring.wait_until_empty();
                barrier_expect(ring.full(), STAGE_BYTES);
                UNROLL for (int m = 0; m < DOWN; m++) {
                    tma_load(stage + m * TILE_BYTES, x, 0, row + 64 * m, k, ring.full());
                }
                const u32 half = stage + (DOWN + rank) * TILE_BYTES;
                tma_load_for_both(half, weight, DEEP_ROWS ? k : column, DEEP_ROWS ? column : k,
                                  ring.full());
            }
        }
    } else {
        claim_registers<232>();
        if (group == 1) ring.advance(DEPTH);
        for (int tile = blockIdx.x / 2 + group * clusters, lap = 0; tile < tiles;
             tile += 2 * clusters, lap ^= 1) {
            const int row = first_row(tile), column = first_column(tile);
            begin(row, column);
            float sums[DOWN][32 * ACROSS];
            u32 last_read = 0;
            auto give_back = [&] {
                if (lane() < 2) barrier_arrive_in_block(last_read, lane());
            };
            barrier_wait(turn_barrier(group), lap ^ group ^ 1);
#pragma unroll 1
            for (int step = 0; step < DEPTH; step++, ring.advance()) {
                const u64 a = wgmma_operand(dynamic_shared() + ring.stage * STAGE_BYTES);
                const u64 b = a + DOWN * TILE_BYTES / 16;
                ring.wait_until_full();
                wgmma_begin();
                UNROLL for (int k = 0; k < 4; k++) {
                    UNROLL for (int m = 0; m < DOWN; m++) {
                        const u64 part_of_a = deeper<false>(a + m * TILE_BYTES / 16, k);
                        wgmma<DEEP_ROWS>(sums[m], part_of_a, deeper<DEEP_ROWS>(b, k), step || k);
                    }
                }
                wgmma_commit();
                if (step == DEPTH - 1 && lane() == 0) barrier_arrive(turn_barrier(1 - group));
                wgmma_wait<1>();
                if (step > 0) give_back();
                last_read = ring.empty();
            }
            await<0>(sums);
            give_back();
            ring.advance(DEPTH);  // the other warpgroup's
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                const int m = block / ACROSS, n = block % ACROSS;
                finish(sums[m] + 32 * n, block, row + 64 * m, column + 64 * n, lap);
            }
        }
        if (leader()) tma_store_wait<0>();
    }
    sync_cluster();  // the other block may still be arriving at our barriers
}

template <int N>
INLINE void add_bias(float* x, const bf16* bias, int column) {
    UNROLL for (int i = 0; i < 32; i += 4) {
        const auto pair = load<2>(bias + min(column, N - 64) + column_of(i));
        UNROLL for (int j = 0; j < 4; j++) x[i + j] += pair[j % 2];
    }
}

// For heads of 64, so that a Block is one head. `rotary` may be null.
KERNEL(384, 1)
CLUSTER_OF(2)
matmul_qkv(TILES qkv /* rows, 3*C */, TILES x /* rows, C */, TILES weight /* 3*C, C */,
           const bf16* __restrict__ bias /* 3*C */, const float* __restrict__ rotary /* T, 32, 2 */,
           int rows, int T) {
    Rotation<64> rotation;  // of the next 64 rows, fetched ahead of its use
    auto turns = [&](int column) { return rotary && column < 2 * C; };
    auto fetch = [&](int row, int column) {
        if (turns(column))
            rotation.fetch(rotary, [&](int offset) { return u32(row + offset) % T; });
    };
    product<3 * C, false>(x, weight, rows, fetch,
                          [&](float* sums, int block, int row, int column, int) {
                              add_bias<3 * C>(sums, bias, column);
                              if (turns(column)) rotation.turn(sums, 1);
                              if (block == ACROSS - 1) fetch(row + 64, column - 64 * block);
                              Operand rounded;
                              round_to(rounded, sums);
                              store_operand(output_tile(block), rounded);
                              publish();
                              if (leader()) tma_store(qkv, row, column, output_tile(block));
                          });
}

KERNEL(384, 1)
CLUSTER_OF(2)
matmul_gelu(TILES out /* rows, 4*C */, TILES slope /* rows, 4*C */, TILES x /* rows, C */,
            TILES weight /* 4*C, C */, const bf16* __restrict__ bias /* 4*C */, int rows) {
    product<4 * C, false>(
        x, weight, rows, [](int, int) {},
        [&](float* sums, int block, int row, int column, int) {
            add_bias<4 * C>(sums, bias, column);
            Operand values, slopes;
            UNROLL for (int p = 0; p < 16; p++) {
                const Gelu low = gelu<true>(sums[2 * p]), high = gelu<true>(sums[2 * p + 1]);
                values[p] = pack_bf16(low.value, high.value),
                slopes[p] = pack_bf16(low.slope, high.slope);
            }
            const u32 tile = output_tile(2 * block);
            store_operand(tile, values), store_operand(tile + TILE_BYTES, slopes);
            publish();
            if (leader())
                tma_store(out, row, column, tile), tma_store(slope, row, column, tile + TILE_BYTES);
        });
}

// slope *= dout weight. The slopes arrive in the output tiles while the product is still under way.
KERNEL(384, 1)
CLUSTER_OF(2)
matmul_gelu_backward(TILES slope /* rows, 4*C */, float* bias_sums /* (rows+63)/64, 4*C */,
                     TILES dout /* rows, C */, TILES weight /* C, 4*C */, int rows) {
    auto begin = [&](int row, int column) {
        publish();
        for (int block = 0; leader() && block < BLOCKS; block++) {
            const u32 barrier = input_barrier(block);
            barrier_expect(barrier, TILE_BYTES);
            tma_load(output_tile(block), slope, 0, row + block / ACROSS * 64,
                     column + block % ACROSS * 64, barrier);
        }
    };
    product<4 * C, true>(
        dout, weight, rows, begin, [&](float* sums, int block, int row, int column, int lap) {
            const u32 tile = output_tile(block);
            Operand x;
            barrier_wait(input_barrier(block), lap);
            load_operand(x, tile);
            UNROLL for (int p = 0; p < 16; p++) {
                x[p] = pack_bf16(low_of(x[p]) * sums[2 * p], high_of(x[p]) * sums[2 * p + 1]);
            }
            store_operand(tile, x);
            publish();
            if (leader()) tma_store(slope, row, column, tile);
            if (row < rows) sum_columns(bias_sums + row / 64 * i64(4 * C) + column, tile);
        });
}
