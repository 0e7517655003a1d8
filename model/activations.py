"""The blocks for batches of one shape, and the buffers around them. All are allocated once."""

from __future__ import annotations

from copy import copy
from typing import cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import Array, Backend, Matmuls, Mistake
from .block import AddNorm, Block, Stream
from .config import ROPE_BASE, Config

# The head takes this many rows at a time, which is enough for full speed: at C = 768 it makes one
# 128 x 256 tile for each of an H100's 132 multiprocessors.
HEAD_ROWS = 5632


def rotary_table(
    start: int, count: int, head_size: int, fraction: float = 1.0, base: float = ROPE_BASE
) -> NDArray[np.float64]:
    """(count, D/2, 2): the cosine and sine of each position's angles.

    Turning q and k by them makes a score depend on the distance between the two positions.
    """
    turning = round(fraction * head_size)  # channels; the others stand still
    frequencies = np.zeros(head_size // 2)
    frequencies[: turning // 2] = base ** (-np.arange(0, turning, 2) / turning)
    angles = np.outer(np.arange(start, start + count), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def on_device(ops: Backend, values: Array) -> Array:
    """A new buffer with these values."""
    array = ops.zeros(values.shape, values.dtype)
    ops.write(array, values)
    return array


class Activations(Stream):
    def __init__(
        self, config: Config, ops: Backend, batch: int, seq: int, training: bool, fp8: bool = False
    ) -> None:
        if not config.rope and seq > config.context:
            raise Mistake(f"-t {seq} is beyond the model's {config.context} learned positions")
        if config.reads_documents and config.end_of_text is None:
            raise Mistake("same_doc needs the model's end_of_text, a token that begins a document")
        super().__init__(config, ops, batch, seq, share_inputs=fp8)
        N = self.rows
        C = config.width
        new = self.new

        # What goes in. Inputs, targets and documents are neighbours, so one copy brings all.
        self.tokens = new(3 if config.reads_documents else 2, batch, seq, dtype=np.int32)
        self.inputs = self.tokens[0]
        self.targets = self.tokens[1]
        self.documents = self.tokens[2] if config.reads_documents else None
        self.start = new(1, dtype=np.int32)
        self.rotary = None
        if config.positions == "rotary":
            self.rotary = new(seq, config.head_size // 2, 2, dtype=ops.wide)
        if not isinstance(ops, Counter):  # which only counts bytes
            self.write_rotary(start=0)

        # The logits are needed only between the blocks' forward and their backward. So dqkv can
        # borrow their room, and so can GELU's output in FP8, which the backward does not read.
        piece = min(N, HEAD_ROWS)
        hidden = N * config.mlp_width
        room = new(max(piece * config.padded_vocab, hidden if training else 0))
        if fp8:
            self.matmul_inputs[config.mlp_width] = room[:hidden].reshape(N, -1)
        if training:
            self.layers = [Block(self) for _ in range(config.layers)]
            self.dx = new(N, C)
            self.dbranch = self.dx
            self.dln = new(N, C)
            self.dqkv = room[: 3 * N * C].reshape(batch, seq, 3, config.heads, config.head_size)
        else:  # with no backward to come, the layers take turns in one block's buffers
            self.layers = [Block(self)] * config.layers

        # What comes out. The head has a matmul for its whole pieces, and one for a shorter last.
        self.lnf = new(N, C)
        self.final_norm = AddNorm(self, out=self.lnf)
        self.head: dict[int, Matmuls] = {piece: ops, N % piece or piece: ops}  # by their rows
        self.logits = room[: piece * config.padded_vocab].reshape(piece, -1)
        self.losses = new(N, dtype=ops.wide)

    def write_rotary(self, start: int) -> None:
        if self.rotary is not None:
            c = self.config
            table = rotary_table(start, self.seq, c.head_size, c.rope_fraction, c.rope_base)
            self.ops.write(self.rotary, table)

    def write_tokens(self, inputs: Array, targets: Array) -> None:
        tokens = [inputs, targets]
        if self.documents is not None:  # each end-of-text begins the next one
            tokens.append(np.cumsum(inputs == self.config.end_of_text, axis=1))
        self.ops.write(self.tokens, np.stack(tokens))

    def after(self, layer: int) -> Array:
        """Where a layer's output goes: to the next AddNorm."""
        is_last = layer == len(self.layers) - 1
        return self.final_norm.x if is_last else self.layers[layer + 1].norm1.x

    def twin(self) -> Activations:
        """The same buffers in other parts, which dropout and FP8 can change and leave these be."""
        twin = copy(self)
        twin.final_norm = copy(self.final_norm)
        twin.layers = [copy(block) for block in self.layers]
        for block in twin.layers:
            for name, part in vars(block).items():
                setattr(block, name, copy(part))
        return twin


class Counter:
    """Stands in for a back end while buffers are built, and only adds up their bytes."""

    def __init__(self, ops: Backend) -> None:
        self.dtype = ops.dtype
        self.wide = ops.wide
        self.fp8 = None
        self.bytes = 0

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[np.generic]:
        array = np.broadcast_to(np.zeros((), dtype), shape)  # one number, seen at every index
        self.bytes += array.nbytes
        return array

    def ignore(self, *arguments: object) -> None:
        pass

    write = cast = graph = ignore


def activation_bytes(config: Config, ops: Backend, batch: int, seq: int) -> int:
    """Of Activations(training=True)."""
    counter = Counter(ops)
    Activations(config, cast("Backend", counter), batch, seq, training=True)
    return counter.bytes
