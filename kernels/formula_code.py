"""From an attention's formula to the defines of formula.cuh: CUDA written from its tree."""

from functools import cache

from .base import formula as language
from .base import tree

Node = tree.Node
PRODUCT = tree.variable("x")  # q . k, before any scale
SCALE = tree.variable("scale")
VARIABLES = {"x": "x", "s": "(x * at.scale)", "n": "(at.i + 1)"}  # the others are fields of `at`
OPERATORS = {"+", "-", "*", "<", "<=", ">", ">="}
RENAMED = {"/": "divide", "**": "power"}

# What changes along a row of scores, and what changes within a head.
ALONG_A_ROW = (tree.SCORE, tree.variable("j"))
WITHIN_A_HEAD = (*ALONG_A_ROW, tree.variable("i"), tree.variable("n"))

# As the scale is positive, these need not scale each score: (factor, rest).
UNSCALED = {
    tree.SCORE: (SCALE, PRODUCT),
    tree.apply("relu", tree.SCORE): (SCALE, tree.apply("relu", PRODUCT)),
    tree.apply(">", tree.SCORE, tree.ZERO): (tree.ONE, tree.apply(">", PRODUCT, tree.ZERO)),
}


def square(node: Node) -> Node:
    """A ReLU stays outermost, where pair.cuh can have it for free: relu(a)**2 = relu(a |a|)."""
    if node.op != "relu":
        return tree.times(node, node)
    (inner,) = node.args
    return tree.apply("relu", tree.times(inner, tree.apply("abs", inner)))


def split(node: Node, changing: tuple[Node, ...] = ALONG_A_ROW) -> tuple[Node, Node]:
    """node = factor * rest, with as much as can be in a factor that uses nothing `changing`."""
    if not node.uses(*changing):
        return node, tree.ONE
    if node in UNSCALED:
        return UNSCALED[node]
    if node.op == "negative":
        factor, rest = split(node.args[0], changing)
        return tree.negative(factor), rest
    if node.op == "**" and node.args[1] == tree.number(2):
        factor, rest = split(node.args[0], changing)
        return tree.times(factor, factor), square(rest)
    if node.op in ("*", "/"):
        combine = tree.times if node.op == "*" else tree.over
        left_factor, left_rest = split(node.args[0], changing)
        right_factor, right_rest = split(node.args[1], changing)
        return combine(left_factor, right_factor), combine(left_rest, right_rest)
    return tree.ONE, node


class Body:
    """The statements of one function. A branch that is used twice is computed once."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.names: dict[Node, str] = {}

    def value(self, node: Node) -> str:
        if node.op == "number":
            return f"float({node.value!r})"
        if node.op == "learned":
            return f"at.learned[{int(node.value)}]"
        if node.op == "variable":
            return VARIABLES.get(node.name, f"at.{node.name}")
        if node not in self.names:
            args = [self.value(arg) for arg in node.args]
            if node.op == "negative":
                code = f"-{args[0]}"
            elif node.op in OPERATORS:
                code = f"{args[0]} {node.op} {args[1]}"
            else:
                code = f"language::{RENAMED.get(node.op, node.op)}({', '.join(args)})"
            self.names[node] = f"t{len(self.names)}"
            self.statements.append(f"const float {self.names[node]} = {code}")
        return self.names[node]


def returning(node: Node) -> str:
    body = Body()
    result = body.value(node)
    return "; ".join([*body.statements, f"return {result}"])


def filling_out(nodes: list[Node]) -> str:
    body = Body()
    assignments = [f"out[{k}] = {body.value(node)}" for k, node in enumerate(nodes)]
    return "; ".join([*body.statements, *assignments])


@cache
def defines(formula: language.Formula) -> dict[str, str | int]:
    softmax = formula.form == "softmax"
    factor, rest = split(formula.body)
    if softmax and formula.body != tree.SCORE:  # a negative factor would spoil the running maximum
        factor = tree.ONE
        rest = formula.body
    slope = language.slope(formula.body, tree.SCORE)
    slope_factor, slope_rest = split(slope, WITHIN_A_HEAD if softmax else ALONG_A_ROW)
    ends_in_relu = rest.op == slope_rest.op == "relu" and not softmax
    if ends_in_relu:
        rest = rest._replace(op="last_relu")
        slope_rest = slope_rest._replace(op="last_relu")
    scalars = [tree.learned(k) for k in range(len(formula.learned))]
    learned = [split(language.slope(formula.body, scalar)) for scalar in scalars]
    return {
        "FORM": formula.form.upper(),
        "LEARNED": len(scalars),
        "PACKED": ends_in_relu,
        "NUMERATOR": returning(rest),
        "NUMERATOR_FACTOR": returning(factor),
        "NUMERATOR_IS_X": rest == PRODUCT,
        "SLOPE": returning(slope_rest),
        "SLOPE_FACTOR": returning(tree.times(SCALE, slope_factor)),
        "LEARNED_SLOPES": filling_out([rest for _, rest in learned]),
        "LEARNED_FACTORS": filling_out([factor for factor, _ in learned]),
        "OFFSET": returning(formula.offset),
        "LEARNED_OFFSET": scalars.index(formula.offset) if formula.offset in scalars else -1,
    }
