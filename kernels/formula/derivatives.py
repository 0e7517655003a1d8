"""A tree's derivative, as another tree, by the chain rule.

It works from the root down, as backpropagation does. So the small outer derivative of
1 / (1 + exp(x)) is known before it meets the huge inner one, and their product does not overflow.
"""

import math
from functools import cache

from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.tree import (
    COMPARISONS,
    ONE,
    ZERO,
    Node,
    apply,
    negative,
    number,
    over,
    plus,
    times,
    where,
)

TINY = number(2**-126)  # fp32's least normal number. The reciprocal of a smaller one overflows
# Of finite arguments, these give a finite result.
STAY_FINITE = ("+", "-", "*", "negative", "relu", "abs", "min", "max", "where", "softplus")


@cache
def derivative(root: Node, leaf: Node) -> Node:
    """The derivative of `root` with respect to `leaf`: the score, or a learned scalar."""
    outer = {root: ONE}  # the root's derivative with respect to each branch
    for node in reversed(tree.branches(root)):
        if node not in outer or not node.args:
            continue
        for arg, share in backward(node, outer[node], leaf):
            if arg.uses(leaf):
                outer[arg] = plus(outer.get(arg, ZERO), share)
    return outer.get(leaf, ZERO)


def backward(node: Node, outer: Node, leaf: Node) -> list[tuple[Node, Node]]:
    """From the derivative with respect to a function of a, or of a and b, to those of a and b."""

    def chain(*inners: Node) -> Node:
        """An outer derivative of 0 wins over an infinite inner one."""
        product = outer
        for inner in inners:
            can_be_flat = product.uses(leaf) or has_a_choice(product)
            is_at_risk = can_be_flat and not is_finite(inner)
            product = where(product if is_at_risk else ONE, times(product, inner), ZERO)
        return product

    a = node.args[0]
    b = node.args[-1]
    if node.op in (*COMPARISONS, "//"):
        return []
    match node.op:
        case "+":
            return [(a, outer), (b, outer)]
        case "-":
            return [(a, outer), (b, negative(outer))]
        case "negative":
            return [(a, negative(outer))]
        case "*":
            return [(a, chain(b)), (b, chain(a))]
        case "/":
            return [(a, chain(over(ONE, b))), (b, negative(chain(node, over(ONE, b))))]
        case "%":
            return [(a, outer), (b, negative(chain(apply("//", a, b, exact=node.exact))))]
        case "**" if b.op == "number" and b.value >= 1:
            lower = a if b.value == 2 else apply("**", a, number(b.value - 1))
            # The lower power of a ReLU is already 0 where the ReLU is flat.
            return [(a.args[0] if a.op == "relu" and b.value > 1 else a, chain(b, lower))]
        case "**":
            lower = away_from_zero(a, apply("**", a, apply("-", b, ONE)))
            return [(a, chain(b, lower)), (b, chain(node, where(node, apply("log", a), ZERO)))]
        case "relu":
            return [(a, chain(apply(">", a, ZERO)))]
        case "abs":
            return [(a, chain(apply("-", apply(">", a, ZERO), apply("<", a, ZERO))))]
        case "exp":
            return [(a, chain(node))]
        case "log":
            return [(a, chain(away_from_zero(a, over(ONE, a))))]
        case "sqrt":
            return [(a, chain(away_from_zero(a, over(number(0.5), node))))]
        case "tanh":
            return [(a, chain(apply("-", ONE, times(node, node))))]
        case "sigmoid":
            return [(a, chain(times(node, apply("-", ONE, node))))]
        case "softplus":
            return [(a, chain(apply("sigmoid", a)))]
        case "min" | "max":
            is_a = apply("<" if node.op == "min" else ">", a, b)
            return [(a, where(is_a, outer, ZERO)), (b, where(is_a, ZERO, outer))]
        case "where":
            return [(node.args[1], where(a, outer, ZERO)), (b, where(a, ZERO, outer))]
    raise NotImplementedError(f"{node.op} has no derivative")


def away_from_zero(a: Node, derivative: Node) -> Node:
    """A derivative with a pole where a is 0 counts as 0 there, as a ReLU's does at its kink."""
    return where(apply("<", apply("abs", a), TINY), ZERO, derivative)


@cache
def has_a_choice(node: Node) -> bool:
    return node.op == "where" or any(map(has_a_choice, node.args))


@cache
def is_finite(node: Node) -> bool:
    """Whether it cannot be infinite for scores and scalars of a usual size."""
    if not node.args:
        return math.isfinite(node.value)
    if node.op in (*COMPARISONS, "tanh", "sigmoid"):
        return True
    if node.op in ("/", "**"):
        a, b = node.args
        return is_finite(a) and b.op == "number" and b.value > 0
    return node.op in STAY_FINITE and all(map(is_finite, node.args))
