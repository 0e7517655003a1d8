"""A number for each token and head, from attention's input: what a gate decides by."""

from llmcupy.kernels.arrays import Array
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Tensor


class PerHead:
    """z = x @ weight.T / sqrt(C), which starts at 0. The backward adds to x's gradient.

    The division lets AdamW's one rate serve this weight too.
    """

    def __init__(self, stream: Stream, name: str) -> None:
        N, C, H = stream.rows, stream.config.width, stream.config.heads
        padding = -H % 16  # so that the tensor cores can take the rows of z
        self.stream = stream
        self.scale = C**-0.5
        self.weight = stream.weight(name, Tensor((H, C), padding=padding))
        self.padded = stream.new(N, H + padding, dtype=stream.ops.wide)
        self.dpadded = stream.shared(f"gradient by {name}", N, H + padding)
        self.z = self.padded[:, :H]
        self.dz = self.dpadded[:, :H]  # for the part that reads z to fill

    def forward(self, x: Array) -> Array:
        self.x = x
        self.stream.ops.matmul(self.padded, x, self.weight.value.T, scale=self.scale)
        return self.z

    def backward(self, dx: Array) -> None:
        matmul = self.stream.ops.matmul
        matmul(self.weight.gradient, self.dpadded.T, self.x, add=self.stream.add, scale=self.scale)
        matmul(dx, self.dpadded, self.weight.value, add=True, scale=self.scale)
