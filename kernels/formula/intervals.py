"""Bounds on a tree over whole ranges of its variables, as two more trees: interval arithmetic.

Whatever a kernel computes within the ranges is a number between the two bounds. Where that cannot
be promised, both bounds are NaN, and so fail every comparison.
"""

from collections.abc import Mapping
from functools import cache, partial, reduce
from typing import NamedTuple

from llmcupy.kernels.formula.tree import (
    COMPARISONS,
    MINUS_INF,
    ONE,
    ZERO,
    Node,
    apply,
    negative,
    number,
)

UNKNOWN = apply("-", MINUS_INF, MINUS_INF)  # NaN
RISING = ("relu", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "min", "max", "+")

# What a kernel may approximate, or round in another order. The worst is tanh, at 2^-11.
INEXACT = ("*", "/", "**", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus")
RELATIVE_ERROR = 2**-9
LOG_ERROR = number(2e-6)  # near 1, the fast logarithm's error does not shrink with its result


class Interval(NamedTuple):
    low: Node
    high: Node


def interval(tree: Node, ranges: Mapping[Node, Interval]) -> Interval:
    """A leaf that `ranges` lacks has one value."""

    @cache
    def visit(node: Node) -> Interval:
        if not node.args:
            return ranges.get(node, Interval(node, node))
        low, high = bounds(node, [visit(arg) for arg in node.args])
        if node.op in INEXACT and not node.exact:
            low, high = widened(node.op, low, high)
        if low == high:
            return Interval(low, high)
        # Between -inf and inf may lie inf - inf, or 0 times inf.
        is_endless = apply("*", apply("==", low, MINUS_INF), apply("==", high, negative(MINUS_INF)))
        is_known = apply(">", apply("<=", low, high), is_endless)
        return Interval(*(apply("where", is_known, bound, UNKNOWN) for bound in (low, high)))

    return visit(tree)


def hull(*values: Node) -> Interval:
    """From the least to the greatest."""
    distinct = list(dict.fromkeys(values))
    return Interval(*(reduce(partial(apply, op), distinct) for op in ("min", "max")))


def only_if(condition: Node, span: Interval) -> Interval:
    return Interval(apply("where", condition, span.low, UNKNOWN), span.high)


def is_zero(span: Interval) -> Node:
    return apply("*", apply("==", span.low, ZERO), apply("==", span.high, ZERO))


def is_never_zero(span: Interval) -> Node:
    return apply("max", apply(">", span.low, ZERO), apply("<", span.high, ZERO))


def widened(op: str, low: Node, high: Node) -> Interval:
    """By a share of each bound, so that a 0 stays 0."""
    if op in ("log", "softplus"):
        slack = LOG_ERROR if op == "log" else apply("min", high, LOG_ERROR)
        low = apply("-", low, slack)
        high = apply("+", high, slack)
    factors = number(1 - RELATIVE_ERROR), number(1 + RELATIVE_ERROR)
    lower = apply("min", *(apply("*", low, factor) for factor in factors))
    higher = apply("max", *(apply("*", high, factor) for factor in factors))
    return Interval(lower, higher)


def bounds(node: Node, spans: list[Interval]) -> Interval:
    """Of one operation on a, or on a and b. Rounding never turns an order round."""
    a = spans[0]
    b = spans[-1]
    operate = partial(apply, node.op, exact=node.exact)

    if node.op in RISING:
        lows, highs = zip(*spans, strict=True)
        return Interval(operate(*lows), operate(*highs))
    if node.op in ("-", *COMPARISONS) and node.args[0] == node.args[1]:  # as i - i
        return hull(operate(a.low, a.low), operate(a.high, a.high))
    if node.op in COMPARISONS:
        return compared(node.op, a, b, node.exact)

    match node.op:
        case "negative":
            return Interval(negative(a.high), negative(a.low))
        case "-":
            return Interval(operate(a.low, b.high), operate(a.high, b.low))
        case "abs":
            return hull(*(operate(x) for x in (*a, nearest_zero(a))))
        case "*":
            return hull(*(operate(x, y) for x in a for y in b))
        case "/" | "//":
            return only_if(is_never_zero(b), hull(*(operate(x, y) for x in a for y in b)))
        case "%":
            # It rises within a period, and is never beyond the divisor.
            periods = bounds(apply("//", *node.args, exact=node.exact), spans)
            is_within = apply("*", apply("==", *periods), apply("==", *b))
            within = Interval(operate(a.low, b.low), operate(a.high, b.low))
            span = chosen(Interval(is_within, is_within), within, hull(ZERO, *b))
            return only_if(apply("<", apply("-", periods.high, periods.low), number(2**24)), span)
        case "**":
            # A base below 0 needs a fixed exponent, and a pole at 0 has both signs.
            has_no_pole = apply("max", apply(">=", b.low, ZERO), apply("<", a.high, ZERO))
            is_simple = apply(
                "max", apply(">=", a.low, ZERO), apply("*", apply("==", *b), has_no_pole)
            )
            corners = [operate(x, y) for x in (*a, nearest_zero(a)) for y in b]
            return only_if(is_simple, hull(*corners))
        case "where":
            return chosen(*spans)
    raise NotImplementedError(f"{node.op} has no bounds")


def nearest_zero(span: Interval) -> Node:
    return apply("max", span.low, apply("min", span.high, ZERO))


def chosen(condition: Interval, a: Interval, b: Interval) -> Interval:
    """a where the condition always holds, b where it never does, and else either."""
    either = apply("min", a.low, b.low), apply("max", a.high, b.high)
    always = is_never_zero(condition)
    never = is_zero(condition)
    choices = zip(a, b, either, strict=True)
    return Interval(
        *(apply("where", always, x, apply("where", never, y, z)) for x, y, z in choices)
    )


def compared(op: str, a: Interval, b: Interval, exact: bool) -> Interval:
    """The low bound says that it always holds, and the high one that it may."""
    if op in (">", ">="):
        return compared(op.replace(">", "<"), b, a, exact)
    if op == "!=":
        always, maybe = compared("==", a, b, exact)
        return Interval(apply("-", ONE, maybe), apply("-", ONE, always))
    if op == "==":
        both = zip(compared("<=", a, b, exact), compared(">=", a, b, exact), strict=True)
        return Interval(*(apply("*", x, y) for x, y in both))
    never = apply(">=" if op == "<" else ">", a.low, b.high, exact=exact)
    return Interval(apply(op, a.high, b.low, exact=exact), apply("-", ONE, never))
