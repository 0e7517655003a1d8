// include/ptx.cuh for the host, written from the PTX manual's account of each instruction.
#pragma once

inline u32 pack_bf16(float low, float high) {
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}
template <bool E5M2>
u32 pack_fp8(float a, float b, float c, float d) {
    constexpr int BITS = E5M2 ? 2 : 3;      // of the fraction
    constexpr int LEAST = E5M2 ? -14 : -6;  // the exponent of the subnormal numbers
    auto code = [](float x) -> u32 {
        if (x != x) return 0x7f;
        const float size = fminf(fabsf(x), E5M2 ? 57344 : 448);
        const int exponent = size < ldexpf(1, LEAST) ? LEAST : ilogbf(size);
        const int steps = nearbyintf(ldexpf(size, BITS - exponent));
        return __float_as_uint(x) >> 31 << 7 | ((exponent - LEAST << BITS) + steps);
    };
    return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}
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
inline u16 float_to_half(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
inline float half_to_float(u16 x) { return __builtin_bit_cast(_Float16, x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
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
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

enum Queue { COPIES, STORES, PRODUCTS };
inline void defer(Queue queue, Deferred work) {
    require(self->counts[queue] < 64, "too much work in flight for the shim");
    work.group = self->groups[queue];
    self->pending[queue][self->counts[queue]++] = work;
}
inline void finish_all_but(Queue queue, int groups) {
    int left = 0;
    for (int i = 0; i < self->counts[queue]; i++) {
        const Deferred& work = self->pending[queue][i];
        if (work.group < self->groups[queue] - groups)
            work.run(work);
        else
            self->pending[queue][left++] = work;
    }
    self->counts[queue] = left;
}

struct Mbarrier {
    int bytes;
    short waiting;
    u8 arrivals, parity;
};
inline void update(Mbarrier* barrier, int arrivals, int bytes) {
    barrier->waiting -= arrivals;
    barrier->bytes += bytes;
    progressed = true;
    require(barrier->waiting >= 0, "too many arrivals at an mbarrier");
    if (!barrier->waiting && !barrier->bytes) {
        barrier->waiting = barrier->arrivals;
        barrier->parity ^= 1;
    }
}

inline void move_tile(bool load, Block* block, u32 tile, const Tiles& tensor, int batch, int row,
                      int column) {
    require(tile % 1024 == 0 && u64(tensor.data) % 16 == 0 && tensor.width % 8 == 0,
            "a tile is not aligned");
    for (int r = 0; r < 64; r++) {
        for (int c = 0; c < 64; c++) {
            u16* near = shared<u16>(swizzled(tile + 128 * r + 2 * c), block);
            u16* far = tensor.data + (batch * tensor.rows + row + r) * tensor.width + column + c;
            const bool inside =
                u64(row + r) < u64(tensor.rows) && u64(column + c) < u64(tensor.width);
            if (load)
                *near = inside ? *far : 0;
            else if (inside)
                *far = *near;
        }
    }
}

// This thread's two rows of a warp's 16 x 16 operand, as 16 pairs.
struct Four {
    u32 at[4];
};
inline void own_rows(u32* pairs, const u32* a) {
    const Offers<Four> all({a[0], a[1], a[2], a[3]});
    for (int i = 0; i < 16; i++)
        pairs[i] = all[threadIdx.x % 32 / 4 * 4 + i % 4].at[i / 8 + i % 8 / 4 * 2];
}

// words: 16 pairs of a (or its address), b's address, whether to add.
template <bool DEEP_ROWS, bool A_SHARED, int N>
void run_wgmma(const Deferred& work) {
    const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
    auto element = [](u32 at) {
        return half_of(*reinterpret_cast<u16*>(self->block->shared + swizzled(at)), 0);
    };
    float a[2][16], *d = static_cast<float*>(work.to);
    for (int i = 0; i < 32; i++) {
        a[i / 16][i % 16] = A_SHARED
                                ? element(work.words[0] + 128 * (row + i / 16 * 8) + i % 16 * 2)
                                : half_of(work.words[i / 2], i % 2);
    }
    for (int i = 0; i < N / 2; i++) {
        const int n = i / 4 * 8 + lane % 4 * 2 + i % 2;
        float upper = 0, lower = 0;
        for (int k = 0; k < 16; k++) {
            const u32 offset = DEEP_ROWS ? n / 64 * 8192 + 128 * k + n % 64 * 2 : 128 * n + 2 * k;
            const float b = element(work.words[16] + offset);
            upper += a[0][k] * b;
            lower += a[1][k] * b;
        }
        d[i] = upper + (work.words[17] ? d[i] : 0);
        d[i + 2] = lower + (work.words[17] ? d[i + 2] : 0);
        i += i % 2 * 2;
    }
}

template <Format A>
void run_wgmma_fp8(const Deferred& work) {
    const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
    auto element = [](u32 at, Format format) {
        const u8 code = self->block->shared[swizzled(at)];
        if (format == E5M2) return half_to_float(code << 8);
        // e4m3's bits, moved to their places in a half, stand for a number 256 times too small.
        return code % 128 == 127 ? NAN : 256 * half_to_float(code / 128 << 15 | code % 128 << 7);
    };
    float* d = static_cast<float*>(work.to);
    for (int i = 0; i < 64; i++) {
        const u32 a = work.words[0] + 128 * (row + i / 2 % 2 * 8);
        const u32 b = work.words[16] + 128 * (i / 4 * 8 + lane % 4 * 2 + i % 2);
        if (!work.words[17]) d[i] = 0;
        for (int k = 0; k < 32; k++) d[i] += element(a + k, A) * element(b + k, E4M3);
    }
}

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

inline void copy_async(u32 to, const void* from, bool valid) {
    static const char zeros[16] = {};
    memset(sim::shared<sim::Four>(to), 0xff, 16);
    sim::defer(sim::COPIES, {[](const sim::Deferred& work) { memcpy(work.to, work.from, 16); },
                             sim::shared<sim::Four>(to), valid ? from : zeros});
}
inline void wait_for_copies() {
    sim::self->groups[sim::COPIES]++;
    sim::finish_all_but(sim::COPIES, 0);
}

template <bool TRANSPOSE>
void load_matrices(u32* r, u32 row) {
    const sim::Offers<sim::Four> rows(*sim::shared<sim::Four>(row));
    sim::self->unfenced_read = true;
    const int down = threadIdx.x % 32 / 4, across = threadIdx.x % 4;
    for (int m = 0; m < 4; m++) {
        auto transposed = [&](int i) {
            return rows[8 * m + 2 * across + i].at[down / 2] >> down % 2 * 16 & 0xffff;
        };
        r[m] = TRANSPOSE ? transposed(0) | transposed(1) << 16 : rows[8 * m + down].at[across];
    }
}

inline void store_matrices(u32 row, const u32* r) {
    const sim::Offers<sim::Four> all({r[0], r[1], r[2], r[3]});
    for (int i = 0; i < 4; i++) {
        sim::shared<sim::Four>(row)->at[i] = all[threadIdx.x % 8 * 4 + i].at[threadIdx.x % 32 / 8];
    }
}

inline void mma(float* d, const u32* a, const u32* b) {
    struct Operands {
        u32 a[4], b[2];
    };
    const sim::Offers<Operands> all({{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
    for (int i = 0; i < 4; i++) {
        const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) {
            d[i] += half_of(all[row * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2], k % 2) *
                    half_of(all[column * 4 + k % 8 / 2].b[k / 8], k % 2);
        }
    }
}

template <int N>
void release_registers() {}
template <int N>
void claim_registers() {}

inline void barrier_init(u32 barrier, int n) {
    *sim::shared<sim::Mbarrier>(barrier) = {0, short(n), u8(n), 0};
}
inline void barrier_arrive(u32 barrier) {
    sim::require(!sim::self->unfenced_read,
                 "an arrival may overtake an ldmatrix: put tma_fence between them");
    sim::update(sim::shared<sim::Mbarrier>(barrier), 1, 0);
}
inline void barrier_expect(u32 barrier, int bytes) {
    sim::update(sim::shared<sim::Mbarrier>(barrier), 1, bytes);
}
inline void barrier_arrive_in_block(u32 barrier, int block) {
    sim::require(sim::blocks[block].running, "an arrival in a block that has ended");
    sim::update(sim::shared<sim::Mbarrier>(barrier, sim::blocks + block), 1, 0);
}
inline void barrier_wait(u32 barrier, u32 parity) {
    while (sim::shared<sim::Mbarrier>(barrier)->parity == parity) sim::yield();
    sim::progressed = true;
}

// Loads land at once, which shows a stage that was refilled too early.
inline void tma_load(u32 to, const Tiles& from, int batch, int row, int column, u32 barrier,
                     sim::Block* block = sim::self->block) {
    sim::move_tile(true, block, to, from, batch, row, column);
    sim::update(sim::shared<sim::Mbarrier>(barrier, block), 0, -8192);
}
inline void tma_load_for_both(u32 to, const Tiles& from, int row, int column, u32 barrier) {
    for (sim::Block& block : sim::blocks) tma_load(to, from, 0, row, column, barrier, &block);
}
inline void tma_load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
    sim::require((to | u64(from) | bytes) % 16 == 0, "a bulk copy is not aligned");
    memcpy(sim::shared<char>(to + bytes - 1) - bytes + 1, from, bytes);
    sim::update(sim::shared<sim::Mbarrier>(barrier), 0, -bytes);
}
inline void tma_store(const Tiles& to, int row, int column, u32 from) {
    auto run = [](const sim::Deferred& w) {
        const Tiles& tensor = *static_cast<const Tiles*>(w.from);
        sim::move_tile(false, sim::self->block, w.words[0], tensor, 0, w.words[1], w.words[2]);
    };
    sim::defer(sim::STORES, {run, nullptr, &to, {from, u32(row), u32(column)}});
    sim::self->groups[sim::STORES]++;
}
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
void wgmma(float (&d)[32], const u32* a, u64 b, bool add) {
    sim::Deferred work = {sim::run_wgmma<DEEP_ROWS, false, 64>, d};
    sim::own_rows(work.words, a);
    work.words[16] = 16 * b;
    work.words[17] = add;
    sim::defer(sim::PRODUCTS, work);
}
template <bool DEEP_ROWS, Format A>
void wgmma(float (&d)[64], u64 a, u64 b, bool add) {
    static_assert(A == BF16 || !DEEP_ROWS, "FP8 operands cannot be transposed");
    auto run = A == BF16 ? sim::run_wgmma<DEEP_ROWS, true, 128> : sim::run_wgmma_fp8<A>;
    sim::Deferred work = {run, d, nullptr, {u32(16 * a)}};
    work.words[16] = 16 * b;
    work.words[17] = add;
    sim::defer(sim::PRODUCTS, work);
}
