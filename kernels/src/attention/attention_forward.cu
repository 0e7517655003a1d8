// FlashAttention's forward (Dao et al., 2022; on Hopper as in Shah et al., 2024), for any formula.
//
// y[i] = sum over j <= i of f[i,j] v[j] / Z[i], for 64 queries at a time. f is the formula's
// numerator, and the divisor Z is known only at the end of a row, so it scales the finished row.
#include "attention.cuh"

// The online softmax: its numerators are exp(F - the row's maximum so far). When that maximum
// grows, what has been summed shrinks to match. Returns whether any numerator may be above 0.
INLINE bool exponentiate(Block& f, HeadBlock& y, float (&row_max)[2], float (&total)[2],
                         const Place& head) {
    float highest[2] = {f[0], f[2]};
    UNROLL for (int i = 1; i < 32; i++) highest[side_of(i)] = fmaxf(highest[side_of(i)], f[i]);
    float shrink[2];
    bool used = false;
    UNROLL for (int side = 0; side < 2; side++) {
        const float of_row = level(warp_reduce<4>(highest[side], Max()), head);
        const float new_max = fmaxf(row_max[side], of_row);
        shrink[side] = fast_exp2((row_max[side] - new_max) * TO_LOG2);
        used |= (of_row - new_max) * TO_LOG2 >= -UNDERFLOW * LOG2E;
        row_max[side] = new_max;
    }
    UNROLL for (int i = 0; i < 32; i++) {
        f[i] = fast_exp2((level(f[i], head) - row_max[side_of(i)]) * TO_LOG2);
    }
    // In one expression, so that it rounds alike whether or not the kernel skips.
    UNROLL for (int i = 0; i < 32; i++) {
        const bool is_first = i == 2 * side_of(i);
        total[side_of(i)] = total[side_of(i)] * (is_first ? shrink[side_of(i)] : 1) + f[i];
    }
    scale_rows(y, shrink);
    return used;
}

// Outside a softmax: whether any of this thread's numerators, terms or derivatives is not 0.
template <class PlaceOf>
INLINE bool is_used(const Block& x, const Block& f, PlaceOf place) {
    u32 bits = 0;
    Block grads;
    UNROLL for (int i = 0; i < 32; i++) {
        grads[i] = grad(0, x[i], place(i));
        float others[2 * LEARNED + 2] = {term(x[i], place(i)), term_grad(0, x[i], place(i))};
        if (GRADS == 2)
            bits |= __float_as_uint(grad(1, x[i], place(i))) |
                    __float_as_uint(term_grad(1, x[i], place(i)));
        learned_grads(others + 2, x[i], place(i));
        learned_term_grads(others + 2 + LEARNED, x[i], place(i));
        UNROLL for (float other : others) bits |= __float_as_uint(other);
    }
    UNROLL for (int p = 0; p < 16; p++) {
        bits |= bits_of(formula_pair(f, p)) | bits_of(formula_pair(grads, p));
    }
    return bits << 1;  // without the sign, as -0 is 0 too
}

// The sum of this thread's part of one row, which has every second pair. Each packed addition
// rounds, so they form a tree, in which no element goes through more than three.
INLINE float packed_sum(const Operand& x, int side) {
    u32 sums[4];
    UNROLL for (int n = 0; n < 4; n++) sums[n] = add_pairs(x[4 * n + side], x[4 * n + 2 + side]);
    const u32 sum = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
    return low_of(sum) + high_of(sum);
}

