"""A formula once it is parsed. NumPy, CUDA and PyTorch code all come from this, not from text."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation on `args`, or a leaf: a "number", a "variable" or a "learned" scalar.

    Equal trees are one object, so a branch that is used twice is compared and visited only once.
    """

    op: str
    args: tuple[Node, ...]
    value: float  # of a number; for a learned scalar, its place among the formula's
    name: str  # of a variable
    exact: bool  # whether it helps to decide on positions, which every back end must round alike

    @cached_property
    def leaves(self) -> frozenset[Node]:
        return frozenset(leaf for arg in self.args for leaf in arg.leaves) or frozenset([self])

    def uses(self, *leaves: Node) -> bool:
        return not self.leaves.isdisjoint(leaves)


NODES: dict[object, Node] = {}


def apply(op: str, *args: Node, value: float = 0, name: str = "", exact: bool = False) -> Node:
    fields = op, args, value, name, exact
    return NODES.setdefault(fields, Node(*fields))


@dataclass(frozen=True)
class Formula:
    """The weight of key j for query i, with F the `body` and G the `term`. Sums are over a row.

    "bare" is F, "sum" is F / (offset + sum of G), and "softmax" is exp(F) / (exp(offset) + sum of
    exp(F)).
    """

    form: Literal["bare", "sum", "softmax"]
    body: Node
    term: Node  # the body again, unless the formula has sum(G)
    offset: Node  # the C before a sum, or a softmax's sink, which is -inf if it has none
    learned: tuple[str, ...]
    text: str = field(compare=False)

    def uses(self, *leaves: Node) -> bool:
        return any(part.uses(*leaves) for part in (self.body, self.term, self.offset))


def number(value: float) -> Node:
    return apply("number", value=value + 0.0)  # a float, and never -0.0


def variable(name: str) -> Node:
    return apply("variable", name=name)


def learned(index: int) -> Node:
    return apply("learned", value=index)


ZERO = number(0)
ONE = number(1)
SCORE = variable("s")
MINUS_INF = number(-math.inf)
QUERY = variable("i")
KEY = variable("j")
SAME_DOC = variable("same_doc")
FORGET = variable("forget")
# What changes along a row of scores, and what changes within a head.
ALONG_A_ROW = (SCORE, KEY, SAME_DOC, FORGET)
WITHIN_A_HEAD = (*ALONG_A_ROW, QUERY, variable("n"))
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


@cache
def exactly(node: Node) -> Node:
    """A condition, marked as exact throughout if it depends on no score and no forget gate."""
    if node.uses(SCORE, FORGET) or not node.args:
        return node
    return apply(node.op, *map(exactly, node.args), exact=True)


def branches(root: Node) -> list[Node]:
    """Each once, and after its own branches. It does not recurse, so any depth will do."""
    done: dict[Node, None] = {}
    path = [root]
    while path:
        waiting = [arg for arg in path[-1].args if arg not in done]
        if waiting:
            path += waiting
        else:
            done[path.pop()] = None
    return list(done)


# Arithmetic on trees, which leaves out the zeros and ones that derivatives are full of.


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


def where(condition: Node, a: Node, b: Node) -> Node:
    return a if a == b or condition == ONE else apply("where", condition, a, b)


def over(a: Node, b: Node) -> Node:
    return a if a == ZERO or b == ONE else apply("/", a, b)
