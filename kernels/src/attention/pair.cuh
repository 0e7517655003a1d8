// A Pair is two neighbouring elements of a Block, for the last steps before they join an Operand.
//
// As a rule it is two floats. If PACKED it is already rounded, to two bf16 in one word, so that one
// instruction works on both. That pays where the formula and its derivative end in a ReLU, which
// the rounding then applies at no cost.
#pragma once
#include "tiles.cuh"

#if PACKED
typedef bf16 Single;
struct Pair {
    u32 word;
    INLINE float operator[](int i) const { return i ? high_of(word) : low_of(word); }
};
INLINE Pair pair_of(float low, float high) { return {pack_bf16(low, high)}; }
INLINE Pair operator*(Pair a, Pair b) { return {multiply_pairs(a.word, b.word)}; }
INLINE Pair operator-(Pair a, Pair b) { return {subtract_pairs(a.word, b.word)}; }
INLINE u32 rounded(Pair x) { return x.word; }
INLINE u32 bits_of(Pair x) { return x.word; }
// Pair p of a Block of the formula's values or derivatives.
INLINE Pair formula_pair(const Block& x, int p) { return {pack_relu(x[2 * p], x[2 * p + 1])}; }
#else
typedef float Single;
typedef Pack<float, 2> Pair;
INLINE Pair pair_of(float low, float high) { return {low, high}; }
INLINE Pair operator*(Pair a, Pair b) { return {a[0] * b[0], a[1] * b[1]}; }
INLINE Pair operator-(Pair a, Pair b) { return {a[0] - b[0], a[1] - b[1]}; }
INLINE u32 rounded(Pair x) { return pack_bf16(x[0], x[1]); }
INLINE u32 bits_of(Pair x) { return __float_as_uint(x[0]) | __float_as_uint(x[1]); }
INLINE Pair formula_pair(const Block& x, int p) { return {x[2 * p], x[2 * p + 1]}; }
#endif

// Pair p of any other Block.
INLINE Pair pair_at(const Block& x, int p) { return pair_of(x[2 * p], x[2 * p + 1]); }
