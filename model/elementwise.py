"""An elementwise formula for a part: kernels/elementwise.py, on the model's arrays and weights."""

import re

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.elementwise import Expression
from llmcupy.model.stream import Stream, Weight


class Elementwise:
    """An operand has a value for each token and channel (N, C), or token and head (N, H). Or it is
    a weight, for each channel (C) or head (H), whose gradient the backward sees to."""

    def __init__(self, stream: Stream, formula: str, in_place: bool = False) -> None:
        """`in_place` lets the result overwrite the operand x, of which it then keeps a copy."""
        self.stream = stream
        self.formula = formula
        self.shifted = set(re.findall(r"previous\((\w+)\)", formula))
        self.kept = (
            {"x": self.by_head(stream.new(stream.rows, stream.config.width))} if in_place else {}
        )
        self.name = stream.unique_name()

    def by_head(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], self.stream.config.heads, -1)

    def forward(self, out: Array, **operands: Array | Weight) -> Array:
        stream = self.stream
        self.weights = {name: x for name, x in operands.items() if isinstance(x, Weight)}
        arrays = {
            name: self.by_head(x.value if isinstance(x, Weight) else x)
            for name, x in operands.items()
        }
        expression = Expression(self.formula, arrays, stream.follows if self.shifted else None)
        self.expression = expression._replace(operands=arrays | self.kept)

        # In sampling, a call's last token is the next call's previous one.
        before = {}
        if stream.cache is not None:
            before = {
                name: stream.cached(self.name + name, 1, *arrays[name].shape[1:])
                for name in self.shifted
            }
        stream.ops.elementwise_forward(self.by_head(out), expression, self.kept, before)
        for name, row in before.items():
            stream.ops.copy(row, self.expression.operands[name][-1:])
        return out

    def backward(self, dout: Array, add_to: str = "", **gradients: Array) -> None:
        """Write the gradients of the operands that are named, but add to that of `add_to`."""
        gradients |= {name: weight.gradient for name, weight in self.weights.items()}
        added = [
            name
            for name in gradients
            if name == add_to or (name in self.weights and self.stream.add)
        ]
        by_head = {name: self.by_head(gradient) for name, gradient in gradients.items()}
        self.stream.ops.elementwise_backward(by_head, self.by_head(dout), self.expression, added)
