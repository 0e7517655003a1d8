"""CUDA written from a formula's tree, as the defines of formula.cuh and gelu.cuh."""

from functools import cache

from llmcupy.kernels.formula import tiles, tree
from llmcupy.kernels.formula.derivatives import derivative, is_finite
from llmcupy.kernels.formula.mlp import activation_of
from llmcupy.kernels.formula.tiles import always_holds, is_dead
from llmcupy.kernels.formula.tree import Formula, Node

PRODUCT = tree.variable("x")  # q . k, before any scale
SCALE = tree.variable("scale")
SCALED = tree.apply("*", PRODUCT, SCALE)  # which is the score
RENAMED = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"}
RENAMED |= {"//": "floor_divide", "%": "modulo"}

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
def split(node: Node, changing: tuple[Node, ...] = tree.ALONG_A_ROW) -> tuple[Node, Node]:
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
    """Whether it only chooses among numbers, as the derivative of a masked score does."""
    return node.op == "number" or (node.op == "where" and all(map(is_tame, node.args[1:])))


def without_mask(formula: Formula) -> tuple[Node, Node]:
    """Which keys a softmax sees, by their positions alone, and its F for those."""
    visible = tree.ONE
    body = formula.body
    while formula.form == "softmax" and body.op == "where" and tree.MINUS_INF in body.args[1:]:
        condition, a, b = body.args
        if condition.uses(tree.SCORE):
            break
        if a == tree.MINUS_INF:
            condition = tree.apply("==", condition, tree.ZERO)
        visible = tree.where(condition, visible, tree.ZERO)
        body = b if a == tree.MINUS_INF else a
    return visible, body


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
            return f"float({node.value!r})".replace("inf", "INF")
        if node.op == "learned":
            return f"at.learned[{int(node.value)}]"
        if node.op == "variable":
            return {"x": "x", "n": "(at.i + 1)"}.get(node.name, f"at.{node.name}")
        if node.op == "-" and node.args == (tree.QUERY, tree.KEY):
            return "at.distance"
        if self.constants is not None and not node.uses(*tree.WITHIN_A_HEAD, PRODUCT):
            if node not in self.constants:
                self.constants.append(node)
            return f"at.constants[{self.constants.index(node)}]"
        if node.op in ("*", "/") and not (node.exact or node.uses(tree.SCORE, PRODUCT)):
            factor, rest = split(node, tree.WITHIN_A_HEAD)  # so (i - j) * m / 4 takes one product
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


def returning(node: Node, constants: list[Node] | None = None) -> str:
    body = Body(constants)
    result = body.value(node)
    return "; ".join([*body.statements, f"return {result}"])


def filling_out(nodes: list[Node], constants: list[Node] | None) -> str:
    body = Body(constants)
    assignments = [f"out[{k}] = {body.value(node)}" for k, node in enumerate(nodes)]
    return "; ".join([*body.statements, *assignments])


