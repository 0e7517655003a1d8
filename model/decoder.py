"""Next-token logits for a growing text, with the keys and values of its past kept."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from . import Mistake
from .activations import Activations
from .gpt2 import GPT2

PROMPT_ROWS = 256  # a long prompt goes through in pieces, which bounds their buffers


class Decoder:
    def __init__(self, model: GPT2, capacity: int) -> None:
        config = model.config
        ops = model.ops
        if not config.rope and capacity > config.context:
            raise Mistake(
                f"{capacity} positions are beyond the model's {config.context} learned ones"
            )
        self.model = model
        self.capacity = capacity
        self.length = 0  # how many tokens the cache holds
        shape = (config.layers, capacity, 2, config.heads, config.head_size)
        self.cache = ops.zeros(shape, ops.dtype)
        self.documents = ops.zeros((1, capacity), np.int32) if config.reads_documents else None
        self.document = 0  # the last token's
        # Sampling feeds one token at a time, so that case has lasting buffers and a graph.
        self.single = Activations(config, ops, 1, 1, training=False)
        self.replay_single = ops.graph(partial(self.advance, self.single))

    def reset(self) -> None:
        self.length = 0

    def advance(self, acts: Activations) -> None:
        acts.documents = self.documents  # of the whole cache
        self.model.forward(acts, self.cache)
        self.model.ops.matmul_forward(self.single.logits, acts.lnf[-1:], self.model.params.wte)

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Append tokens, and return the logits of the one to follow."""
        config = self.model.config
        ops = self.model.ops
        if not 0 < len(tokens) <= self.capacity - self.length:
            raise Mistake(
                f"cannot add {len(tokens)} tokens to {self.length} in a cache of {self.capacity}"
            )
        if min(tokens) < 0 or max(tokens) >= config.vocab:
            raise Mistake(f"a token id is beyond the model's vocabulary of {config.vocab}")
        for first in range(0, len(tokens), PROMPT_ROWS):
            piece = np.array([tokens[first : first + PROMPT_ROWS]])
            acts = self.single
            if piece.size > 1:
                acts = Activations(config, ops, 1, piece.size, training=False)
            ops.write(acts.inputs, piece)
            ops.write(acts.start, np.array([self.length]))
            acts.write_rotary(self.length)
            if self.documents is not None:
                documents = self.document + np.cumsum(piece == config.end_of_text)
                ops.write(self.documents[0, self.length : self.length + piece.size], documents)
                self.document = documents[-1]
            if acts is self.single:
                self.replay_single()
            else:
                self.advance(acts)
            self.length += piece.size
        return ops.read(self.single.logits)[0, : config.vocab].astype(np.float32)
