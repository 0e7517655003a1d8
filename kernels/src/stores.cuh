// In some loops NVRTC splits the 16 bytes of a `store` among four instructions. It cannot split these.
#pragma once
#include "common.cuh"

template <class T, class Wide, int N>
INLINE void store_global(T* to, const Pack<Wide, N>& values) {
    if constexpr (sizeof(T) * N % 16) {
        store(to, values);
    } else {
        uint4 words[sizeof(T) * N / 16];
        store(reinterpret_cast<T*>(words), values);
        UNROLL for (int i = 0; i < sizeof(words) / 16; i++) __stwb(reinterpret_cast<uint4*>(to) + i, words[i]);
    }
}
