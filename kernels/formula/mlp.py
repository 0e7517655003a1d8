"""The MLP's activation: a name, or a formula of x."""

import ast

from llmcupy import Mistake
from llmcupy.kernels.formula.parser import parse_activation
from llmcupy.kernels.formula.tree import Node

ACTIVATIONS = {"relu": "relu(x)", "relu2": "relu(x)**2"}  # and gelu, which has code of its own


def activation_of(mlp: str) -> Node | None:
    """None for gelu."""
    if mlp == "gelu":
        return None
    if not isinstance(mlp, str) or (mlp.isidentifier() and mlp not in ["x", *ACTIVATIONS]):
        choices = f"gelu, {', '.join(ACTIVATIONS)} or a formula of x"
        raise Mistake(f"--mlp must be {choices}, not {str(mlp)[:40]!a}")
    return parse_activation(ACTIVATIONS.get(mlp, mlp))


def usual_spelling(mlp: str) -> str:
    """Its name if it has one, or else the formula as Python spaces it."""
    names = {activation_of(name): name for name in ["gelu", *ACTIVATIONS]}
    return names.get(activation_of(mlp)) or ast.unparse(ast.parse(" ".join(mlp.split())))
