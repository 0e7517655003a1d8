// The gradient of a gather: dtable[p, index[m]] += dout[p, m]. Float atomics would give other bits
// on every run, so the indices are sorted, and each row's terms are summed in that order. The
// sorted list is cut into equal pieces, whatever its runs of one index, so a frequent token is
// shared among many threads. Defines: floatX, of dout; floatT, of dtable; intX, of the indices;
// VEC, neighbouring columns, dividing the width.
#include "common.cuh"

constexpr int SORTERS = 1024, DIGITS = 256;
constexpr int THREADS = 128, PIECE = 32,
              BATCH = 4;    // BATCH: rows that a thread loads before it needs the first
constexpr int JOINERS = 8;  // warps that share a long run's pieces

// One pass of a stable radix sort, on the byte at `shift`. Each block counts all the keys for
// itself, which costs less than a second launch, and then places its own `span` of them. In the
// first pass the keys are the indices, and `order` is null. An index out of range becomes `vocab`,
// which the sums skip.
KERNEL(SORTERS)
embedding_sort(intX* sorted_keys /* count */, int* sorted_order /* count */,
               const intX* keys /* count */, const int* order /* count */, int count, int vocab,
               int span, int shift) {
    __shared__ int counts[2][DIGITS], sixteens[DIGITS / 16], places[SORTERS / 32][DIGITS];
    const int thread = threadIdx.x, warp = thread / 32, first = blockIdx.x * span,
              end = min(first + span, count);
    auto key_at = [&](int i) {
        const intX key = keys[i] < 0 ? keys[i] + vocab : keys[i];
        return key < 0 || key > vocab ? vocab : int(key);
    };
    if (thread < DIGITS) counts[0][thread] = counts[1][thread] = 0;
    if (thread < DIGITS / 16) sixteens[thread] = 0;
    __syncthreads();
    for (int start = thread; start < count; start += 8 * SORTERS) {
        int key[8];
        UNROLL for (int n = 0; n < 8; n++) key[n] = key_at(min(start + n * SORTERS, count - 1));
        UNROLL for (int n = 0, i = start; n < 8; n++, i += SORTERS) {
            if (i < count) atomicAdd(&counts[i >= first][key[n] >> shift & DIGITS - 1], 1);
        }
    }
    __syncthreads();
    if (thread < DIGITS) atomicAdd(&sixteens[thread / 16], counts[0][thread] + counts[1][thread]);
    __syncthreads();
    int next = 0;  // where this block's next key with the digit `thread` goes
    if (thread < DIGITS) {
        next = counts[0][thread];
        for (int group = 0; group < thread / 16; group++) next += sixteens[group];
        for (int digit = thread / 16 * 16; digit < thread; digit++)
            next += counts[0][digit] + counts[1][digit];
    }
    for (int i = first + thread; i - thread < end; i += SORTERS) {
        const int key = key_at(min(i, end - 1)), position = order ? order[min(i, end - 1)] : i;
        const int digit = i < end ? key >> shift & DIGITS - 1 : -1;
        const u32 alike = __match_any_sync(~0u, digit),
                  rank = __popc(alike & (1u << thread % 32) - 1);
        for (int d = thread % 32; d < DIGITS; d += 32) places[warp][d] = 0;
        __syncwarp();
        if (i < end && rank == 0) places[warp][digit] = __popc(alike);
        __syncthreads();
        if (thread < DIGITS) {
            UNROLL for (int w = 0; w < SORTERS / 32; w++) {
                const int taken = places[w][thread];
                places[w][thread] = next, next += taken;
            }
        }
        __syncthreads();
        if (i < end)
            sorted_keys[places[warp][digit] + rank] = key,
                                              sorted_order[places[warp][digit] + rank] = position;
        __syncwarp();
    }
}

