"""The NumPy back end: what each operation means. The CUDA back end has the same methods, and is tested against these.

Outputs come first and are the caller's. A weight's gradient is overwritten, or added to where `add` is true.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .host import host_memory

Array = Any  # of NumPy or CuPy
GELU_SCALE, GELU_CUBIC, LAYERNORM_EPSILON = math.sqrt(2 / math.pi), 0.044715, 1e-5


class Attention(Protocol):
    """The part of a model's config that the attention operations read."""

    @property
    def attention(self) -> str: ...
    @property
    def score_scale(self) -> float: ...
    @property
    def alpha(self) -> float: ...


def store(gradient: Array, value: Array, add: bool) -> None:
    gradient[...] = gradient + value if add else value


def rotate(qkv: Array, table: Array, sign: int) -> None:
    """Turn each pair (x[d], x[d + D/2]) of q and k by its position's angle; sign -1 turns back."""
    cos, sin = table[:, None, None, :, 0], sign * table[:, None, None, :, 1]
    x1, x2 = np.split(qkv[:, :, :2], 2, axis=-1)
    x1[...], x2[...] = x1 * cos - x2 * sin, x2 * cos + x1 * sin


def by_head(packed: Array) -> Array:
    """(B, T, n, H, D) seen as n tensors (B, H, T, D)."""
    return packed.transpose(2, 0, 3, 1, 4)


def attention_weights(q: Array, k: Array, kind: Attention) -> tuple[Array, Array]:
    """The weights of the last queries over all keys, and softmax's log denominator or ReLU's factor, per query."""
    keys = np.arange(k.shape[-2])
    positions = keys[-q.shape[-2] :, None]
    scores = np.where(keys <= positions, q @ k.mT * kind.score_scale, -np.inf)
    if kind.attention == "relu":
        factor = ((positions + 1.0) ** -kind.alpha).astype(q.dtype)
        return np.maximum(scores, 0) * factor, factor
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights / total, peak + np.log(total)


