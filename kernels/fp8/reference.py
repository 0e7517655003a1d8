"""The FP8 operations in NumPy."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..interface import Array, Fp8, Head, Matmuls

FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344}


def encode(out: Fp8, values: Array) -> None:
    """To the nearest code. Too large a value gets the largest, and a NaN stays one."""
    largest = LARGEST[out.format]
    out.codes[...] = values.clip(-largest, largest).astype(FORMATS[out.format]).view(np.uint8)
    out.transposed[...] = out.codes.T


def dithered(values: Array, keys: Array) -> Array:
    """Each row up or down to e5m2's three digits, by its key, as `dithered` in fp8.cuh."""
    noise = keys.astype(np.uint32) * np.uint32(0x9E3779B9) >> 11
    bits = values.astype(np.float32).view(np.uint32) + noise[:, None]
    return np.asarray(bits & np.uint32(0xFFE00000)).view(np.float32)


def decode(x: Fp8) -> Array:
    return np.asarray(x.codes.view(FORMATS[x.format]).astype(x.scale.dtype) * x.scale[0])


class NumpyFp8:
    """Made of the NumPy back end's own operations, its GELU with the slope, and its rotation."""

    def __init__(self, ops: Matmuls, gelu: Callable[..., Any], turn: Callable[..., None]) -> None:
        self.ops = ops
        self.gelu = gelu
        self.turn = turn

    def cast(self, out: Fp8, x: Array, centre: Array | None = None) -> None:
        if centre is not None:
            x = x - centre.mean(0)
        out.amax[0] = np.fmax.reduce(abs(x), axis=None, initial=out.amax[0])
        encode(out, x / out.scale[0])

    def layernorm_forward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        self.ops.residual_layernorm_forward(spare, *args, **keywords)
        self.cast(out, spare)

    def attention_backward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        self.ops.attention_backward(spare, *args, **keywords)
        self.cast(out, spare.reshape(out.codes.shape))

    def matmul_gelu_forward(
        self, out: Fp8, hidden: Array, x: Fp8, weight: Fp8, bias: Array, mlp: str = "gelu"
    ) -> None:
        self.matmul(hidden, x, weight, bias)
        self.cast(out, self.gelu(hidden, mlp)[0])

    def matmul_gelu_backward(
        self,
        out: Fp8,
        spare: Array,
        dbias: Array,
        hidden: Array,
        dout: Fp8,
        weight: Fp8,
        add: bool,
        mlp: str = "gelu",
    ) -> None:
        self.matmul(spare, dout, weight)
        dhidden = spare * self.gelu(hidden, mlp)[1]
        dbias[...] = dhidden.sum(0) + (dbias if add else 0)
        self.cast(out, dhidden)

    def cross_entropy(
        self, losses: Array, out: Fp8, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        self.ops.cross_entropy(losses, logits, targets, vocab, scale)
        keys = np.where(np.isfinite(losses), np.arange(len(targets)) + targets, 0)
        encode(out, dithered(logits, keys))

    def head(self, head: Head, out: Fp8, x: Fp8, weight: Fp8) -> None:
        self.matmul(head.logits, x, weight)
        self.cross_entropy(head.losses, out, head.logits, head.targets, head.vocab, head.scale)

    def matmul(
        self, out: Array, a: Fp8, b: Fp8, bias: Array | None = None, add: bool = False
    ) -> None:
        out[...] = decode(a) @ decode(b).T + (0 if bias is None else bias) + (out if add else 0)

    def qkv_forward(
        self, qkv: Array, x: Fp8, weight: Fp8, bias: Array, table: Array | None
    ) -> None:
        self.matmul(qkv.reshape(len(x.codes), -1), x, weight, bias)
        if table is not None:
            self.turn(qkv, table, 1)
