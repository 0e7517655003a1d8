"""Every buffer that a forward and backward need, allocated once."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .config import Config

if TYPE_CHECKING:
    from kernels import Array, Backend

HEAD_ROWS = 5632  # enough for full speed: at C = 768, one 128 x 256 tile for each of an H100's 132 multiprocessors


def rotary_table(start: int, count: int, head_size: int) -> NDArray[np.float64]:
    """(count, D/2, 2): the cosine and sine of each position's angles."""
    angles = np.outer(
        np.arange(start, start + count), 10000.0 ** (-np.arange(0, head_size, 2) / head_size)
    )
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def activation_bytes(config: Config, ops: Backend, batch: int, seq: int) -> int:
    """Of Activations(training=True), less the few numbers per row."""
    rows = batch * seq
    values = (
        rows * config.width * (16 * config.layers + 7) + min(rows, HEAD_ROWS) * config.padded_vocab
    )
    return int(values * ops.dtype.itemsize)


class Activations:
    def __init__(self, config: Config, ops: Backend, batch: int, seq: int, training: bool) -> None:
        if not config.rope and seq > config.context:
            raise ValueError(f"-t {seq} is beyond the model's {config.context} learned positions")
        N, C, H, D = batch * seq, config.width, config.heads, config.head_size

        def new(*shape: int, dtype: Any = ops.dtype) -> Array:
            return ops.zeros(shape, dtype)

        def new_layer() -> SimpleNamespace:
            return SimpleNamespace(
                x=new(N, C),  # the residual stream before attention
                ln1=new(N, C),
                ln1_stats=new(N, 2, dtype=ops.wide),  # mean, 1 / deviation
                qkv=new(batch, seq, 3, H, D),
                att=new(N, C),
                lse=new(batch, H, seq, dtype=ops.wide),  # log of softmax's denominator
                mid=new(N, C),  # the residual stream before the MLP
                ln2=new(N, C),
                ln2_stats=new(N, 2, dtype=ops.wide),
                gelu=new(N, 4 * C),
                slope=new(N, 4 * C),  # GELU's derivative: all that the backward needs of its input
            )

        self.tokens = new(2, batch, seq, dtype=np.int32)
        self.inputs, self.targets = self.tokens[0], self.tokens[1]
        self.start = new(1, dtype=np.int32)  # the first token's position
        self.rotary = new(seq, D // 2, 2, dtype=ops.wide) if config.rope else None
        if config.rope:
            ops.write(self.rotary, rotary_table(0, seq, D))
        # With no backward to come, the layers take turns in one set of buffers.
        self.layers = (
            [new_layer() for _ in range(config.layers)]
            if training
            else [new_layer()] * config.layers
        )
        self.last, self.lnf, self.lnf_stats = new(N, C), new(N, C), new(N, 2, dtype=ops.wide)
        self.logits, self.losses = (
            new(min(N, HEAD_ROWS), config.padded_vocab),
            new(N, dtype=ops.wide),
        )
        if training:
            self.dx, self.dln, self.dqkv = new(N, C), new(N, C), new(batch, seq, 3, H, D)

    def after(self, layer: int) -> Array:
        """The residual stream that a layer hands on."""
        return self.layers[layer + 1].x if layer + 1 < len(self.layers) else self.last
