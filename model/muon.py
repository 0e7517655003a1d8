"""Muon for the layers' matrices, and AdamW for the rest. kernels/muon.py has the mathematics."""

from collections import defaultdict

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.muon import MuonSettings
from llmcupy.model.model import Model
from llmcupy.model.optimizer import AdamW, Recipe, on_device
from llmcupy.model.tensors import Group


class Muon(AdamW):
    groups = ("embedding", "vector")

    def __init__(self, model: Model, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        ops = model.ops
        table = {name: tensor for name, tensor in model.table.items() if tensor.group == "matrix"}
        self.momentum = Group(table, ops, ops.wide)
        self.muon_settings = ops.zeros(len(MuonSettings._fields), ops.wide)

        # Matrices of one shape, from all layers, are worked on together. Note where each starts,
        # in the weights and in the momentum.
        starts = defaultdict(list)
        for name, tensor in table.items():
            rows = tensor.shape[0] // tensor.matrices
            columns = tensor.shape[1]
            offsets = np.array([model.master.offsets[name], self.momentum.offsets[name]], np.int64)
            for index in range(tensor.matrices):
                starts[rows, columns].append(offsets + index * rows * columns)
        self.stacks = {shape: on_device(ops, np.array(places)) for shape, places in starts.items()}

    def state(self) -> dict[str, Group]:
        return super().state() | {"momentum": self.momentum}

    def prepare(self, step: int, lr: float, muon_lr: float, scale: float) -> None:
        super().prepare(step, lr, muon_lr, scale)
        recipe = self.recipe
        settings = MuonSettings(
            muon_lr, recipe.weight_decay, recipe.muon_beta, recipe.max_norm, scale
        )
        self.model.ops.write(self.muon_settings, np.array(settings))

    def update(self, grads: Group, norm: Array) -> None:
        super().update(grads, norm)  # which also finds the norm, over all tensors
        model = self.model
        weights = model.params.flat, model.master.flat, self.momentum.flat
        settings = self.muon_settings, self.recipe.muon_even
        for shape, starts in self.stacks.items():
            model.ops.muon(*weights, shape, starts, grads.flat, norm, *settings)
