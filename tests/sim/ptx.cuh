// include/ptx.cuh for the host, written from the PTX manual's account of each instruction.
// What is only declared here is in ptx.cpp.
#pragma once

inline u32 pack_bf16(float low, float high) {
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}
template <bool E5M2>
u32 pack_fp8(float a, float b, float c, float d);
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline u32 pack_relu(float low, float high) {
    return pack_bf16(max_or_nan(low, 0), max_or_nan(high, 0));
}
inline float half_of(u32 pair, int half) { return __uint_as_float(pair >> 16 * half << 16); }
inline u32 add_pairs(u32 a, u32 b) {
    return pack_bf16(half_of(a, 0) + half_of(b, 0), half_of(a, 1) + half_of(b, 1));
}
inline u32 multiply_pairs(u32 a, u32 b) {
    return pack_bf16(half_of(a, 0) * half_of(b, 0), half_of(a, 1) * half_of(b, 1));
}
inline u32 subtract_pairs(u32 a, u32 b) {
    return pack_bf16(half_of(a, 0) - half_of(b, 0), half_of(a, 1) - half_of(b, 1));
}
u16 float_to_half(float x);
float half_to_float(u16 x);
// These three have .ftz: a subnormal argument or result becomes a 0 of the same sign.
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; }
inline float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float fast_exp2(float x) { return flushed(exp2f(x)); }
inline float fast_log2(float x) { return log2f(flushed(x)); }
inline float fast_tanh(float x) { return tanhf(x); }
inline void prefetch(const void*) {}
inline u32 dynamic_shared() { return 0; }

struct Tiles {
    u16* data;
    i64 batch, rows, width, unused[12];
};
#define TILES const Tiles
#define CLUSTER_OF(BLOCKS)
enum Format { BF16, E4M3, E5M2 };

namespace sim {

template <class T>
T* shared(u32 address, Block* block = self->block) {
    require(address + sizeof(T) <= shared_size && address % alignof(T) == 0,
            "a bad address in shared memory");
    return reinterpret_cast<T*>(block->shared + address);
}

enum Queue { COPIES, STORES, PRODUCTS };
void finish_all_but(Queue queue, int groups);

}  // namespace sim

template <class T>
T* shared_pointer(u32 address) {
    return sim::shared<T>(address);
}
inline void sync_threads(int barrier, int threads) {
    sim::arrive_and_wait(sim::self->block->barriers[barrier], threads);
}
inline void sync_cluster() {
    sim::arrive_and_wait(sim::cluster_barrier, sim::cluster_size * blockDim.x);
}

void copy_async(u32 to, const void* from, bool valid);
void wait_for_copies();

template <bool TRANSPOSE>
void load_matrices(u32* r, u32 row);
void store_matrices(u32 row, const u32* r);
void mma(float* d, const u32* a, const u32* b);

template <int N>
void release_registers() {}
template <int N>
void claim_registers() {}

void barrier_init(u32 barrier, int n);
void barrier_arrive(u32 barrier);
void barrier_expect(u32 barrier, int bytes);
void barrier_arrive_in_block(u32 barrier, int block);
void barrier_wait(u32 barrier, u32 parity);

void tma_load(u32 to, const Tiles& from, int batch, int row, int column, u32 barrier,
              sim::Block* block = sim::self->block);
void tma_load_for_both(u32 to, const Tiles& from, int row, int column, u32 barrier);
void tma_load_bytes(u32 to, const void* from, int bytes, u32 barrier);
void tma_store(const Tiles& to, int row, int column, u32 from);
template <int N>
void tma_store_wait() {
    sim::finish_all_but(sim::STORES, N);
}
inline void tma_fence() { sim::self->unfenced_read = false; }

inline void wgmma_begin() {}
inline void wgmma_commit() { sim::self->groups[sim::PRODUCTS]++; }
template <int N>
void wgmma_wait() {
    sim::finish_all_but(sim::PRODUCTS, N);
    __syncwarp();
}
inline void pin(float&) {}
inline u64 wgmma_operand(u32 address) { return address / 16; }

template <bool DEEP_ROWS>
void wgmma(float (&d)[32], const u32* a, u64 b, bool add);
template <bool DEEP_ROWS, Format A>
void wgmma(float (&d)[64], u64 a, u64 b, bool add);
