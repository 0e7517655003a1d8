"""The launchers of hadamard.cu.

For F fields of size E, x is (N, 2FE), out is (N, F(3E + 1)) and the summary is (3, F(3E + 1)).
"""

import math

import numpy as np

from .interface import Array
from .runtime.device import Device, ceil_div, pack_size

THREADS = 256
PER_PAIR = 8  # threads that share a pair of vectors
MAX_SIZE = 2048  # of E
SHARED_BYTES = 8 * (3 * MAX_SIZE + 1)  # the most that a block takes: one such pair's z, in fp64


class Plan:
    """What every operation starts with: the span of a block, and the summary's mean and scale."""

    def __init__(
        self, device: Device, x: Array, summary: Array, fields: int, *others: Array
    ) -> None:
        size = x.shape[1] // (2 * fields)
        columns = summary.shape[1]

        # A block's span of pairs is the largest power of two that its threads and memory allow.
        pair_bytes = (3 * size + 1) * x.itemsize
        self.span = min(THREADS // PER_PAIR, 2 ** int(math.log2(SHARED_BYTES // pair_bytes)))
        self.shared = self.span * pair_bytes
        vec = pack_size(device, math.gcd(size, fields, self.span), x, *others)
        layout = dict(VEC=vec, THREADS=THREADS, PER_PAIR=PER_PAIR)
        self.module = device.module("hadamard", floatX=x.dtype, **layout)

        moments = device.scratch("hadamard moments", (2, columns), x.dtype)
        blocks = ceil_div(columns, THREADS)
        self.module.launch("hadamard_moments", blocks, THREADS, moments, summary, columns)
        self.inputs = x, moments, len(x), fields, size, self.span


def forward(device: Device, out: Array, x: Array, summary: Array, fields: int) -> None:
    plan = Plan(device, x, summary, fields, out)
    blocks = ceil_div(len(x) * fields, plan.span)
    plan.module.launch("hadamard_forward", blocks, THREADS, out, *plan.inputs, shared=plan.shared)


def backward(device: Device, dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
    plan = Plan(device, x, summary, fields, dx, dout)
    blocks = ceil_div(len(x) * fields, plan.span)
    arguments = dx, dout, *plan.inputs
    plan.module.launch("hadamard_backward", blocks, THREADS, *arguments, shared=plan.shared)


def update(
    device: Device, summary: Array, x: Array, fields: int, decay: float, epsilon: float
) -> None:
    plan = Plan(device, x, summary, fields)
    columns = summary.shape[1]

    # Sum the rows in enough slabs to fill the GPU, then take the slabs into the summary.
    slabs = min(ceil_div(len(x), plan.span), ceil_div(6 * device.multiprocessors, fields))
    sums = device.scratch("hadamard sums", (slabs, 2, columns), np.float64)
    summing = sums, *plan.inputs, slabs
    plan.module.launch("hadamard_sums", slabs * fields, THREADS, *summing, shared=plan.shared)
    updating = summary, sums, len(x), columns, slabs, decay, epsilon
    plan.module.launch("hadamard_update", ceil_div(columns, THREADS), THREADS, *updating)
