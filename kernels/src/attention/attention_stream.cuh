// How the three fused attention kernels get their data. In each, a warpgroup keeps 64 rows of one
// head in registers while the other side of the matmul streams through shared memory, 64 rows a
// step, so nothing T x T is ever stored.
//
// On Hopper a block stays on its multiprocessor and works through a list of jobs with GROUPS
// consumer warpgroups, which share the stream. A producer thread keeps TMA STAGES steps ahead,
// into the next job too, since at T = 1024 a job is too short to pay for a cold start. Elsewhere a
// block is one warpgroup with one job, and loads one step ahead.
//
// If the kernel SKIPS dead tiles, a Plan says which to stream. The jobs' lengths are then known
// only on the card, so on Hopper each block takes the next job whenever it is free.
//
// A head is PANELS tiles wide. Where D is no multiple of 64, the last tile has spare columns, which
// no score reads and no output gets.
//
// Defines: HOPPER; D, the head size; GROUPS; STAGES; STAGE_BYTES; STATS, the numbers on each query;
// SHARED_BYTES; SKIPS.
#pragma once
#include "attention_jobs.cuh"
#include "tiles.cuh"

constexpr int PANELS = ceil_div(D, 64);
constexpr int HEAD_BYTES = PANELS * TILE_BYTES;
constexpr int THREADS = 128 * (GROUPS + HOPPER);
constexpr int STAT_BYTES = STATS * 64 * sizeof(float);
constexpr int SUM_BYTES = FORGETS * 64 * 2 * sizeof(float);  // the running sums follow them

// Shared memory: the stages, a tile for each warpgroup's output, each stage's statistics, the
// barriers, and for each stage the turn of the job that starts with it.
constexpr int OUTPUTS_AT = STAGES * STAGE_BYTES;
constexpr int STATS_AT = OUTPUTS_AT + GROUPS * TILE_BYTES;
constexpr int BARRIERS_AT = STATS_AT + STAGES * (STAT_BYTES + SUM_BYTES);
constexpr int TURNS_AT = BARRIERS_AT + Ring::BYTES;

static_assert(D % 16 == 0, "a tensor-core product is 16 deep");
static_assert(HOPPER ? GROUPS == 2 || GROUPS == 3 : GROUPS == 1 && STAGES == 2);
static_assert(STAGE_BYTES >= 2 * HEAD_BYTES && STAGE_BYTES >= GROUPS * HEAD_BYTES);
static_assert(TURNS_AT + STAGES * sizeof(int) <= SHARED_BYTES);

enum Part { Q, K, V };
typedef Operand HeadOperand[PANELS];
typedef Block HeadBlock[PANELS];

// One step's data in shared memory, and the ways to ask for it.
struct Stage {
    u32 address, stats, barrier;
    int bytes = 0;  // asked of TMA so far

    // 64 rows of a head, from `part` of a tensor in which each part has `heads` heads.
    INLINE void fetch(int slot, const Tiles& from, const Job& job, int tile, int part = 0,
                      int heads = 0) {
#pragma unroll(!HOPPER && D > 112 ? 1 : PANELS)  // see below
        for (int panel = 0; panel < PANELS; panel++) {
            const u32 to = address + slot * HEAD_BYTES + panel * TILE_BYTES;
            const int column = (part * heads + job.head) * D + 64 * panel;
            if constexpr (HOPPER) {
                tma_load(to, from, job.batch, 64 * tile, column, barrier);
                bytes += TILE_BYTES;
                continue;
            }
            // Without TMA, each thread copies one chunk of four rows.
            const int chunk = threadIdx.x % 8;
            if (D % 64 && 64 * panel + 8 * chunk >= D) continue;
#pragma unroll(D > 112 ? 1 : 4)  // the widest heads have no registers to spare for addresses
            for (int i = 0; i < 4; i++) {
                const int row = 16 * i + threadIdx.x / 8;
                const i64 t = 64 * tile + row;
                const i64 start = (job.batch * from.rows + min(t, from.rows - 1)) * from.width;
                const u16* source = from.data + start + column + 8 * chunk;
                copy_async(chunk_at(to, row, chunk), source, t < from.rows);
            }
        }
    }
    // The rows that each warpgroup keeps for the whole job.
    INLINE void fetch_own(const Tiles& from, const Job& job, int part = 0, int heads = 0) {
        UNROLL for (int group = 0; group < GROUPS; group++) {
            fetch(group, from, job, job.first + group, part, heads);
        }
    }
    INLINE void fetch_floats(u32 to, const float* from, int size) {
        if constexpr (HOPPER) {
            tma_load_bytes(to, from, size, barrier);
            bytes += size;
        } else if (threadIdx.x < size / 16) {
            copy_async(to + 16 * threadIdx.x, from + 4 * threadIdx.x, true);
        }
    }
    INLINE void fetch_sums(const float* sums, const Job& job, int tile, int H, int tiles) {
        const u32 index = (job.batch * H + job.head) * tiles + tile;
        if (FORGETS) fetch_floats(stats + STAT_BYTES, sums + i64(index) * 128, SUM_BYTES);
    }
};

// fetch(stage, job, tile) fills a stage with one of the stream's tiles. Before step 0 come the
// warpgroups' own rows, and for those it gets the step in place of a tile.
template <class Fetch>
struct Stream {
    Fetch fetch;
    Ring ahead, behind;  // the next stage to take, and to give back
    Job job;
    int group, step, steps;
    Steps own;          // the steps that this warpgroup computes
    const int* listed;  // the Plan's stream

