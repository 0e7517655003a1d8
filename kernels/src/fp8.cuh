// Rounding to FP8, for the kernels that write it.
#pragma once
#include "common.cuh"

// Rounds eight values to the nearest codes, and writes them to global memory.
template <bool E5M2, class Eight>
INLINE void store_fp8(u8* to, const Eight& x) {
    const u32 first = pack_fp8<E5M2>(x[0], x[1], x[2], x[3]);
    const u32 second = pack_fp8<E5M2>(x[4], x[5], x[6], x[7]);
    *reinterpret_cast<Pack<u32, 2>*>(to) = {first, second};
}

// The same for e5m2, but right on average over the values of `key`. Noise is added to the 21 bits
// that e5m2 lacks, which are then cut off. Key 0 adds none, and so is safe for a NaN.
template <class Eight>
INLINE void store_dithered(u8* to, Eight x, u32 key) {
    const u32 noise = key * 0x9e3779b9 >> 11;  // 2^32 over the golden ratio spreads keys evenly
    UNROLL for (int i = 0; i < 8; i++) {
        x[i] = __uint_as_float((__float_as_uint(x[i]) + noise) & 0xffe00000);
    }
    store_fp8<true>(to, x);
}
