"""The places of the block at which optional parts can stand."""

from typing import Protocol

from llmcupy.kernels.arrays import Array, Fp8, Gradient, Operand
from llmcupy.kernels.attention import Attention, thirds
from llmcupy.kernels.elementwise import Target
from llmcupy.model.stream import Stream

Inputs = tuple[Array, Array, Array, Array, Attention, bool]  # of attention's backward


class Part(Protocol):
    """A step on rows of the model's width. It hands `dx` to an Elementwise, which can fill it."""

    def forward(self, out: Array, x: Array, /) -> None: ...
    def backward(self, dx: Target, dout: Array, /) -> None: ...


class Reader(Protocol):
    """It reads attention's input without changing it, and adds to that input's gradient."""

    def forward(self, x: Array, /) -> None: ...
    def backward(self, dx: Array, /) -> None: ...


class Place:
    """Parts in a row, with buffers between them."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.parts: list[Part] = []
        self.values: list[Array] = []
        self.gradients: list[Array] = []

    def insert(self, part: Part) -> None:
        if self.parts:
            shape = self.stream.rows, self.stream.config.width
            self.values.append(self.stream.new(*shape))
            self.gradients.append(self.stream.shared(f"before part {len(self.parts)}", *shape))
        self.parts.append(part)

    def forward(self, out: Array, x: Array) -> Array:
        for part, result in zip(self.parts, [*self.values, out], strict=True):
            part.forward(result, x)
            x = result
        return out

    def backward(self, dx: Target, dout: Array) -> None:
        steps = zip(self.parts, [dx, *self.gradients], [*self.gradients, dout], strict=True)
        for part, dinput, doutput in reversed(list(steps)):
            part.backward(dinput, doutput)


class Detour:
    """With a part on q, k or v, their matmul writes to `raw`. The parts carry each from there to
    qkv, which is only then rotated. A q with no part takes no pass of its own, in either direction.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.places = [Place(stream) for _ in "qkv"]

    @property
    def is_taken(self) -> bool:
        return any(place.parts for place in self.places)

    def insert(self, name: str, part: Part) -> None:
        stream, config = self.stream, self.stream.config
        if not self.is_taken:
            self.raw = stream.new(stream.batch, stream.seq, 3, config.heads, config.head_size)
            self.draw = stream.shared("draw", stream.rows, 3 * config.width)
        self.places["qkv".index(name)].insert(part)

    def forward(
        self, qkv: Array, x: Operand, weight: Operand, bias: Array, call: Attention
    ) -> None:
        ops = self.stream.ops
        ops.qkv_forward(self.raw, x, weight, bias, None)
        for index, place in reversed(list(enumerate(self.places))):  # which leaves k in the cache
            out, raw = thirds(qkv)[index], thirds(self.raw)[index]
            if place.parts:
                place.forward(out.reshape(len(out), -1), raw.reshape(len(raw), -1))
            elif index > 0:
                ops.copy(out, raw)
        q_from = qkv if self.places[0].parts else self.raw
        ops.rotary_qk_norm_forward(qkv, q_from, call.rotary, call.norms)

    def backward(self, dqkv: Array, dbias: Array, inputs: Inputs, fp8: Fp8 | None) -> Operand:
        """Back through attention, which takes `inputs`, and the parts, to raw's gradient."""
        stream, ops = self.stream, self.stream.ops
        draw = Gradient(fp8 or self.draw, dbias, stream.add)
        ops.attention_backward(dqkv, None, *inputs, dq_to=None if self.places[0].parts else draw)
        for index, place in enumerate(self.places):
            dx, dout = draw.third(index, stream.config.heads), thirds(dqkv)[index]
            if place.parts:
                place.backward(dx, dout.reshape(len(dout), -1))
            elif index > 0:
                ops.copy(dx, dout)
        return draw.values
