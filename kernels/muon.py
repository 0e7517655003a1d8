"""Muon on a GPU: the launches of muon.cu, and between them Newton-Schulz as batched products."""

import math

import numpy as np

from . import matmul
from .interface import NEWTON_SCHULZ, Array
from .runtime.device import BF16, Device, ceil_div

THREADS = 256
BLOCKS = 24  # for each multiprocessor: whole waves, whether it holds four, six or eight at once


def update(
    device: Device,
    params: Array,
    master: Array,
    momentum: Array,
    work: Array,
    starts: Array,
    grads: Array,
    norm: Array,
    settings: Array,
) -> None:
    _, count, rows, columns = work.shape
    size = rows * columns
    side = min(rows, columns)
    vec = 4 if side % 2 == 0 else 1  # every matrix must start at a multiple of it
    module = device.module("muon", floatX=work.dtype, THREADS=THREADS, VEC=vec)
    blocks = min(ceil_div(size, THREADS * vec), ceil_div(BLOCKS * device.multiprocessors, count))
    squares = device.scratch("squares of matrices", (count, blocks), np.float32)
    a, b, c = NEWTON_SCHULZ
    x, new_x, spare = work

    def launch(name: str, *arguments: object, traffic: int) -> None:
        module.launch(name, (blocks, count), THREADS, *arguments, count, size, traffic=traffic)

    def symmetric(
        out: Array, x: Array, y: Array, scale: float = 1, plus: float = 0, diagonal: float = 0
    ) -> None:
        """out = scale x y' + plus x + diagonal I, which must be symmetric."""
        if device.hopper and x.dtype == BF16 and x.shape == out.shape and side % 256 == 0:
            out, x, y = (stack.reshape(-1, side) for stack in (out, x, y))
            product = device.module("muon_product", C=side, **matmul.LAYOUT)
            arguments = out, x, y, len(x), scale, plus, diagonal
            return matmul.run(product, "symmetric_product", x, y[:side], *arguments)
        device.matmul(out, x, y.swapaxes(1, 2), scale=scale, plus=(plus, x) if plus else None)
        if diagonal:
            module.launch("muon_diagonal", count, THREADS, out, count, side, diagonal, traffic=1)

    def factor(out: Array, gram: Array) -> None:
        """out = a I + b A + c A A, by which one iteration multiplies X."""
        symmetric(out, gram, gram, scale=c, plus=b, diagonal=a)

    arguments = (x, squares, momentum, grads, starts, norm, settings, blocks)
    launch("muon_momentum", *arguments, traffic=12 * x.size + x.nbytes)
    launch("muon_normalize", x, squares, blocks, traffic=2 * x.nbytes)

    # The five iterations. Where X is square, a product with it costs no more than any other. Where
    # it is not, two iterations at a time are done on its small Gram matrix A = X X', and X is read
    # half as often. Three at a time would lose accuracy in bf16.
    for iterations in (1, 1, 1, 1, 1) if rows == columns else (2, 1, 2):
        wide = x if rows <= columns else x.swapaxes(1, 2)  # a view: nothing is moved
        small = spare.reshape(-1, count, side, side)
        gram = new_x if rows == columns else small[1]
        symmetric(gram, wide, wide)
        change = small[0]  # X <- change X
        if iterations == 1:
            factor(change, gram)
        else:
            first, second = small[2:]
            factor(first, gram)
            symmetric(second, gram, first)
            symmetric(gram, first, second)  # of X after one iteration
            factor(second, gram)
            symmetric(change, second, first)
        if rows <= columns:
            device.matmul(new_x, change, x)
        else:
            device.matmul(new_x, x, change.swapaxes(1, 2))
        x, new_x = new_x, x

    stretch = math.sqrt(max(1, rows / columns))
    traffic = 8 * x.size + 2 * x.nbytes
    launch("muon_apply", params, master, x, starts, norm, settings, stretch, traffic=traffic)
