"""From gradients to new weights: the recipe, AdamW, and the learning rate's schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from . import Array, Mistake
from .activations import on_device
from .gpt2 import GPT2
from .parameters import Group, Parameters, chunks_in, decayed_chunks, tensors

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
    """How to train, apart from the learning rates and the weight decay."""

    beta1: float = 0.9  # the share of AdamW's mean gradient that a step keeps
    beta2: float = 0.95  # the same for its mean squared gradient
    clip: float = 1.0  # a gradient with a larger norm is scaled down to this; 0 for never
    optimizer: str = "adamw"  # or "muon"
    dropout: float = 0.0  # the share of the embeddings' and branches' values that training drops
    seed: int = 0  # of dropout's masks
    fp8: bool = False  # whether the large products are in FP8
    muon_beta: float = 0.95  # the share of Muon's momentum that a step keeps

    def __post_init__(self) -> None:
        for name in ("beta1", "beta2", "dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise Mistake(f"--{name} must be from 0 to below 1, not {getattr(self, name)}")
        if not self.clip >= 0:
            raise Mistake(f"--clip must be above 0, or 0 for no clipping, not {self.clip}")
        if self.optimizer not in ("adamw", "muon"):
            raise Mistake(f"--optimizer must be adamw or muon, not {self.optimizer!r}")

    @property
    def max_norm(self) -> float:
        return min(self.clip or math.inf, 1e30)  # fp32's sum of squares overflows before that


class AdamWSettings(NamedTuple):
    """One step's numbers, in the order in which the back ends read them."""

    lr: float
    decay: float
    beta1: float
    beta2: float
    correction1: float  # m starts at zero, and has reached this share of its size
    correction2: float  # the same for v
    epsilon: float
    max_norm: float
    scale: float  # from the sum of the micro-batches' gradients to their mean


class AdamW:
    """Moves each weight by its mean gradient, over the root of its mean squared gradient."""

    groups: tuple[str, ...] = ("embedding", "matrix", "vector")  # the tensors that it updates

    def __init__(self, model: GPT2, weight_decay: float, recipe: Recipe) -> None:
        ops = model.ops
        config = model.config
        self.weight_decay = weight_decay
        self.recipe = recipe
        mine = chunks_in(config, self.groups)
        self.m: Group  # the gradient's running mean
        self.v: Group  # its square's
        if mine.all():
            self.m = Parameters(config, ops, ops.wide)
            self.v = Parameters(config, ops, ops.wide)
            self.chunks = None
        else:  # beside Muon
            table = {name: row for name, row in tensors(config).items() if row.group in self.groups}
            self.m = Group(table, ops, ops.wide)
            self.v = Group(table, ops, ops.wide)
            self.chunks = on_device(ops, np.flatnonzero(mine).astype(np.int32))
        # Weight decay is for embeddings and matrices, and spares gains and biases.
        self.decayed = on_device(ops, decayed_chunks(config)[mine])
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
            decay=self.weight_decay,
            beta1=recipe.beta1,
            beta2=recipe.beta2,
            correction1=1 - recipe.beta1 ** (step + 1),
            correction2=1 - recipe.beta2 ** (step + 1),
            epsilon=EPSILON,
            max_norm=recipe.max_norm,
            scale=scale,
        )
        self.m.ops.write(self.settings, np.array(settings))

    def update(self, model: GPT2, grads: Parameters, norm: Array) -> None:
        """Change the weights, unless the gradient's norm, which goes to norm[0], is not finite."""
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
