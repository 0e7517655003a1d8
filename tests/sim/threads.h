// Just enough of CUDA to run a kernel on the host. Each CUDA thread is a coroutine that runs until
// it has to wait, so a missing barrier gives wrong numbers and a wrong one is reported as a
// deadlock. Clusters run one after the other.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct Dim {
    unsigned x, y, z;
};
static Dim threadIdx, blockIdx, blockDim, gridDim;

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
    jmp_buf resume;
    ucontext_t start;
    Block* block;
    int index, exchanges, groups[3], counts[3];
    bool started, finished, unfenced_read;
    // Asynchronous work, which is put off for as long as the kernel allows.
    Deferred pending[3][64];
};

constexpr int STACK = 64 << 10;
static jmp_buf scheduler;
static Thread* self;
static Block blocks[2];
static Barrier cluster_barrier;
static int cluster_size, shared_size;
static bool progressed;
static const char* failure;
static void (*body)(void**);
static void** arguments;

inline void yield() {
    if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}
inline void require(bool ok, const char* problem) {
    if (ok) return;
    failure = problem;
    yield();
}

inline void arrive_and_wait(Barrier& barrier, const int& expected) {
    const int phase = barrier.phase;
    barrier.arrived++;
    progressed = true;
    while (barrier.phase == phase) {
        if (barrier.arrived >= expected) {
            barrier = {0, phase + 1};
            progressed = true;
        } else {
            yield();
        }
    }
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

inline void thread_main() {
    for (;;) {
        body(arguments);
        require(!self->counts[0] && !self->counts[1] && !self->counts[2],
                "a thread ended with work in flight");
        self->finished = true;
        progressed = true;
        self->block->running--;
        yield();
    }
}

inline void run_until_it_waits(Thread& thread) {
    self = &thread;
    if (_setjmp(scheduler)) return;
    if (thread.started) _longjmp(thread.resume, 1);
    thread.started = true;
    setcontext(&thread.start);
}

inline const char* launch(void (*kernel)(void**), void** args, Dim grid, unsigned threads,
                          int shared, int cluster) {
    const int count = threads * cluster;
    Thread* all = (Thread*)calloc(count, sizeof(Thread));
    char* stacks = (char*)malloc(size_t(count) * STACK);
    char* memory = (char*)aligned_alloc(1024, 2 << 18);
    body = kernel;
    arguments = args;
    gridDim = grid;
    blockDim = {threads, 1, 1};
    cluster_size = cluster;
    shared_size = shared;
    cluster_barrier = {};
    failure = nullptr;

    // One coroutine for each thread of a cluster. The same ones serve every cluster.
    for (int i = 0; i < count; i++) {
        getcontext(&all[i].start);
        all[i].start.uc_stack = {stacks + size_t(i) * STACK, 0, STACK};
        makecontext(&all[i].start, thread_main, 0);
        all[i].block = blocks + i / threads;
        all[i].index = i % threads;
    }
    for (size_t first = 0; first < size_t(grid.x) * grid.y * grid.z && !failure; first += cluster) {
        for (int b = 0; b < cluster; b++) {
            memset(blocks[b].barriers, 0, sizeof blocks[b].barriers);
            for (Warp& warp : blocks[b].warps) warp.barrier = {};
            blocks[b].running = threads;
            blocks[b].shared = (char*)memset(memory + (b << 18), 0xff, shared);  // NaN
        }
        for (int i = 0; i < count; i++) {
            all[i].finished = false;
            all[i].exchanges = 0;
        }

        // Run each thread until it waits, round after round. No one order is to be relied on, so
        // every second cluster goes backwards.
        while (blocks[0].running + blocks[cluster - 1].running && !failure) {
            progressed = false;
            for (int turn = 0; turn < count && !failure; turn++) {
                const int i = first / cluster % 2 ? count - 1 - turn : turn;
                const size_t block = first + i / threads;
                threadIdx = {i % threads, 0, 0};
                const unsigned rest = block / grid.x;
                blockIdx = {unsigned(block % grid.x), rest % grid.y, rest / grid.y};
                if (!all[i].finished) run_until_it_waits(all[i]);
            }
            if (!progressed && !failure) failure = "deadlock";
        }
    }
    free(all);
    free(stacks);
    free(memory);
    return failure;
}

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
