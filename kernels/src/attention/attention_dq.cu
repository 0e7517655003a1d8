// The first half of attention's backward, for 64 queries at a time:
//
//     dw[i,j] = dy[i] . v[j]            delta[i] = dy[i] . y[i], or 0 where there is no divisor
//     df[i,j] = (dw[i,j] - delta[i]) / Z[i]
//     dq[i]   = sum over j of df[i,j] df/dx k[j]
//     dtheta  = sum over i and j of df[i,j] df/dtheta, for each learned scalar
//     dsums[i] = sum over j of df[i,j] df/dforget, of which attention_dkv takes off column i's
//
// Where the divisor sums a G of its own, df dF/dx becomes (dw dF/dx - delta dG/dx) / Z.
//
// Each half computes the scores anew, which costs two more matmuls than one kernel would. But
// nothing is summed across blocks, so every run gives the same bits.
#include "attention.cuh"

// What a thread knows of one of its two queries. Beyond the sequence's end all of it is 0.
struct Query {
    Place at;
    bool exists;
    float kept;     // a softmax's log-sum-exp, or its maximum
    float total;    // if KEEPS_MAX, the row's sum of exp(F - maximum)
    float inverse;  // 1 / Z, unless the log-sum-exp has seen to that
    float delta;    // dy . y
    float dforget;  // this thread's share of the row's sum of df df/dforget

    // This thread's share of three sums over the keys, before the row's factors: of f dw, and for
    // each learned scalar of dw df/dtheta and of dg/dtheta.
    float weighted_dw, by_numerator[LEARNED + 1], by_divisor[LEARNED + 1];
};

INLINE Query read_query(const Place& head, const float* divisors, int t, int T) {
    Query query = {place_of_query(head, t), !RAGGED || t < T};
    if (query.exists) {
        query.kept = FORM == SOFTMAX ? divisors[t] : 0;
        query.inverse = FORM == SUM ? divisors[t] : 1;
    }
    return query;
}

INLINE float over_divisor(float factor, const Query& query) {
    return query.exists ? factor * query.inverse : 0;
}

// delta = dy . y, of which four lanes hold a quarter each.
INLINE void find_delta(Query (&queries)[2], const HeadOperand& dy, const HeadOperand& y) {
    UNROLL for (int p = 0; p < D / 4; p++) {
        const u32 a = y[p / 16][p % 16];
        const u32 b = dy[p / 16][p % 16];
        queries[p % 2].delta += low_of(a) * low_of(b) + high_of(a) * high_of(b);
    }
    UNROLL for (Query& query : queries) query.delta = warp_reduce<4>(query.delta);
}

// Back through the rows' gains. `out` has them in it, so delta is the gradient of their log too.
// dy is multiplied by them, here and in `dout`, where attention_dkv will read it.
INLINE void back_through_gains(HeadOperand& dy, bf16* dout, const float (&gains)[2], const Job& job,
                               int tile, int T, int H) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int p = 0; p < 16; p++) {
            u32& pair = dy[panel][p];
            pair = pack_bf16(low_of(pair) * gains[p % 2], high_of(pair) * gains[p % 2]);
        }
        sync_warpgroup();  // the last job's sums read all warps' rows
        store_operand(staging_tile(), dy[panel]);
        __syncwarp();
        const int column = job.head * D + 64 * panel;
        copy_out(dout, staging_tile(), job.batch, tile, column, D - 64 * panel, T, H * D);
    }
}

// What the offset adds to the divisor when it grows by 1, before `inverse`.
INLINE float offset_share(const Query& query) {
    return FORM == SOFTMAX ? fast_exp2((sink_level(query.at) - query.kept) * TO_LOG2) : 1;
}

// A row with one key has no gradient, nor has one with none. Rounding would leave a little of
// dw - delta there, which a steep derivative could make large.
INLINE void finish_total(Query& query) {
    query.total = warp_reduce<4>(query.total) + offset_share(query);
    query.inverse = query.total <= 1 ? 0 : fast_reciprocal(query.total);
}

INLINE void write_stats(Single* stats, const Query& query) {
    if constexpr (FORM == SOFTMAX) {
        stats[64 * WEIGHT] = Single(query.kept);
        stats[64 * DELTA] = Single(query.delta);
        if (KEEPS_MAX) stats[64 * FACTOR] = Single(fast_log2(fmaxf(query.total, 1)));
    } else {
        const float factor = over_divisor(FORGETS ? 1 : grad_factor(query.at), query);
        stats[64 * WEIGHT] = Single(over_divisor(numerator_factor(query.at), query));
        stats[64 * DELTA] = Single(query.delta * factor);
        stats[64 * FACTOR] = Single(factor);
    }
}

