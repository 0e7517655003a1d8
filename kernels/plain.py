"""The NumPy form of library.py's operations, with the arguments of their launchers.

They compute in fp64, and round once, when they write the result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .interface import ALONE, Array, Attention, Site
from .reference import NumpyBackend, by_head
from .residual import shares
from .weights import AttentionWeights


def wide(array: Array) -> Array:
    """A copy in fp64."""
    return array.astype(np.float64)


def attention_forward(
    out: Array, qkv: Array, kind: Attention, learned: Array | None, site: Site = ALONE
) -> None:
    q, k, v = by_head(wide(qkv))
    out[...] = (AttentionWeights(q, k, kind, learned, site).w @ v).swapaxes(1, 2)


def attention_backward(
    dqkv: Array,
    dlearned: Array,
    dout: Array,
    qkv: Array,
    kind: Attention,
    learned: Array | None,
    site: Site = ALONE,
) -> None:
    exact = np.empty(qkv.shape)
    unused = np.empty(qkv[0, 0].size)  # for the bias's gradient, and what only a GPU reads
    given = (wide(dout), unused, unused, wide(qkv), None, kind, False, learned, dlearned, site)
    NumpyBackend(np.float64).attention_backward(exact, unused, *given)
    dqkv[...] = exact


def relu_forward(weights: Array, scores: Array, scale: float, alpha: float) -> None:
    relu_backward(weights, scores, scores, scale, alpha)  # the same gate, on the scores themselves


def relu_backward(
    dscores: Array, dweights: Array, scores: Array, scale: float, alpha: float
) -> None:
    past = np.tril(wide(scores))
    seen = np.arange(1.0, scores.shape[-1] + 1)[:, None]  # row i sees i + 1 positions
    factor = scale * seen**-alpha
    closed = np.maximum(past, 0)  # where the gate is shut: 0, or the score's NaN
    dscores[...] = np.where(past > 0, wide(dweights) * factor, closed)


def rotary_forward(outs: Sequence[Array], angles: Array, inputs: Sequence[Array]) -> None:
    cos = np.cos(wide(angles))[:, None]  # the same for every head
    sin = np.sin(wide(angles))[:, None]
    for out, x, x_rot in zip(outs, inputs[::2], inputs[1::2], strict=True):
        out[...] = wide(x) * cos + wide(x_rot) * sin


def rotary_backward(gradients: Sequence[Array], angles: Array, douts: Sequence[Array]) -> None:
    cos = np.cos(wide(angles))[:, None]
    sin = np.sin(wide(angles))[:, None]
    for dx, dx_rot, dout in zip(gradients[::2], gradients[1::2], douts, strict=True):
        dx[...] = wide(dout) * cos
        dx_rot[...] = wide(dout) * sin


def residual_factors(**mode: Any) -> tuple[float, ...]:
    """Of hidden, residual, attention, attention's bias and the final bias."""
    share, attention_share, biased = shares(**mode)
    return 1, share, attention_share, share if biased else 0, share


def residual_forward(*inputs: Array, **mode: Any) -> None:
    terms = zip(residual_factors(**mode), inputs, strict=True)
    inputs[0][...] = sum(factor * wide(x) for factor, x in terms if factor)  # 0 times NaN is NaN


def residual_backward(*gradients: Array, dout: Array, **mode: Any) -> None:
    each = wide(dout)  # for the three activations
    total = each.sum(tuple(range(dout.ndim - 1)))  # for the two biases
    sources = each, each, each, total, total
    for gradient, factor, source in zip(gradients, residual_factors(**mode), sources, strict=True):
        gradient[...] = factor * source if factor else 0


def embedding_backward(dtable: Array, dout: Array, indices: Array, axis: int) -> None:
    outer = math.prod(dtable.shape[:axis])
    vocab = dtable.shape[axis]
    width = math.prod(dtable.shape[axis + 1 :])
    # See both arrays with the gathered axis first.
    table = dtable.reshape(outer, vocab, width).swapaxes(0, 1)
    terms = wide(dout).reshape(outer, indices.size, width).swapaxes(0, 1)

    # Only the rows that some index names are copied to fp64, added to, and written back.
    keys = indices.reshape(-1)
    valid = (-vocab <= keys) & (keys < vocab)
    rows, places = np.unique(keys[valid] % vocab, return_inverse=True)
    sums = wide(table[rows])
    np.add.at(sums, places, terms[valid])
    table[rows] = sums


def pairs(x: Array, fields: int) -> list[Array]:
    """a and b, each (N, F, E)."""
    return np.split(wide(x).reshape(len(x), fields, x.shape[1] // fields), 2, axis=-1)


def cross(x: Array, summary: Array, fields: int) -> tuple[Array, Array, Array]:
    """z, and the summary's mean and scale."""
    a, b = pairs(x, fields)
    count, total, squares = wide(summary)
    z = np.concatenate([a, b, a * b, (a * b).sum(-1, keepdims=True)], -1)
    return z.reshape(len(x), len(count)), total / count, np.sqrt(count / squares)


def hadamard_forward(out: Array, x: Array, summary: Array, fields: int) -> None:
    z, mean, scale = cross(x, summary, fields)
    out[...] = (z - mean) * scale


def hadamard_backward(dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
    a, b = pairs(x, fields)
    count, _, squares = wide(summary)
    dz = (dout * np.sqrt(count / squares)).reshape(len(x), fields, len(count) // fields)
    da, db, dproduct = np.split(dz[..., :-1], 3, axis=-1)
    dproduct = dproduct + dz[..., -1:]  # each product is also a term of the last column
    dx[...] = np.concatenate([da + dproduct * b, db + dproduct * a], -1).reshape(dx.shape)


def hadamard_update(summary: Array, x: Array, fields: int, decay: float, epsilon: float) -> None:
    z, mean, _ = cross(x, summary, fields)
    steps = [np.ones_like(mean), z.mean(0), ((z - mean) ** 2).mean(0) + epsilon]
    summary[...] = decay * wide(summary) + steps
