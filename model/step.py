"""A training step: forward and backward for each micro-batch, the sum over ranks, one update."""

from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.dropout import Mask
from llmcupy.kernels.runtime.collective import GradientSum
from llmcupy.model import stream as streams
from llmcupy.model.config import Config
from llmcupy.model.fp8 import Fp8Matmuls
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.model import Model, Scorer
from llmcupy.model.muon import Muon
from llmcupy.model.optimizer import AdamW, Recipe
from llmcupy.model.parameters import tensors
from llmcupy.model.sampled_softmax import SampledSoftmax
from llmcupy.model.tensors import Group, flat_size

OPTIMIZERS = {"adamw": AdamW, "muon": Muon}


def with_options(stream: streams.Stream, recipe: Recipe) -> streams.Stream:
    """Dropout and FP8 enter here, before the parts are built."""
    if recipe.dropout:
        stream.dropout = Mask(
            recipe.dropout, seq=stream.seq, counters=stream.new(3, dtype=np.uint32)
        )
    if recipe.fp8:
        rows = stream.rows, min(stream.rows, streams.HEAD_ROWS)
        stream.fp8 = Fp8Matmuls(stream.ops, tensors(stream.config), *rows, stream.shared)
    return stream


def sampled_softmax(network: GPT2, recipe: Recipe) -> SampledSoftmax | None:
    is_sampled = 0 < recipe.sampled_softmax < network.stream.config.vocab
    return SampledSoftmax(network, recipe.sampled_softmax) if is_sampled else None


