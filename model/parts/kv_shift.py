"""--kv-shift 1: each key and value is mixed with the previous token's (Xu et al., 2024).

One head can then find a token and read the one after it, for which attention needs two layers.
The paper learns two free factors for each head. Here each channel learns one share.
"""

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.elementwise import Target
from llmcupy.model.block import Block
from llmcupy.model.elementwise import Elementwise
from llmcupy.model.stream import Stream, Weight
from llmcupy.model.tensors import Tensor

SHIFT = "x + a * (previous(x) - x)"


class Shift:
    def __init__(self, stream: Stream, share: Weight) -> None:
        self.share = share
        self.shift = Elementwise(stream, SHIFT)

    def forward(self, out: Array, x: Array) -> None:
        self.shift.forward(out, x=x, a=self.share)

    def backward(self, dx: Target, dout: Array) -> None:
        self.shift.backward(dout, x=dx)


def shares(stream: Stream) -> Weight:
    """The previous token's, in the keys and in the values."""
    return stream.weight("shift", Tensor((2, stream.config.width), mean=0.25, exact=True))


def add(stream: Stream, block: Block) -> None:
    block.insert("k", Shift(stream, shares(stream).row(0)))
    if not stream.config.value_residual:  # which shifts the values itself
        block.insert("v", Shift(stream, shares(stream).row(1)))
