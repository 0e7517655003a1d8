"""GPT-2: its settings, weights, forward and backward, optimizer and files."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "model":  # in a clone
    import formula
    from errors import Mistake
    from kernels.interface import CHUNK, MLP_RATIO
else:  # installed, as llmcupy.model
    from .. import formula
    from ..errors import Mistake
    from ..kernels.interface import CHUNK, MLP_RATIO

__all__ = ["CHUNK", "MLP_RATIO", "Mistake", "formula"]
