"""A tree's value in NumPy: what each function of the language means."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmcupy.kernels.formula.tree import SCORE, Node

Values = NDArray[Any]
PIECE = 2**16  # scores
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
    """Every branch of a tree takes an array, so large scores go a few rows at a time."""
    scores = variables["s"]
    names = [leaf.name for leaf in tree.leaves if leaf.op == "variable"]
    by_row = [name for name in names if np.shape(variables[name])[-2:-1] > (1,)]
    if scores.size <= PIECE or not tree.args or not by_row:
        return evaluate_at_once(tree, variables, learned)
    count = math.ceil(scores.size / PIECE)
    pieces = {name: np.array_split(variables[name], count, axis=-2) for name in by_row}
    results = []
    for index in range(count):
        rows = {name: pieces[name][index] for name in by_row}
        results.append(evaluate_at_once(tree, {**variables, **rows}, learned))
    return np.concatenate(results, axis=-2)


def evaluate_at_once(tree: Node, variables: Mapping[str, Any], learned: Sequence[Any]) -> Values:
    """In the type of the scores, variables["s"]. What they take no part in is done in float64.

    An exact node has its arguments and its result rounded to fp32, as in the kernels.
    """
    score_type = variables["s"].dtype
    known: dict[Node, Any] = {}  # derivatives use the same branch many times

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
        result = np.asarray(value(tree), score_type)
    known.clear()  # which `value` would keep until the next garbage collection
    return result
