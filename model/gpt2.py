"""GPT-2: the embedding, the blocks and the head, forward and backward."""

from collections.abc import Callable
from typing import NamedTuple

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.head import HeadRows
from llmcupy.model.block import AddNorm, Block
from llmcupy.model.stream import HEAD_ROWS, Stream, Weight
from llmcupy.model.tensors import Tensor


class Vocabulary(NamedTuple):
    """The tokens that the head scores: all of them, unless sampled_softmax.py draws some."""

    table: Weight  # a row for each, which the targets number
    size: int
    add: bool  # whether an earlier micro-batch has begun the table's gradient
    log_counts: Array | None = None


class GPT2:
    def __init__(self, stream: Stream) -> None:
        config = stream.config
        N, C = stream.rows, config.width
        self.stream = stream
        self.ops = stream.ops

        # The tokens' embeddings are also the head's weights. Learned positions have a table too.
        padding = config.padded_vocab - config.vocab
        self.wte = stream.weight(
            "wte", Tensor((config.vocab, C), 0, 0.02, "embedding", padding=padding)
        )
        self.wpe = None
        if config.positions == "learned":
            self.wpe = stream.weight("wpe", Tensor((config.context, C), 0, 0.02, "embedding"))
        self.embedded = stream.new(N, C)

        self.blocks: list[Block] = []
        branch_bias = None
        for layer in range(config.layers):
            self.blocks.append(Block(stream, layer, branch_bias))
            branch_bias = self.blocks[-1].mlp.bias
        stream.enter_layer(None)

        self.final_norm = AddNorm(stream, "lnf", 2 * config.layers, branch_bias)
        self.x = stream.new(N, C)  # what the head reads
        self.dx = stream.shared("dnormed", N, C)
        self.logits = stream.room(min(N, HEAD_ROWS) * config.padded_vocab)
        self.losses = stream.new(N, dtype=self.ops.wide)

    def forward(self) -> Array:
        """From the stream's inputs to the last LayerNorm's output."""
        stream = self.stream
        wpe = self.wpe.value if self.wpe else None
        self.ops.embedding_forward(self.embedded, stream.inputs, self.wte.value, wpe, stream.start)
        stream.skip = None  # the embeddings start the stream
        branch = self.embedded
        for block in self.blocks:
            branch = block.forward(branch)
        self.final_norm.forward(branch, self.x)
        return self.x

    def head(self, vocabulary: Vocabulary | None = None) -> None:
        """From x to the losses and, in training, back to dx: the gradient of their mean.

        It takes some rows at a time, as the logits of all would be the largest tensor by far.
        """
        stream, ops = self.stream, self.ops
        whole = Vocabulary(self.wte, stream.config.vocab, stream.add)
        table, size, add, log_counts = vocabulary or whole
        targets = stream.targets.reshape(-1)
        fp8 = stream.fp8 if stream.training else None
        if fp8 and not add:
            ops.embedding_forward(self.dx, stream.inputs, self.wte.value, None, stream.start)
            fp8.cast_table(table.value, embedded=self.dx)

        for first in range(0, stream.rows, HEAD_ROWS):
            rows = slice(first, first + HEAD_ROWS)
            x = self.x[rows]
            logits = self.logits[: len(x) * len(table.value)].reshape(len(x), -1)
            inputs = x, table.value, targets[rows], size, 1 / stream.rows, log_counts
            head = HeadRows(self.losses[rows], logits, *inputs)
            if fp8:
                fp8.head(head, self.dx[rows], table.gradient, add)
            else:
                ops.head_forward(head)
                if stream.training:
                    ops.head_backward(head, self.dx[rows], table.gradient, add)
            add = True  # later rows add to the gradient of the first

    def backward(self, done: Callable[[int], None] = lambda layer: None) -> None:
        """From dx to the weights' gradients. `done` hears of each layer once its own are final."""
        stream = self.stream
        stream.dskip = None  # the stream ends at the final LayerNorm
        dbranch = self.final_norm.backward(self.dx)
        for layer in reversed(range(len(self.blocks))):
            dbranch = self.blocks[layer].backward(dbranch)
            done(layer)

        # The head has left its share of wte's gradient there, and this adds to it.
        self.ops.embedding_backward(self.wte.gradient, dbranch, stream.inputs.reshape(-1))
        if self.wpe:
            dwpe = self.wpe.gradient[: stream.seq].reshape(-1)
            self.ops.column_sums(dwpe, dbranch.reshape(stream.batch, -1), stream.add)
