"""A training step: gradients over micro-batches and ranks, clipping and AdamW; and the learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .activations import activation_bytes
from .config import Config
from .gpt2 import GPT2, Scorer
from .parameters import Parameters, decayed_chunks, layout

if TYPE_CHECKING:
    from kernels import Backend
    from kernels.collective import GradientSum

BETA1, BETA2, EPSILON, MAX_NORM = 0.9, 0.95, 1e-8, 1.0
SCHEDULES: dict[
    str, Callable[[float], float]
] = {  # from progress after warm-up to the share of the fall still to come
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
    "wsd": lambda progress: 1 - math.sqrt(max(5 * progress - 4, 0)),
}


def learning_rate(
    step: int, steps: int, peak: float, warmup: int, schedule: str, final_fraction: float
) -> float:
    if step < warmup:
        return peak * (step + 1) / warmup
    start = 0 if schedule == "wsd" else warmup  # wsd's last fifth is of the whole run, as in llm.c
    return peak * (
        final_fraction
        + (1 - final_fraction) * SCHEDULES[schedule]((step - start) / max(steps - start, 1))
    )


def training_bytes(config: Config, ops: Backend, batch: int, seq: int) -> int:
    """What a model and its Trainer take of the back end's memory."""
    per_weight = 4 * ops.wide.itemsize + (ops.dtype.itemsize if ops.dtype != ops.wide else 0)
    working = ops.working_bytes(batch, seq, config.heads, config.width)
    return layout(config)[1] * per_weight + activation_bytes(config, ops, batch, seq) + working


class Trainer(Scorer):
    def __init__(
        self,
        model: GPT2,
        batch: int,
        seq: int,
        weight_decay: float,
        across_ranks: GradientSum | None = None,
    ) -> None:
        super().__init__(model, batch, seq, training=True)
        ops = self.ops
        self.batch, self.weight_decay, self.across_ranks = batch, weight_decay, across_ranks
        self.grads, self.m, self.v = (Parameters(model.config, ops, ops.wide) for _ in range(3))
        decayed = decayed_chunks(model.config)
        self.decayed = ops.zeros(decayed.shape, decayed.dtype)
        ops.write(self.decayed, decayed)
        # What changes from step to step lives in the back end's memory, so that a step can be replayed as a graph.
        self.settings, self.result = ops.zeros(9, ops.wide), ops.zeros(2, ops.wide)
        self.loss_sum, self.norm = self.result[:1], self.result[1:]
        self.replay = {}
        for first, last in product((False, True), repeat=2):
            work = partial(self.micro_step, first, last)
            self.replay[first, last] = (
                work if last and across_ranks and across_ranks.on_host else ops.graph(work)
            )

    def micro_step(self, first: bool, last: bool) -> None:
        ops, model, acts, grads = self.ops, self.model, self.acts, self.grads
        ranks = self.across_ranks if last else None
        model.forward(acts)
        model.head(acts, grads, add=not first)
        ops.total(self.loss_sum, acts.losses, add=not first)
        model.backward(
            acts, grads, add=not first, done=ranks.start if ranks else lambda bucket: None
        )
        if ranks:
            ranks.start(self.loss_sum)
            ranks.finish()
        if last:
            state = model.params.flat, model.master.flat, self.m.flat, self.v.flat
            ops.adamw(*state, self.norm, grads.flat, self.decayed, self.settings)

    def start_step(self, inputs: NDArray[Any], targets: NDArray[Any], step: int, lr: float) -> None:
        """Set off update number `step`, from 0, on a whole number of micro-batches. A GPU works on meanwhile."""
        count = len(inputs) // self.batch
        self.share = 1 / (
            count * (self.across_ranks.ranks if self.across_ranks else 1)
        )  # of one micro-batch
        corrections = 1 - BETA1 ** (step + 1), 1 - BETA2 ** (step + 1)
        settings = lr, self.weight_decay, BETA1, BETA2, *corrections, EPSILON, MAX_NORM, self.share
        self.ops.write(self.settings, np.array(settings))
        for index in range(count):
            rows = slice(index * self.batch, (index + 1) * self.batch)
            self.ops.write(self.acts.tokens, np.stack([inputs[rows], targets[rows]]))
            self.replay[index == 0, index == count - 1]()

    def finish_step(self) -> tuple[float, float]:
        """The step's mean loss and its gradient's norm before clipping. If that is not finite, no weight changed."""
        loss_sum, norm = self.ops.read(self.result).tolist()
        return loss_sum * self.share / len(self.acts.losses), norm

    def profile(self, inputs: NDArray[Any], targets: NDArray[Any]) -> str:
        """Each kernel's share of a step of one micro-batch. The weights stay as they are, the moments do not."""
        self.start_step(inputs[: self.batch], targets[: self.batch], step=0, lr=0)
        return self.ops.profile(partial(self.micro_step, True, True))
