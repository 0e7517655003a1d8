// The second half of attention's backward: dv = w' dy and dk = ds' q for 64 keys at a time. The
// scores come out transposed, keys down and queries across, which is how both products want them.
// More defines: WANT_DK and WANT_DV. At D = 128 the registers hold only one of the two at a time.
#include "attention.cuh"

KERNEL(THREADS, 1)
attention_dkv(bf16* dqkv /* B, T, 3, H, D */, float* sums /* B, tiles, 3, H, D */,
              const float* notes /* B, H, tiles, 2, 64 */, TILES dout /* B, T, H*D */,
              TILES qkv /* B, T, 3*H*D */, const float* __restrict__ rotary /* T, D/2, 2 */,
              const int* __restrict__ jobs /* count, 4 */, int count, int B, int T, int H,
              int tiles, float scale) {
    auto fetch = [&](Stage& stage, const Job& job, int step) {
        if (step < 0) return stage.fetch_own(qkv, job, step == -1 ? K : V, H);
        stage.fetch(0, qkv, job, job.first + step), stage.fetch(1, dout, job, job.first + step);
        stage.fetch_notes(notes +
                          128 * ((i64(job.batch) * H + job.head) * tiles + job.first + step));
    };
    for_each_job<1 + WANT_DK, true>(
        jobs, count, fetch, [&](auto& stream, const Job& job, int tile) {
            HeadOperand v, k;
            if constexpr (WANT_DK) stream.take_own(v);
            stream.take_own(k);
            stream.skip_to(tile - job.first);
            HeadBlock dk = {}, dv = {};
            for (int query_tile = tile; query_tile < job.end; query_tile++) {
                const Stage stage = stream.take();
                const u32 q = stage.address, dy = q + HEAD_BYTES;
                auto note = [&](int i, int which) {
                    const u32 four = stage.notes + 256 * which + i / 8 * 64 + lane() % 4 * 16;
                    return load<4>(shared_pointer<float>(four))[i / 4 % 2 * 2 + i % 2];
                };
                Block w, dw;
                start_scores(w, k, q);
                if constexpr (WANT_DK) start_scores(dw, v, dy);
                await<WANT_DK>(w);
                if (query_tile > tile)
                    stream.give_back();
                else
                    hide_future<true>(w);
                UNROLL for (int i = 0; i < 32; i++) {
                    w[i] =
                        RELU ? w[i] * note(i, 0) : fast_exp2(w[i] * (scale * LOG2E) - note(i, 0));
                }
                Operand weights, ds;
                if constexpr (WANT_DV) {
                    UNROLL for (int p = 0; p < 16; p++) {
                        weights[p] = (RELU ? pack_bf16_relu : pack_bf16)(w[2 * p], w[2 * p + 1]);
                    }
                    start_sum(dv, weights, dy);
                }
                if constexpr (WANT_DK) {
                    await<WANT_DV>(dw);
                    UNROLL for (int i = 0; i < 32; i++) {
                        w[i] = RELU ? (w[i] > 0 ? dw[i] * note(i, 0) : 0)
                                    : w[i] * (dw[i] - note(i, 1));
                    }
                    round_to(ds, w);
                    start_sum(dk, ds, q);
                    if (D > 64) await<0>(dk);  // the next scores need ds's registers
                }
            }
            stream.keep(k);
            if constexpr (WANT_DK) stream.keep(v);
            const auto rotation = rotation_of(WANT_DK ? rotary : nullptr, tile, T);
            if constexpr (WANT_DV) {
                await<WANT_DK>(dv);
                write_gradient(dqkv, sums, dv, job, tile, V, T, H);
            }
            if constexpr (WANT_DK) await<0>(dk);
            stream.give_back();
            if constexpr (WANT_DK) {
                if (!RELU) scale_rows(dk, scale, scale);
                if (rotary) rotation.turn(dk[0], -1);
                write_gradient(dqkv, sums, dk, job, tile, K, T, H);
            }
        });
}
