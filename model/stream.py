"""What the parts of the model share: the residual stream, the batch, and their memory.

A part asks the stream for its weights and buffers once, as it is built for one shape of batch.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.dropout import NO_DROPOUT
from llmcupy.kernels.rotary import rotary_table
from llmcupy.model.config import Config
from llmcupy.model.fp8 import Fp8Matmuls
from llmcupy.model.tensors import Table, Tensor

# The head takes this many rows at a time, which is enough for full speed: at C = 768 it makes one
# 128 x 256 tile for each of an H100's 132 multiprocessors.
HEAD_ROWS = 5632


class Weight(NamedTuple):
    name: str
    value: Array
    gradient: Array

    def row(self, index: int) -> "Weight":
        return Weight(self.name, self.value[index], self.gradient[index])


def placeholder(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """An array that takes no memory, and cannot be written."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class Stream:
    skip: Array | None = None  # (N, C): the residual stream, as the last AddNorm left it
    dskip: Array | None = None  # its gradient, on the way back
    add = False  # whether the backward adds to the weights' gradients, or overwrites them

    # A training step has these two options, and validation does not.
    training = False
    dropout = NO_DROPOUT
    fp8: Fp8Matmuls | None = None

    # In sampling, what outlasts a call, such as each layer's keys and values.
    cache: dict[str, Array] | None = None
    capacity = 0  # its positions

    def __init__(
        self,
        config: Config,
        ops: Backend,
        batch: int,
        seq: int,
        values: Mapping[str, Array] | None = None,
        gradients: Mapping[str, Array] | None = None,
    ) -> None:
        """Without the weights' `values` it allocates nothing, and only lists what is asked for.
        Without `gradients` no backward will come, so all layers reuse one layer's buffers."""
        self.config = config
        self.ops = ops
        self.batch = batch
        self.seq = seq
        self.rows = batch * seq
        self.values = values or {}
        self.gradients = gradients
        self.table: Table = {}  # the weights that the parts have declared
        self.bytes = 0  # of all buffers
        self.buffers: dict[object, Array] = {}
        self.fleeting: set[int] = set()  # the ids of inputs that will be gone by the backward
        self.enter_layer(None)

        # All that is known of a token lies together, so that one copy brings it.
        self.tokens = self.new(4 if config.reads_documents else 3, batch, seq, dtype=np.int32)
        self.inputs = self.tokens[0]
        self.targets = self.tokens[1]
        self.follows = self.tokens[2].reshape(-1)  # whether it has a previous token
        self.documents = self.tokens[3] if config.reads_documents else None
        self.start = self.new(1, dtype=np.int32)  # the first token's position
        self.rotary = None
        if config.positions == "rotary":
            self.rotary = self.new(seq, config.head_size // 2, 2, dtype=ops.wide)
        if values:
            self.write_start(0)

    def enter_layer(self, layer: int | None) -> None:
        """What is asked for from now on belongs to this layer, or to none."""
        self.layer = layer
        self.prefix = "" if layer is None else f"h.{layer}."
        self.asked = 0

    def weight(self, name: str, tensor: Tensor) -> Weight:
        """Declare a tensor of weights. The optimizer, the ranks and checkpoints then know of it."""
        name = self.prefix + name
        self.table[name] = tensor
        absent = placeholder(tensor.padded_shape)
        return Weight(name, self.values.get(name, absent), (self.gradients or {}).get(name, absent))

    def new(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """A buffer of the part's own, which keeps what the forward wrote until the backward."""
        self.asked += 1
        takes_turns = self.layer is not None and self.gradients is None
        return self.shared(self.asked if takes_turns else object(), *shape, dtype=dtype)

    def shared(self, name: object, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """The one buffer of this name and shape, for all parts and layers that ask for it."""
        dtype = np.dtype(dtype or self.ops.dtype)
        key = name, shape, dtype
        if key not in self.buffers:
            self.buffers[key] = (self.ops.zeros if self.values else placeholder)(shape, dtype)
            self.bytes += self.buffers[key].nbytes
        return self.buffers[key]

    def unique_name(self) -> str:
        """For a part. It is the same in every stream of the model."""
        self.asked += 1
        return f"{self.prefix}{self.asked}."

    def cached(self, name: str, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """In sampling, a buffer that lasts from one call to the next."""
        assert self.cache is not None
        if name not in self.cache:
            self.cache[name] = self.ops.zeros(shape, dtype or self.ops.dtype)
        return self.cache[name]

    def room(self, *shape: int) -> Array:
        """A buffer for a moment. It is borrowed from the logits, which are needed only between the
        blocks' forward and their backward."""
        logits = min(self.rows, HEAD_ROWS) * self.config.padded_vocab
        size = max(logits, self.rows * self.config.mlp_width, math.prod(shape))
        return self.shared("room", size)[: math.prod(shape)].reshape(shape)

    def write_start(self, position: int) -> None:
        self.position = position
        self.ops.write(self.start, np.array([position]))
        if self.rotary is not None:
            c = self.config
            table = rotary_table(position, self.seq, c.head_size, c.rope_fraction, c.rope_base)
            self.ops.write(self.rotary, table)

    def write_tokens(self, inputs: Array, targets: Array) -> None:
        follows = np.ones(inputs.shape, bool)
        follows[:, 0] = self.position > 0
        tokens = [inputs, targets, follows]
        if self.documents is not None:  # each end-of-text begins the next one
            begins = inputs == self.config.end_of_text
            follows &= ~begins
            tokens.append(np.cumsum(begins, axis=1))
        self.ops.write(self.tokens, np.stack(tokens))
