// What every kernel uses: the 16-bit types, wide loads and stores, and sums across a warp or block.
// A warp is 32 threads that run in step, and a lane is one of them.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// KERNEL(threads of a block, blocks that must fit on one multiprocessor); the second is optional.
// device.py reads the signature that follows, and checks each launch against it.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
// On Hopper, a kernel whose blocks run in clusters, which can reach each other's shared memory.
#define CLUSTER_KERNEL(BLOCKS, ...) KERNEL(__VA_ARGS__) CLUSTER_OF(BLOCKS)
#define INLINE __device__ __forceinline__
#define PURE_CALL inline __device__ __attribute__((noinline, const))
#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000)

#include "ptx.cuh"

constexpr float LOG2E = 1.4426950408889634f;  // exp(x) = exp2(x LOG2E)
constexpr u32 ALL_LANES = ~0u;

template <class T>
constexpr T ceil_div(T count, int size) {
    return (count + size - 1) / size;
}

// Two bf16 in a word, the first in the low half.
INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// The 16-bit types only store numbers: any arithmetic turns them into floats.
struct bf16 {
    u16 bits;
    bf16() = default;
    INLINE explicit bf16(float x) : bits(pack_bf16(x, 0)) {}
    INLINE operator float() const { return low_of(bits); }
};

struct half {
    u16 bits;
    half() = default;
    INLINE explicit half(float x) : bits(float_to_half(x)) {}
    INLINE operator float() const { return half_to_float(bits); }
};

// A pack is N neighbouring values, moved by as few instructions as can be. Its address must be a
// multiple of its size, or of 16.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
    INLINE T& operator[](int i) { return at[i]; }
    INLINE const T& operator[](int i) const { return at[i]; }
    INLINE void set(int i, T value) { at[i] = value; }
    template <class Wide>
    INLINE void round(const Pack<Wide, N>& values) {
        UNROLL for (int i = 0; i < N; i++) at[i] = T(values[i]);
    }
};

// Eight bf16 are kept as four words. Given 16-bit values, the compiler would unpack each load on
// the spot, and so wait for it before it starts the next.
template <>
struct alignas(16) Pack<bf16, 8> {
    u32 pairs[4];
    INLINE float operator[](int i) const {
        return i % 2 ? high_of(pairs[i / 2]) : low_of(pairs[i / 2]);
    }
    INLINE void set(int i, bf16 value) {
        u32& pair = pairs[i / 2];
        pair = i % 2 ? (pair & 0xffff) | value.bits << 16 : (pair & ~0xffff) | value.bits;
    }
    INLINE void round(const Pack<float, 8>& values) {
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
    }
};

// Reads N neighbouring values.
template <int N, class T>
INLINE Pack<T, N> load(const T* from) {
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

// Rounds the values to T, and writes them to global memory.
template <class T, class Wide, int N>
INLINE void store(T* to, const Pack<Wide, N>& values) {
    Pack<T, N> rounded;
    rounded.round(values);
    if constexpr (sizeof(rounded) % 16 != 0) {
        *reinterpret_cast<Pack<T, N>*>(to) = rounded;
    } else {
        // __stwb is one ordinary store of 16 bytes. The compiler may split an assignment into four.
        const uint4* words = reinterpret_cast<const uint4*>(&rounded);
        UNROLL for (int i = 0; i < sizeof(rounded) / 16; i++)
            __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
    }
}

// One bit for each lane of the warp whose value equals this lane's.
INLINE u32 lanes_with_same(int value) {
#if __CUDA_ARCH__ >= 700
    return __match_any_sync(ALL_LANES, value);
#else
    // Pascal cards lack that instruction. The tests' host shim takes this way too.
    u32 lanes = 0;
    for (int lane = 0; lane < 32; lane++) {
        if (__shfl_sync(ALL_LANES, value, lane) == value) lanes |= 1u << lane;
    }
    return lanes;
#endif
}

// The two ways to combine values in a reduction.
struct Sum {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return a + b;
    }
};
struct Max {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines x over each group of LANES neighbouring lanes, all of which get the result. In each
// round a lane trades with a partner half as far away as the last.
template <int LANES = 32, class T, class Combine = Sum>
INLINE T warp_reduce(T x, Combine combine = {}) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

// Combines each of N values over a block of BLOCK threads, all of which get the results. The order
// is fixed, so the bits are the same on every run.
template <int BLOCK, int N, class Combine = Sum>
INLINE void block_reduce(float (&x)[N], Combine combine = {}) {
    // Each warp leaves its own results in shared memory.
    __shared__ float of_warp[BLOCK / 32][N];
    UNROLL for (int i = 0; i < N; i++) x[i] = warp_reduce(x[i], combine);
    __syncthreads();  // the last call may still be reading of_warp
    if (threadIdx.x % 32 == 0) {
        UNROLL for (int i = 0; i < N; i++) of_warp[threadIdx.x / 32][i] = x[i];
    }
    __syncthreads();

    // Every thread combines them for itself.
    UNROLL for (int i = 0; i < N; i++) {
        x[i] = of_warp[0][i];
        UNROLL for (int warp = 1; warp < BLOCK / 32; warp++) x[i] = combine(x[i], of_warp[warp][i]);
    }
}

// The same for one value.
template <int BLOCK, class Combine = Sum>
INLINE float block_reduce(float x, Combine combine = {}) {
    float one[1] = {x};
    block_reduce<BLOCK>(one, combine);
    return one[0];
}
