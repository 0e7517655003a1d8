"""Muon: each matrix moves along its momentum, made nearly orthogonal. AdamW takes the rest."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from . import Array
from .activations import on_device
from .gpt2 import GPT2
from .optimizer import AdamW, Recipe
from .parameters import Group, Parameters, tensors


class MuonSettings(NamedTuple):
    """One step's numbers, in the order in which the back ends read them."""

    lr: float
    decay: float
    beta: float  # the share of the momentum that a step keeps
    max_norm: float
    scale: float  # from the sum of the micro-batches' gradients to their mean


class Muon(AdamW):
    groups = ("embedding", "vector")

    def __init__(self, model: GPT2, weight_decay: float, recipe: Recipe) -> None:
        super().__init__(model, weight_decay, recipe)
        ops = model.ops
        table = {name: row for name, row in tensors(model.config).items() if row.group == "matrix"}
        self.momentum = Group(table, ops, ops.wide)
        self.muon_settings = ops.zeros(len(MuonSettings._fields), ops.wide)

        # Matrices of one shape, from all layers, are worked on together. Note where each starts,
        # in the weights and in the momentum.
        starts = defaultdict(list)
        for name, tensor in table.items():
            rows = tensor.shape[0] // tensor.parts
            columns = tensor.shape[1]
            offsets = np.array([model.master.offsets[name], self.momentum.offsets[name]], np.int64)
            for part in range(tensor.parts):
                starts[rows, columns].append(offsets + part * rows * columns)

        # The shapes take turns in one work space.
        sizes = {(m, n): 3 * len(places) * m * n for (m, n), places in starts.items()}
        work = ops.zeros(max(sizes.values()), ops.dtype)
        self.stacks = [
            (work[: sizes[m, n]].reshape(3, len(places), m, n), on_device(ops, np.array(places)))
            for (m, n), places in starts.items()
        ]

    def state(self) -> dict[str, Group]:
        return super().state() | {"momentum": self.momentum}

    def prepare(self, step: int, lr: float, muon_lr: float, scale: float) -> None:
        super().prepare(step, lr, muon_lr, scale)
        beta = self.recipe.muon_beta
        settings = MuonSettings(muon_lr, self.weight_decay, beta, self.recipe.max_norm, scale)
        self.momentum.ops.write(self.muon_settings, np.array(settings))

    def update(self, model: GPT2, grads: Parameters, norm: Array) -> None:
        super().update(model, grads, norm)  # which also finds the norm, over all tensors
        for work, starts in self.stacks:
            model.ops.muon(
                params=model.params.flat,
                master=model.master.flat,
                momentum=self.momentum.flat,
                work=work,
                starts=starts,
                grads=grads.flat,
                norm=norm,
                settings=self.muon_settings,
            )
