// Muon's passes over a stack of `count` matrices of `size` weights: two before the matmuls that
// make them orthogonal, and two after. Row y of the grid takes matrix y. `starts` says where each
// matrix lies in the flat weights, and where in the momentum.
// Defines: floatX; THREADS; VEC, a number of neighbouring weights that divides `size`; NEURONS,
// which divides THREADS.
#include "common.cuh"

struct Settings {  // MuonSettings of kernels/muon.py
    float lr, decay, beta, max_norm, scale;
};

// A row of the grid walks over its matrix: this thread's first weight, and the way to its next.
INLINE int first_weight() { return (blockIdx.x * THREADS + threadIdx.x) * VEC; }
INLINE int stride() { return gridDim.x * THREADS * VEC; }

// Updates the momentum. x gets the direction, and `squares` each block's share of its squares.
KERNEL(THREADS)
muon_momentum(floatX* x /* count, size */, float* squares /* count, blocks */, float* momentum,
              const float* grads, const i64* starts /* count, 2 */, const float* norm /* 1 */,
              const float* settings /* 5 */, int blocks, int count, i64 size) {
    const Settings s = *reinterpret_cast<const Settings*>(settings);
    const float scale = s.scale * s.max_norm / fmaxf(*norm, s.max_norm);  // with clipping
    if (!(*norm < INF)) return;
    x += blockIdx.y * size;
    grads += starts[2 * blockIdx.y];
    momentum += starts[2 * blockIdx.y + 1];
    float sum = 0;
    for (int first = first_weight(); first < size; first += stride()) {
        const auto gradient = load<VEC>(grads + first);
        auto mean = load<VEC>(momentum + first);
        Pack<float, VEC> direction;
        UNROLL for (int i = 0; i < VEC; i++) {
            const float g = gradient[i] * scale;
            mean[i] += (1 - s.beta) * (g - mean[i]);
            direction[i] = g + s.beta * (mean[i] - g);  // Nesterov's: one more step of the same
            sum += direction[i] * direction[i];
        }
        store(momentum + first, mean);
        store(x + first, direction);
    }
    sum = block_reduce<THREADS>(sum);
    if (threadIdx.x == 0) squares[blockIdx.y * blocks + blockIdx.x] = sum;
}

// Divides each matrix by its norm, so that no singular value is above 1. This is a pass of its own
// because a batch of cuBLASLt matmuls has one alpha for all its matrices.
KERNEL(THREADS)
muon_normalize(floatX* x /* count, size */, const float* squares /* count, blocks */, int blocks,
               int count, i64 size) {
    float sum = 0;
    for (int i = threadIdx.x; i < blocks; i += THREADS) sum += squares[blockIdx.y * blocks + i];
    const float scale = 1 / (sqrtf(block_reduce<THREADS>(sum)) + 1e-7f);
    x += blockIdx.y * size;
    for (int first = first_weight(); first < size; first += stride()) {
        const auto direction = load<VEC>(x + first);
        Pack<float, VEC> scaled;
        UNROLL for (int i = 0; i < VEC; i++) scaled[i] = direction[i] * scale;
        store(x + first, scaled);
    }
}

// Adds `value` to the diagonals. A block takes one matrix.
KERNEL(THREADS) muon_diagonal(floatX* x /* count, side, side */, int count, i64 side, float value) {
    x += blockIdx.x * side * side;
    for (int i = threadIdx.x; i < side; i += THREADS) {
        x[i * side + i] = floatX(x[i * side + i] + value);
    }
}

// Gives all neurons the same length. They are a tall matrix's rows, or a wide one's columns. A
// block takes NEURONS of them, and PARTS threads share each one's channels.
KERNEL(THREADS)
muon_neurons(floatX* x /* count, rows, columns */, int count, int rows, int columns) {
    constexpr int PARTS = THREADS / NEURONS;
    __shared__ float squares[PARTS][NEURONS];
    const bool tall = rows > columns;
    const int neurons = tall ? rows : columns;
    const int side = tall ? columns : rows;

    // Neighbouring threads take neighbouring values.
    const int own = tall ? threadIdx.x / PARTS : threadIdx.x % NEURONS;
    const int part = tall ? threadIdx.x % PARTS : threadIdx.x / NEURONS;
    const int neuron = blockIdx.x * NEURONS + own;
    const int channels = neuron < neurons ? side : 0;
    const int apart = tall ? 1 : columns;  // from one channel to the next
    x += i64(blockIdx.y) * rows * columns + neuron * (tall ? columns : 1);

    float sum = 0;
#pragma unroll 16
    for (int c = part; c < channels; c += PARTS) {
        const float value = x[c * apart];
        sum += value * value;
    }
    squares[part][own] = sum;
    __syncthreads();

    float total = 1e-12f;
    for (int p = 0; p < PARTS; p++) total += squares[p][own];
    const float scale = sqrtf(float(side) / neurons / total);
#pragma unroll 16
    for (int c = part; c < channels; c += PARTS) x[c * apart] = floatX(x[c * apart] * scale);
}

// Decays the weights, moves them along x, and rounds them into params.
KERNEL(THREADS)
muon_apply(floatX* params, float* master, const floatX* x /* count, size */,
           const i64* starts /* count, 2 */, const float* norm /* 1 */,
           const float* settings /* 5 */, float stretch, int count, i64 size) {
    const Settings s = *reinterpret_cast<const Settings*>(settings);
    if (!(*norm < INF)) return;
    x += blockIdx.y * size;
    params += starts[2 * blockIdx.y];
    master += starts[2 * blockIdx.y];
    for (int first = first_weight(); first < size; first += stride()) {
        auto weight = load<VEC>(master + first);
        const auto direction = load<VEC>(x + first);
        UNROLL for (int i = 0; i < VEC; i++) {
            weight[i] -= s.lr * (stretch * direction[i] + s.decay * weight[i]);
        }
        store(master + first, weight);
        store(params + first, weight);
    }
}
