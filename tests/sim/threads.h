// Just enough of CUDA to run a kernel on the host. Each CUDA thread is a coroutine that runs until
// it has to wait, so a missing barrier gives wrong numbers and a wrong one is reported as a
// deadlock. Clusters run one after the other.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct Dim {
    unsigned x, y, z;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

template <size_t...>
struct Indices {};
struct Barrier {
    int arrived, phase;
};
struct Warp {
    Barrier barrier;
    char offered[2][32][32];
};
struct Block {
    Barrier barriers[16];
    Warp warps[32];
    int running;
    char* shared;
};
struct Deferred {
    void (*run)(const Deferred&);
    void* to;
    const void* from;
    unsigned words[24];
    int group;
};
struct Thread {
    Block* block;
    int index, exchanges, groups[3], counts[3];
    bool unfenced_read;
    // Asynchronous work, which is put off for as long as the kernel allows.
    Deferred (*pending)[64];
};

// These are in threads.cpp.
extern Thread* self;
extern Block blocks[2];
extern Barrier cluster_barrier;
extern int cluster_size, shared_size;
[[noreturn]] void fail(const char* problem);
void arrive_and_wait(Barrier& barrier, const int& expected);
void wait_while_equal(const unsigned char& watched, unsigned value);
const char* launch(void (*kernel)(void**), void** args, Dim grid, unsigned threads, int shared,
                   int cluster);

inline void require(bool ok, const char* problem) {
    if (!ok) fail(problem);
}

// Every lane offers a value and can then read all 32.
template <class T>
struct Offers {
    char (*slots)[32];
    explicit Offers(const T& mine) {
        static_assert(sizeof(T) <= 32);
        Warp& warp = self->block->warps[self->index / 32];
        slots = warp.offered[self->exchanges++ % 2];
        memcpy(slots[self->index % 32], &mine, sizeof(T));
        arrive_and_wait(warp.barrier, 32);
    }
    const T& operator[](int lane) const { return *reinterpret_cast<T*>(slots[lane]); }
};

template <class... A, size_t... I>
void call(void (*kernel)(A...), void** args, Indices<I...>) {
    kernel(*static_cast<A*>(args[I])...);
}
template <class... A>
void call(void (*kernel)(A...), void** args) {
    call(kernel, args, Indices<__integer_pack(sizeof...(A))...>{});
}

}  // namespace sim

#define EXPORT(KERNEL_NAME, CLUSTER)                                                          \
    extern "C" const char* launch_##KERNEL_NAME(void** args, const Dim* grid, int threads,    \
                                                int shared) {                                 \
        return sim::launch([](void** a) { sim::call(KERNEL_NAME, a); }, args, *grid, threads, \
                           shared, CLUSTER);                                                  \
    }

inline void __syncthreads() {
    sim::arrive_and_wait(sim::self->block->barriers[0], sim::self->block->running);
}
inline void __syncwarp() { sim::Offers<int>{0}; }
template <class T>
T __shfl_sync(unsigned, T x, int lane) {
    return sim::Offers<T>(x)[lane % 32];
}
template <class T>
T __shfl_xor_sync(unsigned, T x, int bits) {
    return sim::Offers<T>(x)[threadIdx.x % 32 ^ bits];
}
template <class T>
T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
    return a > b ? a : b;
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }

#include "intrinsics.h"