// A thread sums one pack of columns along a piece. A run that lies inside the piece goes straight
// into the table. One that comes from the piece before goes to `partial` 0, and one that starts
// here and goes on to `partial` 1.
KERNEL(THREADS)
embedding_sum(floatT* dtable /* outer, vocab, width */,
              float* partial /* outer, pieces, 2, width */,
              const floatX* dout /* outer, count, width */, const intX* keys /* count */,
              const int* order /* count */, i64 outer, int vocab, i64 width, int count,
              int pieces) {
    const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC, piece = at / width,
              p = piece / pieces;
    if (p >= outer) return;
    dtable += p * vocab * width + at % width, dout += p * count * width + at % width;
    partial += piece * 2 * width + at % width;
    const int first = piece % pieces * PIECE, last = min(first + PIECE, count) - 1;
    const int before = first ? keys[first - 1] : -1, after = last + 1 < count ? keys[last + 1] : -1;
    Pack<float, VEC> sums = {};
    for (int start = first; start <= last; start += BATCH) {
        int key[BATCH + 1];
        Pack<floatX, VEC> terms[BATCH];
        Pack<floatT, VEC> old[BATCH];
        UNROLL for (int n = 0; n <= BATCH; n++) key[n] = start + n <= last ? keys[start + n] : -1;
        auto inside = [&](int n) {
            return u32(key[n]) < vocab && key[n] != before && key[n] != after;
        };
        UNROLL for (int n = 0; n < BATCH; n++) terms[n] =
            load<VEC>(dout + order[min(start + n, last)] * width);
        UNROLL for (int n = 0; n < BATCH;
                    n++) {  // row 0, unused, where none is needed: a branch would stall the loads
            old[n] = load<VEC>(dtable + (key[n] != key[n + 1] && inside(n) ? key[n] : 0) * width);
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += terms[n][i];
            if (key[n] == key[n + 1]) continue;
            if (inside(n)) {
                UNROLL for (int i = 0; i < VEC; i++) sums[i] += old[n][i];
                store(dtable + key[n] * width, sums);
            } else {
                store(partial + (key[n] != before) * width, sums);
            }
            sums = {};
        }
    }
}

// A block for each border between two pieces and each 32 packs across. At a run's first border, it
// sums that run.
KERNEL(JOINERS * 32)
embedding_join(floatT* dtable /* outer, vocab, width */,
               const float* partial /* outer, pieces, 2, width */, const intX* keys /* count */,
               i64 outer, int vocab, i64 width, int count, int pieces) {
    __shared__ Pack<float, VEC> of_warp[JOINERS][32];
    const u32 across = ceil_div(width, 32 * VEC), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int border = blockIdx.x / across, piece = border % (pieces - 1),
              key = keys[(piece + 1) * PIECE];
    if (key == vocab || keys[(piece + 1) * PIECE - 1] != key ||
        (piece && keys[piece * PIECE - 1] == key))
        return;
    int last = piece + 1;  // the run's last piece, by doubling the step and then halving it
    auto reaches = [&](int other) { return other < pieces && keys[other * PIECE] == key; };
    int step = 1;
    while (reaches(last + step)) last += step, step *= 2;
    while (step /= 2) last += reaches(last + step) ? step : 0;

    const i64 p = border / (pieces - 1), column = (i64(blockIdx.x % across) * 32 + lane) * VEC;
    Pack<float, VEC> sums = {};
    for (int start = piece + warp; start <= last && column < width; start += BATCH * JOINERS) {
        Pack<float, VEC> terms[BATCH] = {};
        UNROLL for (int n = 0, other = start; n < BATCH; n++, other += JOINERS) {
            const i64 row = (p * pieces + other) * 2 + (other == piece);
            if (other <= last) terms[n] = load<VEC>(partial + row * width + column);
        }
        UNROLL for (int n = 0; n < BATCH; n++) {
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += terms[n][i];
        }
    }
    of_warp[warp][lane] = sums;
    __syncthreads();
    if (warp || column >= width) return;
    dtable += (p * vocab + key) * width + column;
    const auto old = load<VEC>(dtable);
    UNROLL for (int i = 0; i < VEC; i++) {
        for (int other = 1; other < JOINERS; other++) sums[i] += of_warp[other][lane][i];
        sums[i] += old[i];
    }
    store(dtable, sums);
}
