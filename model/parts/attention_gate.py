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
    def __init__(self, stream: Stream, logits: PerHead) -> None:
        self.logits = logits
        self.gate = Elementwise(stream, "y * 2 * sigmoid(z)")
        self.out = stream.new(stream.rows, stream.config.width)

    def forward(self, y: Array) -> Array:
        return self.gate.forward(self.out, y=y, z=self.logits.z)

    def backward(self, dy: Array) -> Array:
        self.gate.backward(dy, y=dy, z=self.logits.dz)
        return dy


def add(stream: Stream, block: Block) -> None:
    logits = PerHead(stream, "gatew")
    block.insert("attention_input", logits)
    block.insert("attention_output", Gate(stream, logits))
