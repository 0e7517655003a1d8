// CUDA's votes, bit counts and integer atomics, for the host. Only one thread runs at a time.
#pragma once

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __ballot_sync(unsigned, bool vote) {
    const sim::Offers<bool> votes(vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++) lanes |= unsigned(votes[lane]) << lane;
    return lanes;
}
