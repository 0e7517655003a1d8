"""Choose tokens from a model's logits, one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmcupy.model.decoder import Decoder

BLOCK = 256  # tokens whose weights `first_past` adds up in one go
COLDEST = 1e-30  # dividing by a lower temperature overflows float32


@dataclass
class Sampler:
    """Temperature, then top-k, then top-p, among the first `vocab` tokens. Ties at a cut-off are
    all kept."""

    vocab: int
    seed: int | None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.seed)

    def pick(self, logits: NDArray[np.float32]) -> int:
        logits = logits[: self.vocab]
        best = int(logits.argmax())  # a NaN counts as the largest
        peak = logits[best]
        if not np.isfinite(peak):
            raise FloatingPointError("the model's logits are not finite: use an earlier checkpoint")
        if self.temperature < COLDEST or self.top_p == 0:
            return best

        # Top-k: only the k likeliest tokens stay.
        candidates = None
        if 0 < self.top_k < len(logits):
            lowest = np.partition(logits, -self.top_k)[-self.top_k]
            candidates = np.flatnonzero(logits >= lowest)
            logits = logits[candidates]

        # Softmax, but for the division by the sum.
        weights = logits - peak
        weights *= 1 / self.temperature
        np.exp(weights, out=weights)

        # Top-p: only the likeliest tokens stay, as many as hold that share of the weight.
        if self.top_p < 1:
            total = weights.sum()
            # Tokens below this floor hold less than 1 - top_p between them, and need no sorting.
            floor = (1 - self.top_p) * total / len(weights)
            ranked = np.sort(weights.compress(weights >= floor))[::-1]
            lowest = ranked[first_past(ranked, self.top_p * total)]
            weights *= weights >= lowest

        choice = first_past(weights, self.random.random() * weights.sum())
        return choice if candidates is None else int(candidates[choice])

    def generate(
        self, decoder: Decoder, prompt: Sequence[int], count: int, stop: int | None = None
    ) -> Iterator[int]:
        """Yield `count` tokens to follow the prompt, or those before the token `stop`."""
        text = list(prompt)
        unseen = min(len(prompt), decoder.capacity)  # tokens at the end that the cache lacks
        decoder.reset()
        for _ in range(count):
            # Once the text outgrows the cache, each token moves the window, and all of it is
            # computed again: its keys and values depend on their positions and on what has left.
            if decoder.length + unseen > decoder.capacity:
                decoder.reset()
                unseen = decoder.capacity
            token = self.pick(decoder.feed(text[-unseen:]))
            if token == stop:
                return
            yield token
            text.append(token)
            unseen = 1


def first_past(weights: NDArray[np.float32], mass: float) -> int:
    """Where the running sum of the weights first exceeds `mass`. It finds the block first, as a
    running sum of all the weights would cost a fifth of a GPU's time for a token."""
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    block_ends = block_sums.cumsum(dtype=np.float64)
    # Rounding may put `mass` past the end. argmax is then the last place that has any weight.
    block = int(min(block_ends.searchsorted(mass, "right"), block_ends.argmax()))

    first = block * BLOCK
    ends = weights[first : first + BLOCK].cumsum(dtype=np.float64)
    if block > 0:
        ends += block_ends[block - 1]
    return first + int(min(ends.searchsorted(mass, "right"), ends.argmax()))
