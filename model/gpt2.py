"""GPT-2: the embedding, the blocks and the head, forward and backward."""

from collections.abc import Callable

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.head import HeadRows
from llmcupy.model.block import AddNorm, Block
from llmcupy.model.stream import HEAD_ROWS, Stream
from llmcupy.model.tensors import Tensor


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
        self.logits = stream.room(min(N, HEAD_ROWS), config.padded_vocab)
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

    def head(self) -> None:
        """From x to the losses and, in training, back to dx: the gradient of their mean.

        It takes some rows at a time, as the logits of all would be the largest tensor by far.
        """
        stream = self.stream
        targets = stream.targets.reshape(-1)
        N = len(targets)
        for first in range(0, N, len(self.logits)):
            rows = slice(first, first + len(self.logits))
            logits = self.logits[: N - first]  # the whole buffer, except for the last rows
            inputs = self.x[rows], self.wte.value, targets[rows], stream.config.vocab
            head = HeadRows(self.losses[rows], logits, *inputs, scale=1 / N)
            add = stream.add or first > 0  # later rows add to the gradient of the first
            if not stream.training:
                self.ops.head_forward(head)
            elif stream.fp8:
                stream.fp8.head(head, self.dx[rows], self.wte.gradient, add)
            else:
                self.ops.head_forward(head)
                self.ops.head_backward(head, self.dx[rows], self.wte.gradient, add)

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