// `divisors` is for the backward: what a softmax keeps, or 1 / Z under a sum. So are the
// `states`, in which it marks the tiles that it USED.
KERNEL(THREADS, 1)
attention_forward(bf16* out /* B, T, H, D */, float* divisors /* B, H, T */,
                  TILES qkv /* B, T, 3*H*D */, u8* states /* B, H, tiles, tiles */,
                  const float* __restrict__ log_gains /* B, T, H */,
                  const float* __restrict__ learned /* LEARNED, H */,
                  const int* __restrict__ documents /* B, T */,
                  const float* __restrict__ sums /* B, H, tiles*64, 2 */, int layer, int layers,
                  int* plan, const int* __restrict__ jobs /* count, 4 */, int count, int B, int T,
                  int H, int tiles, float scale) {
    auto fetch = [&](Stage& stage, const Job& job, int tile) {
        if (tile < 0) return stage.fetch_own(qkv, job);
        stage.fetch(0, qkv, job, tile, K, H);
        stage.fetch(1, qkv, job, tile, V, H);
        stage.fetch_sums(sums, job, tile, H, tiles);
    };
    for_each_job<1>(jobs, {plan, count, tiles}, fetch, [&](auto& stream, const Job& job, int tile) {
        const Place head =
            place_of_job(job, tile, learned, documents, sums, layer, layers, T, H, scale);
        HeadOperand q;
        stream.take_own(q);
        HeadBlock y = {};
        if (HOPPER) pin(y);  // zeros that are written inside the loop would serialise its wgmma
        // This thread's share of each row's sum. A softmax's starts with a quarter of the sink.
        float row_max[2] = {sink_level(head), sink_level(head)};
        constexpr float QUARTER = FORM == SOFTMAX ? 0.25f : 0;
        float total[2] = {QUARTER, QUARTER};

        u8* row_of_states = states + ((i64(job.batch) * H + job.head) * tiles + tile) * tiles;
        stream.skip_to_own();
        for (int step = stream.own.begin; step < stream.own.end; step++) {
            const int key_tile = stream.tile_at(step);
            const bool is_edge = stream.is_edge(step);
            const Stage stage = stream.take();
            const u32 k = stage.address;
            const u32 v = k + HEAD_BYTES;

            // f = numerator(q . k). The wait also ends the last step's use of its stage.
            Block x, f, g;
            start_scores(x, q, k);
            await<0>(x, y);
            if (step > stream.own.begin) stream.give_back();
            auto place = [&](int i) { return place_of<false>(head, i, tile, key_tile, T, stage); };
            UNROLL for (int i = 0; i < 32; i++) {
                f[i] = numerator(x[i], place(i));
                g[i] = term(x[i], place(i));
            }
            bool used = SKIPS && FORM != SOFTMAX && is_used(x, f, place);

            // Masked keys and the future have no weight, and no share of the divisor.
            if (MASKED && is_edge) mask(f, [&](int i) { return visible(place(i)); }, -INF);
            if (key_tile == tile) {
                mask(f, is_past<false>, FORM == SOFTMAX ? -INF : 0);
                mask(g, is_past<false>);
            }
            if constexpr (FORM == SOFTMAX) used = exponentiate(f, y, row_max, total, head);
            if (SKIPS && used) row_of_states[key_tile] = USED | (is_edge ? EDGE : 0);
            if constexpr (FORM == SUM && !PACKED) {
                UNROLL for (int i = 0; i < 32; i++) total[side_of(i)] += OWN_TERM ? g[i] : f[i];
            }

            // y += f v
            Operand rounded_f;
            UNROLL for (int p = 0; p < 16; p++) rounded_f[p] = rounded(formula_pair(f, p));
            start_sum(y, rounded_f, v);
            if constexpr (PACKED) {  // only now has f had its last ReLU
                total[0] += packed_sum(rounded_f, 0);
                total[1] += packed_sum(rounded_f, 1);
            }
        }

        // Each row's factor, over its divisor.
        float factor[2];
        UNROLL for (int side = 0; side < 2; side++) {
            const int t = 64 * tile + row_of(2 * side);
            factor[side] = numerator_factor(place_of_query(head, t));
            if constexpr (FORM != BARE) {
                const float sum = warp_reduce<4>(total[side]);
                float divisor;
                if constexpr (FORM == SOFTMAX) {
                    divisor = row_max[side] + (KEEPS_MAX ? 0 : fast_log2(sum));
                    factor[side] = __fdividef(1, sum);
                } else {
                    divisor = fast_reciprocal(offset(head) + (OWN_TERM ? 1 : factor[side]) * sum);
                    factor[side] *= divisor;
                }
                const i64 row = (i64(job.batch) * H + job.head) * T + t;
                if (t < T && lane() % 4 == 0) divisors[row] = divisor;
            }
            if (GAINS)
                factor[side] *= fast_exp2(log_gains[token_and_head(job, tile, side, T, H)] * LOG2E);
        }
        await<0>(y);
        stream.give_back();
        stream.keep(q);
        scale_rows(y, factor);
        write_rows<false>(out, nullptr, y, job.batch, tile, job.head * D, T, H * D);
    });
}
