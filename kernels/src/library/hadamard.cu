// The normalised cross Hadamard layer, which only the library offers; GPT-2 does not use it. Each
// pair (a, b) of E-wide vectors becomes z = [a, b, a * b, sum(a * b)], less its running mean, times
// its running scale.
//
// The odd width 3E + 1 would misalign every access to z. So a block takes a span of pairs, keeps
// their z in shared memory, and moves them to or from global memory as one flat, aligned stretch.
//
// Defines: floatX; THREADS; PER_PAIR, the threads that share a pair; VEC, a number of neighbouring
// columns that divides E, the fields and the span.
#include "common.cuh"

static_assert(32 % PER_PAIR == 0 && THREADS % 32 == 0);
constexpr int AHEAD = 4;  // packs that a thread loads before it needs the first
typedef Pack<floatX, VEC> Values;

// From the summary's rows n, S and Q, the rows mean and scale.
KERNEL(THREADS)
hadamard_moments(floatX* moments /* 2, columns */, const floatX* summary /* 3, columns */,
                 int columns) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= columns) return;
    moments[column] = summary[columns + column] / summary[column];
    moments[columns + column] = sqrt(summary[column] / summary[2 * columns + column]);
}

// z of `pairs` pairs that lie `stride` apart, in shared memory and ready for all to read.
INLINE const floatX* cross(const floatX* x, i64 stride, int pairs, int E) {
    const int pair = threadIdx.x / PER_PAIR;
    floatX* all = shared_pointer<floatX>(dynamic_shared());
    floatX* z = all + pair * (3 * E + 1);
    floatX dot = 0;
#pragma unroll 1
    for (int e = threadIdx.x % PER_PAIR * VEC; e < E && pair < pairs; e += PER_PAIR * VEC) {
        const Values a = load<VEC>(x + pair * stride + e);
        const Values b = load<VEC>(x + pair * stride + E + e);
        UNROLL for (int i = 0; i < VEC; i++) {
            z[e + i] = a[i];
            z[E + e + i] = b[i];
            z[2 * E + e + i] = a[i] * b[i];
            dot += a[i] * b[i];
        }
    }
    dot = warp_reduce<PER_PAIR>(dot);
    if (threadIdx.x % PER_PAIR == 0 && pair < pairs) z[3 * E] = dot;
    __syncthreads();
    return all;
}

// out = (z - mean) * scale.
KERNEL(THREADS)
hadamard_forward(floatX* out /* rows, fields * (3 * E + 1) */,
                 const floatX* x /* rows, fields * 2 * E */,
                 const floatX* moments /* 2, fields * (3 * E + 1) */, i64 rows, int fields, int E,
                 int span) {
    const i64 first = i64(blockIdx.x) * span;
    const u32 pairs = min(rows * fields - first, i64(span));
    const u32 width = 3 * E + 1;
    const u32 columns = fields * width;
    const u32 first_column = first % fields * width;
    const floatX* z = cross(x + first * 2 * E, 2 * E, pairs, E);
#pragma unroll 1
    for (u32 at = threadIdx.x * VEC; at < pairs * width; at += THREADS * VEC) {
        const u32 column = (first_column + at) % columns;
        const Values mean = load<VEC>(moments + column);
        const Values scale = load<VEC>(moments + columns + column);
        Values y = load<VEC>(z + at);
        UNROLL for (int i = 0; i < VEC; i++) y[i] = (y[i] - mean[i]) * scale[i];
        store(out + first * width + at, y);
    }
}

