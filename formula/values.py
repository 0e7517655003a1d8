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
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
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
    """In the type of the scores, variables["s"]. What they take no part in is done in float64."""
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
            dtype = score_type if node.uses(SCORE) else np.float64
            known[node] = MEANINGS[node.op](*(np.asarray(value(arg), dtype) for arg in node.args))
        return known[node]

    with np.errstate(all="ignore"):  # a future key's weight may be anything, as it is masked later
        return np.asarray(value(tree), score_type)
