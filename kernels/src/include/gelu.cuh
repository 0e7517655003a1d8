// GELU in its tanh form, u (1 + tanh(sqrt(2 / pi) (u + 0.044715 u^3))) / 2, with its slope.
// The slope costs four more instructions here, and leaves the backward only a multiplication.
//
// Defines, for a model whose --mlp is not gelu: ACTIVATION, which then takes GELU's place in every
// kernel, and those of language.cuh.
#pragma once
#include "common.cuh"

struct Gelu {
    float value, slope;
};

#ifdef ACTIVATION
#include "language.cuh"

template <bool>
INLINE Gelu gelu(float x) {
    float out[2];
    ACTIVATION;
    return {out[0], out[1]};
}
#else
// FAST takes the hardware's tanh, which is exact enough for bf16.
template <bool FAST>
INLINE Gelu gelu(float u) {
    constexpr float LINEAR = 0.7978845608028654f;  // sqrt(2 / pi)
    constexpr float CUBIC = LINEAR * 0.044715f;
    const float square = u * u;
    const float inner = u * (LINEAR + CUBIC * square);
    const float gate = 0.5f + 0.5f * (FAST ? fast_tanh(inner) : tanhf(inner));
    const float value = u * gate;
    const float slope = gate + (value - value * gate) * (2 * LINEAR + 6 * CUBIC * square);
    return {value, slope};
}
#endif
