"""GPT-2: its settings, weights, forward and backward, optimizer and files."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "model":  # in a clone
    import formula
    from errors import Mistake
    from kernels.interface import CHUNK, MLP_RATIO, Dropout, Fp8
else:  # installed, as llmcupy.model
    from .. import formula
    from ..errors import Mistake
    from ..kernels.interface import CHUNK, MLP_RATIO, Dropout, Fp8

__all__ = ["CHUNK", "MLP_RATIO", "Dropout", "Fp8", "Mistake", "formula"]
