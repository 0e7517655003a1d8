"""Attention's weights as a formula: its tree, its parser, its slopes, and its value in NumPy.

model/ and kernels/ both stand on this folder, and it imports neither.
"""

from .mlp import activation_of, usual_spelling
from .names import NAMED, Learned, default_temperature, formula_of, parse_learned
from .parser import parse, parse_activation
from .slopes import slope
from .tree import Formula, Node
from .values import evaluate

__all__ = [
    "NAMED",
    "Formula",
    "Learned",
    "Node",
    "activation_of",
    "default_temperature",
    "evaluate",
    "formula_of",
    "parse",
    "parse_activation",
    "parse_learned",
    "slope",
    "usual_spelling",
]
