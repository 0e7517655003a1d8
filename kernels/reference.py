"""The NumPy back end: interface.py's operations done plainly. The kernels are tested on it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .base import Mistake, formula, tree
from .dropout import factors as dropout_factors
from .fp8.reference import NumpyFp8
from .interface import (
    ALONE,
    CHUNK,
    LAYERNORM_EPSILON,
    MLP_RATIO,
    NEWTON_SCHULZ,
    QK_NORM_EPSILON,
    Dropout,
    Fp8Operations,
    Head,
    Site,
)
from .interface import Array as Array
from .interface import Attention as Attention
from .runtime.host import host_memory
from .weights import AttentionWeights as AttentionWeights
from .weights import attention_weights as attention_weights

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def store(gradient: Array, value: Array, add: bool) -> None:
    gradient[...] = gradient + value if add else value


def rotate(qkv: Array, table: Array, sign: int) -> None:
    """Turn each pair (x[d], x[d + D/2]) of q and k by its position's angle; sign -1 turns back."""
    cos = table[:, None, None, :, 0]
    sin = sign * table[:, None, None, :, 1]
    x1, x2 = np.split(qkv[:, :, :2], 2, axis=-1)
    turned = x1 * cos - x2 * sin
    x2[...] = x2 * cos + x1 * sin
    x1[...] = turned


def gelu_and_slope(u: Array, mlp: str = "gelu") -> tuple[Array, Array]:
    if activation := formula.activation_of(mlp):
        slope = formula.slope(activation, tree.SCORE)
        return formula.evaluate(activation, {"s": u}), formula.evaluate(slope, {"s": u})
    gate = 0.5 + 0.5 * np.tanh(GELU_SCALE * u * (1 + GELU_CUBIC * u * u))
    value = u * gate
    # By the product rule. The gate is a sigmoid of twice tanh's argument, whose slope is:
    inner_slope = 2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * u * u
    return value, gate + value * (1 - gate) * inner_slope


def by_head(packed: Array) -> Array:
    """(B, T, n, H, D) seen as n tensors (B, H, T, D)."""
    return packed.transpose(2, 0, 3, 1, 4)


