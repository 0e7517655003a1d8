// What the three fused attention kernels do with a square of 64 x 64 scores: the two kinds of
// product, each element's place, the causal mask, and the way out to global memory.
// More defines: RAGGED, whether the sequence ends inside a tile; FP8, to write gradients in e5m2;
// QK_NORM, whether q and k came through qk_norm.cu; GAINS, whether each row of y has a gain.
#pragma once
#include "attention_stream.cuh"
#include "formula.cuh"
#include "fp8.cuh"
#include "pair.cuh"

// Starts scores = rows times others transposed, over a head's width.
INLINE void start_scores(Block& scores, const HeadOperand& rows, u32 others) {
    if constexpr (HOPPER) wgmma_begin();
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const u32 tile = others + panel * TILE_BYTES;
        multiply<false>(scores, rows[panel], tile, panel > 0, D - 64 * panel);
    }
    if constexpr (HOPPER) wgmma_commit();
}

// Starts sum += weights times others.
INLINE void start_sum(HeadBlock& sum, const Operand& weights, u32 others) {
    if constexpr (HOPPER) wgmma_begin();
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        multiply<true>(sum[panel], weights, others + panel * TILE_BYTES, true);
    }
    if constexpr (HOPPER) wgmma_commit();
}

// How much further right of the diagonal element i lies than this thread's first: a constant.
constexpr int across(int i) { return i / 4 * 8 + i % 2 - 8 * side_of(i); }

// The place of a Block's element i. Its offset is added as a float, which spares a conversion.
template <bool ROWS_ARE_KEYS>
INLINE Place place_of(Place at, int i, int query_tile, int key_tile, int T, const Stage& stage) {
    const int row_tile = ROWS_ARE_KEYS ? key_tile : query_tile;
    const int column_tile = ROWS_ARE_KEYS ? query_tile : key_tile;
    const float row = 64 * row_tile + row_of(i);
    const float column = float(64 * column_tile + column_of(0)) + float(i / 4 * 8 + i % 2);
    at.i = ROWS_ARE_KEYS ? column : row;
    at.j = ROWS_ARE_KEYS ? row : column;
    const float below = 64 * (row_tile - column_tile) + row_of(0) - column_of(0);
    // The diagonal's distance must be +0. Negating it would turn the sign of 1 / (i - j).
    at.distance = ROWS_ARE_KEYS ? float(across(i)) - below : below - float(across(i));
    if constexpr (DOCUMENTS) {
        auto document = [&](int t) { return at.documents[RAGGED ? min(t, T - 1) : t]; };
        at.same_doc =
            document(64 * row_tile + row_of(i)) == document(64 * column_tile + column_of(i));
    }
    if constexpr (FORGETS) {
        const auto two =
            load<4>(shared_pointer<float>(stage.stats + STAT_BYTES + 8 * column_of(i & ~1)));
        const RunningSum other = {two[i % 2 * 2], two[i % 2 * 2 + 1]},
                         own = at.own_sums[side_of(i)];
        at.forget = ROWS_ARE_KEYS ? difference(other, own) : difference(own, other);
    }
    return at;
}

// What all of a job's elements share, for the rows of one tile.
INLINE Place place_of_job(const Job& job, int tile, const float* learned, const int* documents,
                          const float* sums, int layer, int layers, int T, int H, float scale) {
    sums += (i64(job.batch) * H + job.head) * ceil_div(T, 64) * 128;
    Place at = place_of_head(job.head, H, layer, layers, scale, learned,
                             documents + i64(job.batch) * T, sums);
    UNROLL for (int side = 0; side < 2 && FORGETS; side++) {
        at.own_sums[side] = at.sums[64 * tile + row_of(2 * side)];
    }
    return at;
}

// Pair p of a Block of derivatives, times df. Beside a sum(G) they have it already.
INLINE Pair times_df(const Block& dx, int p, Pair df) {
    return OWN_TERM ? pair_at(dx, p) : formula_pair(dx, p) * df;
}

// Adds a pair's gradients to a row's sum, rounding alike whether or not the kernel skips.
INLINE void add_pair(float& sum, Pair x) { sum = __fadd_rn(sum, __fadd_rn(x[0], x[1])); }

