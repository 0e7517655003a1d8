"""Batches of tokens. A batch depends only on its position in the run, so there is no state to
save in a checkpoint or to share between ranks."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llmcupy.data.shards import Tokens

Batch = tuple[NDArray[np.int32], NDArray[np.int32]]  # inputs and targets, each (B, T)
IGNORED = -1  # a target that takes no part in the loss


def training_batch(
    tokens: Tokens, first: int, count: int, seq: int, seed: int, shuffle: int = 1
) -> Batch:
    """`count` sequences, from number `first` of an endless order. An epoch has each once.

    With `shuffle` 2, each epoch also cuts the tokens into sequences at other places.
    """
    per_epoch = (len(tokens) - 1) // seq
    inputs, targets = np.empty((2, count, seq), np.int32)
    for row in range(count):
        epoch, index = divmod(first + row, per_epoch)
        key = f"{seed} {epoch}"
        if shuffle:
            index = shuffled(index, per_epoch, key)
        shift = shuffled(0, seq, key) if shuffle == 2 else 0
        start = (index * seq + shift) % (len(tokens) - seq)  # the last may wrap to the first
        inputs[row], targets[row] = tokens.pairs(start, seq)
    return inputs, targets


def validation_batches(
    tokens: Tokens, batch: int, seq: int, limit: int | None = None, rank: int = 0, ranks: int = 1
) -> Iterator[Batch]:
    """The first `limit` targets (None: all), in order. The ranks take the batches in turn."""
    size = batch * seq
    total = min(len(tokens) - 1, limit or len(tokens))
    for start in range(rank * size, total, ranks * size):
        count = min(size, total - start)

        # A short last batch is padded, with targets that are not scored.
        inputs = np.zeros(size, np.int32)
        targets = np.full(size, IGNORED, np.int32)
        inputs[:count], targets[:count] = tokens.pairs(start, count)
        yield inputs.reshape(batch, seq), targets.reshape(batch, seq)


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes in the shuffle of range(size) that `key` chooses, without a table.

    Lay the numbers out in a square. Shifting each column by a random amount, then swapping rows
    with columns, sends no two numbers to one place. Four such turns mix well (a Feistel network).
    """
    side = math.isqrt(size - 1) + 1
    while True:
        row, column = divmod(index, side)
        for turn in range(4):
            noise = hashlib.blake2s(f"{key} {turn} {column}".encode(), digest_size=8).digest()
            shifted_row = (row + int.from_bytes(noise, "little")) % side
            row = column
            column = shifted_row
        index = row * side + column
        if index < size:  # else this is one of the square's spare places: go round again
            return index