class Trainer(Scorer):
    def __init__(
        self, model: Model, batch: int, seq: int, recipe: Recipe, ranks: GradientSum | None = None
    ) -> None:
        ops = model.ops
        self.recipe = recipe
        self.ranks = ranks
        self.grads = Group(model.table, ops, ops.wide)
        self.optimizer = OPTIMIZERS[recipe.optimizer](model, recipe)
        super().__init__(model, with_options(model.stream(batch, seq, self.grads.padded), recipe))
        self.softmax = sampled_softmax(self.network, recipe)
        if self.softmax and ops.is_gpu:
            self.softmax.compile()

        # The ranks sum their gradients a bucket at a time: the embeddings', and each layer's.
        starts = [self.grads.offsets[block.norm1.gain.name] for block in self.network.blocks]
        cuts = pairwise([0, *starts, self.grads.flat.size])
        self.buckets = [self.grads.flat[start:end] for start, end in cuts]

        # A step's two results are neighbours, so that one copy brings both to the host.
        self.result = ops.zeros(2, ops.wide)
        self.loss_sum = self.result[:1]
        self.norm = self.result[1:]

        self.tile_counts = self.network.blocks[0].attention.call.counts

        # A micro-batch is the step's first, its last, both or neither. Each case is one graph: its
        # launches are recorded once, and then replayed at almost no cost to Python.
        self.replay = {}
        for first, last, softmax in product((False, True), (False, True), {None, self.softmax}):
            work = partial(self.micro_step, first, last, softmax)
            needs_host = last and ranks and ranks.on_host  # which cannot be recorded
            self.replay[first, last, softmax] = work if needs_host else ops.device.graph(work)

    def micro_step(self, first: bool, last: bool, softmax: SampledSoftmax | None = None) -> None:
        """The first micro-batch overwrites the gradients, and the others add to them."""
        network, stream, ranks = self.network, self.stream, self.ranks
        stream.training = True
        stream.add = not first
        if first and stream.fp8:
            stream.fp8.cast_weights(self.model.values)
        network.forward()
        (softmax or network).head()
        self.ops.column_sums(self.loss_sum, network.losses.reshape(-1, 1), stream.add)
        if last and ranks:
            # The ranks sum each layer's gradients while the backward goes on below it.
            network.backward(done=lambda layer: ranks.start(self.buckets[layer + 1]))
            ranks.start(self.buckets[0])
            ranks.start(self.loss_sum)
            if stream.fp8:
                ranks.start(stream.fp8.state.flat)
            ranks.finish()
        else:
            network.backward()
        if last:
            self.optimizer.update(self.grads, self.norm)

    def start_step(
        self,
        inputs: Array,
        targets: Array,
        step: int,
        lr: float,
        muon_lr: float | None = None,
        scored: int | None = None,
    ) -> None:
        """Set off update number `step`, from 0, on whole micro-batches. A GPU works meanwhile.

        Where some targets are -1, `scored` counts the others, on all ranks.
        """
        stream = self.stream
        count = len(inputs) // stream.batch
        ranks, rank = (self.ranks.ranks, self.ranks.rank) if self.ranks else (1, 0)
        # The head gives the gradient of a micro-batch's losses over its rows. Micro-batches and
        # ranks add theirs up, and the optimizer scales that sum to the mean of the scored targets.
        self.share = stream.rows / (scored or count * ranks * stream.rows)
        self.optimizer.prepare(step, lr, lr if muon_lr is None else muon_lr, self.share)
        if stream.fp8:
            stream.fp8.choose_scales()
        if self.tile_counts is not None:
            self.ops.write(self.tile_counts, np.zeros(2))
        softmax = self.sampled = self.softmax if self.has_samples() else None
        for index in range(count):
            rows = slice(index * stream.batch, (index + 1) * stream.batch)
            # A GPU works in order, so this copy waits until the last micro-batch is done.
            stream.write_tokens(inputs[rows], softmax.write_next() if softmax else targets[rows])
            if stream.dropout.rate:
                counters = self.recipe.seed % 2**32, step, rank * len(inputs) + rows.start
                self.ops.write(stream.dropout.counters, np.array(counters))
            self.replay[index == 0, index == count - 1, softmax]()

    def has_samples(self) -> bool:
        """Whether this step's softmax is sampled. NCCL needs all ranks to replay the same graph."""
        if not self.softmax:
            return False
        own = bool(self.softmax.samples)
        return all(self.ranks.comm.allgather(own)) if self.ranks else own

    def finish_step(self) -> tuple[float, float]:
        """Wait for the step's mean loss, and its gradient's norm before clipping.

        If that norm is not finite, no weight has changed.
        """
        loss_sum, norm = self.ops.read(self.result).tolist()
        fp8 = self.stream.fp8
        if fp8 and self.ranks:  # the mean suits any number of ranks that may resume
            self.ops.write(fp8.amax, self.ops.read(fp8.amax) / self.ranks.ranks)
        return loss_sum * self.share / self.stream.rows, norm

    def tile_share(self) -> float | None:
        """Of attention's tiles in the last step, the share that was computed, if it skips any."""
        if self.tile_counts is None:
            return None
        computed, whole = self.ops.read(self.tile_counts).tolist()
        return round(computed / whole, 4) if whole else None

    def state(self) -> dict[str, Group]:
        """What a checkpoint must hold, beside the weights."""
        return self.optimizer.state() | ({"fp8": self.stream.fp8.state} if self.stream.fp8 else {})

    def profile(self, inputs: Array, targets: Array) -> str:
        """Each kernel's share of a step of one micro-batch. It spoils the optimizer's state."""
        rows = slice(self.stream.batch)
        self.start_step(inputs[rows], targets[rows], step=0, lr=0)
        work = partial(self.micro_step, True, True, self.sampled)
        return self.ops.device.profile(work, self.ops.dtype)

    def close(self) -> None:
        """End training. The graphs go first: NCCL waits for every graph that holds its calls."""
        self.replay.clear()
        if self.ranks:
            self.ranks.close()


def training_bytes(config: Config, ops: Backend, batch: int, seq: int, recipe: Recipe) -> int:
    """What a model and its Trainer take of the back end's memory."""

    def count(layers: int) -> int:
        stream = streams.Stream(replace(config, layers=layers), ops, batch, seq, gradients={})
        sampled_softmax(GPT2(with_options(stream, recipe)), recipe)
        # The master weights, their gradients and two moments; or with Muon one, and room to work.
        per_weight = 4 * ops.wide.itemsize + (ops.dtype.itemsize if ops.dtype != ops.wide else 0)
        in_fp32 = recipe.optimizer == "muon" and ops.dtype == ops.wide  # where that room is larger
        more_room = 4 * layers * config.width**2 * ops.wide.itemsize if in_fp32 else 0
        return stream.bytes + per_weight * flat_size(stream.table) + more_room

    # Every layer takes the same, so a model of any depth is counted at once.
    shallow = count(1)
    buffers = shallow + (config.layers - 1) * (count(2) - shallow)
    return buffers + ops.working_bytes(batch, seq, config.heads, config.width, config.padded_vocab)
