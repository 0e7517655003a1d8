"""interface.py's FP8 operations: in NumPy, and as launches of fp8.cu and cuBLASLt."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from . import reference, rotary
from .device import TILE, ceil_div
from .interface import Array, Fp8
from .sums import column_sums

if TYPE_CHECKING:
    from .cuda import CudaBackend

FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344}
WARPS_DOWN = 2  # a block's warps, each of which takes one tile
WARPS_ACROSS = 2


def encode(out: Fp8, values: Array) -> None:
    """To the nearest code. Too large a value gets the largest, and a NaN stays one."""
    largest = LARGEST[out.format]
    out.codes[...] = values.clip(-largest, largest).astype(FORMATS[out.format]).view(np.uint8)
    out.transposed[...] = out.codes.T


def dithered(values: Array, keys: Array) -> Array:
    """Each row up or down to e5m2's three digits, by its key, as `store_dithered` in fp8.cuh."""
    noise = keys.astype(np.uint32) * np.uint32(0x9E3779B9) >> 11
    bits = values.astype(np.float32).view(np.uint32) + noise[:, None]
    return np.asarray(bits & np.uint32(0xFFE00000)).view(np.float32)


def decode(x: Fp8) -> Array:
    return np.asarray(x.codes.view(FORMATS[x.format]).astype(x.unit.dtype) * x.unit[0])


class NumpyFp8:
    def __init__(self, ops: reference.NumpyBackend) -> None:
        self.ops = ops

    def cast(self, out: Fp8, x: Array, gelu: bool = False, centre: Array | None = None) -> None:
        if gelu:
            x, _ = reference.gelu_and_slope(x)
        if centre is not None:
            x = x - centre.mean(0)
        out.peak[0] = np.fmax.reduce(abs(x), axis=None, initial=out.peak[0])
        encode(out, x / out.unit[0])

    def gelu_backward(self, out: Fp8, dbias: Array, dgelu: Array, x: Array, add: bool) -> None:
        dx = dgelu * reference.gelu_and_slope(x)[1]
        dbias[...] = dx.sum(0) + (dbias if add else 0)
        self.cast(out, dx)

    def cross_entropy(
        self, losses: Array, out: Fp8, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        self.ops.cross_entropy(losses, logits, targets, vocab, scale)
        keys = np.where(np.isfinite(losses), np.arange(len(targets)) + targets, 0)
        encode(out, dithered(logits, keys))

    def matmul(
        self, out: Array, a: Fp8, b: Fp8, bias: Array | None = None, add: bool = False
    ) -> None:
        out[...] = decode(a) @ decode(b).T + (0 if bias is None else bias) + (out if add else 0)

    def rotate(self, qkv: Array, table: Array) -> None:
        reference.rotate(qkv, table, 1)


class CudaFp8:
    def __init__(self, ops: CudaBackend) -> None:
        self.ops = ops
        self.device = ops.device

    def launch(
        self,
        mode: str,
        out: Fp8,
        x: Array,
        dgelu: Array | None = None,
        sums: Array | None = None,
        summed: int = 0,
    ) -> None:
        rows, columns = x.shape
        shape = {"WARPS_DOWN": WARPS_DOWN, "WARPS_ACROSS": WARPS_ACROSS}
        kind = {"MODE": mode, "Input": x.dtype, "IS_E5M2": out.format == "e5m2"}
        module = self.device.module("fp8", **kind, **shape)
        grid = ceil_div(columns, TILE * WARPS_ACROSS), ceil_div(rows, TILE * WARPS_DOWN)
        codes = None if mode == "TRANSPOSE" else out.codes
        arguments = codes, out.transposed, out.peak, sums, x, dgelu, out.unit, rows, columns, summed
        threads = 32 * WARPS_DOWN * WARPS_ACROSS
        module.launch("to_fp8", grid, threads, *arguments, label=f"to_fp8 {mode.lower()}")

    def cast(self, out: Fp8, x: Array, gelu: bool = False, centre: Array | None = None) -> None:
        if centre is not None:
            sums = self.device.scratch("bias sums", x.shape[1:], np.float32)
            column_sums(self.device, [sums], centre, add=False)
            self.launch("CENTRE", out, x, sums=sums, summed=len(centre))
        else:
            self.launch("GELU" if gelu else "CAST", out, x)

    def gelu_backward(self, out: Fp8, dbias: Array, dgelu: Array, x: Array, add: bool) -> None:
        rows, columns = x.shape
        sums = self.device.scratch("bias sums", (ceil_div(rows, TILE), columns), np.float32)
        self.launch("GELU_BACKWARD", out, x, dgelu, sums)
        column_sums(self.device, [dbias], sums, add)

    def cross_entropy(
        self, losses: Array, out: Fp8, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        self.ops.cross_entropy(losses, logits, targets, vocab, scale, out.codes)
        self.launch("TRANSPOSE", out, out.codes)

    def matmul(
        self, out: Array, a: Fp8, b: Fp8, bias: Array | None = None, add: bool = False
    ) -> None:
        self.device.matmul(out, a.codes, b.codes.T, bias, add, fp8=(a, b))

    def rotate(self, qkv: Array, table: Array) -> None:
        rotary.rotate_qkv(self.device, qkv, table, 1)
