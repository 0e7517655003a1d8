// How the three fused attention kernels get their data. In each, a warpgroup keeps 64 rows of one
// head in registers while the other side of the product streams through shared memory, 64 rows a
// step, so nothing T x T is ever stored.
//
// On Hopper a block stays on its multiprocessor and works through a list of jobs with GROUPS
// warpgroups, which share the stream. One more thread keeps the copy engine STAGES steps ahead,
// into the next job too, since at T = 1024 a job is too short to pay for a cold start. Elsewhere a
// block is one warpgroup with one job, and loads one step ahead. Defines: HOPPER; D, the head size;
// RELU; GROUPS; STAGES.
#pragma once
#include "tiles.cuh"

static_assert(D % 64 == 0 && (HOPPER ? GROUPS == 2 || GROUPS == 3 : GROUPS == 1 && STAGES == 2));
constexpr int PANELS = D / 64, HEAD_BYTES = PANELS * TILE_BYTES, THREADS = 128 * (GROUPS + HOPPER);
constexpr int STAGE_BYTES = (GROUPS > 2 ? GROUPS : 2) * HEAD_BYTES,
              NOTE_BYTES = 64 * 2 * sizeof(float);
// Shared memory: the stages, a tile for each warpgroup's output, each stage's notes on its rows,
// the barriers.
constexpr int OUTPUTS_AT = STAGES * STAGE_BYTES, NOTES_AT = OUTPUTS_AT + GROUPS * TILE_BYTES;
constexpr int BARRIERS_AT = NOTES_AT + STAGES * NOTE_BYTES;
enum Part { Q, K, V };
typedef Operand HeadOperand[PANELS];
typedef Block HeadBlock[PANELS];

// Warpgroup g owns tile `first` + g of a head's rows, if there is one; the stream ends before tile
// `end`.
struct alignas(16) Job {
    int batch, head, first, end;
};

struct Stage {
    u32 address, notes, barrier;
    int bytes = 0;

    // 64 rows of a head, from `part` of a tensor in which each part has `heads` heads.
    INLINE void fetch(int slot, const Tiles& from, const Job& job, int tile, int part = 0,
                      int heads = 0) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            const u32 to = address + slot * HEAD_BYTES + panel * TILE_BYTES;
            const int column = (part * heads + job.head) * D + 64 * panel;
            if constexpr (HOPPER) {
                tma_load(to, from, job.batch, 64 * tile, column, barrier), bytes += TILE_BYTES;
            } else {
                UNROLL for (int i = 0; i < 4; i++) {
                    const int row = 16 * i + threadIdx.x / 8, chunk = threadIdx.x % 8,
                              t = 64 * tile + row;
                    const i64 start =
                        (job.batch * from.rows + min(i64(t), from.rows - 1)) * from.width + column;
                    copy_async(chunk_at(to, row, chunk), from.data + start + 8 * chunk,
                               t < from.rows);
                }
            }
        }
    }
    INLINE void fetch_own(const Tiles& from, const Job& job, int part = 0, int heads = 0) {
        UNROLL for (int group = 0; group < GROUPS; group++)
            fetch(group, from, job, job.first + group, part, heads);
    }
    INLINE void fetch_notes(const float* from) {
        if constexpr (HOPPER)
            tma_load_bytes(notes, from, NOTE_BYTES, barrier), bytes += NOTE_BYTES;
        else if (threadIdx.x < NOTE_BYTES / 16)
            copy_async(notes + 16 * threadIdx.x, from + 4 * threadIdx.x, true);
    }
};

// fetch(stage, job, step) fills a stage. Steps below 0 are the warpgroups' own rows; step 0 is the
// stream's first tile.
template <class Fetch>
struct Stream {
    Fetch fetch;
    Ring ahead, behind;  // the next stage to take, and to give back
    Job job;
    int group, step, steps;

    static INLINE Stage stage_at(const Ring& ring) {
        const u32 base = dynamic_shared();
        return {base + ring.stage * STAGE_BYTES, base + NOTES_AT + ring.stage * NOTE_BYTES,
                ring.full()};
    }
    INLINE Stage take() {
        const Stage stage = stage_at(ahead);
        if constexpr (HOPPER)
            ahead.wait_until_full();
        else
            wait_for_copies(), __syncthreads();
        ahead.advance(), step++;
        if (!HOPPER && step < steps) load_step();
        return stage;
    }
    INLINE void give_back() {
        if constexpr (HOPPER) {
            __syncwarp();
            if (lane() == 0) barrier_arrive(behind.empty());
            behind.advance();
        }
    }
    INLINE void take_own(HeadOperand& rows) {
        const u32 slot = take().address + group * HEAD_BYTES;
        UNROLL for (int panel = 0; panel < PANELS; panel++)
            load_operand(rows[panel], slot + panel * TILE_BYTES);
        if constexpr (HOPPER)
            tma_fence();  // or the arrival overtakes the loads, and the next copy does too
        give_back();
    }
    // ptxas 12.8 to 13.0 reuses the registers of an operand that only wgmma reads, though the loop
    // comes round to it again. A use after the loop, which never runs, keeps them.
    // tests/test_compile.py checks the machine code.
    INLINE void keep(const HeadOperand& rows) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) if (HOPPER && job.batch < 0)
            store_operand(0, rows[panel]);
    }
    INLINE void skip_to(int wanted) {
#pragma unroll 1
        while (step < wanted) take(), give_back();
    }
    INLINE void load_step() {
        Stage stage = stage_at(ahead);
        if constexpr (HOPPER) ahead.wait_until_empty();
        fetch(stage, job, step);
        if constexpr (HOPPER) barrier_expect(stage.barrier, stage.bytes), ahead.advance(), step++;
    }
};

