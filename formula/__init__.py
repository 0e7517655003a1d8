"""Attention's weights as a formula: its tree, its parser, its slopes, and its value in NumPy.

model/ and kernels/ both stand on this folder, and it imports neither.
"""
# ruff: noqa: F401
# mypy: implicit-reexport

from .mlp import activation_of, usual_spelling
from .names import NAMED, Learned, default_temperature, formula_of, parse_learned
from .parser import parse, parse_activation
from .slopes import slope
from .tiles import always_holds, can_skip, is_dead
from .tree import Formula, Node
from .values import evaluate