INLINE Place place_of_query(Place at, int position) {
    at.i = position;
    return at;
}

// Replaces the elements for which keep(i) is false, whatever they hold: NaN too.
template <class Keep>
INLINE void mask(Block& x, Keep keep, float nothing = 0) {
    UNROLL for (int i = 0; i < 32; i++) x[i] = keep(i) ? x[i] : nothing;
}

// For the square on the diagonal, the only one that holds both past and future.
template <bool ROWS_ARE_KEYS>
INLINE bool is_past(int i) {
    const int below = row_of(0) - column_of(0);
    return ROWS_ARE_KEYS ? below <= across(i) : below >= across(i);
}

// A softmax keeps one number a row for its backward. For softmax(s) that is the log-sum-exp, in
// units of log 2. A formula's F may be as large as 1e30, beside which a float would lose the log of
// the sum: so there it is the row's maximum, and attention_dq finds the sum again.
constexpr bool KEEPS_MAX = FORM == SOFTMAX && !NUMERATOR_IS_X;
constexpr float TO_LOG2 = KEEPS_MAX ? LOG2E : 1;

// F from its numerator, in the units of that number.
INLINE float level(float value, const Place& at) {
    return KEEPS_MAX ? value : value * (numerator_factor(at) * LOG2E);
}

INLINE float sink_level(const Place& at) { return clamped(offset(at) * (KEEPS_MAX ? 1 : LOG2E)); }

// A softmax's weight times a derivative, which may be infinite where a key is hidden. `divided`
// says that the weight is final: then a key that has all of it has no gradient either, as in
// finish_total.
INLINE float weighted(float weight, float grad, bool divided) {
    const bool none = weight == 0 || (divided && weight == 1);
    return none && !GRAD_IS_TAME ? 0 : weight * grad;
}

// The statistics that attention_dq leaves on each query for attention_dkv, as one Single each.
enum Stat {
    // In a softmax, the row's log-sum-exp or maximum. Else what turns a numerator into a weight.
    WEIGHT,
    // dy . y, as in FlashAttention's backward. Outside a softmax it is already times FACTOR.
    DELTA,
    // In a softmax that KEEPS_MAX, log2 of the row's sum. Else 1 / the row's divisor, times
    // grad_factor unless the formula FORGETS.
    FACTOR
};
static_assert(STATS == 3);

