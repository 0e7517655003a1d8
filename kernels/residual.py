"""The launchers of residual.cu.

Activations are (..., C) and biases (C). The keywords in `mode` are those of `shares`.
"""

import math
from typing import Any

import numpy as np

from .interface import Array
from .runtime.device import Device, ceil_div, pack_size
from .sums import column_sums

THREADS = 256
SLAB = 128  # rows for each block of the backward


def shares(
    mp_size: int = 1, mlp_after_attn: bool = True, preln: bool = True, add_bias: bool = True
) -> tuple[float, float, bool]:
    """What a mode of docs/operations.md means for the kernel's one formula.

    That is the factor on the residual and the biases, the factor on attention, and whether
    attention's bias takes part.
    """
    if not mlp_after_attn:
        return 1 / mp_size, 1, add_bias
    if preln:
        return 1 / mp_size, 1 / mp_size, True
    return 1, 0, False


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
    if not attention_share:
        attention = None
    if not biased:
        attention_bias = None
    arrays = hidden, residual, attention, attention_bias, final_bias

    rows = math.prod(hidden.shape[:-1])
    width = hidden.shape[-1]
    vec = pack_size(device, width, *arrays)
    module = device.module("residual", floatX=hidden.dtype, VEC=vec, THREADS=THREADS, SLAB=SLAB)
    blocks = ceil_div(rows * width, THREADS * vec)
    traffic = hidden.nbytes + sum(array.nbytes for array in arrays if array is not None)
    arguments = *arrays, rows, width, share, attention_share
    module.launch("residual_forward", blocks, THREADS, *arguments, traffic=traffic)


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
    """The gradients that are asked for. Those of the biases are fp32, and `add` adds to them."""
    share, attention_share, biased = shares(**mode)
    rows = math.prod(dout.shape[:-1])
    width = dout.shape[-1]
    vec = pack_size(device, width, dout, dhidden, dresidual, dattention)
    module = device.module("residual", floatX=dout.dtype, VEC=vec, THREADS=THREADS, SLAB=SLAB)

    # One pass writes the activations' gradients, and each slab's part of a bias's.
    slabs = ceil_div(rows, SLAB)
    partial = device.scratch("residual sums", (slabs, width), np.float32)
    arrays = dhidden, dresidual, dattention, partial, dout
    scalars = rows, width, slabs, share, attention_share
    blocks = slabs * ceil_div(width, 32 * vec)
    module.launch("residual_backward", blocks, THREADS, *arrays, *scalars)

    if dfinal_bias is not None:
        column_sums(device, [dfinal_bias], partial, add)
    if dattention_bias is not None:
        # A bias that takes no part gets the sum of no rows, which is zero.
        column_sums(device, [dattention_bias], partial if biased else partial[:0], add)
