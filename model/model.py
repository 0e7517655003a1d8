"""A model's weights in a back end's memory, and their loss on a batch."""

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.model.config import Config
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.parameters import tensors
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Group, Weights

LOGIT_ROWS = 512  # whose logits the host holds at a time


class Model:
    def __init__(self, config: Config, ops: Backend, weights: Weights) -> None:
        if config.reads_documents and config.end_of_text is None:
            raise Mistake("same_doc needs the model's end_of_text, a token that begins a document")
        self.config = config
        self.ops = ops
        self.table = tensors(config)
        self.master = Group(self.table, ops, ops.wide)  # what the optimizer updates
        self.master.write(weights)
        self.params = self.master  # in bf16, a rounded copy, in which a small update would be lost
        if ops.dtype != ops.wide:
            self.params = Group(self.table, ops, ops.dtype)
            ops.round_weights(self.params.flat, self.master.flat)
        self.values = {  # what the kernels read
            name: (self.master if tensor.exact else self.params).padded[name]
            for name, tensor in self.table.items()
        }

    def check_length(self, seq: int) -> None:
        context = self.config.context
        if self.config.positions == "learned" and seq > context:
            raise Mistake(f"{seq} tokens are beyond the model's {context} learned positions")

    def stream(self, batch: int, seq: int, gradients: dict[str, Array] | None = None) -> Stream:
        self.check_length(seq)
        return Stream(self.config, self.ops, batch, seq, self.values, gradients)


class Scorer:
    """The loss of each token, for batches of the stream's shape."""

    def __init__(self, model: Model, stream: Stream) -> None:
        self.model = model
        self.ops = model.ops
        self.stream = stream
        self.network = GPT2(stream)
        self.replay_score = self.ops.device.graph(self.score)

    def score(self) -> None:
        self.stream.training = False
        self.network.forward()
        self.network.head()

    def losses(self, inputs: Array, targets: Array) -> Array:
        """(B, T); a target of -1 scores 0."""
        self.stream.write_tokens(inputs, targets)
        self.replay_score()
        return self.ops.read(self.network.losses).reshape(inputs.shape)

    def count_right(self, targets: Array) -> int:
        """After `losses`: how many scored targets are the likeliest token. No kernel keeps the
        logits, so the host computes those of the scored positions again."""
        ops = self.ops
        x = ops.read(self.network.x)[targets.ravel() >= 0].astype(ops.wide)
        wte = ops.read(self.network.wte.value)[: self.model.config.vocab].astype(ops.wide)
        parts = np.split(x, range(LOGIT_ROWS, len(x), LOGIT_ROWS))
        likeliest = np.concatenate([(part @ wte.T).argmax(axis=1) for part in parts])
        return int(np.count_nonzero(likeliest == targets[targets >= 0]))