// Adds one key's share to a query's sums for the learned scalars. `chain` is a softmax's weight,
// and else 1. Where it is 0 the key is hidden, and its derivatives may be anything.
INLINE void add_key(Query& query, float x, const Place& at, float chain, float dw) {
    float f = numerator(x, at);
    if (PACKED) f = language::relu(f);  // which the numerator leaves to pair.cuh
    query.weighted_dw += dw * (FORM == SOFTMAX ? chain : chained(chain, f * numerator_factor(at)));
    float of_f[LEARNED + 1], of_g[LEARNED + 1];
    learned_grads(of_f, x, at);
    learned_term_grads(of_g, x, at);
    UNROLL for (int n = 0; n < LEARNED; n++) {
        const float through_f = chained(chain, of_f[n]);
        query.by_numerator[n] += through_f * dw;
        query.by_divisor[n] += OWN_TERM ? chained(chain, of_g[n]) : through_f;
    }
}

// Writes a warp's share of each learned scalar's gradient, H floats apart.
INLINE void write_dlearned(float* out, const Query (&queries)[2], int H) {
    float sums[LEARNED + 1] = {};
    UNROLL for (const Query& query : queries) {
        // delta again, from the keys. What dy . y has from the rounding of y would be magnified by
        // a derivative that is large for the whole row, as that of a * j is.
        float delta = query.delta;
        if (BODY_LEARNS && FORM != BARE) delta = warp_reduce<4>(query.weighted_dw) * query.inverse;

        float factors[LEARNED + 1], of_offset[LEARNED + 1];
        learned_factors(factors, query.at);
        learned_offset_grads(of_offset, query.at);
        UNROLL for (int n = 0; n < LEARNED; n++) {
            const float by_divisor = FORM == BARE ? 0 : delta * query.by_divisor[n];
            sums[n] += over_divisor((query.by_numerator[n] - by_divisor) * factors[n], query);
            // The offset's gradient is -delta / Z times its share, once for each row.
            const float doffset = over_divisor(-delta * offset_share(query), query);
            if (lane() % 4 == 0 && of_offset[n] != 0) sums[n] += chained(doffset, of_offset[n]);
        }
    }
    UNROLL for (int n = 0; n < LEARNED; n++) {
        const float sum = warp_reduce(sums[n]);
        if (lane() == 0) out[n * H] = sum;
    }
}

