"""Choose tokens from a model's logits, one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .decoder import Decoder

BLOCK = 256


class Sampler:
    """Temperature, then top-k, then top-p, among the first `vocab` tokens. Ties at a cut-off are all kept."""

    def __init__(
        self, vocab: int, seed: int, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
    ) -> None:
        self.vocab, self.temperature, self.top_k, self.top_p = vocab, temperature, top_k, top_p
        self.random = np.random.default_rng(seed)

    def pick(self, logits: NDArray[np.float32]) -> int:
        logits = logits[: self.vocab]
        best = int(logits.argmax())  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise FloatingPointError("the model's logits are not finite: use an earlier checkpoint")
        if (
            self.temperature < 1e-30 or self.top_p == 0
        ):  # any smaller, and the division overflows float32
            return best
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        weights = (logits if tokens is None else logits[tokens]) - logits[best]
        weights *= 1 / self.temperature
        np.exp(weights, out=weights)
        if self.top_p < 1:
            total = weights.sum()
            # Tokens below this floor hold less than 1 - top_p between them, so they need no sorting.
            ranked = np.sort(weights.compress(weights >= (1 - self.top_p) * total / len(weights)))[
                ::-1
            ]
            weights *= weights >= ranked[first_past(ranked, self.top_p * total)]
        choice = first_past(weights, self.random.random() * weights.sum())
        return choice if tokens is None else int(tokens[choice])

    def generate(self, decoder: Decoder, prompt: Sequence[int], count: int) -> Iterator[int]:
        """A full cache starts again from the newer half of the text: positions are baked into its keys."""
        text, unseen = list(prompt), min(len(prompt), decoder.capacity)
        decoder.reset()
        for _ in range(count):
            if decoder.length + unseen > decoder.capacity:
                decoder.reset()
                unseen = (decoder.capacity + 1) // 2
            text.append(self.pick(decoder.feed(text[-unseen:])))
            unseen = 1
            yield text[-1]


def first_past(weights: NDArray[np.float32], mass: float) -> int:
    """Where the running sum first exceeds `mass`. By blocks, because a whole cumsum costs a fifth of a GPU's token."""
    ends = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    block = int(
        min(ends.searchsorted(mass, "right"), ends.argmax())
    )  # rounding must not land on a weight of 0
    inside = weights[block * BLOCK : (block + 1) * BLOCK].cumsum(dtype=np.float64) + (
        ends[block - 1] if block else 0
    )
    return block * BLOCK + int(min(inside.searchsorted(mass, "right"), inside.argmax()))
