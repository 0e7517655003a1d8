// Which tiles may be alive, from the formula alone. formula/tiles.py writes the test, JUDGE. No
// score is larger than |q| |k|, so it needs little more than the longest q and k of each tile.
//
// Defines: THREADS; D, the head size; JUDGE; SCORES, whether their size matters; and those of
// formula.cuh and attention_jobs.cuh.
#include "attention_jobs.cuh"
#include "formula.cuh"

static_assert(THREADS == 4 * 64);

// Of 64 tokens of a head. Each is a maximum of whole numbers: a square's bits rise with it, and
// NaN's are above all others.
enum Extreme { Q_SQUARED, K_SQUARED, LAST_DOCUMENT, NOT_FIRST_DOCUMENT };

// A block takes 64 tokens of a head, with four lanes to a token.
KERNEL(THREADS)
find_extremes(u32* extremes /* B, tiles, H, 4 */, const bf16* qkv /* B, T, 3, H, D */,
              const int* documents /* B, T */, int B, int T, int H, int tiles) {
    __shared__ u32 of_warp[THREADS / 32][4];
    const int head = blockIdx.x % H;
    const int position = min(int(blockIdx.x / H % tiles * 64 + threadIdx.x / 4), T - 1);
    const i64 token = i64(blockIdx.x / H / tiles) * T + position;
    float squares[2] = {SCORES ? 0 : INF, SCORES ? 0 : INF};
    UNROLL for (int first = 0; first < D && SCORES; first += 32) {
        const int d = first + threadIdx.x % 4 * 8;
        UNROLL for (int part = 0; part < 2 && d < D; part++) {
            const auto x = load<8>(qkv + ((token * 3 + part) * H + head) * D + d);
            UNROLL for (int i = 0; i < 8; i++) squares[part] += x[i] * x[i];
        }
    }
    const u32 document = DOCUMENTS ? documents[token] : 0;
    const u32 mine[4] = {__float_as_uint(warp_reduce<4>(squares[0])),
                         __float_as_uint(warp_reduce<4>(squares[1])), document, ~document};

    // The four lanes of a token each take one of the four maxima.
    const int which = threadIdx.x % 4;
    u32 most = which == 0 ? mine[0] : which == 1 ? mine[1] : which == 2 ? mine[2] : mine[3];
    UNROLL for (int apart = 4; apart < 32; apart *= 2) {
        most = max(most, __shfl_xor_sync(ALL_LANES, most, apart));
    }
    if (threadIdx.x % 32 < 4) of_warp[threadIdx.x / 32][which] = most;
    __syncthreads();
    if (threadIdx.x >= 4) return;
    UNROLL for (int warp = 1; warp < THREADS / 32; warp++) most = max(most, of_warp[warp][which]);
    extremes[i64(blockIdx.x) * 4 + which] = most;
}

struct Limits : Place {
    float i_low, i_high, j_low, j_high, same_low, same_high, forget_low, forget_high, s_limit,
        diagonal_limit;
};

// With room for the rounding of the score and of the squares, which may even have underflowed.
INLINE float score_limit(u32 q_squared, u32 k_squared, float scale) {
    auto length = [](u32 square) { return sqrtf(__uint_as_float(square) + 1e-30f); };
    return 1.001f * length(q_squared) * length(k_squared) * scale;
}

// A thread takes a tile.
KERNEL(THREADS)
judge_tiles(u8* states /* B, H, tiles, tiles */, const u32* extremes /* B, tiles, H, 4 */,
            const float* learned /* LEARNED, H */, const float* sums /* B, H, tiles*64, 2 */,
            int layer, int layers, int B, int H, int tiles, float scale) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    const u32 row = index / tiles;
    const int key_tile = index - i64(row) * tiles;
    const int query_tile = row % tiles;
    const int head = row / tiles % H;
    const int batch = row / tiles / H;
    if (batch >= B || key_tile > query_tile) return;

    // The diagonal always counts. It carries a NaN or an infinity in q, k or v to the gradient.
    states[index] = MAYBE | EDGE | USED;
    if (key_tile == query_tile) return;

    auto of = [&](int tile) {
        return load<4>(extremes + ((i64(batch) * tiles + tile) * H + head) * 4);
    };
    const auto queries = of(query_tile), keys = of(key_tile);
    const u32 first_of_queries = ~queries[NOT_FIRST_DOCUMENT];
    const u32 first_of_keys = ~keys[NOT_FIRST_DOCUMENT];
    Limits at = {place_of_head(head, H, layer, layers, scale, learned, nullptr,
                               sums + i64(row / tiles) * tiles * 128)};
    at.i_low = 64 * query_tile;
    at.i_high = at.i_low + 63;
    at.j_low = 64 * key_tile;
    at.j_high = at.j_low + 63;
    at.same_low =
        first_of_keys == queries[LAST_DOCUMENT] && first_of_queries == keys[LAST_DOCUMENT];
    at.same_high =
        first_of_keys <= queries[LAST_DOCUMENT] && first_of_queries <= keys[LAST_DOCUMENT];
    if constexpr (FORGETS) {  // the sums only grow, so the corners bound it, but for rounding
        const RunningSum *of_queries = at.sums + 64 * query_tile,
                         *of_keys = at.sums + 64 * key_tile;
        const float slack = 0x1p-44f * of_queries[63][0];
        at.forget_low =
            language::relu(difference(of_queries[0], of_keys[63]) * (1 - 0x1p-20f) - slack);
        at.forget_high = difference(of_queries[63], of_keys[0]) * (1 + 0x1p-20f) + slack;
    }
    at.s_limit = score_limit(queries[Q_SQUARED], keys[K_SQUARED], scale);
    at.diagonal_limit = score_limit(queries[Q_SQUARED], queries[K_SQUARED], scale);

    bool dead, all_visible;
    JUDGE;
    states[index] = (dead ? 0 : MAYBE) | (all_visible ? 0 : EDGE);
}
