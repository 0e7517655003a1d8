"""A matmul with its weight. It owns its precision: in an FP8 step it casts what it is given."""

from typing import Protocol

from llmcupy.kernels.arrays import Array, Fp8, Operand
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Tensor


class Part(Protocol):
    """An optional step of the block, on arrays (N, C). Each method returns its result."""

    def forward(self, x: Array, /) -> Array: ...
    def backward(self, dout: Array, /) -> Array: ...


class Linear:
    """out = x @ weight.T. A bias is left to the kernel that follows, which adds it at no cost."""

    def __init__(
        self,
        stream: Stream,
        name: str,
        inputs: int,
        outputs: int,
        deviation: float = 0.02,
        matrices: int = 1,
        fp8: bool = True,
    ) -> None:
        fp8 = fp8 and inputs % 16 == outputs % 16 == 0
        tensor = Tensor((outputs, inputs), 0, deviation, "matrix", matrices, fp8=fp8)
        self.stream = stream
        self.parts: list[Part] = []  # which x goes through on its way here
        self.weight = stream.weight(name, tensor)
        self.fp8 = (
            stream.fp8.operands(self.weight.name, stream.rows) if stream.fp8 and fp8 else None
        )

        # A place for an x that nothing else reads. FP8 keeps a copy, so there the layers share it.
        if not self.fp8:
            self.input = stream.new(stream.rows, inputs)
        elif inputs == stream.config.mlp_width:
            self.input = stream.room(stream.rows, inputs)
        else:
            self.input = stream.shared("input", stream.rows, inputs)
        if self.fp8:
            stream.fleeting.add(id(self.input))

    def insert(self, part: Part) -> None:
        if self.fp8 and not self.parts:  # the part's backward will read x
            self.input = self.stream.new(*self.input.shape)
        self.parts.append(part)

    @property
    def fp8_input(self) -> Fp8 | None:
        """Where the kernel that makes x can write it in FP8, and so spare a cast."""
        return self.fp8.x if self.fp8 and self.stream.training and not self.parts else None

    @property
    def fp8_gradient(self) -> Fp8 | None:
        """The same for the gradient of the output."""
        return self.fp8.dout if self.fp8 else None

    def cast(self, values: Operand, fp8: Fp8 | None) -> Operand:
        if fp8 is None or isinstance(values, Fp8):
            return values
        self.stream.ops.cast(fp8, values)
        return fp8

    def take(self, x: Operand) -> tuple[Operand, Operand]:
        """x and the weight as the matmul takes them. The backward reads both again."""
        if not self.fp8 and (isinstance(x, Fp8) or id(x) in self.stream.fleeting):
            raise ValueError(
                f"{self.weight.name} reads another Linear's input, which FP8 does not keep"
            )
        for part in self.parts:
            assert not isinstance(x, Fp8)
            x = part.forward(x)
        fp8 = self.fp8 if self.stream.training else None
        self.x = self.cast(x, fp8.x if fp8 else None)
        self.w: Operand = fp8.weight if fp8 else self.weight.value
        return self.x, self.w

    def forward(self, out: Array, x: Operand) -> Array:
        x, weight = self.take(x)
        self.stream.ops.matmul(out, x, weight.T)
        return out

    def weight_backward(self, dout: Operand) -> Operand:
        """The weight's gradient. It returns dout as the matmuls take it."""
        dout = self.cast(dout, self.fp8_gradient)
        self.stream.ops.matmul(self.weight.gradient, dout.T, self.x, add=self.stream.add)
        return dout

    def backward(self, dx: Array, dout: Operand, dbias: Array | None = None) -> Array:
        """`dbias` gets the column sums of dout."""
        if dbias is not None:
            assert not isinstance(dout, Fp8)
            dout = self.stream.ops.bias_backward(dbias, dout, self.stream.add, self.fp8_gradient)
        self.stream.ops.matmul(dx, self.weight_backward(dout), self.w)
        for part in reversed(self.parts):
            dx = part.backward(dx)
        return dx
