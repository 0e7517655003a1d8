// The embedding gradient, tuned: dtable[p, index[m]] += dout[p, m], for each of `outer` tables p.
//
// Atomic additions of floats would give other bits on every run. So there are three kernels:
//   embedding_sort  sorts the indices, which are then called keys. Equal keys form a run.
//   embedding_sum   cuts the sorted list into equal pieces, whatever its runs, and sums each piece
//                   in order. A frequent token is thus shared among many threads.
//   embedding_join  adds up the parts of each run that crosses from one piece into the next.
//
// Defines: floatX, of dout; floatT, of dtable; intX, of the indices; VEC, a number of neighbouring
// columns that divides the width; and the constants of fast/embedding.py.
#include "common.cuh"

constexpr int AHEAD = 4;  // rows that a thread loads before it needs the first
static_assert(DIGITS % 32 == 0 && (DIGITS & DIGITS - 1) == 0 && DIGITS <= SORTERS);

// One pass of a stable radix sort, on the digit at bit `shift`. Each block counts all the keys for
// itself, which costs less than a second launch, and then places its own `span` of them. `order`
// says where each key stood at first; in the first pass it is null, and the keys are the indices.
KERNEL(SORTERS)
embedding_sort(intX* sorted_keys /* count */, int* sorted_order /* count */,
               const intX* keys /* count */, const int* order /* count */, int count, int vocab,
               int span, int shift) {
    __shared__ int counts[2][DIGITS];      // of each digit, before this block's span and from it on
    __shared__ int sixteens[DIGITS / 16];  // the same, for 16 digits together
    __shared__ int places[SORTERS / 32][DIGITS];
    const int thread = threadIdx.x;
    const int warp = thread / 32;
    const int first = blockIdx.x * span;
    const int end = min(first + span, count);
    // A negative index counts from the end. One out of range becomes `vocab`, which the sums skip.
    auto key_at = [&](int i) {
        const intX key = keys[i] < 0 ? keys[i] + vocab : keys[i];
        return key < 0 || key > vocab ? vocab : int(key);
    };

    // Count the keys by digit. Whole numbers add up the same in any order.
    if (thread < DIGITS) counts[0][thread] = counts[1][thread] = 0;
    if (thread < DIGITS / 16) sixteens[thread] = 0;
    __syncthreads();
    for (int start = thread; start < count; start += 8 * SORTERS) {
        int key[8];
        UNROLL for (int n = 0; n < 8; n++) key[n] = key_at(min(start + n * SORTERS, count - 1));
        UNROLL for (int n = 0; n < 8; n++) {
            const int i = start + n * SORTERS;
            if (i < count) atomicAdd(&counts[i >= first][(key[n] >> shift) & (DIGITS - 1)], 1);
        }
    }
    __syncthreads();
    if (thread < DIGITS) atomicAdd(&sixteens[thread / 16], counts[0][thread] + counts[1][thread]);
    __syncthreads();

    // Thread d keeps the place of this block's next key with the digit d. It starts after all keys
    // with lower digits, and after those with the same digit in earlier blocks.
    int next = 0;
    if (thread < DIGITS) {
        next = counts[0][thread];
        for (int group = 0; group < thread / 16; group++) next += sixteens[group];
        for (int digit = thread / 16 * 16; digit < thread; digit++)
            next += counts[0][digit] + counts[1][digit];
    }

    // Place the span's keys, one for each thread in a round.
    for (int i = first + thread; i - thread < end; i += SORTERS) {
        const int key = key_at(min(i, end - 1));
        const int origin = order ? order[min(i, end - 1)] : i;
        const int digit = i < end ? (key >> shift) & (DIGITS - 1) : -1;

        // Each warp counts its keys by digit. A key's rank is the number of its like before it.
        const u32 alike = lanes_with_same(digit);
        const u32 rank = __popc(alike & ((1u << thread % 32) - 1));
        for (int d = thread % 32; d < DIGITS; d += 32) places[warp][d] = 0;
        __syncwarp();
        if (i < end && rank == 0) places[warp][digit] = __popc(alike);
        __syncthreads();

        // Turn each warp's count of a digit into the place of its first such key.
        if (thread < DIGITS) {
            UNROLL for (int other = 0; other < SORTERS / 32; other++) {
                const int taken = places[other][thread];
                places[other][thread] = next;
                next += taken;
            }
        }
        __syncthreads();
        if (i < end) {
            sorted_keys[places[warp][digit] + rank] = key;
            sorted_order[places[warp][digit] + rank] = origin;
        }
        __syncwarp();
    }
}

