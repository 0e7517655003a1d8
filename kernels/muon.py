"""Muon on a GPU: the launches of muon.cu, and between them Newton-Schulz as batched products."""

import math

import numpy as np

from .interface import NEWTON_SCHULZ, Array
from .runtime.device import Device, ceil_div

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
    vec = 4 if min(rows, columns) % 2 == 0 else 1  # every matrix must start at a multiple of it
    module = device.module("muon", floatX=work.dtype, THREADS=THREADS, VEC=vec)
    blocks = min(ceil_div(size, THREADS * vec), ceil_div(BLOCKS * device.multiprocessors, count))
    squares = device.scratch("squares of matrices", (count, blocks), np.float32)
    a, b, c = NEWTON_SCHULZ
    x, new_x, spare = work

    def launch(name: str, *arguments: object, traffic: int) -> None:
        module.launch(name, (blocks, count), THREADS, *arguments, count, size, traffic=traffic)

    def polynomial(out: Array, gram: Array) -> None:
        """out = b A + c A A. Either A may stand transposed, which suits cuBLASLt best."""
        device.matmul(out, gram, gram.swapaxes(1, 2), scale=c, plus=(b, gram))

    def factor(out: Array, gram: Array) -> None:
        """out = a I + b A + c A A, by which one iteration multiplies X."""
        polynomial(out, gram)
        module.launch("muon_diagonal", count, THREADS, out, count, out.shape[1], a, traffic=1)

    arguments = (x, squares, momentum, grads, starts, norm, settings, blocks)
    launch("muon_momentum", *arguments, traffic=12 * x.size + x.nbytes)
    launch("muon_normalize", x, squares, blocks, traffic=2 * x.nbytes)

    # The five iterations. Where X is square, a product with it costs no more than any other. Where
    # it is not, two iterations at a time are done on its small Gram matrix A = X X', and X is read
    # half as often. Three at a time would lose accuracy in bf16.
    side = min(rows, columns)
    for iterations in (1, 1, 1, 1, 1) if rows == columns else (2, 1, 2):
        wide = x if rows <= columns else x.swapaxes(1, 2)  # a view: nothing is moved
        small = spare.reshape(-1, count, side, side)
        gram = new_x if rows == columns else small[1]
        device.matmul(gram, wide, wide.swapaxes(1, 2))
        change = small[0]
        if iterations == 1:  # X <- a X + change X
            polynomial(change, gram)
        else:  # X <- change X, with change = second first
            first, second = small[2:]
            factor(first, gram)
            device.matmul(second, gram, first)
            device.matmul(gram, first, second)  # of X after one iteration
            factor(second, gram)
            device.matmul(change, second, first)
        plus = (a, x) if iterations == 1 else None
        if rows <= columns:
            device.matmul(new_x, change, x, plus=plus)
        else:
            device.matmul(new_x, x, change.swapaxes(1, 2), plus=plus)
        x, new_x = new_x, x

    stretch = math.sqrt(max(1, rows / columns))
    traffic = 8 * x.size + 2 * x.nbytes
    launch("muon_apply", params, master, x, starts, norm, settings, stretch, traffic=traffic)
