"""An elementwise formula for a part: kernels/elementwise.py, on the model's arrays and weights."""

import re
from collections.abc import Iterable

from llmcupy.kernels.arrays import Array, Gradient
from llmcupy.kernels.elementwise import Expression, Target
from llmcupy.model.stream import Stream, Weight


class Elementwise:
    """An operand has a value for each token and channel (N, C), or token and head (N, H). Or it is
    a weight, for each channel (C) or head (H), whose gradient the backward sees to."""

    def __init__(self, stream: Stream, formula: str) -> None:
        self.stream = stream
        self.formula = formula
        self.shifted = set(re.findall(r"previous\((\w+)\)", formula))
        self.name = stream.unique_name()

    def by_head(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], self.stream.config.heads, -1)

    def target(self, out: Target, inputs: Iterable[Array]) -> Target:
        if isinstance(out, Gradient):
            return out
        if self.shifted and any(out is x for x in inputs):
            raise ValueError(f"{self.formula} reads the previous token, so it cannot work in place")
        return self.by_head(out)

    def forward(self, out: Target, **operands: Array | Weight) -> None:
        stream = self.stream
        self.weights = {name: x for name, x in operands.items() if isinstance(x, Weight)}
        given = {name: x.value if isinstance(x, Weight) else x for name, x in operands.items()}
        arrays = {name: self.by_head(x) for name, x in given.items()}
        self.expression = Expression(self.formula, arrays, stream.follows if self.shifted else None)

        # In sampling, a call's last token is the next call's previous one.
        before = {}
        if stream.cache is not None:
            for name in self.shifted:
                before[name] = stream.cached(self.name + name, 1, *arrays[name].shape[1:])
        stream.ops.elementwise_forward(self.target(out, given.values()), self.expression, before)
        for name, row in before.items():
            stream.ops.copy(row, arrays[name][-1:])

    def backward(self, dout: Array, add_to: str = "", **gradients: Target) -> None:
        """Write the gradients of the operands that are named, but add to that of `add_to`."""
        gradients |= {name: weight.gradient for name, weight in self.weights.items()}
        added = [add_to, *self.weights] if self.stream.add else [add_to]
        targets = {name: self.target(gradient, [dout]) for name, gradient in gradients.items()}
        self.stream.ops.elementwise_backward(targets, self.by_head(dout), self.expression, added)
