// Every PTX instruction that the kernels use, behind a name. PTX is NVIDIA's assembly language; the
// comments here are all that a reader of the kernels needs of it. The tests' host shim replaces
// this one file. Shared memory is addressed by 32-bit offsets, as the instructions want it.
#pragma once

// ---- Every card ----

// Rounds two floats to the nearest bf16, and puts them in one word.
INLINE u32 pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    // Older cards have no such instruction. A tie goes to the even number, and a NaN stays one.
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

// Unlike fmaxf, it keeps a NaN. From compute capability 8.0.
INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE u16 float_to_half(float x) {
    u16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}
INLINE float half_to_float(u16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}

// The hardware's approximations, one instruction each.
INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
// Right to 11 bits, so for bf16 only.
INLINE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// Starts to bring this address into the L2 cache, and takes no register to wait for it.
INLINE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The address of the shared memory that the launch asked for.
INLINE u32 dynamic_shared() {
    extern __shared__ __align__(1024) u8 memory[];
    return __cvta_generic_to_shared(memory);
}

template <class T>
INLINE T* shared_pointer(u32 address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A barrier for some of a block's warps. __syncthreads is number 0.
INLINE void sync_threads(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// ---- From compute capability 8.0 ----

// 16 bytes from global to shared memory, or zeros where not `valid`.
INLINE void copy_async(u32 to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of bf16, from shared memory to a warp's registers. Lane l names row l % 8 of
// matrix l / 8.
template <bool TRANSPOSE>
INLINE void load_matrices(u32* r, u32 row) {
#define LDMATRIX(HOW)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                       \
                 : "r"(row)                                                             \
                 : "memory")
    if constexpr (TRANSPOSE)
        LDMATRIX(".trans");
    else
        LDMATRIX("");
}

// d (16 x 8) += a (16 x 16) b (16 x 8), across a warp.
INLINE void mma(float* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A bf16 tensor (batch, rows, width), to be moved in 64 x 64 tiles. On Hopper these bytes are a TMA
// descriptor instead.
struct alignas(64) Tiles {
    u16* data;
    i64 batch, rows, width, unused[12];
};
#define TILES const __grid_constant__ Tiles

// ---- From compute capability 8.9 ----

// Rounds four floats to the nearest e5m2, or else e4m3, and puts them in one word. What is too
// large becomes the largest number, and a NaN stays one.
template <bool E5M2>
INLINE u32 pack_fp8(float a, float b, float c, float d) {
    u32 word;
#define TO_FP8(FORMAT)                                                              \
    asm("{.reg .b16 low, high; cvt.rn.satfinite." FORMAT                            \
        "x2.f32 low, %2, %1;"                                                       \
        "cvt.rn.satfinite." FORMAT "x2.f32 high, %4, %3; mov.b32 %0, {low, high};}" \
        : "=r"(word)                                                                \
        : "f"(a), "f"(b), "f"(c), "f"(d))
    if constexpr (E5M2) TO_FP8("e5m2");
    if constexpr (!E5M2) TO_FP8("e4m3");
    return word;
}

// ---- Hopper ----

// pack_bf16 of both floats' ReLU, in one instruction. A NaN stays one.
INLINE u32 pack_relu(float low, float high) {
    u32 pair;
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
// Arithmetic on both bf16 of a word at once. A product and a sum may be joined in one rounding.
INLINE u32 add_pairs(u32 a, u32 b) {
    asm("add.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE u32 multiply_pairs(u32 a, u32 b) {
    asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE u32 subtract_pairs(u32 a, u32 b) {
    asm("sub.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

#define CLUSTER_OF(BLOCKS) __cluster_dims__(BLOCKS, 1, 1)
// A barrier for all threads of all the blocks in a cluster.
INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// From here on, each thread of this warpgroup has N registers. What one releases, others can claim.
template <int N>
INLINE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
INLINE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// The reverse of load_matrices.
INLINE void store_matrices(u32 row, const u32* r) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// An mbarrier is a counter in shared memory. Its phase ends when all its arrivals, and all the
// bytes that they announced, have come; the next phase then begins.
INLINE void barrier_init(u32 barrier, int arrivals) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
        "r"(arrivals)
        : "memory");
}
INLINE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// An arrival at the barrier with this address in a given block of the cluster.
INLINE void barrier_arrive_in_block(u32 barrier, int block) {
    asm volatile(
        "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}" ::
            "r"(barrier),
        "r"(block)
        : "memory");
}
// An arrival that announces bytes.
INLINE void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}
// Returns once the phase of this parity is over. A new barrier counts as past a phase 1.
INLINE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again;}" ::
            "r"(barrier),
        "r"(parity)
        : "memory");
}

// TMA, Hopper's copy engine, moves a tile between global and shared memory when one thread asks it
// to. A load counts its bytes on a barrier.
INLINE void tma_load(u32 to, const Tiles& from, int batch, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2,%3,%4}], [%5];" ::"r"(to),
        "l"(&from), "r"(column), "r"(row), "r"(batch), "r"(barrier)
        : "memory");
}
// The same tile, and count, at the same place in both blocks of a cluster.
INLINE void tma_load_for_both(u32 to, const Tiles& from, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(to),
        "l"(&from), "r"(column), "r"(row), "r"(0), "r"(barrier), "h"(u16(3))
        : "memory");
}
// A plain stretch of bytes in place of a tile.
INLINE void tma_load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}
INLINE void tma_store(const Tiles& to, int row, int column, u32 from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1,%2,%3}], [%4];"
        "cp.async.bulk.commit_group;" ::"l"(&to),
        "r"(column), "r"(row), "r"(0), "r"(from)
        : "memory");
}
// Waits until all but this thread's last N stores have read their shared memory.
template <int N>
INLINE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(N) : "memory");
}
// Puts a thread's own accesses to shared memory before TMA's later ones.
INLINE void tma_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// wgmma is a warpgroup's product of 64 rows, 16 deep, and runs in the background. Matmuls are
// started between `begin` and `commit`, as a group; `wait` lets all but the last N groups finish.
INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
}
// Keeps the compiler from moving a use of the value across the wait, of whose effect it knows
// nothing.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// An operand in swizzled 64 x 64 tiles: 1024 bytes to the next eight rows, 8192 to the next tile.
// Adding n to it moves it on by 16 n bytes.
INLINE u64 wgmma_operand(u32 address) {
    constexpr u64 SWIZZLE_128B = 1ull << 62;
    constexpr u64 NEXT_ROWS = u64(1024 / 16) << 32;
    constexpr u64 NEXT_TILE = u64(8192 / 16) << 16;
    return SWIZZLE_128B | NEXT_ROWS | NEXT_TILE | (address & 0x3ffff) / 16;
}