// Calls work(stream, job, tile) in each warpgroup for each of this block's jobs. The stream starts
// at tile 0, or if FROM_DIAGONAL at the job's first.
template <int OWN_STEPS, bool FROM_DIAGONAL, class Fetch, class Work>
INLINE void for_each_job(const int* list, int count, Fetch fetch, Work work) {
    const Ring ring = {dynamic_shared() + BARRIERS_AT};
    Stream<Fetch> stream = {fetch, ring, ring};
    stream.group = warpgroup();
    auto start = [&](int slot) {
        if (slot >= count) return false;
        const Job& job = stream.job = reinterpret_cast<const Job*>(list)[slot];
        stream.step = -OWN_STEPS, stream.steps = job.end - (FROM_DIAGONAL ? job.first : 0);
        return job.end > 0;
    };
    if constexpr (!HOPPER) {
        start(blockIdx.x), stream.load_step();
        work(stream, stream.job, stream.job.first);
    } else {
        if (threadIdx.x == 0) ring.init(4 * GROUPS);
        __syncthreads();
        if (stream.group == GROUPS) {
            release_registers<GROUPS == 2 ? 40 : 32>();
            for (int slot = blockIdx.x; threadIdx.x == 128 * GROUPS && start(slot);
                 slot += gridDim.x) {
                while (stream.step < stream.steps) stream.load_step();
            }
        } else {
            claim_registers<GROUPS == 2 ? 232 : 160>();
            for (int slot = blockIdx.x; start(slot); slot += gridDim.x) {
                const int tile = stream.job.first + stream.group;
                if (0 <= tile && tile < stream.job.end) work(stream, stream.job, tile);
                stream.skip_to(stream.steps);
            }
        }
    }
}

// scores = rows others', over a head's width.
INLINE void start_scores(Block& scores, const HeadOperand& rows, u32 others) {
    if constexpr (HOPPER) wgmma_begin();
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        multiply<false>(scores, rows[panel], others + panel * TILE_BYTES, panel > 0);
    }
    if constexpr (HOPPER) wgmma_commit();
}

// sum += weights others.
INLINE void start_sum(HeadBlock& sum, const Operand& weights, u32 others) {
    if constexpr (HOPPER) wgmma_begin();
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        multiply<true>(sum[panel], weights, others + panel * TILE_BYTES, true);
    }
    if constexpr (HOPPER) wgmma_commit();
}

// Where in a tile's 64 notes a query's stands: the four of a thread's next eight elements lie side
// by side.
INLINE int note_at(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

// For the tile on the diagonal, the only one that holds both past and future.
template <bool ROWS_ARE_KEYS>
INLINE void hide_future(Block& scores) {
    UNROLL for (int i = 0; i < 32; i++) {
        if (ROWS_ARE_KEYS ? row_of(i) > column_of(i) : column_of(i) > row_of(i))
            scores[i] = RELU ? 0 : -INF;
    }
}

INLINE float relu_factor(int position, float scale, float alpha) {
    return scale * fast_exp2(-alpha * fast_log2(position + 1));
}

INLINE void scale_rows(HeadBlock& x, float upper, float lower) {
    UNROLL for (int i = 0; i < D / 2; i++) x[i / 32][i % 32] *= side_of(i) ? lower : upper;
}

// Writes a warpgroup's rows at `column` of a tensor (batch, T, width), by way of shared memory to
// make whole lines of them; and their column sums to (batch, tiles, width), if that is given.
template <bool SUMS>
INLINE void write_rows(bf16* out, float* sums, const HeadBlock& x, int batch, int tile, int column,
                       int T, int width) {
    const u32 staging = dynamic_shared() + OUTPUTS_AT + threadIdx.x / 128 * TILE_BYTES;
    UNROLL for (int panel = 0; panel < PANELS; panel++, column += 64) {
        Operand rounded;
        round_to(rounded, x[panel]);
        SUMS ? sync_warpgroup() : __syncwarp();
        store_operand(staging, rounded);
        SUMS ? sync_warpgroup() : __syncwarp();
        const int row = 16 * warp() + lane() / 8, t = 64 * tile + row;
        auto to = reinterpret_cast<Pack<u32, 4>*>(out + (i64(batch) * T + t) * width + column) +
                  lane() % 8;
        Pack<u32, 4> chunks[4];
        UNROLL for (int i = 0; i < 4; i++) {
            chunks[i] = *shared_pointer<Pack<u32, 4>>(chunk_at(staging, row + 4 * i, lane() % 8));
        }
        UNROLL for (int i = 0; i < 4; i++, to += width / 2) if (t + 4 * i < T)* to = chunks[i];
        __syncwarp();
        if (SUMS)
            sum_columns(sums + (i64(batch) * ceil_div(T, 64) + tile) * width + column, staging);
    }
}

// The same for a part of dqkv.
INLINE void write_gradient(bf16* dqkv, float* sums, HeadBlock& x, const Job& job, int tile,
                           Part part, int T, int H) {
    write_rows<true>(dqkv, sums, x, job.batch, tile, (part * H + job.head) * D, T, 3 * H * D);
}

INLINE Rotation<D> rotation_of(const float* table, int tile, int T) {
    Rotation<D> rotation = {};
    if (table) rotation.fetch(table, [&](int row) { return min(64 * tile + row, T - 1); });
    return rotation;
}
