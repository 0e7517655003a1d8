"""A tree's derivative, as another tree, by the rules of calculus."""

from functools import cache

from .tree import COMPARISONS, ONE, ZERO, Node, apply, negative, number, over, plus, times, where


@cache
def slope(node: Node, leaf: Node) -> Node:
    """The derivative of `node` with respect to `leaf`: the score, or a learned scalar."""
    if node == leaf:
        return ONE
    if not node.uses(leaf) or node.op in (*COMPARISONS, "//"):
        return ZERO

    # The node is a function of a, or of a and b, whose own slopes are da and db.
    slopes = [slope(arg, leaf) for arg in node.args]
    a = node.args[0]
    b = node.args[-1]
    da = slopes[0]
    db = slopes[-1]
    match node.op:
        case "+":
            return plus(da, db)
        case "-":
            return plus(da, negative(db))
        case "negative":
            return negative(da)
        case "*":
            return plus(times(da, b), times(a, db))
        case "/":
            return over(plus(da, negative(times(node, db))), b)
        case "%":
            return plus(da, negative(times(apply("//", a, b, exact=node.exact), db)))
        case "**":
            by_exponent = where(node, times(node, apply("log", a)), ZERO)
            return plus(power_slope(a, b, leaf, da), times(by_exponent, db))
        case "relu":
            return times(apply(">", a, ZERO), da)
        case "abs":
            return times(apply("-", apply(">", a, ZERO), apply("<", a, ZERO)), da)
        case "exp":
            return times(node, da)
        case "log":
            return steep(over(ONE, a), da)
        case "sqrt":
            return steep(over(number(0.5), node), da)
        case "tanh":
            return times(apply("-", ONE, times(node, node)), da)
        case "sigmoid":
            return times(times(node, apply("-", ONE, node)), da)
        case "softplus":
            return times(apply("sigmoid", a), da)
        case "min":
            return where(apply("<", a, b), da, db)
        case "max":
            return where(apply(">", a, b), da, db)
        case "where":
            return where(a, slopes[1], slopes[2])
    raise NotImplementedError(f"{node.op} has no slope")


def power_slope(base: Node, exponent: Node, leaf: Node, dbase: Node) -> Node:
    """The part of a power's slope that comes through its base."""
    if exponent.op != "number" or exponent.value < 1:
        lower = apply("**", base, apply("-", exponent, ONE))
        return steep(times(exponent, lower), dbase)
    if base.op == "relu" and exponent.value > 1:  # the lower power is already 0 where ReLU is flat
        dbase = slope(base.args[0], leaf)
    lower = base if exponent.value == 2 else apply("**", base, number(exponent.value - 1))
    return times(times(exponent, lower), dbase)


def steep(outer: Node, inner: Node) -> Node:
    """outer * inner, but 0 where inner is, though outer be infinite: sqrt(relu(s)) at s < 0."""
    if inner.op == "number":
        return times(outer, inner)
    return where(inner, times(outer, inner), ZERO)
