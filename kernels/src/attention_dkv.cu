// The second half of attention's backward, for 64 keys at a time, with df as in attention_dq.cu:
//
//     dv[j] = sum over i of f[i,j] / Z[i] dy[i]
//     dk[j] = sum over i of df[i,j] df/dx q[i]
//
// The scores come out transposed, keys down and queries across, which is how both products want
// them. What belongs to a query comes from attention_dq's notes.
// More defines: WANT_DK and WANT_DV. Past D = 64 the registers hold only one of the two at a time.
#include "attention.cuh"

// The note on the query of a Block's element i.
INLINE float note(const Stage& stage, int i, Note which) {
    const u32 four = stage.notes + 256 * which + i / 8 * 64 + lane() % 4 * 16;
    return load<4>(shared_pointer<float>(four))[i / 4 % 2 * 2 + i % 2];
}

KERNEL(THREADS, 1)
attention_dkv(bf16* dqkv /* B, T, 3, H, D */, float* bias_sums /* B, tiles, 3, H, D */,
              const float* notes /* B, H, tiles, NOTES, 64 */, TILES dout /* B, T, H*D */,
              TILES qkv /* B, T, 3*H*D */, const float* __restrict__ rotary /* T, D/2, 2 */,
              const float* __restrict__ learned /* LEARNED, H */,
              const int* __restrict__ jobs /* count, 4 */, int count, int B, int T, int H,
              int tiles, float scale) {
    auto fetch = [&](Stage& stage, const Job& job, int step) {
        if (step < 0) return stage.fetch_own(qkv, job, step == -1 ? K : V, H);
        const int tile = job.first + step;
        stage.fetch(0, qkv, job, tile);
        stage.fetch(1, dout, job, tile);
        stage.fetch_notes(notes + ((i64(job.batch) * H + job.head) * tiles + tile) * NOTES * 64);
    };
    constexpr int OWN_STEPS = 1 + WANT_DK;
    for_each_job<OWN_STEPS, true>(jobs, count, fetch, [&](auto& stream, const Job& job, int tile) {
        const Place head = place_of_head(job.head, H, scale, learned);
        HeadOperand v, k;
        if constexpr (WANT_DK) stream.take_own(v);
        stream.take_own(k);
        stream.skip_to(tile - job.first);  // earlier queries do not see these keys

        HeadBlock dk = {}, dv = {};
        for (int query_tile = tile; query_tile < job.end; query_tile++) {
            const Stage stage = stream.take();
            const u32 q = stage.address;
            const u32 dy = q + HEAD_BYTES;
            Block x, dw;
            start_scores(x, k, q);
            if constexpr (WANT_DK) start_scores(dw, v, dy);
            await<WANT_DK>(x);
            if (query_tile > tile) stream.give_back();

            // w = f / Z, and the slopes. Softmax's f = exp(F) brings its weight into them.
            Block w, dx;
            UNROLL for (int i = 0; i < 32; i++) {
                const Place at = place_of<true>(head, i, query_tile, tile);
                dx[i] = slope(x[i], at);
                if constexpr (FORM == SOFTMAX) {
                    w[i] = fast_exp2(in_log2(numerator(x[i], at), at) - note(stage, i, WEIGHT));
                    dx[i] *= w[i];
                } else {
                    w[i] = numerator(x[i], at) * note(stage, i, WEIGHT);
                }
            }

            // Neither counts for a query before its key, or beyond the sequence's end.
            if (query_tile == tile) {
                mask(w, is_past<true>);
                mask(dx, is_past<true>);
            }
            if (RAGGED && query_tile == tiles - 1) {
                auto exists = [&](int i) { return 64 * query_tile + column_of(i) < T; };
                mask(w, exists);
                mask(dx, exists);
            }

            // dv += w dy
            Operand rounded_w, rounded_dx;
            if constexpr (WANT_DV) {
                round_to(rounded_w, w);
                start_sum(dv, rounded_w, dy);
            }

            // dx = df times the slope, and dk += dx q.
            if constexpr (WANT_DK) {
                await<WANT_DV>(dw);
                UNROLL for (int i = 0; i < 32; i++) {
                    float df = dw[i];
                    if (FORM != SOFTMAX) df *= note(stage, i, FACTOR);
                    if (FORM != BARE) df -= note(stage, i, EXPECTED);
                    dx[i] *= df;
                }
                round_to(rounded_dx, dx);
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
            write_gradient(dqkv, bias_sums, dv, job, tile, V, T, H);
        }
        if constexpr (WANT_DK) await<0>(dk);
        stream.give_back();
        if constexpr (WANT_DK) {
            if (FORM == SOFTMAX) scale_rows(dk, {slope_factor(head), slope_factor(head)});
            if (rotary) rotation.turn(dk[0], -1);
            write_gradient(dqkv, bias_sums, dk, job, tile, K, T, H);
        }
    });
}
