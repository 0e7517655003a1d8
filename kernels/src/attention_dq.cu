// The first half of attention's backward: dq = ds k for 64 queries at a time. Each half computes
// the scores anew, which costs two more products than one kernel would, but nothing is summed
// across blocks, so every run gives the same bits. It leaves two numbers on each query for
// attention_dkv: lse and dy . y for softmax, or the row's factor for ReLU.
#include "attention.cuh"

KERNEL(THREADS, 1)
attention_dq(bf16* dqkv /* B, T, 3, H, D */, float* sums /* B, tiles, 3, H, D */,
             float* notes /* B, H, tiles, 2, 64 */, TILES dout /* B, T, H*D */,
             TILES out /* B, T, H*D */, const float* lse /* B, H, T */, TILES qkv /* B, T, 3*H*D */,
             const float* __restrict__ rotary /* T, D/2, 2 */,
             const int* __restrict__ jobs /* count, 4 */, int count, int B, int T, int H, int tiles,
             float scale, float alpha) {
    auto fetch = [&](Stage& stage, const Job& job, int step) {
        if (step == -3)
            stage.fetch_own(out, job);
        else if (step == -2)
            stage.fetch_own(dout, job);
        else if (step == -1)
            stage.fetch_own(qkv, job);
        else
            stage.fetch(0, qkv, job, step, K, H), stage.fetch(1, qkv, job, step, V, H);
    };
    for_each_job<RELU ? 2 : 3, false>(
        jobs, count, fetch, [&](auto& stream, const Job& job, int tile) {
            const i64 head = i64(job.batch) * H + job.head;
            float note[2], expected[2] = {};  // expected: the weights' mean of dw, which is dy . y
            UNROLL for (int side = 0; side < 2; side++) {
                const int t = 64 * tile + row_of(2 * side);
                note[side] = RELU ? relu_factor(t, scale, alpha) : t < T ? lse[head * T + t] : 0;
            }
            HeadOperand y, dy, q;
            if constexpr (!RELU) stream.take_own(y);
            stream.take_own(dy);
            if constexpr (!RELU) {
                UNROLL for (int p = 0; p < 16 * PANELS; p++) {
                    const u32 a = y[p / 16][p % 16], b = dy[p / 16][p % 16];
                    expected[p % 2] += low_of(a) * low_of(b) + high_of(a) * high_of(b);
                }
                UNROLL for (int side = 0; side < 2; side++) expected[side] =
                    warp_reduce<4>(expected[side]);
            }
            stream.take_own(q);
            UNROLL for (int side = 0; side < 2; side++) {
                float* to = notes + 128 * (head * tiles + tile) + note_at(row_of(2 * side));
                if (lane() % 4 == 0) to[0] = note[side], to[64] = expected[side];
            }
            HeadBlock dq = {};
            for (int key_tile = 0; key_tile <= tile; key_tile++) {
                const u32 k = stream.take().address, v = k + HEAD_BYTES;
                Block s, dw;
                start_scores(s, q, k);
                start_scores(dw, dy, v);
                await<1>(s);
                if (key_tile > 0) stream.give_back();
                if (key_tile == tile) hide_future<false>(s);
                if constexpr (!RELU) {
                    UNROLL for (int i = 0; i < 32; i++) s[i] =
                        fast_exp2(s[i] * (scale * LOG2E) - note[side_of(i)]);
                }
                await<0>(dw);
                UNROLL for (int i = 0; i < 32; i++) {
                    s[i] = RELU ? (s[i] > 0 ? dw[i] : 0) : s[i] * (dw[i] - expected[side_of(i)]);
                }
                Operand ds;
                round_to(ds, s);
                start_sum(dq, ds, k);
                if (D > 64) await<0>(dq);  // the next scores need ds's registers
            }
            stream.keep(q), stream.keep(dy);
            const auto rotation = rotation_of(rotary, tile, T);
            await<0>(dq);
            stream.give_back();
            scale_rows(dq, RELU ? note[0] : scale, RELU ? note[1] : scale);
            if (rotary) rotation.turn(dq[0], -1);
            write_gradient(dqkv, sums, dq, job, tile, Q, T, H);
        });
}
