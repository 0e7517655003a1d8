"""From gradients to new weights: the recipe, AdamW, and the learning rate's schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmcupy.kernels.adamw import AdamWSettings
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.model.model import Model
from llmcupy.model.tensors import Group

EPSILON = 1e-8

# From the progress after warm-up, 0 to 1, to the share of the rate's fall that is still to come.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
    # Warm-up, stable, decay: flat until the last fifth.
    "wsd": lambda progress: 1 - math.sqrt(max(5 * progress - 4, 0)),
    "trapezoid": lambda progress: min(2 - 2 * progress, 1),
}


def learning_rate(
    step: int, steps: int, peak: float, warmup: int, schedule: str, final_fraction: float
) -> float:
    if step < warmup:
        return peak * (step + 1) / warmup
    start = 0 if schedule == "wsd" else warmup  # wsd's last fifth is of the whole run, as in llm.c
    progress = (step - start) / max(steps - start, 1)
    return peak * (final_fraction + (1 - final_fraction) * SCHEDULES[schedule](progress))


@dataclass(frozen=True)
class Recipe:
    """How to train, apart from the learning rates."""

    weight_decay: float = 0.0
    beta1: float = 0.9  # the share of AdamW's mean gradient that a step keeps
    beta2: float = 0.95  # the same for its mean squared gradient
    clip: float = 1.0  # a gradient with a larger norm is scaled down to this; 0 for never
    optimizer: str = "adamw"  # or "muon"
    dropout: float = 0.0  # the share of the embeddings' and branches' values that training drops
    seed: int = 0  # of dropout's masks
    fp8: bool = False  # whether the large matmuls are in FP8
    muon_beta: float = 0.95  # the share of Muon's momentum that a step keeps
    muon_even: bool = False  # whether its update is made more even, as kernels/muon.py says
    sampled_softmax: int = 0  # how many tokens the head scores; 0 for all

    @property
    def max_norm(self) -> float:
        return min(self.clip or math.inf, 1e30)  # fp32's sum of squares overflows before that


def on_device(ops: Backend, values: Array) -> Array:
    """A new buffer with these values."""
    array = ops.zeros(values.shape, values.dtype)
    ops.write(array, values)
    return array


class AdamW:
    """Moves each weight by its mean gradient, over the root of its mean squared gradient."""

    groups: tuple[str, ...] = ("embedding", "matrix", "vector")  # the tensors that it updates

    def __init__(self, model: Model, recipe: Recipe) -> None:
        ops = model.ops
        self.model = model
        self.recipe = recipe
        own = {name: tensor for name, tensor in model.table.items() if tensor.group in self.groups}
        self.m = Group(own, ops, ops.wide)  # the gradient's running mean
        self.v = Group(own, ops, ops.wide)  # its square's

        # The group of each chunk of the flat weights. Weight decay spares gains and biases.
        tensors = model.table.values()
        groups = np.repeat(
            [tensor.group for tensor in tensors], [tensor.chunks for tensor in tensors]
        )
        is_own = np.isin(groups, self.groups)
        self.decayed = on_device(ops, (groups[is_own] != "vector").astype(np.uint8))
        self.chunks = (
            None if is_own.all() else on_device(ops, np.flatnonzero(is_own).astype(np.int32))
        )
        self.settings = ops.zeros(len(AdamWSettings._fields), ops.wide)

    def state(self) -> dict[str, Group]:
        """What a checkpoint must hold, beside the weights."""
        return {"m": self.m, "v": self.v}

    def prepare(self, step: int, lr: float, muon_lr: float, scale: float) -> None:
        """Put this step's numbers in the back end's memory, where a graph's replay finds them.

        `muon_lr` is for Muon, which extends this class.
        """
        recipe = self.recipe
        settings = AdamWSettings(
            lr=lr,
            decay=recipe.weight_decay,
            beta1=recipe.beta1,
            beta2=recipe.beta2,
            correction1=1 - recipe.beta1 ** (step + 1),
            correction2=1 - recipe.beta2 ** (step + 1),
            epsilon=EPSILON,
            max_norm=recipe.max_norm,
            scale=scale,
        )
        self.model.ops.write(self.settings, np.array(settings))

    def update(self, grads: Group, norm: Array) -> None:
        """Change the weights, unless the gradient's norm, which goes to norm[0], is not finite."""
        model = self.model
        model.ops.adamw(
            params=model.params.flat,
            master=model.master.flat,
            m=self.m.flat,
            v=self.v.flat,
            norm=norm,
            grads=grads.flat,
            decayed=self.decayed,
            settings=self.settings,
            chunks=self.chunks,
        )
