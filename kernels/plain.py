"""The library's operations in plain NumPy, with the arguments of their launchers. They compute in fp64."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .reference import Array
from .residual import shares


def wide(array: Array) -> Array:
    return array.astype(np.float64)


def relu_forward(weights: Array, scores: Array, scale: float, alpha: float) -> None:
    relu_backward(weights, scores, scores, scale, alpha)  # the same gate, on the scores themselves


def relu_backward(
    dscores: Array, dweights: Array, scores: Array, scale: float, alpha: float
) -> None:
    s, factor = (
        np.tril(wide(scores)),
        scale * np.arange(1.0, scores.shape[-1] + 1)[:, None] ** -alpha,
    )
    dscores[...] = np.where(
        s > 0, wide(dweights) * factor, np.maximum(s, 0)
    )  # 0, or the score's NaN


def rotary_forward(outs: Sequence[Array], angles: Array, inputs: Sequence[Array]) -> None:
    cos, sin = np.cos(wide(angles))[:, None], np.sin(wide(angles))[:, None]
    for out, x, x_rot in zip(outs, inputs[::2], inputs[1::2], strict=True):
        out[...] = wide(x) * cos + wide(x_rot) * sin


def rotary_backward(gradients: Sequence[Array], angles: Array, douts: Sequence[Array]) -> None:
    cos, sin = np.cos(wide(angles))[:, None], np.sin(wide(angles))[:, None]
    for dx, dx_rot, dout in zip(gradients[::2], gradients[1::2], douts, strict=True):
        dx[...], dx_rot[...] = wide(dout) * cos, wide(dout) * sin


def residual_factors(**mode: Any) -> tuple[float, ...]:
    """Of hidden, residual, attention, attention's bias and the final bias."""
    share, attention_share, biased = shares(**mode)
    return 1, share, attention_share, share * biased, share


def residual_forward(*inputs: Array, **mode: Any) -> None:
    inputs[0][...] = sum(
        factor * wide(x)
        for factor, x in zip(residual_factors(**mode), inputs, strict=True)
        if factor
    )


def residual_backward(*gradients: Array, dout: Array, **mode: Any) -> None:
    total = wide(dout).sum(tuple(range(dout.ndim - 1)))
    for dx, factor, d in zip(
        gradients, residual_factors(**mode), [wide(dout)] * 3 + [total] * 2, strict=True
    ):
        dx[...] = factor * d if factor else 0


def embedding_backward(dtable: Array, dout: Array, indices: Array, axis: int) -> None:
    outer, vocab, width = (
        math.prod(dtable.shape[:axis]),
        dtable.shape[axis],
        math.prod(dtable.shape[axis + 1 :]),
    )
    table, keys = dtable.reshape(outer, vocab, width), indices.reshape(-1)
    valid = (-vocab <= keys) & (keys < vocab)
    rows, places = np.unique(keys[valid] % vocab, return_inverse=True)
    sums = wide(table[:, rows])
    np.add.at(
        sums.swapaxes(0, 1),
        places,
        wide(dout).reshape(outer, len(keys), width).swapaxes(0, 1)[valid],
    )
    table[:, rows] = sums


def pairs(x: Array, fields: int) -> list[Array]:
    """a and b, each (N, F, E)."""
    return np.split(wide(x).reshape(len(x), fields, x.shape[1] // fields), 2, axis=-1)


def cross(x: Array, summary: Array, fields: int) -> tuple[Array, Array, Array]:
    """z, and the summary's mean and scale."""
    (a, b), (n, total, squares) = pairs(x, fields), wide(summary)
    z = np.concatenate([a, b, a * b, (a * b).sum(-1, keepdims=True)], -1)
    return z.reshape(len(x), len(n)), total / n, np.sqrt(n / squares)


def hadamard_forward(out: Array, x: Array, summary: Array, fields: int) -> None:
    z, mean, scale = cross(x, summary, fields)
    out[...] = (z - mean) * scale


def hadamard_backward(dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
    (a, b), (n, _, squares) = pairs(x, fields), wide(summary)
    u = (dout * np.sqrt(n / squares)).reshape(len(x), fields, len(n) // fields)
    (ua, ub, up), udot = np.split(u[..., :-1], 3, axis=-1), u[..., -1:]
    dx[...] = np.concatenate([ua + (up + udot) * b, ub + (up + udot) * a], -1).reshape(dx.shape)


def hadamard_update(summary: Array, x: Array, fields: int, decay: float, epsilon: float) -> None:
    z, mean, _ = cross(x, summary, fields)
    summary[...] = decay * wide(summary) + [
        np.ones_like(mean),
        z.mean(0),
        ((z - mean) ** 2).mean(0) + epsilon,
    ]
