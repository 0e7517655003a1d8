"""From an attention's formula to the defines of formula.cuh: CUDA written from its tree."""

from functools import cache

from .base import formula as language
from .base import tree

Node = tree.Node
PRODUCT = tree.variable("x")  # q . k, before any scale
SCALE = tree.variable("scale")
SCALED = tree.apply("*", PRODUCT, SCALE)  # which is the score
QUERY_AND_KEY = (tree.variable("i"), tree.variable("j"))
RENAMED = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"}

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


@cache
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


@cache
def is_tame(node: Node) -> bool:
    """Whether it only chooses among numbers, as the slope of a masked score does."""
    return node.op == "number" or (node.op == "where" and all(map(is_tame, node.args[1:])))


class Body:
    """The statements of one function. A branch that is used twice is computed once.

    Each rounding is spelled out, so that a formula gives the same bits in every kernel.
    """

    def __init__(self, constants: list[Node] | None) -> None:
        """`constants` collects the branches that are left to place_of_head."""
        self.constants = constants
        self.statements: list[str] = []
        self.names: dict[Node, str] = {}

    def value(self, node: Node) -> str:
        node = SCALED if node == tree.SCORE else node
        if node.op == "number":
            return f"float({node.value!r})"
        if node.op == "learned":
            return f"at.learned[{int(node.value)}]"
        if node.op == "variable":
            return {"x": "x", "n": "(at.i + 1)"}.get(node.name, f"at.{node.name}")
        if node.op == "-" and node.args == QUERY_AND_KEY:
            return "at.distance"
        if self.constants is not None and not node.uses(*WITHIN_A_HEAD, PRODUCT):
            if node not in self.constants:
                self.constants.append(node)
            return f"at.constants[{self.constants.index(node)}]"
        if node.op in ("*", "/") and not (node.exact or node.uses(tree.SCORE, PRODUCT)):
            factor, rest = split(node, WITHIN_A_HEAD)  # so (i - j) * m / 4 takes one product
            if factor.args and rest != tree.ONE:
                node = tree.apply("*", factor, rest)
        if node not in self.names:
            code = self.fused(node) or self.operation(node)
            self.names[node] = f"t{len(self.names)}"
            self.statements.append(f"const float {self.names[node]} = {code}")
        return self.names[node]

    def operation(self, node: Node) -> str:
        args = [self.value(arg) for arg in node.args]
        if node.op == "negative":
            return f"-{args[0]}"
        if node.op in tree.COMPARISONS:
            return f"{args[0]} {node.op} {args[1]}"
        namespace = "exact" if node.exact else "language"
        return f"{namespace}::{RENAMED.get(node.op, node.op)}({', '.join(args)})"

    def fused(self, node: Node) -> str | None:
        """A sum that has a product of the score in it takes one instruction."""
        if node.op not in ("+", "-"):
            return None
        terms = [SCALED if arg == tree.SCORE else arg for arg in node.args]
        signs = ["", node.op.strip("+")]
        for this, other in (0, 1), (1, 0):
            if terms[this].op == "*" and terms[this].uses(tree.SCORE, PRODUCT):
                a, b, c = map(self.value, [*terms[this].args, terms[other]])
                return f"fmaf({signs[this]}{a}, {b}, {signs[other]}{c})"
        return None


def returning(node: Node, constants: list[Node]) -> str:
    body = Body(constants)
    result = body.value(node)
    return "; ".join([*body.statements, f"return {result}"])


def filling_out(nodes: list[Node], constants: list[Node] | None) -> str:
    body = Body(constants)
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
        rest = tree.apply("last_relu", *rest.args)
        slope_rest = tree.apply("last_relu", *slope_rest.args)
    scalars = [tree.learned(k) for k in range(len(formula.learned))]
    learned = [split(language.slope(formula.body, scalar)) for scalar in scalars]
    constants: list[Node] = []
    return {
        "FORM": formula.form.upper(),
        "LEARNED": len(scalars),
        "PACKED": ends_in_relu,
        "NUMERATOR": returning(rest, constants),
        "NUMERATOR_FACTOR": returning(factor, constants),
        "NUMERATOR_IS_X": rest == PRODUCT,
        "SLOPE_IS_TAME": is_tame(slope_rest),
        "SLOPE": returning(slope_rest, constants),
        "SLOPE_FACTOR": returning(tree.times(SCALE, slope_factor), constants),
        "LEARNED_SLOPES": filling_out([rest for _, rest in learned], constants),
        "LEARNED_FACTORS": filling_out([factor for factor, _ in learned], constants),
        "OFFSET": returning(formula.offset, constants),
        "LEARNED_OFFSET": scalars.index(formula.offset) if formula.offset in scalars else -1,
        "CONSTANTS": len(constants),
        "CONSTANT_VALUES": filling_out(constants, None),
    }
