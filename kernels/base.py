"""What kernels/ takes from the project's root, under either of the root's names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "kernels":  # in a clone
    import compat
    import formula
    from errors import Mistake
    from formula import tree
else:  # installed, as llmcupy.kernels
    from .. import compat, formula
    from ..errors import Mistake
    from ..formula import tree

__all__ = ["Mistake", "compat", "formula", "tree"]
