"""Every buffer that a forward and backward need, allocated once."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import Mistake
from .config import Config

if TYPE_CHECKING:
    from kernels import Array, Backend, Products

# The head takes this many rows at a time, which is enough for full speed: at C = 768 it makes one
# 128 x 256 tile for each of an H100's 132 multiprocessors.
HEAD_ROWS = 5632


def rotary_table(start: int, count: int, head_size: int) -> NDArray[np.float64]:
    """(count, D/2, 2): the cosine and sine of each position's angles.

    Turning q and k by them makes a score depend on the distance between the two positions.
    """
    frequencies = 10000.0 ** (-np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.arange(start, start + count), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def on_device(ops: Backend, values: Array) -> Array:
    """A new buffer with these values."""
    array = ops.zeros(values.shape, values.dtype)
    ops.write(array, values)
    return array


@dataclass
class Mask:
    """Dropout at one place, as kernels/interface.py describes it."""

    rate: float
    place: int
    seq: int
    counters: Array
    dx: Array


@dataclass(frozen=True)
class LayerActivations:
    """What a layer's forward leaves for its backward."""

    x: Array  # the residual stream before attention
    ln1: Array  # x after LayerNorm
    ln1_stats: Array  # each row's mean and 1 / deviation
    qkv: Array  # queries, keys and values
    att: Array  # attention's output
    lse: Array  # what the fused kernels keep of each row's divisor
    mid: Array  # the residual stream before the MLP
    ln2: Array  # mid after LayerNorm
    ln2_stats: Array
    gelu: Array  # the MLP's hidden values
    slope: Array  # GELU's derivative: all that the backward needs of its input
    x_mask: Mask | None = None  # dropout of what arrives in x: the embeddings, or the MLP below
    mid_mask: Mask | None = None  # of what arrives in mid: attention


class Activations:
    def __init__(
        self, config: Config, ops: Backend, batch: int, seq: int, training: bool, fp8: bool = False
    ) -> None:
        if not config.rope and seq > config.context:
            raise Mistake(f"-t {seq} is beyond the model's {config.context} learned positions")
        N = batch * seq
        C = config.width
        H = config.heads
        D = config.head_size

        def new(*shape: int, dtype: DTypeLike = ops.dtype) -> Array:
            return ops.zeros(shape, dtype)

        # FP8 products keep their own copy of each input, so all layers can share one buffer for it.
        product_input = cache(new) if fp8 else new

        def new_layer() -> LayerActivations:
            return LayerActivations(
                x=new(N, C),
                ln1=product_input(N, C),
                ln1_stats=new(N, 2, dtype=ops.wide),
                qkv=new(batch, seq, 3, H, D),
                att=new(N, C),
                lse=new(batch, H, seq, dtype=ops.wide),
                mid=new(N, C),
                ln2=product_input(N, C),
                ln2_stats=new(N, 2, dtype=ops.wide),
                gelu=product_input(N, 4 * C),
                slope=new(N, 4 * C),
            )

        self.products: Products = ops  # which a Trainer may replace

        # What goes in. Inputs and targets are neighbours, so that one copy brings both.
        self.tokens = new(2, batch, seq, dtype=np.int32)
        self.inputs = self.tokens[0]
        self.targets = self.tokens[1]
        self.start = new(1, dtype=np.int32)  # the first token's position
        self.rotary = new(seq, D // 2, 2, dtype=ops.wide) if config.rope else None
        if self.rotary is not None and not isinstance(ops, Counter):  # which only counts bytes
            ops.write(self.rotary, rotary_table(0, seq, D))

        if training:
            self.layers = [new_layer() for _ in range(config.layers)]
            self.dx = new(N, C)  # the gradient of the residual stream
            self.dbranch = self.dx  # of a branch's output: the same, unless there is dropout
            self.dln = new(N, C)  # of a LayerNorm's output
            # An FP8 step keeps nothing in GELU's buffer, so dqkv can borrow it.
            room = self.layers[0].gelu.reshape(-1) if fp8 else new(3 * N * C)
            self.dqkv = room[: 3 * N * C].reshape(batch, seq, 3, H, D)
        else:  # with no backward to come, the layers take turns in one set of buffers
            self.layers = [new_layer()] * config.layers

        # What comes out.
        self.last = new(N, C)  # the residual stream after the last layer
        self.last_mask: Mask | None = None
        self.lnf = new(N, C)  # that after the final LayerNorm
        self.lnf_stats = new(N, 2, dtype=ops.wide)
        self.logits = new(min(N, HEAD_ROWS), config.padded_vocab)
        self.losses = new(N, dtype=ops.wide)

    def after(self, layer: int) -> Array:
        """The residual stream that a layer hands on."""
        return self.layers[layer + 1].x if layer + 1 < len(self.layers) else self.last

    def with_products(self, products: Products) -> Activations:
        acts = copy(self)
        acts.products = products
        return acts

    def with_dropout(self, ops: Backend, rate: float, counters: Array) -> Activations:
        """The same buffers, with a mask at each place where something joins the residual stream."""
        acts = copy(self)
        acts.dbranch = ops.zeros(self.dx.shape, ops.dtype)

        def mask(place: int) -> Mask:
            return Mask(rate, place, self.inputs.shape[1], counters, acts.dbranch)

        acts.layers = [
            replace(layer, x_mask=mask(2 * number), mid_mask=mask(2 * number + 1))
            for number, layer in enumerate(self.layers)
        ]
        acts.last_mask = mask(2 * len(self.layers))
        return acts


class Counter:
    """Stands in for a back end while buffers are built, and only adds up their bytes."""

    def __init__(self, ops: Backend) -> None:
        self.dtype = ops.dtype
        self.wide = ops.wide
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
