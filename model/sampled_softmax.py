"""--sampled-softmax K: in training, the head scores only K tokens (Jean et al., 2015).

- Three quarters are certain: the micro-batch's targets, and the commonest other tokens. A common
  token that was only sometimes scored would get a noisy gradient.
- The rest are drawn. Each stands for the n tokens among which it was drawn, so log(n) is added to
  its logit. The softmax's divisor is then right on average.
"""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.head import PATCH
from llmcupy.model.gpt2 import GPT2, Vocabulary
from llmcupy.model.stream import Weight

# The whole vocabulary is scored at the start, while the rare tokens' logits fall, and at the end.
FIRST_STEPS = 40
LAST_SHARE = 0.08
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # the fractions of its multiples spread evenly


class SampledSoftmax:
    def __init__(self, network: GPT2, size: int) -> None:
        stream = network.stream
        C, vocab, wide = stream.config.width, stream.config.vocab, stream.ops.wide
        self.network = network
        self.size = size
        self.certain = size * 3 // 4 // PATCH * PATCH
        self.n = (vocab - self.certain) / (size - self.certain)
        self.by_frequency = np.arange(vocab)
        self.samples: list[tuple[Array, Array]] = []  # the coming micro-batches' tokens and targets

        self.tokens = stream.new(size, dtype=np.int32)
        self.table = Weight("wte", stream.new(size, C), stream.new(size, C, dtype=wide))
        self.log_counts = stream.new(size // PATCH, dtype=wide)
        if stream.values:
            is_drawn = np.arange(0, size, PATCH) >= self.certain
            stream.ops.write(self.log_counts, is_drawn * math.log(self.n))

    def compile(self) -> None:
        """Run the kernels once on zeros, or a step amid the run would wait for the compiler."""
        stream = self.network.stream
        stream.training = True
        self.head()
        if stream.fp8:
            stream.fp8.amax.fill(0)  # it has seen no real values

    def count(self, targets: Array) -> None:
        """Learn from some of the data which tokens are common."""
        counts = np.bincount(targets[targets >= 0], minlength=len(self.by_frequency))
        self.by_frequency = np.argsort(-counts, kind="stable")

    def draw(self, targets: Array, number: int) -> Array | None:
        """The run's sample of this number, unless there are too many distinct targets for one."""
        is_target = np.zeros(len(self.by_frequency), bool)
        is_target[targets[targets >= 0]] = True
        distinct = np.flatnonzero(is_target)
        if len(distinct) > self.certain:
            return None
        others = self.by_frequency[~is_target[self.by_frequency]]
        common, rare = np.split(others, [self.certain - len(distinct)])

        # Every n-th rare token, from a start that moves with each sample.
        start = number * GOLDEN_RATIO % 1
        places = (start + np.arange(self.size - self.certain)) * self.n
        return np.concatenate([distinct, common, rare[places.astype(int)]])

    def prepare(self, targets: Array, step: int, steps: int, rank: int = 0, ranks: int = 1) -> None:
        """Draw for each micro-batch of the next step, or leave that to the whole vocabulary."""
        self.samples = []
        if not FIRST_STEPS <= step < (1 - LAST_SHARE) * steps:
            return
        micro_batches = targets.reshape(-1, self.network.stream.rows)
        first_number = (step * ranks + rank) * len(micro_batches)
        samples = []
        for number, own in enumerate(micro_batches, first_number):
            tokens = self.draw(own, number)
            if tokens is None:
                return
            place_of = np.empty(len(self.by_frequency), np.int32)
            place_of[tokens] = np.arange(self.size)
            samples.append((tokens, np.where(own >= 0, place_of[own], -1)))
        self.samples = samples

    def write_next(self) -> Array:
        """Hand a micro-batch's sample to the back end. It returns the targets' places in it."""
        tokens, places = self.samples.pop(0)
        self.network.ops.write(self.tokens, tokens)
        return places.reshape(self.network.stream.targets.shape)

    def head(self) -> None:
        """The network's head, on the sample's rows of wte."""
        network, stream, ops = self.network, self.network.stream, self.network.ops
        wte = network.wte
        ops.embedding_forward(self.table.value, self.tokens[None], wte.value, None, stream.start)
        network.head(Vocabulary(self.table, self.size, add=False, log_counts=self.log_counts))
        if not stream.add:
            wte.gradient.fill(0)
        ops.embedding_backward(wte.gradient, self.table.gradient, self.tokens)