def orthogonalize(x: Array) -> Array:
    """Muon's Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x  # the same result, from the smaller Gram matrix
    x = x / (np.linalg.norm(x) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return np.asarray(x.T if tall else x)


class NumpyBackend:
    is_gpu = False

    def __init__(self, dtype: DTypeLike = np.float32, notice: str = "") -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.wide = self.dtype
        self.description = f"CPU, NumPy, fp{8 * self.dtype.itemsize}"
        self.notice = notice
        self.fp8: Fp8Operations = NumpyFp8(self, gelu_and_slope, rotate)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def write(self, out: Array, values: Array) -> None:
        out[...] = values

    cast = write

    def read(self, array: Array) -> Array:
        return np.array(array)

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        # Like a GPU, it leaves it to the loss to show an overflow.
        return np.errstate(all="ignore")(work)

    def profile(self, work: Callable[[], None]) -> str:
        raise Mistake("--profile times CUDA kernels, and this run is on the CPU")

    def memory(self) -> tuple[int, int]:
        return host_memory()

    def close(self) -> None:
        """NumPy keeps no memory of its own."""

    def working_bytes(self, batch: int, seq: int, heads: int, width: int) -> int:
        per_row = max(8 * heads * seq, 5 * MLP_RATIO * width)  # attention's, or the MLP's
        return batch * seq * per_row * self.dtype.itemsize

    def encoder_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        positions = 0 if wpe is None else wpe[start[0] : start[0] + tokens.shape[1]]
        out[...] = (wte[tokens] + positions).reshape(out.shape)

    def encoder_backward(
        self, dwte: Array, dwpe: Array | None, dout: Array, tokens: Array, add: bool
    ) -> None:
        np.add.at(dwte, tokens.reshape(-1), dout)  # unlike +=, it counts a token each time
        if dwpe is not None:
            B, T = tokens.shape
            store(dwpe[:T], dout.reshape(B, T, -1).sum(0), add)

    def residual_layernorm_forward(
        self,
        out: Array,
        stats: Array,
        x: Array,
        skip: Array | None,
        x_bias: Array | None,
        gain: Array,
        bias: Array,
        dropout: Dropout | None = None,
    ) -> None:
        if dropout:  # the bias is dropped along with x
            kept = dropout_factors(dropout)
            x *= kept
            x_bias = None if x_bias is None else x_bias * kept
        if skip is not None:
            x += skip + x_bias
        mean, scale = np.split(stats, 2, axis=1)
        mean[...] = x.mean(1, keepdims=True)
        scale[...] = 1 / np.sqrt(x.var(1, keepdims=True) + LAYERNORM_EPSILON)
        out[...] = (x - mean) * scale * gain + bias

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
        dropout: Dropout | None = None,
    ) -> None:
        mean, scale = np.split(stats, 2, axis=1)
        normed = (x - mean) * scale
        dnormed = dout * gain
        # Each x also moves its row's mean and deviation, and through them the whole row.
        by_mean = dnormed.mean(1, keepdims=True)
        by_deviation = normed * (dnormed * normed).mean(1, keepdims=True)
        dx[...] = (dnormed - by_mean - by_deviation) * scale + (0 if dskip is None else dskip)
        store(dgain, (dout * normed).sum(0), add)
        store(dbias, dout.sum(0), add)
        if dropout:
            dx = np.multiply(dx, dropout_factors(dropout), out=dropout.dx)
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
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array, mlp: str = "gelu"
    ) -> None:
        out[...], slope[...] = gelu_and_slope(x @ weight.T + bias, mlp)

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
        slope *= dout @ weight
        store(dbias, slope.sum(0), add)
        store(dweight, dout.T @ gelu, add)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        qkv[...] = (x @ weight.T + bias).reshape(qkv.shape)
        if table is not None:
            rotate(qkv, table, 1)

    def qk_norm_forward(self, qkv: Array, norms: Array) -> None:
        qk = qkv[:, :, :2]
        norms[...] = 1 / np.sqrt((qk * qk).mean(-1) + QK_NORM_EPSILON)
        qk *= norms[..., None]

    def attention_forward(
        self,
        out: Array,
        lse: Array,
        qkv: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        q, k, v = by_head(qkv)
        y = AttentionWeights(q, k, kind, learned, site).w @ v
        out[...] = y.swapaxes(1, 2).reshape(out.shape)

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
        learned: Array | None = None,
        dlearned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        q, k, v = by_head(qkv)
        dq, dk, dv = by_head(dqkv)
        dy = dout.reshape(qkv[:, :, 0].shape).swapaxes(1, 2)
        weights = AttentionWeights(q, k, kind, learned, site)  # again, rather than keep them
        dscores, dscalars = weights.backward(dy @ v.mT)
        dq[...] = dscores @ k * kind.score_scale
        dk[...] = dscores.mT @ q * kind.score_scale
        dv[...] = weights.w.mT @ dy
        if dlearned is not None:
            store(dlearned, dscalars, add)
        if site.norms is not None:  # what lies along a head itself changes only its length
            qk, dqk = qkv[:, :, :2], dqkv[:, :, :2]
            dqk -= qk * (dqk * qk).mean(-1, keepdims=True)
            dqk *= site.norms[..., None]
        if table is not None:
            rotate(dqkv, table, -1)
        store(dbias, dqkv.sum((0, 1)).reshape(-1), add)

    def attention_cached(
        self,
        out: Array,
        cache: Array,
        qkv: Array,
        start: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        end = start[0] + qkv.shape[1]
        cache[start[0] : end] = qkv[0, :, 1:]
        q = by_head(qkv)[0]
        k, v = by_head(cache[None, :end])
        y = AttentionWeights(q, k, kind, learned, site).w @ v
        out[...] = y.swapaxes(1, 2).reshape(out.shape)

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        rows = np.arange(len(targets))
        scored = targets >= 0
        real = logits[:, :vocab]  # all that follows is in place, as this is the largest tensor
        real -= real.max(1, keepdims=True)  # so that exp cannot overflow
        target_logits = real[rows, targets]
        totals = np.exp(real, out=real).sum(1)
        losses[...] = np.where(scored, np.log(totals) - target_logits, 0)
        # The gradient is the probabilities, less 1 at the target.
        real *= (scale / totals * scored)[:, None]
        real[rows, targets] -= scale * scored
        logits[:, vocab:] = 0

    def head_backward(self, head: Head, dx: Array, dweight: Array, add: bool) -> None:
        head.score(self)
        self.matmul_backward(dx, dweight, head.logits, head.x, head.weight, add)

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
        chunks: Array | None = None,
    ) -> None:
        lr, decay, beta1, beta2, correction1, correction2, epsilon, max_norm, scale = settings
        params, master, m, v, grads = (x.reshape(-1, CHUNK) for x in (params, master, m, v, grads))
        norm[0] = scale * np.sqrt(np.vecdot(grads, grads).sum(dtype=np.float64))
        if not np.isfinite(norm[0]):
            return
        scale *= max_norm / max(norm[0], max_norm)  # clipping
        for first in range(0, len(m), 512):  # pieces that stay in the CPU's cache
            piece = slice(first, first + 512)
            at = piece if chunks is None else chunks[piece]
            g = grads[at] * scale
            m[piece] += (1 - beta1) * (g - m[piece])
            v[piece] += (1 - beta2) * (g * g - v[piece])
            step = m[piece] / correction1 / (np.sqrt(v[piece] / correction2) + epsilon)
            master[at] -= lr * (step + decay * decayed[piece, None] * master[at])
            params[at] = master[at]

    def muon(
        self,
        params: Array,
        master: Array,
        momentum: Array,
        work: Array,
        starts: Array,
        grads: Array,
        norm: Array,
        settings: Array,
    ) -> None:
        lr, decay, beta, max_norm, scale = settings
        if not np.isfinite(norm[0]):
            return
        scale *= max_norm / max(norm[0], max_norm)  # clipping
        rows, columns = work.shape[2:]
        for start, momentum_start in starts:
            at = slice(start, start + rows * columns)
            g = grads[at] * scale
            mean = momentum[momentum_start : momentum_start + rows * columns]
            mean += (1 - beta) * (g - mean)
            x = orthogonalize((g + beta * (mean - g)).reshape(rows, columns)).reshape(-1)
            master[at] -= lr * (math.sqrt(max(1, rows / columns)) * x + decay * master[at])
            params[at] = master[at]
