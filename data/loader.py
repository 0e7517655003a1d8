"""Batches as pure functions of a position, so a run resumes, or splits over ranks, with no state to carry."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .shards import Tokens

Batch = tuple[NDArray[np.int32], NDArray[np.int32]]  # inputs and targets, each [B, T]
IGNORED = -1  # a target that takes no part in the loss


def shuffled(index: int, size: int, key: str) -> int:
    """A permutation of range(size) with no table: a Feistel network on a square, repeated until it lands inside."""
    side = math.isqrt(size - 1) + 1
    while True:
        row, column = divmod(index, side)
        for turn in range(4):
            noise = hashlib.blake2s(f"{key} {turn} {column}".encode(), digest_size=8).digest()
            row, column = column, (row + int.from_bytes(noise, "little")) % side
        if (index := row * side + column) < size:
            return index


def training_batch(
    tokens: Tokens, first: int, count: int, seq: int, seed: int, shuffle: bool = True
) -> Batch:
    """Sequences [first, first + count) of an endless order that visits each sequence once per epoch."""
    size = (len(tokens) - 1) // seq
    rows = np.empty((count, seq + 1), np.int32)
    for row in range(count):
        epoch, index = divmod(first + row, size)
        rows[row] = tokens.read(
            seq * (shuffled(index, size, f"{seed} {epoch}") if shuffle else index), seq + 1
        )
    return rows[:, :-1].copy(), rows[:, 1:].copy()


def validation_batches(
    tokens: Tokens, batch: int, seq: int, limit: int | None = None, rank: int = 0, ranks: int = 1
) -> Iterator[Batch]:
    """This rank's share of the first `limit` targets (None: all), in order. A short last batch is padded."""
    size, total = batch * seq, min(len(tokens) - 1, limit or len(tokens))
    for start in range(rank * size, total, ranks * size):
        ids = tokens.read(start, min(size, total - start) + 1)
        inputs, targets = np.zeros(size, np.int32), np.full(size, IGNORED, np.int32)
        inputs[: len(ids) - 1], targets[: len(ids) - 1] = ids[:-1], ids[1:]
        yield inputs.reshape(batch, seq), targets.reshape(batch, seq)
