"""A matmul with its weight. It owns its precision: in an FP8 step it casts what it is given."""

from llmcupy.kernels.arrays import Array, Fp8, Operand
from llmcupy.model.place import Part, Place
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Tensor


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
        self.place = Place(stream)  # of optional parts, which x goes through on its way here
        self.keeps_input = False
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

    def keep_input(self) -> None:
        """For something else that reads x, also in its backward."""
        if self.fp8 and not self.keeps_input:
            self.input = self.stream.new(*self.input.shape)
        self.keeps_input = True

    def insert(self, part: Part) -> None:
        if not self.place.parts:
            self.keep_input()
            self.changed = self.stream.new(*self.input.shape)
            self.dchanged = self.stream.shared("dchanged", *self.input.shape)
        self.place.insert(part)

    @property
    def fp8_input(self) -> Fp8 | None:
        """Where the kernel that makes x can write it in FP8, and so spare a cast."""
        return self.fp8.x if self.fp8 and self.stream.training and not self.keeps_input else None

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
        if self.place.parts:
            assert not isinstance(x, Fp8)
            x = self.place.forward(self.changed, x)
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

    def backward(self, dx: Array, dout: Operand) -> Array:
        dinput = self.dchanged if self.place.parts else dx
        self.stream.ops.matmul(dinput, self.weight_backward(dout), self.w)
        if self.place.parts:
            self.place.backward(dx, dinput)
        return dx
