"""A training step: forward and backward for each micro-batch, the sum over ranks, one update."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from .activations import Counter
from .config import Config
from .dropout import Dropouts
from .fp8 import Fp8Matmuls
from .gpt2 import GPT2, Scorer
from .muon import Muon
from .optimizer import AdamW, Recipe
from .parameters import Group, Parameters, Weights

if TYPE_CHECKING:
    from kernels import Backend
    from kernels.runtime.collective import GradientSum

DEFAULT_RECIPE = Recipe()
OPTIMIZERS = {"adamw": AdamW, "muon": Muon}


class Trainer(Scorer):
    def __init__(
        self,
        model: GPT2,
        batch: int,
        seq: int,
        weight_decay: float,
        across_ranks: GradientSum | None = None,
        recipe: Recipe = DEFAULT_RECIPE,
    ) -> None:
        super().__init__(model, batch, seq, training=True, fp8=recipe.fp8)
        ops = self.ops
        self.batch = batch
        self.weight_decay = weight_decay
        self.recipe = recipe
        self.across_ranks = across_ranks
        self.grads = Parameters(model.config, ops, ops.wide)
        self.optimizer = OPTIMIZERS[recipe.optimizer](model, weight_decay, recipe)

        # Dropout and FP8 enter here. They change only the parts that a step goes through, and not
        # those of validation, which is Scorer's.
        acts = self.step_acts = self.acts.twin()
        self.dropouts = Dropouts(acts, recipe.dropout, recipe.seed) if recipe.dropout else None
        self.fp8 = Fp8Matmuls(acts, model.params) if recipe.fp8 else None
        if acts.layers[0].attention.tiles is not None:
            acts.tile_counts = ops.zeros(2, np.uint64)

        # The head gives the gradient of a micro-batch's mean loss. Micro-batches and ranks add
        # theirs up, and the optimizer multiplies that sum by each one's share of the step.
        self.share = 1.0

        # A step's two results are neighbours, so that one copy brings both to the host.
        self.result = ops.zeros(2, ops.wide)
        self.loss_sum = self.result[:1]
        self.norm = self.result[1:]

        # A micro-batch is the step's first, its last, both or neither. Each case is one graph: its
        # launches are recorded once, and then replayed at almost no cost to Python.
        self.replay = {}
        for first, last in product((False, True), repeat=2):
            work = partial(self.micro_step, first, last)
            # A sum over ranks by way of the host cannot be recorded.
            needs_host = last and across_ranks and across_ranks.on_host
            self.replay[first, last] = work if needs_host else ops.graph(work)

    def micro_step(self, first: bool, last: bool) -> None:
        """The first micro-batch overwrites the gradients, and the others add to them."""
        model = self.model
        acts = self.step_acts
        add = not first
        if first and self.fp8:
            self.fp8.cast_weights()
        model.forward(acts)
        model.head(acts, self.grads, add)
        self.ops.total(self.loss_sum, acts.losses, add)
        if last and self.across_ranks:
            # The ranks sum each finished bucket while the backward goes on below it.
            model.backward(acts, self.grads, add, done=self.across_ranks.start)
            self.across_ranks.start(self.loss_sum)
            if self.fp8:
                self.across_ranks.start(self.fp8.state.flat)
            self.across_ranks.finish()
        else:
            model.backward(acts, self.grads, add, done=lambda bucket: None)
        if last:
            self.optimizer.update(model, self.grads, self.norm)

    def start_step(
        self,
        inputs: NDArray[Any],
        targets: NDArray[Any],
        step: int,
        lr: float,
        muon_lr: float | None = None,
    ) -> None:
        """Set off update number `step`, from 0, on whole micro-batches. A GPU works meanwhile.

        Muon's matrices go at `muon_lr`, or without one at `lr`.
        """
        count = len(inputs) // self.batch
        ranks = self.across_ranks.ranks if self.across_ranks else 1
        rank = self.across_ranks.rank if self.across_ranks else 0
        self.share = 1 / (count * ranks)
        self.optimizer.prepare(step, lr, lr if muon_lr is None else muon_lr, self.share)
        if self.fp8:
            self.fp8.prepare(ranks)
        for index in range(count):
            rows = slice(index * self.batch, (index + 1) * self.batch)
            # A GPU works in order, so this copy waits until the last micro-batch is done.
            self.acts.write_tokens(inputs[rows], targets[rows])
            if self.dropouts:
                self.dropouts.prepare(step, sequence=rank * len(inputs) + rows.start)
            self.replay[index == 0, index == count - 1]()

    def finish_step(self) -> tuple[float, float]:
        """Wait for the step's mean loss, and its gradient's norm before clipping.

        If that norm is not finite, no weight has changed.
        """
        loss_sum, norm = self.ops.read(self.result).tolist()
        return loss_sum * self.share / len(self.acts.losses), norm

    def tile_share(self) -> float | None:
        """Of attention's tiles since the last call, those computed. None unless it skips any."""
        counts = self.step_acts.tile_counts
        if counts is None:
            return None
        computed, whole = self.ops.read(counts).tolist()
        self.ops.write(counts, np.zeros(2))
        return round(computed / whole, 4) if whole else None

    def state(self) -> dict[str, Group]:
        """What a checkpoint must hold, beside the weights."""
        return self.optimizer.state() | ({"fp8": self.fp8.state} if self.fp8 else {})

    def profile(self, inputs: NDArray[Any], targets: NDArray[Any]) -> str:
        """Each kernel's share of a step of one micro-batch. It spoils the optimizer's state."""
        self.start_step(inputs[: self.batch], targets[: self.batch], step=0, lr=0)
        return self.ops.profile(partial(self.micro_step, True, True))

    def close(self) -> None:
        """End training. The graphs go first: NCCL waits for every graph that holds its calls."""
        self.replay.clear()
        if self.across_ranks:
            self.across_ranks.close()


def training_bytes(
    config: Config, ops: Backend, batch: int, seq: int, recipe: Recipe = DEFAULT_RECIPE
) -> int:
    """What a model and its Trainer take of the back end's memory."""

    def count(layers: int) -> int:
        counter = Counter(ops)
        no_weights: Weights = defaultdict(lambda: np.zeros(0))
        model = GPT2(replace(config, layers=layers), cast("Backend", counter), no_weights)
        Trainer(model, batch, seq, 0.0, recipe=recipe)
        return counter.bytes

    # Every layer takes the same, so a model of any depth is counted at once.
    shallow = count(1)
    buffers = shallow + (config.layers - 1) * (count(2) - shallow)
    return buffers + ops.working_bytes(batch, seq, config.heads, config.width)
