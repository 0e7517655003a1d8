// CUDA's bit counts, integer atomics and own maths, for the host. Only one thread runs at a time.
#pragma once

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __ballot_sync(unsigned, bool vote) {
    const sim::Offers<bool> votes(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

template <class T>
T atomicAdd(T* to, T value) {
    return (*to += value) - value;
}
inline void atomicMax(unsigned* to, unsigned value) { *to = *to > value ? *to : value; }

#define sincospif(x, sine, cosine) \
    (*(sine) = ::sin(M_PI * (x)), *(cosine) = ::cos(M_PI * (x)))  // not in every libm

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
inline void __stwb(uint4* to, uint4 words) { *to = words; }
