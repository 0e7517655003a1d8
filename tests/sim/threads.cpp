// The coroutines of threads.h and their scheduler, compiled once for all kernels.
#include "threads.h"

#include <ucontext.h>

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

Thread* self;
Block blocks[2];
Barrier cluster_barrier;
int cluster_size, shared_size;

struct Coroutine : Thread {
    void* resume[5];
    bool started, finished;
    // What it waits for, if anything. The scheduler looks, which is quicker than a switch.
    const Barrier* barrier;
    const int* expected;
    const unsigned char* watched;
    unsigned value;

    bool waits() const {
        if (barrier) return barrier->phase == value && barrier->arrived < *expected;
        return watched && *watched == value;
    }
};

// One coroutine for each thread of a cluster. The same ones serve every cluster of every launch.
constexpr int MOST = 2048;
constexpr int STACK = (128 << 10) + 448;  // at a power of two, all would share their cache lines
static Coroutine all[MOST];
static char stacks[MOST][STACK];
static Deferred pending[MOST][3][64];
alignas(1024) static char memory[2][1 << 18];

static void* scheduler[5];
static const char* failure;
static void (*body)(void**);
static void** arguments;

static Coroutine& current() { return *static_cast<Coroutine*>(self); }
// noipa: the optimizer must assume nothing about a call in which other threads run.
[[gnu::noipa]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] static void yield() {
    if (!__builtin_setjmp(current().resume)) jump(scheduler);
}

void fail(const char* problem) {
    failure = problem;
    for (;;) yield();
}

void arrive_and_wait(Barrier& barrier, const int& expected) {
    Coroutine& me = current();
    me.barrier = &barrier;
    me.expected = &expected;
    me.value = barrier.phase;
    barrier.arrived++;
    if (me.waits()) yield();
    if (barrier.phase == me.value) barrier = {0, barrier.phase + 1};
    me.barrier = nullptr;
}

void wait_while_equal(const unsigned char& watched, unsigned value) {
    Coroutine& me = current();
    me.watched = &watched;
    me.value = value;
    if (me.waits()) yield();
    me.watched = nullptr;
}

static void thread_main() {
    for (;;) {
        body(arguments);
        require(!self->counts[0] && !self->counts[1] && !self->counts[2],
                "a thread ended with work in flight");
        current().finished = true;
        self->block->running--;
        yield();
    }
}

[[gnu::noipa]] static void start(Coroutine& thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[&thread - all];
    context.uc_stack.ss_size = STACK;
    makecontext(&context, thread_main, 0);
    thread.started = true;
    setcontext(&context);
}

[[gnu::noipa]] static void run_until_it_waits(Coroutine& thread) {
    self = &thread;
    if (__builtin_setjmp(scheduler)) return;
    if (!thread.started) start(thread);
    jump(thread.resume);
}

const char* launch(void (*kernel)(void**), void** args, Dim grid, unsigned threads, int shared,
                   int cluster) {
    const int count = threads * cluster;
    body = kernel;
    arguments = args;
    gridDim = grid;
    blockDim = {threads, 1, 1};
    cluster_size = cluster;
    shared_size = shared;
    cluster_barrier = {};
    failure = nullptr;
    for (Block& block : blocks) block.running = 0;
    for (int i = 0; i < count; i++) {
        Thread& thread = all[i];
        thread = {.block = blocks + i / threads, .index = int(i % threads), .pending = pending[i]};
    }

    for (size_t first = 0; first < size_t(grid.x) * grid.y * grid.z && !failure; first += cluster) {
        Dim places[2];
        for (int b = 0; b < cluster; b++) {
            memset(blocks[b].barriers, 0, sizeof blocks[b].barriers);
            for (Warp& warp : blocks[b].warps) warp.barrier = {};
            blocks[b].running = threads;
            blocks[b].shared = (char*)memset(memory[b], 0xff, shared);  // NaN
            const unsigned rest = (first + b) / grid.x;
            places[b] = {unsigned((first + b) % grid.x), rest % grid.y, rest / grid.y};
        }
        for (int i = 0; i < count; i++) {
            all[i].finished = false;
            all[i].exchanges = 0;
        }

        // Run each thread until it waits, round after round. No one order is to be relied on, so
        // every second cluster goes backwards.
        const bool backwards = first / cluster % 2;
        while (blocks[0].running + blocks[1].running && !failure) {
            bool stuck = true;
            for (int turn = 0; turn < count && !failure; turn++) {
                Coroutine& thread = all[backwards ? count - 1 - turn : turn];
                if (thread.finished || thread.waits()) continue;
                threadIdx = {unsigned(thread.index), 0, 0};
                blockIdx = places[thread.block - blocks];
                run_until_it_waits(thread);
                stuck = false;
            }
            if (stuck) failure = "deadlock";
        }
    }
    if (failure) memset(all, 0, sizeof all);  // they stand in mid-kernel, and must start afresh
    return failure;
}

}  // namespace sim
