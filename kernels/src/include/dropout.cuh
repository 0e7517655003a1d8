// Dropout's masks, which are never stored: each is a function of where its value stands.
// kernels/dropout.py explains them, and makes the same bits in NumPy.
// Defines: DROPOUT, how many of 65,536 values are dropped; KEPT_SCALE, the factor for the others.
#pragma once
#include "common.cuh"

// Philox4x32-10: 128 random bits from a counter and a key.
INLINE Pack<u32, 4> philox(Pack<u32, 4> words, u32 key0, u32 key1) {
    UNROLL for (int round = 0; round < 10; round++) {
        const u64 first = u64(words[0]) * 0xD2511F53u;
        const u64 second = u64(words[2]) * 0xCD9E8D57u;
        words = {u32(second >> 32) ^ words[1] ^ key0, u32(second),
                 u32(first >> 32) ^ words[3] ^ key1, u32(first)};
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
    return words;
}

// The factors for columns 8 * group to 8 * group + 7 of a row. `counters` has the seed, the step
// and the number of the batch's first sequence; a sequence has `seq` rows.
INLINE Pack<float, 8> dropout_factors(const u32* counters, u32 place, u32 seq, u32 row, u32 group) {
    const Pack<u32, 4> counter = {group, row % seq, counters[2] + row / seq, counters[1]};
    const Pack<u32, 4> words = philox(counter, counters[0], place);
    Pack<float, 8> factors;
    UNROLL for (int i = 0; i < 8; i++) {
        const int draw = i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffff;
        factors[i] = draw < DROPOUT ? 0 : KEPT_SCALE;
    }
    return factors;
}
