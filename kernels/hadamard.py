"""The launchers of hadamard.cu. x is (N, 2FE) for F fields, out (N, F(3E + 1)) and the summary (3, F(3E + 1))."""

import math

import numpy as np

from .device import Device, ceil_div, pack_size
from .reference import Array

THREADS, LANES = 256, 8  # as in hadamard.cu
MAX_SIZE = 2048  # of E: in fp64, one pair's z then fills the shared memory that a tile may take
TILE_BYTES = 8 * (3 * MAX_SIZE + 1)


class Plan:
    """What every operation starts with: its tiling, and the summary's mean and scale."""

    def __init__(
        self, device: Device, x: Array, summary: Array, fields: int, *others: Array
    ) -> None:
        rows, size, columns = x.shape[0], x.shape[1] // (2 * fields), summary.shape[1]
        pair_bytes = (3 * size + 1) * x.itemsize
        tile = min(THREADS // LANES, 1 << ((TILE_BYTES // pair_bytes).bit_length() - 1))
        vec = pack_size(device, math.gcd(size, fields, tile), x, *others)
        self.module = device.module("hadamard", floatX=x.dtype, VEC=vec)
        self.tile, self.shared = tile, tile * pair_bytes
        moments = device.scratch("hadamard moments", (2, columns), x.dtype)
        self.module.launch(
            "hadamard_moments", ceil_div(columns, THREADS), THREADS, moments, summary, columns
        )
        self.inputs = x, moments, rows, fields, size, tile


def forward(device: Device, out: Array, x: Array, summary: Array, fields: int) -> None:
    plan = Plan(device, x, summary, fields, out)
    blocks = ceil_div(len(x) * fields, plan.tile)
    plan.module.launch("hadamard_forward", blocks, THREADS, out, *plan.inputs, shared=plan.shared)


def backward(device: Device, dx: Array, dout: Array, x: Array, summary: Array, fields: int) -> None:
    plan = Plan(device, x, summary, fields, dx, dout)
    blocks = ceil_div(len(x) * fields, plan.tile)
    plan.module.launch(
        "hadamard_backward", blocks, THREADS, dx, dout, *plan.inputs, shared=plan.shared
    )


def update(
    device: Device, summary: Array, x: Array, fields: int, decay: float, epsilon: float
) -> None:
    plan, rows, columns = Plan(device, x, summary, fields), len(x), summary.shape[1]
    slabs = min(ceil_div(rows, plan.tile), ceil_div(6 * device.multiprocessors, fields))
    sums = device.scratch("hadamard sums", (slabs, 2, columns), np.float64)
    plan.module.launch(
        "hadamard_sums", slabs * fields, THREADS, sums, *plan.inputs, slabs, shared=plan.shared
    )
    plan.module.launch(
        "hadamard_update",
        ceil_div(columns, THREADS),
        THREADS,
        summary,
        sums,
        rows,
        columns,
        slabs,
        decay,
        epsilon,
    )