// wgmma names each register of its result. These spell out the long lists: F32(d, 0) is d[0] to
// d[31], and THIRTY is "%0,%1," and so on to "%29,".
#define F4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define F8(d, i) F4(d, i), F4(d, i + 4)
#define F32(d, i) F8(d, i), F8(d, i + 8), F8(d, i + 16), F8(d, i + 24)
#define TEN(t) \
    "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define THIRTY TEN() TEN(1) TEN(2)

// d (64 x 64) = a b + (add ? d : 0), with a in registers. b's rows are its depth if DEEP_ROWS, else
// d's columns.
template <bool DEEP_ROWS>
INLINE void wgmma(float (&d)[32], const u32* a, u64 b, bool add) {
    asm volatile(
        "{.reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
        " {" THIRTY "%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38;}"
        : F32(d, 0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(DEEP_ROWS)));
}

// The same for a d of 64 x 128, with a in shared memory. If a is in FP8, then b is in e4m3 with d's
// columns as its rows, and the product is 32 deep.
enum Format { BF16, E4M3, E5M2 };
template <bool DEEP_ROWS, Format A>
INLINE void wgmma(float (&d)[64], u64 a, u64 b, bool add) {
#define WGMMA(TYPES, LAYOUTS)                                                                  \
    asm volatile(                                                                              \
        "{.reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128" TYPES \
        " {" THIRTY TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}, %64, %65, add, 1, 1" LAYOUTS ";}"  \
        : F32(d, 0), F32(d, 32)                                                                \
        : "l"(a), "l"(b), "r"(int(add)), "n"(int(DEEP_ROWS)))
    if constexpr (A == BF16) WGMMA("k16.f32.bf16.bf16", ", 0, %67");
    if constexpr (A == E4M3) WGMMA("k32.f32.e4m3.e4m3", "");
    if constexpr (A == E5M2) WGMMA("k32.f32.e5m2.e4m3", "");
}
