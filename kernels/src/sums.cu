// Column sums, for the gradients of biases and for the loss. Atomic additions would come in another
// order on every run, and so give other bits; here the order is fixed.
//
// Defines: floatX; VEC, a number of neighbouring columns that divides the width; ACROSS and DOWN, a
// block's threads along a row and along a column.
#include "common.cuh"

constexpr int THREADS = ACROSS * DOWN;
constexpr int COLUMNS = ACROSS * VEC;  // of a block
static_assert(COLUMNS <= THREADS);

// Block (x, y, z) sums its columns over slab y of the rows of matrix z, into row y of output z,
// which may be null.
KERNEL(THREADS)
column_sums(float* out0 /* slabs, width */, float* out1 /* slabs, width */,
            float* out2 /* slabs, width */, const floatX* x /* matrices, rows, stride */,
            int matrices, i64 rows, i64 width, i64 stride, int slabs, bool add) {
    __shared__ float partial[DOWN][COLUMNS];
    float* out = out0;
    if (blockIdx.z > 0) out = blockIdx.z == 1 ? out1 : out2;
    if (!out) return;

    // Each thread sums one pack of columns over its share of the rows.
    const int across = threadIdx.x % ACROSS;
    const int down = threadIdx.x / ACROSS;
    const i64 first = i64(blockIdx.x) * COLUMNS;
    Pack<float, VEC> sums = {};
    if (first + across * VEC < width) {
        x += blockIdx.z * rows * stride + first + across * VEC;
#pragma unroll 4
        for (i64 row = blockIdx.y * DOWN + down; row < rows; row += slabs * DOWN) {
            const auto values = load<VEC>(x + row * stride);
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += values[i];
        }
    }
    UNROLL for (int i = 0; i < VEC; i++) partial[down][across * VEC + i] = sums[i];
    __syncthreads();

    // One thread for each column adds up those shares.
    if (threadIdx.x < COLUMNS && first + threadIdx.x < width) {
        float& sum = out[blockIdx.y * width + first + threadIdx.x];
        float total = add ? sum : 0;
        for (int row = 0; row < DOWN; row++) total += partial[row][threadIdx.x];
        sum = total;
    }
}