// With dout * scale = (ua, ub, up, udot): da = ua + (up + udot) b, and db = ub + (up + udot) a.
KERNEL(THREADS, 4)
hadamard_backward(floatX* dx /* rows, fields * 2 * E */,
                  const floatX* dout /* rows, fields * (3 * E + 1) */,
                  const floatX* x /* rows, fields * 2 * E */,
                  const floatX* moments /* 2, fields * (3 * E + 1) */, i64 rows, int fields, int E,
                  int span) {
    const i64 first = i64(blockIdx.x) * span;
    const u32 pairs = min(rows * fields - first, i64(span));
    const u32 width = 3 * E + 1;
    const u32 columns = fields * width;
    const u32 first_column = first % fields * width;
    const u32 last = pairs * width - VEC;
    const u32 pair = threadIdx.x / PER_PAIR;

    // u = dout * scale, for the whole span, into shared memory.
    floatX* u = shared_pointer<floatX>(dynamic_shared());
    for (u32 start = threadIdx.x * VEC; start <= last; start += AHEAD * THREADS * VEC) {
        Values douts[AHEAD];
        UNROLL for (u32 n = 0; n < AHEAD; n++) {
            douts[n] = load<VEC>(dout + first * width + min(start + n * THREADS * VEC, last));
        }
        UNROLL for (u32 n = 0; n < AHEAD; n++) {
            const u32 at = start + n * THREADS * VEC;
            const Values scale = load<VEC>(moments + columns + (first_column + at) % columns);
            UNROLL for (int i = 0; i < VEC; i++) douts[n][i] *= scale[i];
            if (at <= last) *reinterpret_cast<Values*>(u + at) = douts[n];
        }
    }
    __syncthreads();

    // Each pair's lanes turn its u into da and db.
    if (pair >= pairs) return;
    u += pair * width;
    x += (first + pair) * 2 * E;
    dx += (first + pair) * 2 * E;
#pragma unroll 1
    for (int e = threadIdx.x % PER_PAIR * VEC; e < E; e += PER_PAIR * VEC) {
        const Values a = load<VEC>(x + e);
        const Values b = load<VEC>(x + E + e);
        Values da, db;
        UNROLL for (int i = 0; i < VEC; i++) {
            const floatX through_product = u[2 * E + e + i] + u[3 * E];
            da[i] = u[e + i] + through_product * b[i];
            db[i] = u[E + e + i] + through_product * a[i];
        }
        store(dx + e, da);
        store(dx + E + e, db);
    }
}

// The sums of z and of (z - mean)^2 over a slab of the rows, for one field. They are fp64, and
// their order is fixed.
KERNEL(THREADS)
hadamard_sums(double* sums /* slabs, 2, fields * (3 * E + 1) */,
              const floatX* x /* rows, fields * 2 * E */,
              const floatX* moments /* 2, fields * (3 * E + 1) */, i64 rows, int fields, int E,
              int span, int slabs) {
    const int field = blockIdx.x % fields;
    const int slab = blockIdx.x / fields;
    const int width = 3 * E + 1;
    const int columns = fields * width;
    sums += i64(slab) * 2 * columns + field * width;
    for (int column = threadIdx.x; column < width; column += THREADS)
        sums[column] = sums[columns + column] = 0;
    for (i64 row = slab * span; row < rows; row += slabs * span) {
        const int pairs = min(rows - row, i64(span));
        const floatX* z = cross(x + (row * fields + field) * 2 * E, fields * 2 * E, pairs, E);
        for (int column = threadIdx.x; column < width; column += THREADS) {
            const double mean = moments[field * width + column];
            double sum = sums[column];
            double squares = sums[columns + column];
            for (int pair = 0; pair < pairs; pair++) {
                const double value = z[pair * width + column];
                sum += value;
                squares += (value - mean) * (value - mean);
            }
            sums[column] = sum;
            sums[columns + column] = squares;
        }
        __syncthreads();
    }
}

// Adds up the slabs, and takes the batch into the summary's three rows.
KERNEL(THREADS)
hadamard_update(floatX* summary /* 3, columns */, const double* sums /* slabs, 2, columns */,
                i64 rows, int columns, int slabs, double decay, double epsilon) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= columns) return;
    double sum = 0;
    double squares = 0;
    for (i64 slab = 0; slab < slabs; slab++) {
        sum += sums[2 * slab * columns + column];
        squares += sums[(2 * slab + 1) * columns + column];
    }
    const double steps[] = {1, sum / rows, squares / rows + epsilon};
    UNROLL for (int i = 0; i < 3; i++) {
        summary[i * columns + column] = decay * summary[i * columns + column] + steps[i];
    }
}