    INLINE int tile_at(int step) const {
        return SKIPS ? listed[step] >> GROUPS : job.tile_at(step);
    }
    // Whether the formula's mask must be applied.
    INLINE bool is_edge(int step) const { return !SKIPS || listed[step] >> group & 1; }

    static INLINE Stage stage_at(const Ring& ring) {
        const u32 address = dynamic_shared() + ring.stage * STAGE_BYTES;
        const u32 stats = dynamic_shared() + STATS_AT + ring.stage * (STAT_BYTES + SUM_BYTES);
        return {address, stats, ring.full()};
    }
    static INLINE int* turn_at(const Ring& ring) {
        return shared_pointer<int>(dynamic_shared() + TURNS_AT + ring.stage * sizeof(int));
    }
    // Waits for the next step's data.
    INLINE Stage take() {
        const Stage stage = stage_at(ahead);
        if constexpr (HOPPER) {
            ahead.wait_until_full();
        } else {
            wait_for_copies();
            __syncthreads();
        }
        ahead.advance();
        step++;
        if (!HOPPER && step < steps) load_step();
        return stage;
    }
    // Lets TMA refill the oldest stage that was taken.
    INLINE void give_back() {
        if constexpr (HOPPER) {
            __syncwarp();
            if (lane() == 0) barrier_arrive(behind.empty());
            behind.advance();
        }
    }
    INLINE void take_own(HeadOperand& rows) {
        const u32 slot = take().address + group * HEAD_BYTES;
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            load_operand(rows[panel], slot + panel * TILE_BYTES);
        }
        // Without the fence the arrival overtakes the loads, and the next copy does too.
        if constexpr (HOPPER) tma_fence();
        give_back();
    }
    // ptxas 12.8 to 13.0 reuses the registers of an operand that only wgmma reads, though the loop
    // comes round to it again. A use after the loop, which never runs, keeps them.
    // tests/kernels/test_compile.py checks the machine code.
    INLINE void keep(const HeadOperand& rows) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            if (HOPPER && job.batch < 0) store_operand(0, rows[panel]);
        }
    }
    INLINE void skip_to(int wanted) {
#pragma unroll 1
        while (step < wanted) {
            take();
            give_back();
        }
    }
    INLINE void skip_to_own() {
        if (SKIPS || ORDER != FIRST) skip_to(own.begin);
    }
    // The producer takes the next turn, and passes it on with the stage that it fills next.
    INLINE int take_turn(const Plan& plan) {
        const int turn = atomicAdd(&plan.turns(), 1);
        ahead.wait_until_empty();
        *turn_at(ahead) = turn;
        if (turn >= plan.count) barrier_arrive(ahead.full());
        return turn;
    }
    INLINE int await_turn() {
        ahead.wait_until_full();
        return __shfl_sync(ALL_LANES, *turn_at(ahead), 0);
    }
    INLINE void load_step() {
        Stage stage = stage_at(ahead);
        if constexpr (HOPPER) ahead.wait_until_empty();
        fetch(stage, job, step < 0 ? step : tile_at(step));
        if constexpr (HOPPER) {
            barrier_expect(stage.barrier, stage.bytes);
            ahead.advance();
            step++;
        }
    }
};

// Calls work(stream, job, tile) in each warpgroup for each of this block's jobs.
template <int OWN_STEPS, class Fetch, class Work>
INLINE void for_each_job(const int* list, const Plan& plan, Fetch fetch, Work work) {
    const Ring ring = {dynamic_shared() + BARRIERS_AT};
    Stream<Fetch> stream = {fetch, ring, ring};
    stream.group = warpgroup();
    // Points the stream at the job of a turn, if there is one.
    auto start = [&](int turn) {
        if (turn >= plan.count) return false;
        const int index = SKIPS ? plan.job_at(turn) : turn;
        const Job job = stream.job = reinterpret_cast<const Job*>(list)[index];
        stream.step = -OWN_STEPS;
        stream.steps = SKIPS ? plan.length(index) : job.length();
        stream.own = SKIPS ? plan.steps(index)[stream.group % GROUPS]
                           : job.steps_of(job.first + stream.group);
        stream.listed = plan.stream(index);
        return job.end > 0;
    };
    if constexpr (!HOPPER) {
        start(blockIdx.x);
        stream.load_step();
        work(stream, stream.job, stream.job.first);
    } else {
        if (threadIdx.x == 0) ring.init(4 * GROUPS);
        __syncthreads();
        if (stream.group == GROUPS) {
            // The producer only loads, and leaves its registers to the consumers.
            release_registers<GROUPS == 2 ? 40 : 32>();
            const bool loads = threadIdx.x == 128 * GROUPS;
            for (int turn = blockIdx.x; loads && start(SKIPS ? stream.take_turn(plan) : turn);
                 turn += gridDim.x) {
#pragma unroll 1
                while (stream.step < stream.steps) stream.load_step();
            }
        } else {
            claim_registers<GROUPS == 2 ? 232 : 160>();
            for (int turn = blockIdx.x; start(SKIPS ? stream.await_turn() : turn);
                 turn += gridDim.x) {
                const int tile = stream.job.first + stream.group;
                if (0 <= tile && tile < stream.job.end) work(stream, stream.job, tile);
                stream.skip_to(stream.steps);
            }
        }
    }
}