@cache
def defines(formula: Formula) -> dict[str, str | int]:
    softmax = formula.form == "softmax"
    own_term = formula.term != formula.body
    visible, body = without_mask(formula)
    factor, rest = split(body)
    if softmax and body != tree.SCORE:  # a negative factor would spoil the running maximum
        factor = tree.ONE
        rest = body

    # The derivatives of F and of G are added up, so beside a sum(G) they get no factors. Nor does a
    # softmax's derivative get one that may be infinite: only beside a weight of 0 is that harmless.
    def grad_of(leaf: Node, changing: tuple[Node, ...] = tree.ALONG_A_ROW) -> tuple[Node, Node]:
        grad = derivative(body, leaf)
        factor, rest = split(grad, changing)
        is_at_risk = softmax and not is_finite(factor)
        return (tree.ONE, grad) if own_term or is_at_risk else (factor, rest)

    forgets = formula.uses(tree.FORGET)
    changing = tree.WITHIN_A_HEAD if softmax or forgets else tree.ALONG_A_ROW
    grad_factor, grad = grad_of(tree.SCORE, changing)
    term = formula.term if own_term else tree.ZERO
    grads = [(grad, derivative(term, tree.SCORE))]

    # The derivatives by `forget` are often those by the score, but for their factor. The diagonal's
    # would cancel, as forget is always 0 there; but not exactly, and they may be huge.
    forget_factor, forget_grad = grad_of(tree.FORGET, changing)
    by_forget = forget_grad, derivative(term, tree.FORGET)
    if not all(map(is_finite, by_forget)):
        distance = tree.apply("-", tree.QUERY, tree.KEY)
        by_forget = (
            tree.where(distance, by_forget[0], tree.ZERO),
            tree.where(distance, by_forget[1], tree.ZERO),
        )
    if forgets and by_forget != grads[0]:
        grads.append(by_forget)

    ends_in_relu = rest.op == grad.op == "relu" and not softmax and not own_term and len(grads) == 1
    if ends_in_relu:
        rest = tree.apply("last_relu", *rest.args)
        grads = [(tree.apply("last_relu", *grad.args), tree.ZERO)]
    scalars = [tree.learned(k) for k in range(len(formula.learned))]
    learned = [grad_of(scalar) for scalar in scalars]

    values = {
        "VISIBLE": visible,
        "NUMERATOR": rest,
        "NUMERATOR_FACTOR": factor,
        "GRAD_FACTOR": tree.times(SCALE, grad_factor),
        "TERM": term,
        "FORGET_FACTOR": forget_factor,
        "OFFSET": formula.offset,
    }
    lists = {
        "GRAD_VALUES": [node for pair in grads for node in pair],
        "LEARNED_GRADS": [rest for _, rest in learned],
        "LEARNED_FACTORS": [factor for factor, _ in learned],
        "LEARNED_TERM_GRADS": [derivative(term, scalar) for scalar in scalars],
        "LEARNED_OFFSET_GRADS": [derivative(formula.offset, scalar) for scalar in scalars],
    }
    constants: list[Node] = []
    bodies = {name: returning(node, constants) for name, node in values.items()}
    bodies |= {name: filling_out(nodes, constants) for name, nodes in lists.items()}
    return {
        "FORM": formula.form.upper(),
        "LEARNED": len(scalars),
        "BODY_LEARNS": body.uses(*scalars) or term.uses(*scalars),
        "PACKED": ends_in_relu,
        "MASKED": visible != tree.ONE,
        "DOCUMENTS": formula.uses(tree.SAME_DOC),
        "OWN_TERM": own_term,
        "NUMERATOR_IS_X": rest == PRODUCT,
        "FORGETS": forgets,
        "GRADS": len(grads),
        "GRAD_IS_TAME": all(is_tame(node) for node, _ in grads),
        "UNDERFLOW": tiles.UNDERFLOW,
        "CONSTANTS": len(constants),
        "CONSTANT_VALUES": filling_out(constants, None),
        **bodies,
    }


@cache
def tile_defines(formula: Formula) -> dict[str, str | int]:
    """What attention_bounds.cu needs besides."""
    visible, unmasked = without_mask(formula)
    answers = [is_dead(formula), always_holds(visible)]
    # Bounds are deep trees, so they are written from the leaves up.
    body = Body(None)
    for answer in answers:
        for node in tree.branches(answer):
            body.value(node)
    dead, whole = map(body.value, answers)
    statements = [*body.statements, f"dead = {dead}", f"all_visible = {whole}"]
    only_masks = visible != tree.ONE and not unmasked.uses(tree.KEY, tree.SAME_DOC, tree.FORGET)
    return {"JUDGE": "; ".join(statements), "SCORES": not only_masks}


@cache
def unscaled(node: Node) -> Node:
    """The tree with a plain x for the score, which attention's code would scale."""
    if not node.uses(tree.SCORE):
        return node
    return PRODUCT if node == tree.SCORE else tree.apply(node.op, *map(unscaled, node.args))


@cache
def activation_defines(mlp: str, fast: bool = True) -> dict[str, str | int]:
    """Those that put another activation in GELU's place."""
    activation = activation_of(mlp)
    if activation is None:
        return {}
    nodes = [unscaled(activation), unscaled(derivative(activation, tree.SCORE))]
    return {"ACTIVATION": filling_out(nodes, None), "FAST": fast, "PACKED": False}
