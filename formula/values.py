"""A tree's value in NumPy: what each function of the language means."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tree import SCORE, Node

Values = NDArray[Any]
MEANINGS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "negative": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "where": np.where,
}


def evaluate(tree: Node, variables: Mapping[str, Any], learned: Sequence[Any] = ()) -> Values:
    """In the type of the scores, variables["s"]. What they take no part in is done in float64.

    An exact node has its arguments and its result rounded to fp32, as in the kernels.
    """
    score_type = variables["s"].dtype
    known: dict[Node, Any] = {}  # slopes use the same branch many times

    def value(node: Node) -> Any:
        if node.op == "number":
            return node.value
        if node.op == "variable":
            return variables[node.name]
        if node.op == "learned":
            return learned[int(node.value)]
        if node not in known:
            known[node] = operate(node, [value(arg) for arg in node.args])
        return known[node]

    def operate(node: Node, args: list[Any]) -> Any:
        meaning = MEANINGS[node.op]
        if node.exact:
            return np.float32(meaning(*(np.float32(arg).astype(np.float64) for arg in args)))
        dtype = score_type if node.uses(SCORE) else np.float64
        return meaning(*(np.asarray(arg, dtype) for arg in args))

    with np.errstate(all="ignore"):  # a future key's weight may be anything, as it is masked later
        return np.asarray(value(tree), score_type)
