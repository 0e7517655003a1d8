"""A formula once it is parsed. NumPy, CUDA and PyTorch code all come from this, not from text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Node(NamedTuple):
    """An operation on `args`, or a leaf: a "number", a "variable" or a "learned" scalar."""

    op: str
    args: tuple[Node, ...] = ()
    value: float = 0  # of a number; for a learned scalar, its place among the formula's
    name: str = ""  # of a variable

    def uses(self, *leaves: Node) -> bool:
        return self in leaves or any(arg.uses(*leaves) for arg in self.args)


@dataclass(frozen=True)
class Formula:
    """The weight of key j for query i, with F the `body`.

    "bare" is F, "sum" is F / (offset + the row's sum of F), and "softmax" is softmax(F).
    """

    form: Literal["bare", "sum", "softmax"]
    body: Node
    offset: Node  # a number or a learned scalar; 0 outside the form "sum"
    learned: tuple[str, ...]
    text: str = field(compare=False)


def number(value: float) -> Node:
    return Node("number", value=float(value))


def variable(name: str) -> Node:
    return Node("variable", name=name)


def learned(index: int) -> Node:
    return Node("learned", value=index)


def apply(op: str, *args: Node) -> Node:
    return Node(op, args)


ZERO = number(0)
ONE = number(1)
SCORE = variable("s")


# Arithmetic on trees, which leaves out the zeros and ones that slopes are full of.


def plus(a: Node, b: Node) -> Node:
    if a == ZERO:
        return b
    return a if b == ZERO else apply("+", a, b)


def negative(a: Node) -> Node:
    return number(-a.value) if a.op == "number" else apply("negative", a)


def times(a: Node, b: Node) -> Node:
    if ZERO in (a, b):
        return ZERO
    if a == ONE:
        return b
    return a if b == ONE else apply("*", a, b)


def over(a: Node, b: Node) -> Node:
    return a if a == ZERO or b == ONE else apply("/", a, b)
