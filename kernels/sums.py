"""Column sums, for the gradients of biases and for the loss."""

import math
from collections.abc import Sequence

import numpy as np

from llmcupy.kernels.arrays import Array, store
from llmcupy.kernels.runtime.device import Device, Launcher, ceil_div, pack_size

ACROSS = 8  # a block's threads along a row
DOWN = 64  # and along a column
THREADS = ACROSS * DOWN


class Sums:
    def column_sums(self, out: Array, x: Array, add: bool) -> None:
        store(out, x.sum(0), add)


class CudaSums(Launcher, Sums):
    def column_sums(self, out: Array, x: Array, add: bool) -> None:
        sum_columns(self.device, [out], x, add)


def sum_columns(device: Device, outs: Sequence[Array | None], x: Array, add: bool) -> None:
    """x is one to three matrices (rows, width). Each one's rows are summed into its fp32 output.

    An output of None is skipped, and a shorter one gets the first columns.
    With `add`, the sums are added to what the outputs hold.
    """
    rows, stride = x.shape[-2:]
    width = max(out.size for out in outs if out is not None)
    vec = pack_size(device, math.gcd(width, stride), x)
    module = device.module("sums", floatX=x.dtype, VEC=vec, ACROSS=ACROSS, DOWN=DOWN)
    blocks = ceil_div(width, ACROSS * vec)

    # With too few columns to fill the GPU, first sum slabs of the rows side by side.
    slabs = min(rows // 1024, ceil_div(4 * device.multiprocessors, max(blocks, 1)))
    if slabs > 1 and len(outs) == 1:
        partial = device.scratch("slab sums", (slabs, width), np.float32)
        first_pass = partial, None, None, x, 1, rows, width, stride, slabs, False
        module.launch("column_sums", (blocks, slabs), THREADS, *first_pass)
        return sum_columns(device, outs, partial, add)

    three_outs = [*outs, None, None][:3]
    arguments = *three_outs, x, len(outs), rows, width, stride, 1, add
    module.launch("column_sums", (blocks, 1, len(outs)), THREADS, *arguments)
