"""The residual add, by which a branch's output and bias join the stream. Arrays are (..., C)."""

import math

import numpy as np

from llmcupy.kernels.arrays import Array, store
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size
from llmcupy.kernels.sums import sum_columns

THREADS = 256
SLAB = 128  # rows for each block of the backward


class Residual:
    def residual_forward(self, hidden: Array, residual: Array, bias: Array | None) -> None:
        hidden += residual if bias is None else residual + bias

    def residual_backward(self, dbias: Array, dout: Array, add: bool) -> None:
        """The gradient of `hidden` and of `residual` is dout itself. Every row shares the bias."""
        store(dbias, dout.sum(0), add)


class CudaResidual(Launcher, Residual):
    """The kernels can also add a second branch, and scale the terms, for the library's sake."""

    def residual_forward(
        self,
        hidden: Array,
        residual: Array,
        bias: Array | None,
        branch: tuple[Array | None, Array | None] = (None, None),
        shares: tuple[float, float] = (1, 1),
    ) -> None:
        arrays = hidden, residual, *branch, bias
        rows = math.prod(hidden.shape[:-1])
        width = hidden.shape[-1]
        vec = pack_size(self.device, width, *arrays)
        module = self.device.module(
            "residual", floatX=hidden.dtype, VEC=vec, THREADS=THREADS, SLAB=SLAB
        )
        blocks = ceil_div(rows * width, THREADS * vec)
        traffic = hidden.nbytes + sum(array.nbytes for array in arrays if array is not None)
        module.launch(
            "residual_forward", blocks, THREADS, *arrays, rows, width, *shares, traffic=traffic
        )

    def residual_backward(
        self,
        dbias: Array,
        dout: Array,
        add: bool,
        copies: tuple[Array | None, ...] = (None, None, None),
        shares: tuple[float, float] = (1, 1),
    ) -> None:
        rows = math.prod(dout.shape[:-1])
        width = dout.shape[-1]
        vec = pack_size(self.device, width, dout, *copies)
        module = self.device.module(
            "residual", floatX=dout.dtype, VEC=vec, THREADS=THREADS, SLAB=SLAB
        )

        # Each block sums a slab of the rows, and a second kernel adds up the slabs.
        slabs = ceil_div(rows, SLAB)
        partial = self.device.scratch("partial sums", (slabs, width), np.float32)
        blocks = slabs * ceil_div(width, 32 * vec)
        module.launch(
            "residual_backward",
            blocks,
            THREADS,
            *copies,
            partial,
            dout,
            rows,
            width,
            slabs,
            *shares,
        )
        sum_columns(self.device, [dbias], partial, add)
