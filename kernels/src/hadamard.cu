// The normalised cross Hadamard layer: each pair (a, b) of E-wide vectors becomes z = [a, b, a * b,
// sum(a * b)], less its running mean, times its running scale. The odd width 3E + 1 would misalign
// every access to z, so a block keeps z for a tile of pairs in shared memory, and moves the tile as
// one flat, aligned stretch. Defines: floatX; VEC, a number of neighbouring columns that divides E,
// the fields and the pairs of a tile.
#include "common.cuh"

constexpr int THREADS = 256, LANES = 8;  // LANES threads share a pair, so a tile has up to 32
constexpr int BATCH = 4;                 // packs that a thread loads before it needs the first
typedef Pack<floatX, VEC> Values;

// From the summary's rows n, S and Q, the rows mean and scale.
KERNEL(THREADS)
hadamard_moments(floatX* moments /* 2, columns */, const floatX* summary /* 3, columns */,
                 int columns) {
    const int c = blockIdx.x * THREADS + threadIdx.x;
    if (c >= columns) return;
    moments[c] = summary[columns + c] / summary[c],
    moments[columns + c] = sqrt(summary[c] / summary[2 * columns + c]);
}

// z of `pairs` pairs that lie `stride` apart, in shared memory and ready for all to read.
INLINE const floatX* cross(const floatX* x, i64 stride, int pairs, int E) {
    const int pair = threadIdx.x / LANES;
    floatX *tile = shared_pointer<floatX>(dynamic_shared()), *z = tile + pair * (3 * E + 1),
           dot = 0;
#pragma unroll 1
    for (int e = threadIdx.x % LANES * VEC; e < E && pair < pairs; e += LANES * VEC) {
        const Values a = load<VEC>(x + pair * stride + e), b = load<VEC>(x + pair * stride + E + e);
        UNROLL for (int i = 0; i < VEC; i++) {
            z[e + i] = a[i], z[E + e + i] = b[i], z[2 * E + e + i] = a[i] * b[i],
                  dot += a[i] * b[i];
        }
    }
    dot = warp_reduce<LANES>(dot);
    if (threadIdx.x % LANES == 0 && pair < pairs) z[3 * E] = dot;
    __syncthreads();
    return tile;
}

KERNEL(THREADS)
hadamard_forward(floatX* out /* rows, fields * (3 * E + 1) */,
                 const floatX* x /* rows, fields * 2 * E */,
                 const floatX* moments /* 2, fields * (3 * E + 1) */, i64 rows, int fields, int E,
                 int tile) {
    const i64 first = i64(blockIdx.x) * tile;
    const u32 pairs = min(rows * fields - first, i64(tile)), width = 3 * E + 1,
              columns = fields * width;
    const u32 first_column = first % fields * width;
    const floatX* z = cross(x + first * 2 * E, 2 * E, pairs, E);
#pragma unroll 1
    for (u32 at = threadIdx.x * VEC; at < pairs * width; at += THREADS * VEC) {
        const u32 c = (first_column + at) % columns;
        const Values mean = load<VEC>(moments + c), scale = load<VEC>(moments + columns + c);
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
                  int tile) {
    const i64 first = i64(blockIdx.x) * tile;
    const u32 pairs = min(rows * fields - first, i64(tile)), width = 3 * E + 1,
              columns = fields * width;
    const u32 first_column = first % fields * width, last = pairs * width - VEC,
              pair = threadIdx.x / LANES;
    floatX* u = shared_pointer<floatX>(dynamic_shared());
    for (u32 start = threadIdx.x * VEC; start <= last; start += BATCH * THREADS * VEC) {
        Values d[BATCH];
        UNROLL for (u32 n = 0; n < BATCH; n++) {
            d[n] = load<VEC>(dout + first * width + min(start + n * THREADS * VEC, last));
        }
        UNROLL for (u32 n = 0, at = start; n < BATCH; n++, at += THREADS * VEC) {
            const Values scale = load<VEC>(moments + columns + (first_column + at) % columns);
            UNROLL for (int i = 0; i < VEC; i++) d[n][i] *= scale[i];
            if (at <= last) *reinterpret_cast<Values*>(u + at) = d[n];
        }
    }
    __syncthreads();
    if (pair >= pairs) return;
    u += pair * width, x += (first + pair) * 2 * E, dx += (first + pair) * 2 * E;
#pragma unroll 1
    for (int e = threadIdx.x % LANES * VEC; e < E; e += LANES * VEC) {
        const Values a = load<VEC>(x + e), b = load<VEC>(x + E + e);
        Values da, db;
        UNROLL for (int i = 0; i < VEC; i++) {
            const floatX through_product = u[2 * E + e + i] + u[3 * E];
            da[i] = u[e + i] + through_product * b[i],
            db[i] = u[E + e + i] + through_product * a[i];
        }
        store(dx + e, da), store(dx + E + e, db);
    }
}

// The sums of z and of (z - mean)^2 over a slab of the rows, for one field. They are fp64, and
// their order is fixed.
KERNEL(THREADS)
hadamard_sums(double* sums /* slabs, 2, fields * (3 * E + 1) */,
              const floatX* x /* rows, fields * 2 * E */,
              const floatX* moments /* 2, fields * (3 * E + 1) */, i64 rows, int fields, int E,
              int tile, int slabs) {
    const int field = blockIdx.x % fields, slab = blockIdx.x / fields, width = 3 * E + 1,
              columns = fields * width;
    sums += i64(slab) * 2 * columns + field * width;
    for (int c = threadIdx.x; c < width; c += THREADS) sums[c] = sums[columns + c] = 0;
    for (i64 row = slab * tile; row < rows; row += slabs * tile) {
        const int pairs = min(rows - row, i64(tile));
        const floatX* z = cross(x + (row * fields + field) * 2 * E, fields * 2 * E, pairs, E);
        for (int c = threadIdx.x; c < width; c += THREADS) {
            const double mean = moments[field * width + c];
            double sum = sums[c], squares = sums[columns + c];
            for (int pair = 0; pair < pairs; pair++) {
                const double value = z[pair * width + c];
                sum += value, squares += (value - mean) * (value - mean);
            }
            sums[c] = sum, sums[columns + c] = squares;
        }
        __syncthreads();
    }
}

KERNEL(THREADS)
hadamard_update(floatX* summary /* 3, columns */, const double* sums /* slabs, 2, columns */,
                i64 rows, int columns, int slabs, double decay, double epsilon) {
    const int c = blockIdx.x * THREADS + threadIdx.x;
    if (c >= columns) return;
    double sum = 0, squares = 0;
    for (i64 slab = 0; slab < slabs; slab++) {
        sum += sums[2 * slab * columns + c], squares += sums[(2 * slab + 1) * columns + c];
    }
    const double steps[] = {1, sum / rows, squares / rows + epsilon};
    UNROLL for (int i = 0; i < 3; i++) summary[i * columns + c] =
        decay * summary[i * columns + c] + steps[i];
}
