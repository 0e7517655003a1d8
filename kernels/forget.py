"""The formula's `forget`: forget[i, j] = rate[j + 1] + ... + rate[i] = sums[i] - sums[j].

A long sequence's running sum is so large that one float would lose the difference between two
neighbours. So it is added up in fp64, and stored as two floats: its rounding, and what that lacks.
"""

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import TILE, Launcher, Module, ceil_div

MAX_RATE = 2**24  # a larger rate counts as this, or it would drown the later ones even so
THREADS = 256


def sums_shape(batch: int, heads: int, positions: int) -> tuple[int, ...]:
    return batch, heads, ceil_div(positions, TILE) * TILE, 2


class Forget:
    def forget_forward(self, sums: Array, rates: Array, start: Array) -> None:
        """The running sums of rates (B, T, H), which go on from position start[0]. The last fills
        the rest of its tile. A negative rate makes them NaN."""
        first, T = start[0], rates.shape[1]
        terms = np.zeros(sums[:, :, first : ceil_div(first + T, TILE) * TILE, 0].shape)
        terms[..., :T] = np.where(rates < 0, np.nan, rates.clip(max=MAX_RATE)).mT
        if first:
            terms[..., 0] += sums[:, :, first - 1].sum(-1, np.float64)
        exact = terms.cumsum(-1)
        own = sums[:, :, first : first + exact.shape[-1]]
        own[..., 0] = exact
        own[..., 1] = exact - own[..., 0]

    def forget_backward(self, drates: Array, dsums: Array, rates: Array) -> None:
        """A rate is in every sum from its own on. The first token's lies between no two tokens."""
        from_the_end = dsums[..., ::-1].cumsum(-1, np.float64)[..., ::-1]
        drates[...] = np.where(rates > MAX_RATE, 0, from_the_end.mT)
        drates[:, 0] = 0


class CudaForget(Launcher, Forget):
    def forget_module(self) -> Module:
        return self.device.module("forget", THREADS=THREADS, MAX_RATE=f"{MAX_RATE}.f")

    def forget_forward(self, sums: Array, rates: Array, start: Array) -> None:
        B, T, H = rates.shape
        arguments = sums, rates, start, B, T, H, sums.shape[2]
        self.forget_module().launch("forget_forward", B * H, THREADS, *arguments)

    def forget_backward(self, drates: Array, dsums: Array, rates: Array) -> None:
        B, T, H = rates.shape
        self.forget_module().launch(
            "forget_backward", B * H, THREADS, drates, dsums, rates, B, T, H
        )
