"""GPT-2: its settings, weights, forward and backward, optimizer and files.

The core:  config.py, parameters.py, block.py, activations.py, gpt2.py, optimizer.py, step.py
Options:   dropout.py, fp8.py and muon.py, each of which enters in step.py's Trainer
Around it: decoder.py and sampling.py write text, and formats/ reads and writes models
"""
# ruff: noqa: F401
# mypy: implicit-reexport

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "model":  # in a clone
    import compat
    import formula
    from errors import Mistake
    from kernels.interface import (
        CHUNK,
        MLP_RATIO,
        Array,
        Backend,
        Dropout,
        Fp8,
        Head,
        Matmuls,
        Site,
    )
else:  # installed, as llmcupy.model
    from .. import compat, formula
    from ..errors import Mistake
    from ..kernels.interface import (
        CHUNK,
        MLP_RATIO,
        Array,
        Backend,
        Dropout,
        Fp8,
        Head,
        Matmuls,
        Site,
    )

compat.serve(__name__)
