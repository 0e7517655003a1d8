"""The gate behind a formula's `forget` (the Forgetting Transformer, Lin et al., 2025).

Each token chooses for each head a rate by which all that came before it fades. The paper's gate is
exp(-rate). Ours start at ALiBi's slopes.
"""

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.forget import sums_shape
from llmcupy.model.block import Block
from llmcupy.model.elementwise import Elementwise
from llmcupy.model.per_head import PerHead
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Tensor


class ForgetGate:
    """It leaves the rates' running sums for attention."""

    def __init__(self, stream: Stream) -> None:
        B, T, H = stream.batch, stream.seq, stream.config.heads
        wide = stream.ops.wide
        slopes = 2 ** (-8 * np.arange(1, H + 1) / H)
        first = tuple(np.log(np.expm1(slopes)))  # whose softplus they are
        self.stream = stream
        self.logits = PerHead(stream, "forgetw")
        self.bias = stream.weight("forgetb", Tensor((H,), first, exact=True, zero_if_added=False))
        self.softplus = Elementwise(stream, "softplus(z + b)")
        self.rates = stream.new(B, T, H, dtype=wide)
        self.drates = stream.shared("drates", B, T, H, dtype=wide)
        self.dsums = stream.shared("dsums", B, H, T, dtype=wide)
        if stream.cache is None:
            self.sums = stream.new(*sums_shape(B, H, T), dtype=wide)
        else:
            self.sums = stream.cached(
                stream.unique_name(), *sums_shape(B, H, stream.capacity), dtype=wide
            )

    def forward(self, x: Array) -> None:
        self.softplus.forward(self.rates.reshape(len(x), -1), z=self.logits.forward(x), b=self.bias)
        self.stream.ops.forget_forward(self.sums, self.rates, self.stream.start)

    def backward(self, dx: Array) -> None:
        self.stream.ops.forget_backward(self.drates, self.dsums, self.rates)
        self.softplus.backward(self.drates.reshape(len(dx), -1), z=self.logits.dz)
        self.logits.backward(dx)


def add(stream: Stream, block: Block) -> None:
    gate, attention = ForgetGate(stream), block.attention
    attention.add_reader(gate)
    attention.call = attention.call._replace(sums=gate.sums, dsums=gate.dsums)
