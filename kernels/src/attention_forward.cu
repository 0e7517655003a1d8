// y = weights(q k') v for 64 queries at a time. Softmax keeps a running maximum and total for each
// query, and rescales what it has summed when the maximum grows. ReLU needs none of that: its scale
// is one factor on the finished row.
#include "attention.cuh"

KERNEL(THREADS, 1)
attention_forward(bf16* out /* B, T, H, D */, float* lse /* B, H, T */, TILES qkv /* B, T, 3*H*D */,
                  const int* __restrict__ jobs /* count, 4 */, int count, int B, int T, int H,
                  float scale, float alpha) {
    auto fetch = [&](Stage& stage, const Job& job, int step) {
        if (step < 0)
            stage.fetch_own(qkv, job);
        else
            stage.fetch(0, qkv, job, step, K, H), stage.fetch(1, qkv, job, step, V, H);
    };
    for_each_job<1, false>(jobs, count, fetch, [&](auto& stream, const Job& job, int tile) {
        HeadOperand q;
        stream.take_own(q);
        HeadBlock y = {};
        float peak[2] = {-INF, -INF}, total[2] = {};  // peak and lse are in units of log 2
        for (int key_tile = 0; key_tile <= tile; key_tile++) {
            const u32 k = stream.take().address, v = k + HEAD_BYTES;
            Block s;
            start_scores(s, q, k);
            await<0>(s, y);
            if (key_tile > 0) stream.give_back();
            if (key_tile == tile) hide_future<false>(s);
            Operand weights;
            if constexpr (RELU) {
                UNROLL for (int p = 0; p < 16; p++) weights[p] =
                    pack_bf16_relu(s[2 * p], s[2 * p + 1]);
            } else {
                float highest[2] = {s[0], s[2]}, shrink[2];
                UNROLL for (int i = 1; i < 32; i++) highest[side_of(i)] =
                    fmaxf(highest[side_of(i)], s[i]);
                UNROLL for (int side = 0; side < 2; side++) {
                    const float new_peak =
                        fmaxf(peak[side], warp_reduce<4>(highest[side], Max()) * (scale * LOG2E));
                    shrink[side] = fast_exp2(peak[side] - new_peak);
                    peak[side] = new_peak, total[side] *= shrink[side];
                }
                UNROLL for (int i = 0; i < 32; i++) {
                    s[i] = fast_exp2(s[i] * (scale * LOG2E) - peak[side_of(i)]);
                    total[side_of(i)] += s[i];
                }
                scale_rows(y, shrink[0], shrink[1]);
                round_to(weights, s);
            }
            start_sum(y, weights, v);
        }
        float factor[2];
        UNROLL for (int side = 0; side < 2; side++) {
            const int t = 64 * tile + row_of(2 * side);
            if constexpr (RELU) {
                factor[side] = relu_factor(t, scale, alpha);
            } else {
                const float sum = warp_reduce<4>(total[side]);
                factor[side] = __fdividef(1, sum);
                const i64 head = i64(job.batch) * H + job.head;
                if (t < T && lane() % 4 == 0) lse[head * T + t] = peak[side] + fast_log2(sum);
            }
        }
        await<0>(y);
        stream.give_back(), stream.keep(q);
        scale_rows(y, factor[0], factor[1]);
        write_rows<false>(out, nullptr, y, job.batch, tile, job.head * D, T, H * D);
    });
}
