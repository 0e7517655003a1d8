"""The launchers of residual.cu. Activations are (..., C) and biases (C); the keywords are those of `shares`."""

import math
from typing import Any

import numpy as np

from .device import Device, ceil_div, pack_size
from .reference import Array
from .sums import column_sums

THREADS, SLAB = 256, 128  # as in residual.cu


def shares(
    mp_size: int = 1, mlp_after_attn: bool = True, preln: bool = True, add_bias: bool = True
) -> tuple[float, float, bool]:
    """A mode's factor for the residual and the biases, that for attention, and whether attention's bias counts."""
    if not mlp_after_attn:
        return 1 / mp_size, 1, add_bias
    return (1 / mp_size, 1 / mp_size, True) if preln else (1, 0, False)


def forward(
    device: Device,
    hidden: Array,
    residual: Array,
    attention: Array | None = None,
    attention_bias: Array | None = None,
    final_bias: Array | None = None,
    **mode: Any,
) -> None:
    """In place on `hidden`. By default it adds all that is given."""
    share, attention_share, biased = shares(**mode)
    arrays = (
        hidden,
        residual,
        attention if attention_share else None,
        attention_bias if biased else None,
        final_bias,
    )
    rows, width = math.prod(hidden.shape[:-1]), hidden.shape[-1]
    vec = pack_size(device, width, *arrays)
    device.module("residual", floatX=hidden.dtype, VEC=vec).launch(
        "residual_forward",
        ceil_div(rows * width, THREADS * vec),
        THREADS,
        *arrays,
        rows,
        width,
        share,
        attention_share,
        traffic=hidden.nbytes + sum(array.nbytes for array in arrays if array is not None),
    )


def backward(
    device: Device,
    dhidden: Array | None = None,
    dresidual: Array | None = None,
    dattention: Array | None = None,
    dattention_bias: Array | None = None,
    dfinal_bias: Array | None = None,
    *,
    dout: Array,
    add: bool = False,
    **mode: Any,
) -> None:
    """The gradients that are asked for. Those of the biases are fp32, and are added to where `add` is true."""
    share, attention_share, biased = shares(**mode)
    rows, width = math.prod(dout.shape[:-1]), dout.shape[-1]
    vec, slabs = (
        pack_size(device, width, dout, dhidden, dresidual, dattention),
        ceil_div(rows, SLAB),
    )
    partial = device.scratch("residual sums", (slabs, width), np.float32)
    device.module("residual", floatX=dout.dtype, VEC=vec).launch(
        "residual_backward",
        slabs * ceil_div(width, 32 * vec),
        THREADS,
        dhidden,
        dresidual,
        dattention,
        partial,
        dout,
        rows,
        width,
        slabs,
        share,
        attention_share,
    )
    for dbias, summed in (dfinal_bias, slabs), (dattention_bias, slabs if biased else 0):
        if dbias is not None:
            column_sums(device, [dbias], partial[:summed], add)
