"""GPT-2: the embedding, the blocks and the head, forward and backward.

block.py has the blocks, and explains the names.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from . import Array, Backend, Head
from .activations import Activations
from .config import Config
from .parameters import Parameters, Weights


class GPT2:
    def __init__(self, config: Config, ops: Backend, weights: Weights) -> None:
        self.config = config
        self.ops = ops
        self.master = Parameters(config, ops, ops.wide)  # what the optimizer updates
        self.master.write(weights)
        self.params = self.master  # what the kernels read: in bf16, a rounded copy
        if ops.dtype != ops.wide:
            self.params = Parameters(config, ops, ops.dtype)
            ops.cast(self.params.flat, self.master.flat)
            for rounded, exact in zip(self.params.layers, self.master.layers, strict=True):
                rounded.learned = exact.learned  # a formula's scalars are never rounded

    def forward(self, acts: Activations, cache: Array | None = None) -> None:
        """From acts.inputs to acts.lnf. With a key-value cache, they go on from acts.start."""
        params = self.params
        acts.cache = cache
        acts.skip = None  # the embeddings start the stream
        embedded = acts.layers[0].norm1.x
        self.ops.encoder_forward(embedded, acts.inputs, params.wte, params.wpe, acts.start)
        for layer, block in enumerate(acts.layers):
            block.forward(acts, acts.after(layer), params.layers[layer])
        acts.final_norm.forward(acts, params.final_norm)

    def head(self, acts: Activations, grads: Parameters | None = None, add: bool = False) -> None:
        """From acts.lnf to acts.losses and, given `grads`, back to acts.dln.

        It takes some rows at a time, as the logits of all would be the largest tensor by far.
        """
        vocab = self.config.vocab
        wte = self.params.wte
        targets = acts.targets.reshape(-1)
        N = len(targets)
        for first in range(0, N, len(acts.logits)):
            rows = slice(first, first + len(acts.logits))
            logits = acts.logits[: N - first]  # the whole buffer, except for the last rows
            losses = acts.losses[rows]
            head = Head(
                losses, logits, targets[rows], vocab, scale=1 / N, x=acts.lnf[rows], weight=wte
            )
            if grads:
                acts.head[len(logits)].head_backward(head, acts.dln[rows], grads.wte, add)
                add = True  # later rows add to the gradient of the first
            else:
                head.score(self.ops)

    def backward(
        self, acts: Activations, grads: Parameters, add: bool, done: Callable[[Array], None]
    ) -> None:
        """From acts.dln to `grads`, which are overwritten unless `add`.

        `done` gets each stretch of `grads` (a bucket) once it is final, for the sum over ranks.
        """
        params = self.params
        acts.dskip = None  # the stream ends at the final LayerNorm
        acts.final_norm.backward(acts, params.final_norm, grads.final_norm, add)
        for layer in reversed(range(self.config.layers)):
            acts.layers[layer].backward(acts, params.layers[layer], grads.layers[layer], add)
            done(grads.buckets[layer + 1])
        self.ops.encoder_backward(grads.wte, grads.wpe, acts.dbranch, acts.inputs, add)
        done(grads.buckets[0])


class Scorer:
    """The loss of each token, for batches of one shape."""

    def __init__(
        self, model: GPT2, batch: int, seq: int, training: bool = False, fp8: bool = False
    ) -> None:
        self.model = model
        self.ops = model.ops
        self.acts = Activations(model.config, model.ops, batch, seq, training, fp8)
        self.replay_score = self.ops.graph(self.score)

    def score(self) -> None:
        self.model.forward(self.acts)
        self.model.head(self.acts)

    def losses(self, inputs: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
        """(B, T); a target of -1 scores 0."""
        self.acts.write_tokens(inputs, targets)
        self.replay_score()
        return self.ops.read(self.acts.losses).reshape(inputs.shape)
