// From the tiles' states to the Plan of one fused kernel. A warp takes a job.
//
// Defines: THREADS; SHORT, a length below which jobs count as equal; and those of
// attention_jobs.cuh.
#include "attention_jobs.cuh"

// Lists the tiles that have the state `wanted`. `counts` grows by the tiles that the kernel will
// compute, and by those that it would without a plan.
KERNEL(THREADS)
list_tiles(int* memory, u64* counts /* 2 */, const u8* __restrict__ states /* B, H, tiles, tiles */,
           const int* jobs /* count, 4 */, int count, int B, int H, int tiles, int wanted) {
    const Plan plan = {memory, count, tiles};
    const int index = (blockIdx.x * THREADS + threadIdx.x) / 32;
    const int lane = threadIdx.x % 32;
    if (index >= count) return;
    const Job job = reinterpret_cast<const Job*>(jobs)[index];
    states += (i64(job.batch) * H + job.head) * tiles * tiles;

    int length = 0;
    int begin[GROUPS], end[GROUPS] = {};
    UNROLL for (int& step : begin) step = tiles;
    for (int step = lane; step - lane < job.length(); step += 32) {
        // Each lane looks at one of the stream's tiles, on behalf of each warpgroup.
        const int other = job.tile_at(step);
        int entry = other << GROUPS;
        u32 wanted_by = 0;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const int own = job.first + group;
            const Steps past = job.steps_of(own);
            if (own < 0 || own >= job.end || step < past.begin || step >= past.end) continue;
            const u8 state = states[i64(max(own, other)) * tiles + min(own, other)];
            if (state & wanted) wanted_by |= 1 << group;
            if (state & EDGE) entry |= 1 << group;
        }
        // The lanes that found one write them down, with no gaps.
        const u32 found = __ballot_sync(ALL_LANES, wanted_by);
        const int place = length + __popc(found & ((1u << lane) - 1));
        if (wanted_by) plan.stream(index)[place] = entry;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            if (!(wanted_by >> group & 1)) continue;
            begin[group] = min(begin[group], place);
            end[group] = place + 1;
        }
        length += __popc(found);
    }

    int computed = 0;
    UNROLL for (int group = 0; group < GROUPS; group++) {
        const int first = warp_reduce(begin[group], [](int a, int b) { return min(a, b); });
        const int last = warp_reduce(end[group], [](int a, int b) { return max(a, b); });
        if (lane == 0) plan.steps(index)[group] = {first, last};
        computed += max(last - first, 0);
    }
    if (lane > 0) return;
    plan.length(index) = length;
    plan.job_at(index) = index;
    if (counts) atomicAdd(counts, u64(computed));
    if (counts && index == 0) counts[1] += u64(B) * H * tiles * (tiles + 1) / 2;
    if (index == 0) plan.turns() = 0;
}

// Heads differ a hundredfold in reach, and a long job must not start last. Jobs within a factor of
// two keep the order that jobs.py gave them, which suits the cache.
KERNEL(THREADS) longest_first(int* memory, int count, int tiles) {
    const Plan plan = {memory, count, tiles};
    const int index = (blockIdx.x * THREADS + threadIdx.x) / 32;
    if (index >= count) return;
    auto shortness = [&](int job) { return __clz((plan.length(job) - 1) / SHORT); };
    const int own = shortness(index);
    int ahead = 0;
#pragma unroll 8
    for (int job = threadIdx.x % 32; job < count; job += 32) {
        ahead += shortness(job) < own + (job < index);
    }
    ahead = warp_reduce(ahead);
    if (threadIdx.x % 32 == 0) plan.job_at(ahead) = index;
}
