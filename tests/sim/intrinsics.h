// CUDA's matches, bit counts, integer atomics and own maths, for the host. Only one thread runs at
// a time.
#pragma once

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __match_any_sync(unsigned, int value) {
    const sim::Offers<int> values(value);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++) lanes |= unsigned(values[lane] == value) << lane;
    return lanes;
}

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

#define sincospif(x, sine, cosine) \
    (*(sine) = ::sin(M_PI * (x)), *(cosine) = ::cos(M_PI * (x)))  // not in every libm

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
inline void __stwb(uint4* to, uint4 words) { *to = words; }
