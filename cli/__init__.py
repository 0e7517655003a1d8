"""What a user sees: flags, progress, the run folder, plots, and MPI ranks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "cli":  # in a clone
    from errors import Mistake
else:  # installed, as llmcupy.cli
    from ..errors import Mistake

__all__ = ["Mistake"]
