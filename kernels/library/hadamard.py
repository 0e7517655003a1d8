"""The normalised cross Hadamard layer, in NumPy and then in CUDA.

For F fields of size E, x is (N, 2FE), out is (N, F(3E + 1)) and the summary is (3, F(3E + 1)).
"""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Device, Launcher, ceil_div, pack_size

THREADS = 256
PER_PAIR = 8  # threads that share a pair of vectors
MAX_SIZE = 2048  # of E
SHARED_BYTES = 8 * (3 * MAX_SIZE + 1)  # the most that a block takes: one such pair's z, in fp64


def pairs(x: Array, fields: int) -> list[Array]:
    """a and b, each (N, F, E)."""
    return np.split(x.reshape(len(x), fields, x.shape[1] // fields), 2, axis=-1)


def cross(x: Array, summary: Array, fields: int) -> tuple[Array, Array, Array]:
    """z, and the summary's mean and scale."""
    a, b = pairs(x, fields)
    count, total, squares = summary
    z = np.concatenate([a, b, a * b, (a * b).sum(-1, keepdims=True)], -1)
    return z.reshape(len(x), len(count)), total / count, np.sqrt(count / squares)


class Hadamard:
    def forward(self, out: Array, x: Array, summary: Array, fields: int) -> None:
        z, mean, scale = cross(x, summary, fields)
        out[...] = (z - mean) * scale

    def backward(self, dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
        a, b = pairs(x, fields)
        count, _, squares = summary
        dz = (dout * np.sqrt(count / squares)).reshape(len(x), fields, len(count) // fields)
        da, db, dproduct = np.split(dz[..., :-1], 3, axis=-1)
        dproduct = dproduct + dz[..., -1:]  # each product is also a term of the last column
        dx[...] = np.concatenate([da + dproduct * b, db + dproduct * a], -1).reshape(dx.shape)

    def update(self, summary: Array, x: Array, fields: int, decay: float, epsilon: float) -> None:
        z, mean, _ = cross(x, summary, fields)
        steps = [np.ones_like(mean), z.mean(0), ((z - mean) ** 2).mean(0) + epsilon]
        summary[...] = decay * summary + steps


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


class CudaHadamard(Launcher, Hadamard):
    def forward(self, out: Array, x: Array, summary: Array, fields: int) -> None:
        plan = Plan(self.device, x, summary, fields, out)
        blocks = ceil_div(len(x) * fields, plan.span)
        plan.module.launch(
            "hadamard_forward", blocks, THREADS, out, *plan.inputs, shared=plan.shared
        )

    def backward(self, dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
        plan = Plan(self.device, x, summary, fields, dx, dout)
        blocks = ceil_div(len(x) * fields, plan.span)
        arguments = dx, dout, *plan.inputs
        plan.module.launch("hadamard_backward", blocks, THREADS, *arguments, shared=plan.shared)

    def update(self, summary: Array, x: Array, fields: int, decay: float, epsilon: float) -> None:
        plan = Plan(self.device, x, summary, fields)
        columns = summary.shape[1]

        # Sum the rows in enough slabs to fill the GPU, then take the slabs into the summary.
        slabs = min(ceil_div(len(x), plan.span), ceil_div(6 * self.device.multiprocessors, fields))
        sums = self.device.scratch("hadamard sums", (slabs, 2, columns), np.float64)
        summing = sums, *plan.inputs, slabs
        plan.module.launch("hadamard_sums", slabs * fields, THREADS, *summing, shared=plan.shared)
        updating = summary, sums, len(x), columns, slabs, decay, epsilon
        plan.module.launch("hadamard_update", ceil_div(columns, THREADS), THREADS, *updating)
