"""When a tile of queries and keys can be left out, as a tree in the tile's limits.

Those are the lowest and highest i, j, same_doc and forget; s_limit, which no score's size is above;
and diagonal_limit, the same for the queries' scores with their own keys.
"""

from functools import cache, reduce

from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.intervals import Interval, interval, is_never_zero, is_zero
from llmcupy.kernels.formula.tree import (
    FORGET,
    KEY,
    ONE,
    QUERY,
    SAME_DOC,
    SCORE,
    Formula,
    Node,
    apply,
    variable,
)

UNDERFLOW = 111  # exp of less than minus this is 0 in fp32, with room for rounding


def limits(name: str) -> Interval:
    return Interval(variable(f"{name}_low"), variable(f"{name}_high"))


def ranges(score_limit: str = "s_limit") -> dict[Node, Interval]:
    return {
        QUERY: limits("i"),
        KEY: limits("j"),
        SAME_DOC: limits("same"),
        FORGET: limits("forget"),
        variable("n"): Interval(*(apply("+", i, ONE) for i in limits("i"))),
        SCORE: Interval(tree.negative(variable(score_limit)), variable(score_limit)),
    }


@cache
def can_skip(formula: Formula) -> bool:
    """Without a mask, or a sense of where a key is, a whole tile is hardly ever 0."""
    has_mask = any(node.exact for node in tree.branches(formula.body))
    return has_mask or formula.body.uses(KEY, SAME_DOC, FORGET)


def is_dead(formula: Formula) -> Node:
    """Not 0 only if the tile adds nothing to any output, divisor or gradient."""
    if formula.form == "softmax":
        # A row's maximum is at least its own key's F.
        highest = interval(formula.body, ranges()).high
        least_peak = interval(on_diagonal(formula.body), ranges("diagonal_limit")).low
        underflows = apply("<", apply("-", highest, least_peak), tree.number(-UNDERFLOW))
        return apply("max", underflows, apply("==", highest, tree.MINUS_INF))

    values = [formula.body, formula.term]
    leaves = [SCORE, FORGET, *map(tree.learned, range(len(formula.learned)))]
    derivatives = [derivative(value, leaf) for value in values for leaf in leaves]
    return reduce(tree.times, [is_zero(interval(part, ranges())) for part in values + derivatives])


def always_holds(condition: Node) -> Node:
    return is_never_zero(interval(condition, ranges()))


@cache
def on_diagonal(node: Node) -> Node:
    """Where the key is the query itself."""
    if not node.args:
        return {KEY: QUERY, SAME_DOC: ONE, FORGET: tree.ZERO}.get(node, node)
    return apply(node.op, *map(on_diagonal, node.args), exact=node.exact)
