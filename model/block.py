"""A transformer block, in parts. Each part has its buffers, its forward and its backward.

All arithmetic is the back end's: kernels/interface.py says what each call of `ops` means. Outputs
come first. B sequences of T tokens make N rows of width C, in H heads of size D. `dx` is the loss's
gradient with respect to x. `p` is a layer's weights, and `g` their gradients.

A large matmul is called through a name of its own, such as `self.up`, and so is the kernel that
writes its operand. Each such name is just `ops`, unless fp8.py has put an FP8 matmul there.
"""

import math

from numpy.typing import DTypeLike

from . import Array, Backend, Dropout, Matmuls, Site, formula
from .config import Config
from .parameters import Layer, Norm


class Stream:
    """The residual stream of a batch, and all else that the parts share."""

    rotary: Array | None  # the positions' cosines and sines
    start: Array  # the first token's position
    documents: Array | None  # each token's document, if the formula asks
    tile_counts: Array | None = None  # attention's tiles that a step computed, and all of them
    cache: Array | None = None  # in sampling, each layer's keys and values so far

    skip: Array | None = None  # (N, C): the stream, as the last AddNorm left it
    dskip: Array | None = None  # its gradient, on the way back

    # The backward's buffers. Each layer uses them in turn.
    dx: Array  # the gradient of the stream
    dbranch: Array  # of a branch's output: another name for dx, unless there is dropout
    dln: Array  # of a LayerNorm's output
    dqkv: Array

    def __init__(
        self, config: Config, ops: Backend, batch: int, seq: int, share_inputs: bool
    ) -> None:
        self.config = config
        self.ops = ops
        self.batch = batch
        self.seq = seq
        self.rows = batch * seq
        self.share_inputs = share_inputs
        self.matmul_inputs: dict[int, Array] = {}

    def new(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        return self.ops.zeros(shape, self.ops.dtype if dtype is None else dtype)

    def matmul_input(self, width: int) -> Array:
        """For what only a large matmul reads. FP8's keep a copy, so there the layers share one."""
        if width not in self.matmul_inputs or not self.share_inputs:
            self.matmul_inputs[width] = self.new(self.rows, width)
        return self.matmul_inputs[width]


class AddNorm:
    """Ends a branch: x = dropout(x + the branch's bias) + skip. Then out = LayerNorm(x)."""

    def __init__(self, stream: Stream, out: Array) -> None:
        self.x = stream.new(stream.rows, stream.config.width)  # where the branch leaves its output
        self.stats = stream.new(stream.rows, 2, dtype=stream.ops.wide)  # mean, and 1 / deviation
        self.out = out
        self.reader: Matmuls = stream.ops  # the matmul that takes `out`: in FP8, only it sees it
        self.dropout: Dropout | None = None

    def forward(self, stream: Stream, p: Norm) -> None:
        self.reader.residual_layernorm_forward(
            out=self.out,
            stats=self.stats,
            x=self.x,
            skip=stream.skip,
            x_bias=p.branch_bias,
            gain=p.gain,
            bias=p.bias,
            dropout=self.dropout,
        )
        stream.skip = self.x

    def backward(self, stream: Stream, p: Norm, g: Norm, add: bool) -> None:
        """From stream.dln to stream.dx and stream.dbranch."""
        stream.ops.residual_layernorm_backward(
            dx=stream.dx,
            dx_bias=g.branch_bias,
            dgain=g.gain,
            dbias=g.bias,
            dout=stream.dln,
            dskip=stream.dskip,
            x=self.x,
            stats=self.stats,
            gain=p.gain,
            add=add,
            dropout=self.dropout,
        )
        stream.dskip = stream.dx


class Attention:
    """Each token gathers values from those up to it. The next AddNorm adds the output's bias."""

    def __init__(self, stream: Stream) -> None:
        B, T = stream.batch, stream.seq
        H, D = stream.config.heads, stream.config.head_size
        self.qkv = stream.new(B, T, 3, H, D)  # queries, keys and values
        self.att = stream.new(B * T, H * D)  # the heads' outputs, side by side
        self.lse = stream.new(B, H, T, dtype=stream.ops.wide)  # each row's log-sum-exp, or divisor
        self.norms = None  # what QK-norm multiplied each head of q and k by
        if stream.config.qk_norm:
            self.norms = stream.new(B, T, 2, H, dtype=stream.ops.wide)
        self.tiles = None  # which squares of 64 queries by 64 keys are worth computing
        if formula.can_skip(stream.config.weighting):
            self.tiles = stream.new(B, H, math.ceil(T / 64), math.ceil(T / 64), dtype="uint8")
        self.to_qkv: Matmuls = stream.ops

    def site(self, stream: Stream, p: Layer) -> Site:
        layers = stream.config.layers
        return Site(p.number, layers, stream.documents, self.norms, self.tiles, stream.tile_counts)

    def forward(self, stream: Stream, out: Array, x: Array, p: Layer) -> None:
        ops = stream.ops
        kind = stream.config
        site = self.site(stream, p)
        self.to_qkv.qkv_forward(self.qkv, x, p.qkvw, p.qkvb, stream.rotary)
        if self.norms is not None:  # turning keeps a head's length, so this may come after it
            ops.qk_norm_forward(self.qkv, self.norms)
        if stream.cache is None:
            ops.attention_forward(self.att, self.lse, self.qkv, kind, p.learned, site)
        else:
            past = stream.cache[p.number]
            ops.attention_cached(self.att, past, self.qkv, stream.start, kind, p.learned, site=site)
        ops.matmul_forward(out, self.att, p.attprojw)

    def backward(self, stream: Stream, x: Array, p: Layer, g: Layer, add: bool) -> None:
        """From stream.dbranch to stream.dln."""
        datt = stream.dln  # which is free until the last matmul
        stream.ops.matmul_backward(datt, g.attprojw, stream.dbranch, self.att, p.attprojw, add)
        self.to_qkv.attention_backward(
            dqkv=stream.dqkv,
            dbias=g.qkvb,
            dout=datt,
            out=self.att,
            lse=self.lse,
            qkv=self.qkv,
            table=stream.rotary,
            kind=stream.config,
            add=add,
            learned=p.learned,
            dlearned=g.learned,
            site=self.site(stream, p),
        )
        dqkv = stream.dqkv.reshape(stream.rows, -1)
        self.to_qkv.matmul_backward(stream.dln, g.qkvw, dqkv, x, p.qkvw, add)


class MLP:
    """Up to a wider row, GELU or --mlp, and down again. The next AddNorm adds the last bias."""

    def __init__(self, stream: Stream) -> None:
        self.gelu = stream.matmul_input(stream.config.mlp_width)
        # GELU's derivative is all that the backward needs of its input.
        self.slope = stream.new(stream.rows, stream.config.mlp_width)
        self.up: Matmuls = stream.ops
        self.down: Matmuls = stream.ops

    def forward(self, stream: Stream, out: Array, x: Array, p: Layer) -> None:
        self.up.matmul_gelu_forward(self.gelu, self.slope, x, p.fcw, p.fcb, stream.config.mlp)
        self.down.matmul_forward(out, self.gelu, p.fcprojw)

    def backward(self, stream: Stream, x: Array, p: Layer, g: Layer, add: bool) -> None:
        """From stream.dbranch to stream.dln."""
        self.down.matmul_gelu_backward(
            slope=self.slope,
            dbias=g.fcb,
            dweight=g.fcprojw,
            dout=stream.dbranch,
            gelu=self.gelu,
            weight=p.fcprojw,
            add=add,
        )
        dhidden = self.slope  # which has become the gradient of GELU's input
        self.up.matmul_backward(stream.dln, g.fcw, dhidden, x, p.fcw, add)


class Block:
    """Attention and the MLP are branches off the stream. Each writes to the next AddNorm's x."""

    def __init__(self, stream: Stream) -> None:
        self.norm1 = AddNorm(stream, out=stream.matmul_input(stream.config.width))
        self.attention = Attention(stream)
        self.norm2 = AddNorm(stream, out=stream.matmul_input(stream.config.width))
        self.mlp = MLP(stream)

    def forward(self, stream: Stream, out: Array, p: Layer) -> None:
        self.norm1.forward(stream, p.norm1)
        self.attention.forward(stream, self.norm2.x, self.norm1.out, p)
        self.norm2.forward(stream, p.norm2)
        self.mlp.forward(stream, out, self.norm2.out, p)

    def backward(self, stream: Stream, p: Layer, g: Layer, add: bool) -> None:
        self.mlp.backward(stream, self.norm2.out, p, g, add)
        self.norm2.backward(stream, p.norm2, g.norm2, add)
        self.attention.backward(stream, self.norm1.out, p, g, add)
        self.norm1.backward(stream, p.norm1, g.norm1, add)
