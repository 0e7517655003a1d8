// The longer instructions of ptx.cuh, compiled once for all kernels.
#include "threads.h"

// common.cuh names the integer types, and then includes ptx.cuh.
#include "common.cuh"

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
template u32 pack_fp8<false>(float, float, float, float);
template u32 pack_fp8<true>(float, float, float, float);

u16 float_to_half(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
float half_to_float(u16 x) { return __builtin_bit_cast(_Float16, x); }

namespace sim {

inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

inline void defer(Queue queue, Deferred work) {
    require(self->counts[queue] < 64, "too much work in flight for the shim");
    work.group = self->groups[queue];
    self->pending[queue][self->counts[queue]++] = work;
}
void finish_all_but(Queue queue, int groups) {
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

// A thread holds two rows of a product, and in each two neighbours of every eight columns.
inline int own_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }
inline int own_column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
inline int place_in_d(int row, int i) { return i / 2 * 4 + row * 2 + i % 2; }

// Each sum takes its terms in order, while the host's vectors go across the sums.
template <int DEPTH, int COLUMNS>
void accumulate(float (&sums)[COLUMNS], const float (&a)[DEPTH], const float (&b)[DEPTH][COLUMNS]) {
    for (int k = 0; k < DEPTH; k++) {
        for (int i = 0; i < COLUMNS; i++) sums[i] += a[k] * b[k][i];
    }
}

// words: 16 pairs of a (or its address), b's address, whether to add.
template <bool DEEP_ROWS, bool A_SHARED, int N>
void run_wgmma(const Deferred& work) {
    const char* memory = self->block->shared;
    auto pairs_at = [=](u32 at) { return reinterpret_cast<const u32*>(memory + swizzled(at)); };
    float b[16][N / 4];
    if (DEEP_ROWS) {
        for (int k = 0; k < 16; k++) {
            for (int i = 0; i < N / 4; i += 2) {
                const int n = own_column(i);
                const u32 pair = *pairs_at(work.words[16] + n / 64 * 8192 + 128 * k + n % 64 * 2);
                b[k][i] = half_of(pair, 0);
                b[k][i + 1] = half_of(pair, 1);
            }
        }
    } else {
        for (int i = 0; i < N / 4; i++) {
            for (int k = 0; k < 16; k += 8) {  // the swizzle keeps 16 bytes together
                const u32* pairs = pairs_at(work.words[16] + 128 * own_column(i) + 2 * k);
                for (int j = 0; j < 8; j++) b[k + j][i] = half_of(pairs[j / 2], j % 2);
            }
        }
    }
    float* d = static_cast<float*>(work.to);
    for (int row = 0; row < 2; row++) {
        float a[16], sums[N / 4] = {};
        for (int k = 0; k < 16; k++) {
            const u32 at = work.words[0] + 128 * (own_row() + 8 * row) + k / 2 * 4;
            a[k] = half_of(A_SHARED ? *pairs_at(at) : work.words[8 * row + k / 2], k % 2);
        }
        accumulate(sums, a, b);
        for (int i = 0; i < N / 4; i++) {
            float& result = d[place_in_d(row, i)];
            result = sums[i] + (work.words[17] ? result : 0);
        }
    }
}

static const struct Fp8Values {
    float of[3][256];
    Fp8Values() {
        for (int code = 0; code < 256; code++) {
            of[E5M2][code] = half_to_float(code << 8);
            // e4m3's bits, moved to their places in a half, stand for a number 256 times too small.
            const float moved = half_to_float(code / 128 << 15 | code % 128 << 7);
            of[E4M3][code] = code % 128 == 127 ? NAN : 256 * moved;
        }
    }
} fp8_values;

template <Format A>
void run_wgmma_fp8(const Deferred& work) {
    const u8* memory = reinterpret_cast<u8*>(self->block->shared);
    float b[32][32];
    for (int i = 0; i < 32; i++) {
        for (int k = 0; k < 32; k += 16) {
            const u8* codes = memory + swizzled(work.words[16] + 128 * own_column(i) + k);
            for (int j = 0; j < 16; j++) b[k + j][i] = fp8_values.of[E4M3][codes[j]];
        }
    }
    float* d = static_cast<float*>(work.to);
    for (int row = 0; row < 2; row++) {
        float a[32], sums[32];
        const u32 at = work.words[0] + 128 * (own_row() + 8 * row);
        for (int k = 0; k < 32; k++) a[k] = fp8_values.of[A][memory[swizzled(at + k)]];
        for (int i = 0; i < 32; i++) sums[i] = work.words[17] ? d[place_in_d(row, i)] : 0;
        accumulate(sums, a, b);
        for (int i = 0; i < 32; i++) d[place_in_d(row, i)] = sums[i];
    }
}

}  // namespace sim

void copy_async(u32 to, const void* from, bool valid) {
    static const char zeros[16] = {};
    memset(sim::shared<sim::Four>(to), 0xff, 16);
    sim::defer(sim::COPIES, {[](const sim::Deferred& work) { memcpy(work.to, work.from, 16); },
                             sim::shared<sim::Four>(to), valid ? from : zeros});
}
void wait_for_copies() {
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
template void load_matrices<false>(u32*, u32);
template void load_matrices<true>(u32*, u32);

void store_matrices(u32 row, const u32* r) {
    const sim::Offers<sim::Four> all({r[0], r[1], r[2], r[3]});
    for (int i = 0; i < 4; i++) {
        sim::shared<sim::Four>(row)->at[i] = all[threadIdx.x % 8 * 4 + i].at[threadIdx.x % 32 / 8];
    }
}

void mma(float* d, const u32* a, const u32* b) {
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

void barrier_init(u32 barrier, int n) {
    *sim::shared<sim::Mbarrier>(barrier) = {0, short(n), u8(n), 0};
}
void barrier_arrive(u32 barrier) {
    sim::require(!sim::self->unfenced_read,
                 "an arrival may overtake an ldmatrix: put tma_fence between them");
    sim::update(sim::shared<sim::Mbarrier>(barrier), 1, 0);
}
void barrier_expect(u32 barrier, int bytes) {
    sim::update(sim::shared<sim::Mbarrier>(barrier), 1, bytes);
}
void barrier_arrive_in_block(u32 barrier, int block) {
    sim::require(sim::blocks[block].running, "an arrival in a block that has ended");
    sim::update(sim::shared<sim::Mbarrier>(barrier, sim::blocks + block), 1, 0);
}
void barrier_wait(u32 barrier, u32 parity) {
    sim::wait_while_equal(sim::shared<sim::Mbarrier>(barrier)->parity, parity);
}

// Loads land at once, which shows a stage that was refilled too early.
void tma_load(u32 to, const Tiles& from, int batch, int row, int column, u32 barrier,
              sim::Block* block) {
    sim::move_tile(true, block, to, from, batch, row, column);
    sim::update(sim::shared<sim::Mbarrier>(barrier, block), 0, -8192);
}
void tma_load_for_both(u32 to, const Tiles& from, int row, int column, u32 barrier) {
    for (sim::Block& block : sim::blocks) tma_load(to, from, 0, row, column, barrier, &block);
}
void tma_load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
    sim::require((to | u64(from) | bytes) % 16 == 0, "a bulk copy is not aligned");
    memcpy(sim::shared<char>(to + bytes - 1) - bytes + 1, from, bytes);
    sim::update(sim::shared<sim::Mbarrier>(barrier), 0, -bytes);
}
void tma_store(const Tiles& to, int row, int column, u32 from) {
    auto run = [](const sim::Deferred& w) {
        const Tiles& tensor = *static_cast<const Tiles*>(w.from);
        sim::move_tile(false, sim::self->block, w.words[0], tensor, 0, w.words[1], w.words[2]);
    };
    sim::defer(sim::STORES, {run, nullptr, &to, {from, u32(row), u32(column)}});
    sim::self->groups[sim::STORES]++;
}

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
    auto run = A == BF16 ? sim::run_wgmma<DEEP_ROWS, true, 128> : sim::run_wgmma_fp8<A>;
    sim::Deferred work = {run, d, nullptr, {u32(16 * a)}};
    work.words[16] = 16 * b;
    work.words[17] = add;
    sim::defer(sim::PRODUCTS, work);
}
template void wgmma<false>(float (&)[32], const u32*, u64, bool);
template void wgmma<true>(float (&)[32], const u32*, u64, bool);
// FP8 operands cannot be transposed.
template void wgmma<true, BF16>(float (&)[64], u64, u64, bool);
template void wgmma<false, BF16>(float (&)[64], u64, u64, bool);
template void wgmma<false, E4M3>(float (&)[64], u64, u64, bool);
template void wgmma<false, E5M2>(float (&)[64], u64, u64, bool);