KERNEL(THREADS, 1)
attention_dq(float* learned_sums /* B, tiles, 4, LEARNED, H */,
             const float* __restrict__ log_gains /* B, T, H */, float* dlog_gains /* B, T, H */,
             bf16* scaled_dout /* B, T, H*D */, TILES out /* B, T, H*D */,
             const float* divisors /* B, H, T */, bf16* dqkv /* B, T, 3, H, D */,
             float* bias_sums /* B, tiles, 3, H, D */, float* stats /* B, H, tiles, STATS, 64 */,
             TILES dout /* B, T, H*D */, TILES qkv /* B, T, 3*H*D */,
             const float* __restrict__ rotary /* T, D/2, 2 */, const float* norms /* B, T, 2, H */,
             float* dsums /* B, H, T */, const float* __restrict__ learned /* LEARNED, H */,
             const int* __restrict__ documents /* B, T */,
             const float* __restrict__ sums /* B, H, tiles*64, 2 */, int layer, int layers,
             int* plan, const int* __restrict__ jobs /* count, 4 */, int count, int B, int T, int H,
             int tiles, float scale, u8* codes /* B*T, 3*H*D */, u8* transposed /* 3*H*D, B*T */,
             const float* fp8_scale /* 4 */, float* amax /* 1 */) {
    const Fp8 fp8 = {codes, transposed, fp8_scale, amax, i64(B) * T, 3 * H * D};
    auto fetch = [&](Stage& stage, const Job& job, int tile) {
        if (tile == -3) return stage.fetch_own(out, job);
        if (tile == -2) return stage.fetch_own(dout, job);
        if (tile == -1) return stage.fetch_own(qkv, job);
        stage.fetch(0, qkv, job, tile, K, H);
        stage.fetch(1, qkv, job, tile, V, H);
        stage.fetch_sums(sums, job, tile, H, tiles);
    };
    constexpr bool NEEDS_Y = FORM != BARE || GAINS;
    constexpr int OWN_STEPS = 2 + NEEDS_Y;
    for_each_job<OWN_STEPS>(
        jobs, {plan, count, tiles}, fetch, [&](auto& stream, const Job& job, int tile) {
            const Place head =
                place_of_job(job, tile, learned, documents, sums, layer, layers, T, H, scale);
            const i64 head_index = i64(job.batch) * H + job.head;
            Query queries[2];
            float gains[2];
            UNROLL for (int side = 0; side < 2; side++) {
                const int t = 64 * tile + row_of(2 * side);
                queries[side] = read_query(head, divisors + head_index * T, t, T);
                if (GAINS)
                    gains[side] =
                        fast_exp2(log_gains[token_and_head(job, tile, side, T, H)] * LOG2E);
            }

            // Take the queries' own rows, and leave statistics on them for attention_dkv.
            HeadOperand y, dy, q;
            if constexpr (NEEDS_Y) stream.take_own(y);
            stream.take_own(dy);
            if constexpr (NEEDS_Y) find_delta(queries, dy, y);
            if constexpr (GAINS) {
                UNROLL for (int side = 0; side < 2; side++) {
                    Query& query = queries[side];
                    if (query.exists && lane() % 4 == 0)
                        dlog_gains[token_and_head(job, tile, side, T, H)] = query.delta;
                    if (FORM == BARE) query.delta = 0;
                }
                back_through_gains(dy, scaled_dout, gains, job, tile, T, H);
            }
            stream.take_own(q);
            auto leave_stats = [&] {
                const u32 tile_index = u32(head_index) * tiles + tile;
                Single* to = reinterpret_cast<Single*>(stats + tile_index * i64(STATS) * 64);
                UNROLL for (int side = 0; side < 2; side++) {
                    if (lane() % 4 == 0) write_stats(to + stat_at(row_of(2 * side)), queries[side]);
                }
            };
            if constexpr (!KEEPS_MAX) leave_stats();

            HeadBlock dq = {};
            stream.skip_to_own();
            for (int step = stream.own.begin; step < stream.own.end; step++) {
                const int key_tile = stream.tile_at(step);
                const bool is_edge = stream.is_edge(step);
                const Stage stage = stream.take();
                const u32 k = stage.address;
                const u32 v = k + HEAD_BYTES;
                Block x, dw;
                start_scores(x, q, k);
                start_scores(dw, dy, v);
                await<1>(x);
                if (step > stream.own.begin) stream.give_back();

                // The derivatives, which need not wait for dw. Softmax's f = exp(F) brings in its
                // weight.
                if constexpr (BODY_LEARNS || OWN_TERM) await<0>(dw);
                auto place = [&](int i) {
                    return place_of<false>(head, i, tile, key_tile, T, stage);
                };
                Block w, dx[GRADS];
                UNROLL for (int i = 0; i < 32; i++) {
                    Query& query = queries[side_of(i)];
                    const Place at = place(i);
                    w[i] = 1;
                    if constexpr (FORM == SOFTMAX) {
                        w[i] = fast_exp2((level(numerator(x[i], at), at) - query.kept) * TO_LOG2);
                    }
                    UNROLL for (int n = 0; n < GRADS; n++) {
                        dx[n][i] = grad(n, x[i], at);
                        if (OWN_TERM)
                            dx[n][i] = dx[n][i] * dw[i] - term_grad(n, x[i], at) * query.delta;
                    }

                    const bool counts = visible(at) & (key_tile < tile | is_past<false>(i));
                    if (BODY_LEARNS) add_key(query, x[i], at, counts ? w[i] : 0, dw[i]);
                }
                auto hide = [&](auto keep) {
                    UNROLL for (int n = 0; n < GRADS; n++) mask(FORM == SOFTMAX ? w : dx[n], keep);
                };
                if (MASKED && is_edge) mask(w, [&](int i) { return visible(place(i)); });
                if (key_tile == tile) hide(is_past<false>);
                if (RAGGED) hide([&](int i) { return queries[side_of(i)].exists; });
                UNROLL for (int i = 0; i < 32 && FORM == SOFTMAX; i++) {
                    queries[side_of(i)].total += w[i];
                    UNROLL for (Block& each : dx) each[i] = weighted(w[i], each[i], false);
                }

                // dx = df times the derivative, and dq += dx k. The divisor waits for the finished
                // row.
                await<0>(dw);
                Operand rounded_dx;
                UNROLL for (int p = 0; p < 16; p++) {
                    const float delta = queries[side_of(2 * p)].delta;
                    const Pair df = pair_at(dw, p) - pair_of(delta, delta);
                    rounded_dx[p] = rounded(times_df(dx[0], p, df));
                    if (FORGETS)
                        add_pair(queries[side_of(2 * p)].dforget, times_df(dx[GRADS - 1], p, df));
                }
                start_sum(dq, rounded_dx, k);
                if (D > 64 || GROUPS == 3) await<0>(dq);  // the next scores need these registers
            }
            stream.keep(q);
            stream.keep(dy);

            // Finish the rows: their factors, then back through the rotation.
            if constexpr (KEEPS_MAX) {
                UNROLL for (Query& query : queries) finish_total(query);
                leave_stats();
            }
            const auto rotation = rotation_of(rotary, tile, T);
            const i64 warp_index = (i64(job.batch) * tiles + tile) * 4 + warp();
            write_dlearned(learned_sums + warp_index * LEARNED * H + job.head, queries, H);
            float factor[2];
            UNROLL for (int side = 0; side < 2; side++) {
                factor[side] = over_divisor(grad_factor(queries[side].at), queries[side]);
                if constexpr (FORGETS) {
                    const Query& query = queries[side];
                    const float sum =
                        over_divisor(warp_reduce<4>(query.dforget) * forget_factor(head), query);
                    if (query.exists && lane() % 4 == 0)
                        dsums[head_index * T + int(query.at.i)] = sum;
                }
            }
            await<0>(dq);
            stream.give_back();
            scale_rows(dq, factor);
            if constexpr (QK_NORM) back_through_norm(dq, q, norms, job, tile, Q, T, H);
            if (rotary) rotation.turn(dq[0], -1);
            write_gradient(dqkv, fp8, bias_sums, dq, job, tile, Q, T, H);
        });
}