// Where in a tile's 64 statistics a query's stands: the four of a thread's next eight elements lie
// side by side.
INLINE int stat_at(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

// By one factor for each of this thread's two rows.
INLINE void scale_rows(HeadBlock& x, const float (&factor)[2]) {
    UNROLL for (int i = 0; i < D / 2; i++) x[i / 32][i % 32] *= factor[side_of(i)];
}

// Where one of this thread's two rows stands in a tensor (B, T, H). Past the end, the last does.
INLINE i64 token_and_head(const Job& job, int tile, int side, int T, int H) {
    return (i64(job.batch) * T + min(64 * tile + row_of(2 * side), T - 1)) * H + job.head;
}

// Back through QK-norm, for the normalised rows x of q or k, as in qk_norm.cu.
INLINE void back_through_norm(HeadBlock& dx, const HeadOperand& x, const float* norms,
                              const Job& job, int tile, Part part, int T, int H) {
    auto element = [&](int i) {
        const u32 pair = x[i / 32][i % 32 / 2];
        return i % 2 ? high_of(pair) : low_of(pair);
    };
    float along[2] = {}, inverse[2];
    UNROLL for (int i = 0; i < D / 2; i++) along[side_of(i)] += dx[i / 32][i % 32] * element(i);
    UNROLL for (int side = 0; side < 2; side++) {
        along[side] = warp_reduce<4>(along[side]) * (1.f / D);
        const i64 token = i64(job.batch) * T + min(64 * tile + row_of(2 * side), T - 1);
        inverse[side] = norms[(token * 2 + part) * H + job.head];
    }
    UNROLL for (int i = 0; i < D / 2; i++) dx[i / 32][i % 32] -= along[side_of(i)] * element(i);
    scale_rows(dx, inverse);
}

// This warpgroup's tile of shared memory, for what is on its way out.
INLINE u32 staging_tile() { return dynamic_shared() + OUTPUTS_AT + threadIdx.x / 128 * TILE_BYTES; }

// Copies the first `columns` of a staged tile to its place in a tensor (batch, T, width). Eight
// lanes make a line, and each takes its chunk of four rows.
INLINE void copy_out(bf16* out, u32 staging, int batch, int tile, int column, int columns, int T,
                     int width) {
    typedef Pack<u32, 4> Chunk;
    const int chunk = lane() % 8;
    const int row = 16 * warp() + lane() / 8;
    const int t = 64 * tile + row;
    const bool inside = columns >= 64 || 8 * chunk < columns;
    Chunk* to = reinterpret_cast<Chunk*>(out + (i64(batch) * T + t) * width + column) + chunk;
    Chunk chunks[4];
    UNROLL for (int i = 0; i < 4; i++) {
        chunks[i] = *shared_pointer<Chunk>(chunk_at(staging, row + 4 * i, chunk));
    }
    UNROLL for (int i = 0; i < 4; i++, to += width / 2) {
        if (inside && t + 4 * i < T) *to = chunks[i];
    }
    __syncwarp();
}

// The same with a cast to e5m2, for which 16 must divide T. Each thread takes 16 rows of two
// columns, and each warp a quarter of the tile.
INLINE void cast_out(const Fp8& out, u32 staging, int batch, int tile, int column, int columns,
                     int T) {
    const int row = warp() / 2 * 32 + lane() / 16 * 16;
    const int pair = warp() % 2 * 16 + lane() % 16;
    const int t = 64 * tile + row;
    const bool inside = t < T && 2 * pair < columns;
    Cast<true, 2> cast = {out, i64(batch) * T + t, column + 2 * pair, inside};
    u32 pairs[16];
    UNROLL for (int r = 0; r < 16; r++) {
        pairs[r] = shared_pointer<u32>(chunk_at(staging, row + r, pair / 4))[pair % 4];
    }
    UNROLL for (int r = 0; r < 16; r++) {
        cast.take(r, Pack<float, 2>{low_of(pairs[r]), high_of(pairs[r])});
    }
    cast.finish();
}

// Writes a warpgroup's rows at `column` of `out`, or with FP8 of `fp8`, by way of shared memory to
// make whole lines of them. If SUMS, their column sums go to (batch, tiles, width).
template <bool SUMS>
INLINE void write_rows(bf16* out, float* sums, const HeadBlock& x, int batch, int tile, int column,
                       int T, int width, const Fp8& fp8 = {}) {
    const u32 staging = staging_tile();
    auto sync = [] { SUMS ? sync_warpgroup() : __syncwarp(); };  // the sums read all warps' rows
    UNROLL for (int panel = 0; panel < PANELS; panel++, column += 64) {
        const int columns = D - 64 * panel;
        Operand rounded;
        round_to(rounded, x[panel]);
        sync();
        store_operand(staging, rounded);
        sync();
        if constexpr (FP8) cast_out(fp8, staging, batch, tile, column, columns, T);
        if constexpr (!FP8) copy_out(out, staging, batch, tile, column, columns, T, width);

        const i64 row_of_sums = i64(batch) * ceil_div(T, 64) + tile;
        if (SUMS) sum_columns(sums + row_of_sums * width + column, staging, columns);
    }
}

// The same for a part of dqkv.
INLINE void write_gradient(bf16* dqkv, const Fp8& fp8, float* sums, HeadBlock& x, const Job& job,
                           int tile, Part part, int T, int H) {
    write_rows<true>(dqkv, sums, x, job.batch, tile, (part * H + job.head) * D, T, 3 * H * D, fp8);
}

INLINE Rotation<D> rotation_of(const float* table, int tile, int T) {
    Rotation<D> rotation = {};
    if (table) rotation.fetch(table, [&](int row) { return min(64 * tile + row, T - 1); });
    return rotation;
}
