"""Dropout, with masks that are never stored. dropout.cuh makes the same bits on a GPU.

A counter-based generator turns (seed, place, step, sequence, position, group of eight columns) into
16 bits for each of those columns. So the backward makes the forward's mask again, and a mask does
not depend on how a step is cut into micro-batches and ranks.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher

LOW = 0xFFFFFFFF
THREADS = 128


class Mask(NamedTuple):
    """What decides which values are dropped at one place of the model."""

    rate: float = 0.0
    place: int = 0
    seq: int = 0  # T
    counters: Any = None  # the seed, the step, and the number in it of the batch's first sequence

    @property
    def threshold(self) -> int:
        """A value is dropped if its 16 bits are below this."""
        return math.ceil(self.rate * 2**16)

    @property
    def defines(self) -> dict[str, Any]:
        return {"DROPOUT": self.threshold, "KEPT_SCALE": f"{1 / (1 - self.rate)}f"}


NO_DROPOUT = Mask()


def philox(counter: list[Array], key0: int, key1: int) -> Array:
    """Philox4x32-10, of Salmon et al. (2011): four random words for each counter of four words."""
    words: list[Array] = [word.astype(np.uint64) for word in counter]
    for _ in range(10):
        first = words[0] * 0xD2511F53
        second = words[2] * 0xCD9E8D57
        words = [
            second >> 32 ^ words[1] ^ key0,
            second & LOW,
            first >> 32 ^ words[3] ^ key1,
            first & LOW,
        ]
        key0 = (key0 + 0x9E3779B9) & LOW
        key1 = (key1 + 0xBB67AE85) & LOW
    return np.stack(words, -1).astype("<u4")


class Dropout:
    def dropout(self, out: Array, x: Array, bias: Array | None, mask: Mask) -> None:
        """out = x + bias, with some values 0, and the others divided by 1 - rate."""
        N, C = x.shape
        seed, step, first_sequence = mask.counters.tolist()
        sequences, positions = np.divmod(np.arange(N)[:, None], mask.seq)
        counter = [
            np.arange(math.ceil(C / 8)),
            positions,
            first_sequence + sequences,
            np.array([step]),
        ]
        draws = philox(counter, seed, mask.place).view("<u2").reshape(N, -1)[:, :C]
        factors = np.where(draws < mask.threshold, 0, 1 / (1 - mask.rate)).astype(x.dtype)
        out[...] = (x if bias is None else x + bias) * factors


class CudaDropout(Launcher, Dropout):
    def dropout(self, out: Array, x: Array, bias: Array | None, mask: Mask) -> None:
        module = self.device.module("dropout", floatX=x.dtype, THREADS=THREADS, **mask.defines)
        arguments = out, x, bias, mask.counters, mask.place, mask.seq, *x.shape
        module.launch("dropout", len(x), THREADS, *arguments)
