"""AdamW (Loshchilov and Hutter, 2019) with clipping, over the flat buffer of all weights."""

from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, Module, ceil_div

CHUNK = 128  # this many neighbouring weights are all decayed, or none of them
THREADS = 512
VEC = 4  # weights that a thread takes at a time


class AdamWSettings(NamedTuple):
    """One step's numbers. They lie in the back end's memory, where a graph's replay finds them."""

    lr: float
    decay: float
    beta1: float
    beta2: float
    correction1: float  # m starts at zero, and has reached this share of its size
    correction2: float  # the same for v
    epsilon: float
    max_norm: float
    scale: float  # from the sum of the micro-batches' gradients to their mean


class AdamW:
    def round_weights(self, params: Array, master: Array) -> None:
        params[...] = master

    def adamw(
        self,
        params: Array,
        master: Array,
        m: Array,
        v: Array,
        norm: Array,
        grads: Array,
        decayed: Array,
        settings: Array,
        chunks: Array | None = None,
    ) -> None:
        """Clip the gradient, update m, v and master, and round master into params.

        norm[0] gets the gradient's norm before clipping. If that is not finite, nothing else
        changes. `decayed` has a flag for each chunk of m. If m and v are for only some of the
        weights, `chunks` has the number of each of their chunks within master.
        """
        lr, decay, beta1, beta2, correction1, correction2, epsilon, max_norm, scale = settings
        params, master, m, v, grads = (x.reshape(-1, CHUNK) for x in (params, master, m, v, grads))
        norm[0] = scale * np.sqrt(np.vecdot(grads, grads).sum(dtype=np.float64))
        if not np.isfinite(norm[0]):
            return
        scale *= max_norm / max(norm[0], max_norm)  # clipping
        for first in range(0, len(m), 512):  # pieces that stay in the CPU's cache
            piece = slice(first, first + 512)
            at = piece if chunks is None else chunks[piece]
            g = grads[at] * scale
            m[piece] += (1 - beta1) * (g - m[piece])
            v[piece] += (1 - beta2) * (g * g - v[piece])
            step = m[piece] / correction1 / (np.sqrt(v[piece] / correction2) + epsilon)
            master[at] -= lr * (step + decay * decayed[piece, None] * master[at])
            params[at] = master[at]


class CudaAdamW(Launcher, AdamW):
    def adamw_module(self, params: Array, subset: bool = False) -> tuple[Module, int]:
        """The kernels that walk over the weights, and how many blocks share the walk."""
        sizes = {"CHUNK": CHUNK, "THREADS": THREADS, "VEC": VEC, "SUBSET": subset}
        blocks = min(ceil_div(params.size, THREADS * VEC), 16 * self.device.multiprocessors)
        return self.device.module("adamw", floatX=params.dtype, **sizes), blocks

    def round_weights(self, params: Array, master: Array) -> None:
        module, blocks = self.adamw_module(params)
        module.launch("round_weights", blocks, THREADS, params, master, params.size)

    def adamw(
        self,
        params: Array,
        master: Array,
        m: Array,
        v: Array,
        norm: Array,
        grads: Array,
        decayed: Array,
        settings: Array,
        chunks: Array | None = None,
    ) -> None:
        module, blocks = self.adamw_module(params, subset=chunks is not None)
        squares = self.device.scratch("squares", (blocks,), np.float32)
        module.launch("gradient_norm", blocks, THREADS, squares, grads, grads.size, blocks)
        arguments = (
            params,
            master,
            m,
            v,
            norm,
            grads,
            decayed,
            settings,
            squares,
            grads.size,
            blocks,
        )
        traffic = m.size * (7 * m.itemsize + params.itemsize)
        module.launch("adamw", blocks, THREADS, *arguments, chunks, m.size, traffic=traffic)
