"""Next-token logits for a growing text, with the keys and values of its past kept."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.kernels.arrays import Array
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.model import Model

PROMPT_ROWS = 256  # a long prompt goes through in pieces, which bounds their buffers


class Decoder:
    def __init__(self, model: Model, capacity: int) -> None:
        config = model.config
        ops = model.ops
        model.check_length(capacity)
        self.model = model
        self.capacity = capacity
        self.length = 0  # how many tokens the cache holds
        self.cache: dict[str, Array] = {}
        self.documents = ops.zeros((1, capacity), np.int32) if config.reads_documents else None
        self.document = 0  # the last token's
        self.logits = ops.zeros((1, config.padded_vocab), ops.wide)  # too coarse in bf16
        # Sampling feeds one token at a time, so that case has lasting buffers and a graph.
        self.single = self.network(1)
        self.replay_single = ops.device.graph(partial(self.advance, self.single))

    def network(self, tokens: int) -> GPT2:
        stream = self.model.stream(1, tokens)
        stream.cache = self.cache
        stream.capacity = self.capacity
        stream.documents = self.documents  # of the whole cache
        return GPT2(stream)

    def reset(self) -> None:
        self.length = 0

    def advance(self, network: GPT2) -> None:
        self.model.ops.matmul(self.logits, network.forward()[-1:], network.wte.value.T)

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
            network = self.single if piece.size == 1 else self.network(piece.size)
            network.stream.write_start(self.length)
            network.stream.write_tokens(piece, targets=piece)  # which no head will read
            if self.documents is not None:
                documents = self.document + np.cumsum(piece == config.end_of_text)
                ops.write(self.documents[0, self.length : self.length + piece.size], documents)
                self.document = documents[-1]
            if network is self.single:
                self.replay_single()
            else:
                self.advance(network)
            self.length += piece.size
        return ops.read(self.logits)[0, : config.vocab].astype(np.float32)
