// GELU in its tanh form, with its derivative, which costs four more instructions here and saves the
// backward all work.
#pragma once
#include "common.cuh"

struct Gelu {
    float value, slope;
};

template <bool FAST>
INLINE Gelu gelu(float u) {
    constexpr float LINEAR = 0.7978845608028654f, CUBIC = LINEAR * 0.044715f;  // sqrt(2 / pi)
    const float square = u * u, inner = u * (LINEAR + CUBIC * square);
    float gate;
    if constexpr (FAST)
        gate = 0.5f + 0.5f * fast_tanh(inner);
    else
        gate = 0.5f + 0.5f * tanhf(inner);
    const float value = u * gate;
    return {value, gate + (value - value * gate) * (2 * LINEAR + 6 * CUBIC * square)};
}
