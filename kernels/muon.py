"""Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal.

With g the clipped gradient:

    momentum = beta momentum + (1 - beta) g
    X = beta momentum + (1 - beta) g, divided by its Frobenius norm + 1e-7
    five times, with A = X X':  X = a X + (b A + c A A) X
    W = (1 - lr decay) W - lr sqrt(max(1, rows / columns)) X

These Newton-Schulz iterations keep X's singular vectors, and bring its singular values near to 1.

--muon-even 1 makes X more even in two ways. Each iteration has its own a, b and c, which also lift
smaller singular values (Polar Express; Amsel et al., 2025). And then all of an MLP's neurons get
the same length (NorMuon without its running mean; Li et al., 2025).
"""

import math
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, Module, ceil_div

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5  # a, b and c of each iteration
POLAR_EXPRESS = [
    (8.1566, -22.4833, 15.8788),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
THREADS = 256
NEURONS = 32  # that a block of muon_neurons takes
BLOCKS = 24  # for each multiprocessor: whole waves, whether it holds four, six or eight at once


class MuonSettings(NamedTuple):
    """One step's numbers, in the order in which they lie in the back end's memory."""

    lr: float
    decay: float
    beta: float  # the share of the momentum that a step keeps
    max_norm: float
    scale: float  # from the sum of the micro-batches' gradients to their mean


def orthogonalize(x: Array, even: bool = False) -> Array:
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x  # the same result, from the smaller Gram matrix
    x = x / (np.linalg.norm(x) + 1e-7)
    for a, b, c in POLAR_EXPRESS if even else NEWTON_SCHULZ:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    side, neurons = x.shape
    if even and side < neurons:  # their squares then sum to `side`, as in an orthogonal matrix
        x *= np.sqrt(side / neurons / ((x * x).sum(0) + 1e-12))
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
        even: bool = False,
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
            x = orthogonalize((g + beta * (mean - g)).reshape(shape), even).reshape(-1)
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
        even: bool = False,
    ) -> None:
        device = self.device
        rows, columns = shape
        count = len(starts)
        size = rows * columns
        vec = 4 if size % 4 == 0 else 1  # every matrix must start at a multiple of it
        sizes = {"THREADS": THREADS, "VEC": vec, "NEURONS": NEURONS}
        module = device.module("muon", floatX=params.dtype, **sizes)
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
        x = self.newton_schulz(module, x, even)
        if even and rows != columns:
            grid = ceil_div(max(shape), NEURONS), count
            module.launch("muon_neurons", grid, THREADS, x, *x.shape, traffic=2 * x.nbytes)
        stretch = math.sqrt(max(1, rows / columns))
        traffic = 8 * x.size + 2 * x.nbytes
        launch("muon_apply", params, master, x, starts, norm, settings, stretch, traffic=traffic)

    def newton_schulz(self, module: Module, x: Array, even: bool) -> Array:
        """The five iterations on a stack of matrices, as batched matmuls."""
        matmul = self.device.matmul
        count, rows, columns = x.shape
        side = min(rows, columns)
        new_x = self.device.scratch("muon's next", x.shape, x.dtype)
        small = self.device.scratch(
            "grams", (2 if rows == columns else 4, count, side, side), x.dtype
        )
        gram, change = small[:2]
        coefficients = iter(POLAR_EXPRESS if even else NEWTON_SCHULZ)

        def factor(out: Array) -> None:
            """out = a I + b A + c A A, by which the next iteration multiplies X."""
            a, b, c = next(coefficients)
            matmul(out, gram, gram.swapaxes(1, 2), scale=c, plus=(b, gram))
            module.launch("muon_diagonal", count, THREADS, out, count, side, a, traffic=1)

        # Where X is not square, two iterations at a time are done on its small Gram matrix, and X
        # is read half as often. In bf16, three at a time would lose accuracy, and Polar Express's
        # steeper first ones could diverge in pairs.
        at_a_time = (1, 1, 1, 2) if even else (2, 1, 2)
        for iterations in (1, 1, 1, 1, 1) if rows == columns else at_a_time:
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
