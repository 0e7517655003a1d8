"""The launchers of relu.cu.

Arrays are (..., T, T), an output may be an input, and `scale` is positive.
"""

import math

from .interface import Array
from .runtime.device import Device, ceil_div, pack_size

WARPS = 4  # in a block; each takes a row


def forward(device: Device, weights: Array, scores: Array, scale: float, alpha: float) -> None:
    launch(device, "relu_forward", [weights, scores], scale, alpha)


def backward(
    device: Device, dscores: Array, dweights: Array, scores: Array, scale: float, alpha: float
) -> None:
    """Only the signs of `scores` count, so the forward's weights serve as well."""
    launch(device, "relu_backward", [dscores, dweights, scores], scale, alpha)


def launch(device: Device, kernel: str, arrays: list[Array], scale: float, alpha: float) -> None:
    out = arrays[0]
    rows = math.prod(out.shape[:-1])
    seq = out.shape[-1]
    vec = pack_size(device, seq, *arrays)
    module = device.module("relu", floatX=out.dtype, VEC=vec, WARPS=WARPS)
    # The whole output is written, but only the lower triangle of each input is read.
    traffic = out.nbytes + (len(arrays) - 1) * rows * (seq + 1) // 2 * out.itemsize
    arguments = *arrays, rows, seq, scale, alpha
    module.launch(kernel, ceil_div(rows, WARPS), 32 * WARPS, *arguments, traffic=traffic)
