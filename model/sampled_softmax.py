"""--sampled-softmax K: in training, the head scores only K tokens (Jean et al., 2015).

They are all the targets of the micro-batch, and a sample of the other tokens. Each of those stands
for the n tokens among which it was drawn, so log(n) is added to its logit. A softmax's divisor is
then right on average. Without that, a rare token would be pushed up whenever it is a target, and
seldom down.
"""

import math
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.head import PATCH
from llmcupy.model.gpt2 import GPT2, Vocabulary
from llmcupy.model.stream import Weight

SAMPLED_STEPS = 0.92  # the share of a run. Its last steps score the whole vocabulary
MOST_TARGETS = 0.75  # the share of the K tokens. So does a step with more distinct targets
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # the fractions of its multiples spread evenly


class Sample(NamedTuple):
    tokens: Array  # (K)
    targets: Array  # (N): each one's place in `tokens`
    log_counts: Array  # (K / PATCH): log(n), for each patch of tokens


def draw(targets: Array, vocab: int, size: int, number: int) -> Sample | None:
    """Sample `number` of a run, if `size` leaves room for one."""
    is_target = np.zeros(vocab, bool)
    is_target[targets[targets >= 0]] = True
    certain = np.flatnonzero(is_target)
    others = np.flatnonzero(~is_target)

    # A patch shares one n, so some others fill the targets' last patch.
    filling, others = np.split(others, [-len(certain) % PATCH])
    certain = np.concatenate([certain, filling])
    if len(certain) > MOST_TARGETS * size:
        return None

    # Every n-th of the others, from a start that moves with each sample.
    count = size - len(certain)
    n = len(others) / count
    start = number * GOLDEN_RATIO % 1
    drawn = others[((start + np.arange(count)) * n).astype(int)]

    place_of = np.empty(vocab, int)
    place_of[certain] = np.arange(len(certain))
    places = np.where(targets >= 0, place_of[targets], -1)
    log_counts = np.where(np.arange(0, size, PATCH) < len(certain), 0, math.log(n))
    return Sample(np.concatenate([certain, drawn]), places, log_counts)


class SampledSoftmax:
    def __init__(self, network: GPT2, size: int) -> None:
        stream = network.stream
        C, wide = stream.config.width, stream.ops.wide
        self.network = network
        self.size = size
        self.table = Weight("wte", stream.new(size, C), stream.new(size, C, dtype=wide))
        self.sample = Sample(
            tokens=stream.new(size, dtype=np.int32),
            targets=stream.new(stream.rows, dtype=np.int32),
            log_counts=stream.new(size // PATCH, dtype=wide),
        )

    def draw(self, targets: Array, first_number: int) -> list[Sample]:
        """One for each micro-batch of a step, or none at all."""
        stream = self.network.stream
        samples = []
        for index, own in enumerate(targets.reshape(-1, stream.rows)):
            sample = draw(own, stream.config.vocab, self.size, first_number + index)
            if sample is None:
                return []
            samples.append(sample)
        return samples

    def write(self, sample: Sample) -> None:
        for buffer, values in zip(self.sample, sample, strict=True):
            self.network.ops.write(buffer, values)

    def head(self) -> None:
        """The network's head, on the sample's rows of wte."""
        network, stream, ops = self.network, self.network.stream, self.network.ops
        tokens, targets, log_counts = self.sample
        ops.embedding_forward(self.table.value, tokens[None], network.wte.value, None, stream.start)
        network.head(Vocabulary(self.table, targets, self.size, add=False, log_counts=log_counts))
        if not stream.add:
            network.wte.gradient.fill(0)
        ops.embedding_backward(network.wte.gradient, self.table.gradient, tokens)
