"""--value-residual 1: each layer's values are mixed with the first layer's (Zhou et al., 2024).

Deep layers can then read the tokens themselves. Here each head learns one share.
"""

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.elementwise import Target
from llmcupy.model.block import Block
from llmcupy.model.elementwise import Elementwise
from llmcupy.model.parts.kv_shift import SHIFT, shares
from llmcupy.model.stream import Stream, Weight
from llmcupy.model.tensors import Tensor


class ValueResidual:
    def __init__(self, stream: Stream, shift: Weight | None) -> None:
        """It also does the values' `shift`, if there is one, which saves a pass over them."""
        N, C = stream.rows, stream.config.width
        self.is_first = stream.layer == 0
        self.is_last = stream.layer == stream.config.layers - 1
        self.weights = {"m": stream.weight("vmix", Tensor((stream.config.heads,), 0.5, exact=True))}
        self.first = stream.shared("first values", N, C)  # before their shift
        self.dfirst = stream.shared("their gradient", N, C)
        self.dv = stream.shared("the first layer's share of it", N, C)
        self.copy = Elementwise(stream, "x")
        self.join = Elementwise(stream, "x + y")

        own = "x"
        if shift:
            own = f"({SHIFT})"
            self.weights["a"] = shift
        self.mix = Elementwise(stream, f"{own} + m * (first - {own})")

    def forward(self, out: Array, v: Array) -> None:
        if self.is_first:
            self.copy.forward(self.first, x=v)
        self.mix.forward(out, x=v, first=self.first, **self.weights)

    def backward(self, dv: Target, dout: Array) -> None:
        # Each layer adds its share to the first values' gradient, which the last layer starts.
        add_to = "" if self.is_last else "first"
        if self.is_first:
            self.mix.backward(dout, add_to, x=self.dv, first=self.dfirst)
            self.join.forward(dv, x=self.dv, y=self.dfirst)
        else:
            self.mix.backward(dout, add_to, x=dv, first=self.dfirst)


def add(stream: Stream, block: Block) -> None:
    shift = shares(stream).row(1) if stream.config.kv_shift else None
    block.insert("v", ValueResidual(stream, shift))
