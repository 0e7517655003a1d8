"""Dropout's masks in NumPy. src/dropout.cuh makes the same bits on a GPU.

A counter-based generator turns (seed, place, step, sequence, position, group of eight columns) into
16 bits for each of those columns. So the backward makes the forward's mask again, and a mask does
not depend on how a step is cut into micro-batches and ranks.
"""

import math

import numpy as np

from .interface import Array, Dropout

LOW = 0xFFFFFFFF


def threshold(rate: float) -> int:
    """A value is dropped if its 16 bits are below this."""
    return math.ceil(rate * 2**16)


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


def factors(dropout: Dropout) -> Array:
    """(N, C): 0 for each value that is dropped, and 1 / (1 - rate) for the others."""
    N, C = dropout.dx.shape
    seed, step, first_sequence = dropout.counters.tolist()
    sequences, positions = np.divmod(np.arange(N)[:, None], dropout.seq)
    counter = [np.arange(math.ceil(C / 8)), positions, first_sequence + sequences, np.array([step])]
    draws = philox(counter, seed, dropout.place).view("<u2").reshape(N, -1)[:, :C]
    dropped = draws < threshold(dropout.rate)
    return np.where(dropped, 0, 1 / (1 - dropout.rate)).astype(dropout.dx.dtype)
