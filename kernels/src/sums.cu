// Column sums in a fixed order, for gradients of biases and for the loss.
// Defines: floatX; VEC, a number of neighbouring columns that divides the width.
#include "common.cuh"

constexpr int ACROSS = 8, DOWN = 64;  // a block's threads

// Block (x, y, z) sums its columns over slab y of the rows of matrix z, into row y of output z,
// which may be null.
KERNEL(ACROSS* DOWN)
column_sums(float* out0 /* slabs, width */, float* out1 /* slabs, width */,
            float* out2 /* slabs, width */, const floatX* x /* matrices, rows, width */,
            int matrices, i64 rows, i64 width, int slabs, bool add) {
    __shared__ float partial[DOWN][ACROSS * VEC];
    float* out = blockIdx.z == 0 ? out0 : blockIdx.z == 1 ? out1 : out2;
    if (!out) return;
    const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
    const i64 first = i64(blockIdx.x) * ACROSS * VEC;
    Pack<float, VEC> sums = {};
    if (first + across * VEC < width) {
        x += blockIdx.z * rows * width + first + across * VEC;
#pragma unroll 4
        for (i64 row = blockIdx.y * DOWN + down; row < rows; row += slabs * DOWN) {
            const auto values = load<VEC>(x + row * width);
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += values[i];
        }
    }
    UNROLL for (int i = 0; i < VEC; i++) partial[down][across * VEC + i] = sums[i];
    __syncthreads();
    if (threadIdx.x < ACROSS * VEC && first + threadIdx.x < width) {
        float& sum = out[blockIdx.y * width + first + threadIdx.x];
        float total = add ? sum : 0;
        for (int row = 0; row < DOWN; row++) total += partial[row][threadIdx.x];
        sum = total;
    }
}