// A thread sums one pack of columns along a piece. A run that lies inside the piece goes straight
// into the table. One that comes from the piece before goes to the piece's row 0 of `partial`, and
// one that starts here and goes on to its row 1.
KERNEL(THREADS)
embedding_sum(floatT* dtable /* outer, vocab, width */,
              float* partial /* outer, pieces, 2, width */,
              const floatX* dout /* outer, count, width */, const intX* keys /* count */,
              const int* order /* count */, i64 outer, int vocab, i64 width, int count,
              int pieces) {
    const i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    const i64 piece = at / width;
    const i64 table = piece / pieces;
    if (table >= outer) return;
    dtable += table * vocab * width + at % width;
    dout += table * count * width + at % width;
    partial += piece * 2 * width + at % width;

    // The piece's ends, and the keys just beyond them.
    const int first = piece % pieces * PIECE;
    const int last = min(first + PIECE, count) - 1;
    const int before = first ? keys[first - 1] : -1;
    const int after = last + 1 < count ? keys[last + 1] : -1;

    Pack<float, VEC> sums = {};
    for (int start = first; start <= last; start += AHEAD) {
        int key[AHEAD + 1];
        Pack<floatX, VEC> terms[AHEAD];
        Pack<floatT, VEC> old[AHEAD];
        UNROLL for (int n = 0; n <= AHEAD; n++) key[n] = start + n <= last ? keys[start + n] : -1;
        auto inside = [&](int n) {
            return u32(key[n]) < vocab && key[n] != before && key[n] != after;
        };

        // Load the terms, and the table's row for each run that ends here. Where no row is needed,
        // row 0 is loaded and not used, because a branch would stall the loads.
        UNROLL for (int n = 0; n < AHEAD; n++) {
            terms[n] = load<VEC>(dout + order[min(start + n, last)] * width);
        }
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const int row = key[n] != key[n + 1] && inside(n) ? key[n] : 0;
            old[n] = load<VEC>(dtable + row * width);
        }

        // Add the terms, and store the sum at the end of each run.
        UNROLL for (int n = 0; n < AHEAD; n++) {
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

// A block takes a border between two pieces, and 32 packs across. If that is the first border that
// some run crosses, the block adds that run's rows of `partial` to the table.
KERNEL(JOINERS * 32)
embedding_join(floatT* dtable /* outer, vocab, width */,
               const float* partial /* outer, pieces, 2, width */, const intX* keys /* count */,
               i64 outer, int vocab, i64 width, int count, int pieces) {
    __shared__ Pack<float, VEC> of_warp[JOINERS][32];
    const u32 blocks_across = ceil_div(width, 32 * VEC);
    const u32 lane = threadIdx.x % 32;
    const u32 warp = threadIdx.x / 32;
    const int border = blockIdx.x / blocks_across;
    const int piece = border % (pieces - 1);  // the one before the border
    const int key = keys[(piece + 1) * PIECE];
    if (key == vocab || keys[(piece + 1) * PIECE - 1] != key) return;  // no run crosses
    if (piece != 0 && keys[piece * PIECE - 1] == key) return;          // it has crossed before

    // Find the run's last piece, by doubling the step and then halving it.
    int last = piece + 1;
    auto reaches = [&](int other) { return other < pieces && keys[other * PIECE] == key; };
    int step = 1;
    for (; reaches(last + step); step *= 2) last += step;
    while (step /= 2) last += reaches(last + step) ? step : 0;

    // The warps take the run's pieces in turn.
    const i64 table = border / (pieces - 1);
    const i64 column = (i64(blockIdx.x % blocks_across) * 32 + lane) * VEC;
    Pack<float, VEC> sums = {};
    for (int start = piece + warp; start <= last && column < width; start += AHEAD * JOINERS) {
        Pack<float, VEC> terms[AHEAD] = {};
        UNROLL for (int n = 0; n < AHEAD; n++) {
            const int other = start + n * JOINERS;
            const i64 row = (table * pieces + other) * 2 + (other == piece);
            if (other <= last) terms[n] = load<VEC>(partial + row * width + column);
        }
        UNROLL for (int n = 0; n < AHEAD; n++) {
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += terms[n][i];
        }
    }

    // The first warp adds the others' sums, and then the table's old row.
    of_warp[warp][lane] = sums;
    __syncthreads();
    if (warp > 0 || column >= width) return;
    dtable += (table * vocab + key) * width + column;
    const auto old = load<VEC>(dtable);
    UNROLL for (int i = 0; i < VEC; i++) {
        for (int other = 1; other < JOINERS; other++) sums[i] += of_warp[other][lane][i];
        sums[i] += old[i];
    }
    store(dtable, sums);
}
