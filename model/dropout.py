"""Dropout, at each place where something joins the residual stream. AddNorm's kernels apply it."""

import numpy as np

from . import Dropout
from .activations import Activations


class Dropouts:
    """Making one gives every AddNorm of `acts` its Dropout."""

    def __init__(self, acts: Activations, rate: float, seed: int) -> None:
        self.ops = acts.ops
        self.seed = seed % 2**32
        self.counters = acts.new(3, dtype=np.uint32)  # what decides which values are dropped
        acts.dbranch = acts.new(acts.rows, acts.config.width)
        norms = [norm for block in acts.layers for norm in (block.norm1, block.norm2)]
        for place, norm in enumerate([*norms, acts.final_norm]):
            norm.dropout = Dropout(rate, place, acts.seq, self.counters, acts.dbranch)

    def prepare(self, step: int, sequence: int) -> None:
        """For a micro-batch whose first sequence has this number within the whole step."""
        self.ops.write(self.counters, np.array([self.seed, step, sequence]))
