"""Casts to FP8, for the matmuls of `--dtype fp8`. model/fp8.py chooses their scales."""

from typing import Any

import numpy as np

from llmcupy.kernels.arrays import FP8_FORMATS, Array, Fp8
from llmcupy.kernels.formula.code import activation_defines
from llmcupy.kernels.head import CudaHead, HeadRows
from llmcupy.kernels.runtime.device import TILE, ceil_div, fp8_arguments
from llmcupy.kernels.sums import sum_columns

LARGEST = {"e4m3": 448, "e5m2": 57344}
WARPS_DOWN = 2  # a block's warps, each of which takes one tile
WARPS_ACROSS = 2


def encode(out: Fp8, values: Array) -> None:
    """To the nearest code. Too large a value gets the largest, and a NaN stays one."""
    largest = LARGEST[out.format]
    out.codes[...] = values.clip(-largest, largest).astype(FP8_FORMATS[out.format]).view(np.uint8)
    out.transposed[...] = out.codes.T


def dithered(values: Array, keys: Array) -> Array:
    """Each row up or down to e5m2's three digits, by its key, as `dithered` in fp8.cuh."""
    noise = keys.astype(np.uint32) * np.uint32(0x9E3779B9) >> 11
    bits = values.astype(np.float32).view(np.uint32) + noise[:, None]
    return np.asarray(bits & np.uint32(0xFFE00000)).view(np.float32)


class Fp8Casts:
    def cast(self, out: Fp8, x: Array, centre: Array | None = None) -> None:
        """out = x, or x less centre's mean row. Its amax may grow."""
        if centre is not None:
            x = x - centre.mean(0)
        out.amax[0] = np.fmax.reduce(abs(x), axis=None, initial=out.amax[0])
        encode(out, x / out.scale[0])

    def cast_logits_gradient(self, out: Fp8, head: HeadRows) -> None:
        """After head_forward, whose `scale` stands for out's. It rounds up or down, so as to be
        right on average. Rounded to the nearest, a row would sum to less than 0 as a rule, and push
        all steps the same wrong way."""
        keys = np.where(np.isfinite(head.losses), np.arange(len(head.targets)) + head.targets, 0)
        encode(out, dithered(head.logits, keys))


class CudaFp8Casts(CudaHead, Fp8Casts):
    def launch_fp8(
        self, kernel: str, out: Fp8, *arguments: Any, mode: str = "CAST", mlp: str = "gelu"
    ) -> None:
        """A kernel of fp8.cu, with a warp for each of out's tiles."""
        rows, columns = out.shape
        shape = {"WARPS_DOWN": WARPS_DOWN, "WARPS_ACROSS": WARPS_ACROSS} | activation_defines(mlp)
        module = self.device.module("fp8", MODE=mode, IS_E5M2=out.format == "e5m2", **shape)
        grid = ceil_div(columns, TILE * WARPS_ACROSS), ceil_div(rows, TILE * WARPS_DOWN)
        module.launch(kernel, grid, 32 * WARPS_DOWN * WARPS_ACROSS, *arguments, rows, columns)

    def cast(self, out: Fp8, x: Array, centre: Array | None = None) -> None:
        if centre is None:
            return self.launch_fp8("to_fp8", out, *fp8_arguments(out), None, x, None, 0)
        sums = self.device.scratch("partial sums", x.shape[1:], np.float32)
        sum_columns(self.device, [sums], centre, add=False)
        self.launch_fp8(
            "to_fp8", out, *fp8_arguments(out), sums, x, None, len(centre), mode="CENTRE"
        )

    def cast_logits_gradient(self, out: Fp8, head: HeadRows) -> None:
        arguments = *fp8_arguments(out), head.logits, self.head_factors(head), head.targets
        self.launch_fp8("head_to_fp8", out, *arguments)
