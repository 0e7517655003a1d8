"""From text to tokens, shards and batches."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "data":  # in a clone
    from errors import Mistake
else:  # installed, as llmcupy.data
    from ..errors import Mistake

__all__ = ["Mistake"]
