// The second half of attention's backward, for 64 keys at a time, with df as in attention_dq.cu:
//
//     dv[j] = sum over i of f[i,j] / Z[i] dy[i]
//     dk[j] = sum over i of df[i,j] df/dx q[i]
//
// The scores come out transposed, keys down and queries across, which is how both matmuls want
// them. What belongs to a query comes from attention_dq's statistics.
// More defines: WANT_DK and WANT_DV. Past D = 64 the registers hold only one of the two at a time.
#include "attention.cuh"

// The statistics on the two queries of a Block's pair p.
INLINE Pair stat(const Stage& stage, int p, Stat which) {
    const int four = 64 * which + p / 4 * 16 + lane() % 4 * 4;
    return load<2>(shared_pointer<Pair>(stage.stats + four * sizeof(Single)))[p / 2 % 2];
}

KERNEL(THREADS, 1)
attention_dkv(bf16* dqkv /* B, T, 3, H, D */, float* bias_sums /* B, tiles, 3, H, D */,
              const float* stats /* B, H, tiles, STATS, 64 */, TILES dout /* B, T, H*D */,
              TILES qkv /* B, T, 3*H*D */, const float* __restrict__ rotary /* T, D/2, 2 */,
              const float* norms /* B, T, 2, H */, float* dsums /* B, H, T */,
              const float* __restrict__ learned /* LEARNED, H */,
              const int* __restrict__ documents /* B, T */,
              const float* __restrict__ sums /* B, H, tiles*64, 2 */, int layer, int layers,
              int* plan, const int* __restrict__ jobs /* count, 4 */, int count, int B, int T,
              int H, int tiles, float scale, u8* codes /* B*T, 3*H*D */,
              u8* transposed /* 3*H*D, B*T */, const float* fp8_scale /* 4 */,
              float* amax /* 1 */) {
    const Fp8 fp8 = {codes, transposed, fp8_scale, amax, i64(B) * T, 3 * H * D};
    auto fetch = [&](Stage& stage, const Job& job, int tile) {
        if (tile < 0) return stage.fetch_own(qkv, job, tile == -1 ? K : V, H);
        stage.fetch(0, qkv, job, tile);
        stage.fetch(1, dout, job, tile);
        const i64 index = (i64(job.batch) * H + job.head) * tiles + tile;
        stage.fetch_floats(stage.stats, stats + index * STATS * 64, STAT_BYTES);
        stage.fetch_sums(sums, job, tile, H, tiles);
    };
    constexpr int OWN_STEPS = 1 + WANT_DK;
    for_each_job<OWN_STEPS>(
        jobs, {plan, count, tiles}, fetch, [&](auto& stream, const Job& job, int tile) {
            const Place head =
                place_of_job(job, tile, learned, documents, sums, layer, layers, T, H, scale);
            HeadOperand v, k;
            if constexpr (WANT_DK) stream.take_own(v);
            stream.take_own(k);
            stream.skip_to_own();  // earlier queries do not see these keys

            HeadBlock dk = {}, dv = {};
            float dforget[2] = {};
            for (int step = stream.own.begin; step < stream.own.end; step++) {
                const int query_tile = stream.tile_at(step);
                const bool is_edge = stream.is_edge(step);
                const Stage stage = stream.take();
                const u32 q = stage.address;
                const u32 dy = q + HEAD_BYTES;
                Block x, dw;
                start_scores(x, k, q);
                if constexpr (WANT_DK) start_scores(dw, v, dy);
                await<WANT_DK>(x);
                if (step > stream.own.begin) stream.give_back();

                // f, and the derivatives. Softmax's f = exp(F) comes out over Z, and enters its
                // derivative.
                if constexpr (OWN_TERM && WANT_DK) await<0>(dw);
                auto place = [&](int i) {
                    return place_of<true>(head, i, query_tile, tile, T, stage);
                };
                Block f, dx[GRADS];
                UNROLL for (int i = 0; i < 32; i++) {
                    const Place at = place(i);
                    f[i] = numerator(x[i], at);
                    UNROLL for (int n = 0; n < GRADS; n++) {
                        dx[n][i] = grad(n, x[i], at);
                        if constexpr (OWN_TERM && WANT_DK) {
                            dx[n][i] *= dw[i] * stat(stage, i / 2, FACTOR)[i % 2];
                            dx[n][i] -= term_grad(n, x[i], at) * stat(stage, i / 2, DELTA)[i % 2];
                        }
                    }
                    if constexpr (FORM == SOFTMAX) {
                        float power =
                            (level(f[i], at) - stat(stage, i / 2, WEIGHT)[i % 2]) * TO_LOG2;
                        if (KEEPS_MAX) power -= stat(stage, i / 2, FACTOR)[i % 2];
                        f[i] = fast_exp2(power);
                    }
                }

                // Neither counts for a masked key, a query before its key, or one past the
                // sequence.
                auto hide = [&](auto keep) {
                    mask(f, keep);
                    UNROLL for (int n = 0; n < GRADS && FORM != SOFTMAX; n++) mask(dx[n], keep);
                };
                if (MASKED && is_edge) hide([&](int i) { return visible(place(i)); });
                if (query_tile == tile) hide(is_past<true>);
                if (RAGGED && query_tile == tiles - 1) {
                    hide([&](int i) { return 64 * query_tile + column_of(i) < T; });
                }
                UNROLL for (int i = 0; i < 32 && FORM == SOFTMAX; i++) {
                    UNROLL for (Block& each : dx) each[i] = weighted(f[i], each[i], true);
                }

                // w = f / Z, and dv += w dy.
                Operand rounded_w, rounded_dx;
                if constexpr (WANT_DV) {
                    UNROLL for (int p = 0; p < 16; p++) {
                        Pair w = formula_pair(f, p);
                        if (FORM != SOFTMAX) w = w * stat(stage, p, WEIGHT);
                        rounded_w[p] = rounded(w);
                    }
                    start_sum(dv, rounded_w, dy);
                }

                // dx = df times the derivative, and dk += dx q.
                if constexpr (WANT_DK) {
                    await<WANT_DV>(dw);
                    UNROLL for (int p = 0; p < 16; p++) {
                        Pair df = pair_at(dw, p);
                        if (FORM != SOFTMAX) df = df * stat(stage, p, FACTOR);
                        if (FORM != BARE) df = df - stat(stage, p, DELTA);
                        rounded_dx[p] = rounded(times_df(dx[0], p, df));
                        if (FORGETS)
                            add_pair(dforget[side_of(2 * p)], times_df(dx[GRADS - 1], p, df));
                    }
                    start_sum(dk, rounded_dx, q);
                    if (D > 64) await<0>(dk);  // the next scores need these registers
                }
            }
            stream.keep(k);
            if constexpr (WANT_DK) stream.keep(v);

            // Finish the rows. dk goes back through the rotation.
            const auto rotation = rotation_of(WANT_DK ? rotary : nullptr, tile, T);
            if constexpr (WANT_DV) {
                await<WANT_DK>(dv);
                write_gradient(dqkv, fp8, bias_sums, dv, job, tile, V, T, H);
            }
            if constexpr (WANT_DK) await<0>(dk);
            stream.give_back();
            if constexpr (WANT_DK) {
                UNROLL for (int side = 0; side < 2 && FORGETS; side++) {
                    const float sum = __fmul_rn(warp_reduce<4>(dforget[side]), forget_factor(head));
                    const int t = 64 * tile + row_of(2 * side);
                    if (t < T && lane() % 4 == 0)
                        dsums[(i64(job.batch) * H + job.head) * T + t] -= sum;
                }
                if (FORM == SOFTMAX || FORGETS)
                    scale_rows(dk, {grad_factor(head), grad_factor(head)});
                if constexpr (QK_NORM) back_through_norm(dk, k, norms, job, tile, K, T, H);
                if (rotary) rotation.turn(dk[0], -1);
                write_gradient(dqkv, fp8, bias_sums, dk, job, tile, K, T, H);
            }
        });
}
