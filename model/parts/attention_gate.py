"""--attention-gate 1: each token scales each head's output (Qiu et al., 2025).

A head that has nothing to say can then be silent. Ours is twice the paper's sigmoid, so that it
starts at 1.
"""

from llmcupy.kernels.arrays import Array
from llmcupy.model.block import Block
from llmcupy.model.elementwise import Elementwise
from llmcupy.model.per_head import PerHead
from llmcupy.model.stream import Stream


class Gate:
    """It leaves the log of each gain for attention, whose kernels multiply by it on their way."""

    def __init__(self, stream: Stream) -> None:
        shape = stream.rows, stream.config.heads
        self.logits = PerHead(stream, "gatew")
        self.gate = Elementwise(stream, "log(2) - softplus(-z)")  # the log of 2 sigmoid(z)
        self.log_gains = stream.new(*shape, dtype=stream.ops.wide)
        self.dlog_gains = stream.shared("dlog_gains", *shape, dtype=stream.ops.wide)

    def forward(self, x: Array) -> None:
        self.gate.forward(self.log_gains, z=self.logits.forward(x))

    def backward(self, dx: Array) -> None:
        self.gate.backward(self.dlog_gains, z=self.logits.dz)
        self.logits.backward(dx)


def add(stream: Stream, block: Block) -> None:
    gate, attention = Gate(stream), block.attention
    attention.add_reader(gate)
    attention.call = attention.call._replace(log_gains=gate.log_gains, dlog_gains=gate.dlog_gains)
