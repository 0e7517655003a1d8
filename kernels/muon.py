"""Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal.

With g the clipped gradient:

    momentum = beta momentum + (1 - beta) g
    X = beta momentum + (1 - beta) g, divided by its Frobenius norm + 1e-7
    five times, with A = X X':  X = a X + (b A + c A A) X
    W = (1 - lr decay) W - lr sqrt(max(1, rows / columns)) X

These Newton-Schulz iterations keep X's singular vectors, and bring its singular values near to 1.
"""

import math
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, Module, ceil_div

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # a, b and c
THREADS = 256
BLOCKS = 24  # for each multiprocessor: whole waves, whether it holds four, six or eight at once


class MuonSettings(NamedTuple):
    """One step's numbers, in the order in which they lie in the back end's memory."""

    lr: float
    decay: float
    beta: float  # the share of the momentum that a step keeps
    max_norm: float
    scale: float  # from the sum of the micro-batches' gradients to their mean


def orthogonalize(x: Array) -> Array:
    a, b, c = NEWTON_SCHULZ
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x  # the same result, from the smaller Gram matrix
    x = x / (np.linalg.norm(x) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return np.asarray(x.T if tall else x)


class Muon:
    def muon(
        self,
        params: Array,
        master: Array,
        momentum: Array,
        shape: tuple[int, int],
        starts: Array,
        grads: Array,
        norm: Array,
        settings: Array,
    ) -> None:
        """Update the matrices of one shape, unless the gradient's norm is not finite.

        `starts` (matrices, 2) has each one's offset in master, and in momentum.
        """
        lr, decay, beta, max_norm, scale = settings
        if not np.isfinite(norm[0]):
            return
        scale *= max_norm / max(norm[0], max_norm)  # clipping
        rows, columns = shape
        for start, momentum_start in starts:
            at = slice(start, start + rows * columns)
            g = grads[at] * scale
            mean = momentum[momentum_start : momentum_start + rows * columns]
            mean += (1 - beta) * (g - mean)
            x = orthogonalize((g + beta * (mean - g)).reshape(shape)).reshape(-1)
            master[at] -= lr * (math.sqrt(max(1, rows / columns)) * x + decay * master[at])
            params[at] = master[at]


class CudaMuon(Launcher, Muon):
    def muon(
        self,
        params: Array,
        master: Array,
        momentum: Array,
        shape: tuple[int, int],
        starts: Array,
        grads: Array,
        norm: Array,
        settings: Array,
    ) -> None:
        device = self.device
        rows, columns = shape
        count = len(starts)
        size = rows * columns
        vec = 4 if size % 4 == 0 else 1  # every matrix must start at a multiple of it
        module = device.module("muon", floatX=params.dtype, THREADS=THREADS, VEC=vec)
        blocks = min(
            ceil_div(size, THREADS * vec), ceil_div(BLOCKS * device.multiprocessors, count)
        )
        squares = device.scratch("squares of matrices", (count, blocks), np.float32)
        x = device.scratch("muon", (count, rows, columns), params.dtype)

        def launch(name: str, *arguments: object, traffic: int) -> None:
            module.launch(name, (blocks, count), THREADS, *arguments, count, size, traffic=traffic)

        arguments = x, squares, momentum, grads, starts, norm, settings, blocks
        launch("muon_momentum", *arguments, traffic=12 * x.size + x.nbytes)
        launch("muon_normalize", x, squares, blocks, traffic=2 * x.nbytes)
        x = self.newton_schulz(module, x)
        stretch = math.sqrt(max(1, rows / columns))
        traffic = 8 * x.size + 2 * x.nbytes
        launch("muon_apply", params, master, x, starts, norm, settings, stretch, traffic=traffic)

    def newton_schulz(self, module: Module, x: Array) -> Array:
        """The five iterations on a stack of matrices, as batched matmuls."""
        matmul = self.device.matmul
        count, rows, columns = x.shape
        side = min(rows, columns)
        new_x = self.device.scratch("muon's next", x.shape, x.dtype)
        small = self.device.scratch(
            "grams", (2 if rows == columns else 4, count, side, side), x.dtype
        )
        gram, change = small[:2]
        a, b, c = NEWTON_SCHULZ

        def factor(out: Array) -> None:
            """out = a I + b A + c A A, by which one iteration multiplies X."""
            matmul(out, gram, gram.swapaxes(1, 2), scale=c, plus=(b, gram))
            module.launch("muon_diagonal", count, THREADS, out, count, side, a, traffic=1)

        # Where X is not square, two iterations at a time are done on its small Gram matrix, and X
        # is read half as often. Three at a time would lose accuracy in bf16.
        for iterations in (1, 1, 1, 1, 1) if rows == columns else (2, 1, 2):
            wide = x if rows <= columns else x.swapaxes(1, 2)  # a view: nothing is moved
            matmul(gram, wide, wide.swapaxes(1, 2))
            if iterations == 1:
                factor(change)
            else:
                first, second = small[2:]
                factor(first)
                matmul(second, gram, first.swapaxes(1, 2))
                matmul(gram, first, second.swapaxes(1, 2))  # of X after one iteration
                factor(second)
                matmul(change, second, first.swapaxes(1, 2))
            if rows <= columns:
                matmul(new_x, change, x)
            else:
                matmul(new_x, x, change.swapaxes(1, 2))
            x, new_x = new_x, x
        return x
