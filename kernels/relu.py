"""The launchers of relu.cu. Arrays are (..., T, T), an output may be an input, and `scale` is positive."""

import math

from .device import Device, ceil_div, pack_size
from .reference import Array

WARPS = 4  # as in relu.cu


def forward(device: Device, weights: Array, scores: Array, scale: float, alpha: float) -> None:
    launch(device, "relu_forward", [weights, scores], scale, alpha)


def backward(
    device: Device, dscores: Array, dweights: Array, scores: Array, scale: float, alpha: float
) -> None:
    """Only the signs of `scores` count, so the forward's weights serve as well."""
    launch(device, "relu_backward", [dscores, dweights, scores], scale, alpha)


def launch(device: Device, kernel: str, arrays: list[Array], scale: float, alpha: float) -> None:
    out = arrays[0]
    rows, seq = math.prod(out.shape[:-1]), out.shape[-1]
    triangles = (len(arrays) - 1) * rows * (seq + 1) // 2 * out.itemsize
    module = device.module("relu", floatX=out.dtype, VEC=pack_size(device, seq, *arrays))
    module.launch(
        kernel,
        ceil_div(rows, WARPS),
        32 * WARPS,
        *arrays,
        rows,
        seq,
        scale,
        alpha,
        traffic=out.nbytes + triangles,
    )