class NumpyBackend:
    is_gpu = False

    def __init__(self, dtype: Any = np.float32, notice: str = "") -> None:
        self.dtype = self.wide = np.dtype(
            dtype
        )  # of activations; of sums, statistics and the optimizer
        self.description, self.notice = f"CPU, NumPy, fp{8 * self.dtype.itemsize}", notice

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def write(self, out: Array, values: Array) -> None:
        out[...] = values

    cast = write

    def read(self, array: Array) -> np.ndarray[Any, Any]:
        return np.array(array)

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        return np.errstate(all="ignore")(
            work
        )  # like a GPU, leave it to the loss to show an overflow

    def profile(self, work: Callable[[], None]) -> str:
        raise ValueError("--profile times CUDA kernels, and this run is on the CPU")

    def memory(self) -> tuple[int, int]:
        return host_memory()

    def working_bytes(self, batch: int, seq: int, heads: int, width: int) -> int:
        """What the operations take for themselves at their peak."""
        return int(batch * seq * max(4 * heads * seq, 20 * width) * self.dtype.itemsize)

    def encoder_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        positions = 0 if wpe is None else wpe[start[0] : start[0] + tokens.shape[1]]
        out[...] = (wte[tokens] + positions).reshape(out.shape)

    def encoder_backward(
        self, dwte: Array, dwpe: Array | None, dout: Array, tokens: Array, add: bool
    ) -> None:
        np.add.at(
            dwte, tokens.reshape(-1), dout
        )  # always on top of the head's gradient: the two share wte
        if dwpe is not None:
            store(dwpe[: tokens.shape[1]], dout.reshape(*tokens.shape, -1).sum(0), add)

    def residual_layernorm_forward(
        self,
        out: Array,
        stats: Array,
        x: Array,
        skip: Array | None,
        x_bias: Array | None,
        gain: Array,
        bias: Array,
    ) -> None:
        """x += skip + x_bias, where given; out = LayerNorm(x)."""
        if skip is not None:
            x += skip + x_bias
        stats[:, 0], stats[:, 1] = x.mean(1), 1 / np.sqrt(x.var(1) + LAYERNORM_EPSILON)
        out[...] = (x - stats[:, :1]) * stats[:, 1:] * gain + bias

    def residual_layernorm_backward(
        self,
        dx: Array,
        dx_bias: Array | None,
        dgain: Array,
        dbias: Array,
        dout: Array,
        dskip: Array | None,
        x: Array,
        stats: Array,
        gain: Array,
        add: bool,
    ) -> None:
        """dx = LayerNorm's gradient + dskip, the gradient that reached x by the next skip connection."""
        normed, dnormed = (x - stats[:, :1]) * stats[:, 1:], dout * gain
        through = (
            dnormed
            - dnormed.mean(1, keepdims=True)
            - normed * (dnormed * normed).mean(1, keepdims=True)
        )
        dx[...] = through * stats[:, 1:] + (0 if dskip is None else dskip)
        store(dgain, (dout * normed).sum(0), add)
        store(dbias, dout.sum(0), add)
        if dx_bias is not None:
            store(dx_bias, dx.sum(0), add)

    def matmul_forward(self, out: Array, x: Array, weight: Array) -> None:
        np.matmul(x, weight.T, out=out)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        np.matmul(dout, weight, out=dx)
        store(dweight, dout.T @ x, add)

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array
    ) -> None:
        """out = GELU(x weight' + bias); slope = GELU's derivative there."""
        u = x @ weight.T + bias
        gate = 0.5 + 0.5 * np.tanh(GELU_SCALE * u * (1 + GELU_CUBIC * u * u))
        out[...] = u * gate
        slope[...] = gate + out * (1 - gate) * (
            2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * u * u
        )

    def matmul_gelu_backward(
        self,
        slope: Array,
        dbias: Array,
        dweight: Array,
        dout: Array,
        gelu: Array,
        weight: Array,
        add: bool,
    ) -> None:
        """Back through the product that follows GELU, then GELU: `slope` becomes the gradient of GELU's input, and
        dbias that of the bias before it."""
        slope *= dout @ weight
        store(dbias, slope.sum(0), add)
        store(dweight, dout.T @ gelu, add)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        qkv[...] = (x @ weight.T + bias).reshape(qkv.shape)
        if table is not None:
            rotate(qkv, table, 1)

    def attention_forward(self, out: Array, lse: Array, qkv: Array, kind: Attention) -> None:
        """`lse` is the back end's own note to its backward; this one needs none."""
        q, k, v = by_head(qkv)
        out[...] = (attention_weights(q, k, kind)[0] @ v).swapaxes(1, 2).reshape(out.shape)

    def attention_backward(
        self,
        dqkv: Array,
        dbias: Array,
        dout: Array,
        out: Array,
        lse: Array,
        qkv: Array,
        table: Array | None,
        kind: Attention,
        add: bool,
    ) -> None:
        """Back through attention, the rotation and qkv's bias."""
        (q, k, v), (dq, dk, dv) = by_head(qkv), by_head(dqkv)
        dy = dout.reshape(qkv[:, :, 0].shape).swapaxes(1, 2)
        weights, factor = attention_weights(q, k, kind)
        dweights = dy @ v.mT
        if kind.attention == "relu":
            dscores = dweights * factor * (weights > 0)
        else:
            dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
        dq[...], dk[...], dv[...] = (
            dscores @ k * kind.score_scale,
            dscores.mT @ q * kind.score_scale,
            weights.mT @ dy,
        )
        if table is not None:
            rotate(dqkv, table, -1)
        store(dbias, dqkv.sum((0, 1)).reshape(-1), add)

    def attention_cached(
        self, out: Array, cache: Array, qkv: Array, start: Array, kind: Attention
    ) -> None:
        """Append one sequence's keys and values to cache (positions, 2, H, D), and attend to all of it."""
        end = start[0] + qkv.shape[1]
        cache[start[0] : end] = qkv[0, :, 1:]
        q, (k, v) = by_head(qkv)[0], by_head(cache[None, :end])
        out[...] = (attention_weights(q, k, kind)[0] @ v).swapaxes(1, 2).reshape(out.shape)

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        """The logits become the gradient of scale * sum(losses). Padding columns and targets of -1 take no part."""
        rows, scored, real = np.arange(len(targets)), targets >= 0, logits[:, :vocab]
        real -= real.max(1, keepdims=True)
        target_logits = real[rows, targets]
        totals = np.exp(real, out=real).sum(1)
        losses[...] = np.where(scored, np.log(totals) - target_logits, 0)
        real *= (scale / totals * scored)[:, None]
        real[rows, targets] -= scale * scored
        logits[:, vocab:] = 0

    def total(self, out: Array, values: Array, add: bool) -> None:
        store(out, values.sum(), add)

    def adamw(
        self,
        params: Array,
        master: Array,
        m: Array,
        v: Array,
        norm: Array,
        grads: Array,
        decayed: Array,
        settings: Array,
    ) -> None:
        """Scale and clip the gradient, and update; `decayed` has a flag for each equal chunk of the weights."""
        lr, decay, beta1, beta2, correction1, correction2, epsilon, max_norm, scale = settings
        chunks = [array.reshape(len(decayed), -1) for array in (params, master, m, v, grads)]
        norm[0] = scale * np.sqrt(np.vecdot(chunks[-1], chunks[-1]).sum(dtype=np.float64))
        if not np.isfinite(norm[0]):
            return
        scale *= max_norm / max(norm[0], max_norm)
        for first in range(0, len(decayed), 512):  # pieces that stay in the CPU's cache
            piece = slice(first, first + 512)
            rounded, weight, mean, square, g = (array[piece] for array in chunks)
            g = g * scale
            mean += (1 - beta1) * (g - mean)
            square += (1 - beta2) * (g * g - square)
            step = mean / correction1 / (np.sqrt(square / correction2) + epsilon)
            weight -= lr * (step + decay * decayed[piece, None] * weight)
            rounded[...] = weight
