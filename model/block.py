"""A transformer block (GPT-2, Radford et al., 2019), in parts.

Each part declares its weights and buffers. Its `forward` returns its output, and its `backward`
takes that output's gradient and returns its input's. kernels/backend.py has the operations.
The weights have llm.c's names: they end in w for a gain or a matrix, and in b for a bias.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable
from functools import partial

from llmcupy.kernels import attention
from llmcupy.kernels.arrays import Array, Fp8, Operand
from llmcupy.kernels.dropout import NO_DROPOUT
from llmcupy.kernels.formula.tiles import can_skip
from llmcupy.kernels.layernorm import Branch, Norm
from llmcupy.model import parts
from llmcupy.model.linear import Linear
from llmcupy.model.place import Detour, Part, Reader
from llmcupy.model.stream import Stream, Weight
from llmcupy.model.tensors import Tensor

OPTIONAL_PARTS = [module.name for module in pkgutil.iter_modules(parts.__path__)]


def branch_deviation(stream: Stream) -> float:
    """Each layer adds two branches to the stream, so deeper models start theirs smaller."""
    return 0.02 / math.sqrt(2 * stream.config.layers)


class AddNorm:
    """Adds a branch's output and its bias to the residual stream, and returns LayerNorm of that."""

    def __init__(self, stream: Stream, name: str, place: int, branch_bias: Weight | None) -> None:
        N, C = stream.rows, stream.config.width
        self.stream = stream
        self.gain = stream.weight(name + "w", Tensor((C,), mean=1.0))
        self.bias = stream.weight(name + "b", Tensor((C,)))
        self.stats = stream.new(N, 2, dtype=stream.ops.wide)
        self.dx = stream.shared("dx", N, C)
        self.branch = Branch(branch_bias.value, branch_bias.gradient) if branch_bias else Branch()
        if stream.dropout.rate:
            mask = stream.dropout._replace(place=place)
            self.branch = self.branch._replace(mask=mask, dropped=stream.shared("dropped", N, C))

    def forward(self, x: Array, out: Array, fp8: Fp8 | None = None) -> Operand:
        stream, gain, bias = self.stream, self.gain, self.bias
        self.norm = Norm(x, self.stats, gain.value, bias.value, gain.gradient, bias.gradient)
        branch = self.branch if stream.training else self.branch._replace(mask=NO_DROPOUT)
        normed = stream.ops.residual_layernorm_forward(out, self.norm, stream.skip, branch, fp8)
        stream.skip = x  # x now holds the sum
        return normed

    def backward(self, dout: Array) -> Array:
        stream, branch = self.stream, self.branch
        stream.ops.residual_layernorm_backward(
            self.dx, dout, stream.dskip, self.norm, stream.add, branch
        )
        stream.dskip = self.dx
        return self.dx if branch.dropped is None else branch.dropped


class Attention:
    """Each token gathers the values of those up to it, weighted by its query and their keys."""

    def __init__(self, stream: Stream, layer: int) -> None:
        config = stream.config
        B, T, N = stream.batch, stream.seq, stream.rows
        C, H, D = config.width, config.heads, config.head_size
        self.stream = stream
        self.to_qkv = Linear(stream, "qkvw", C, 3 * C, matrices=3)
        self.qkv_bias = stream.weight("qkvb", Tensor((3 * C,)))
        # In FP8 the projection's casts would cost more than they save.
        self.projection = Linear(stream, "attprojw", C, C, branch_deviation(stream), fp8=False)
        self.bias = stream.weight("attprojb", Tensor((C,)))

        self.qkv = stream.new(B, T, 3, H, D)  # queries, keys and values
        self.lse = stream.new(B, H, T, dtype=stream.ops.wide)  # each row's log-sum-exp, or divisor
        self.y = self.projection.input  # (N, C): the heads' outputs, side by side
        self.out = stream.new(N, C)
        self.past = None  # in sampling, the keys and values so far
        if stream.cache is not None:
            self.past = stream.cached(stream.unique_name(), stream.capacity, 2, H, D)
        self.detour = Detour(stream)  # of q, k and v through optional parts
        self.readers: list[Reader] = []
        self.dqkv = stream.room(B, T, 3, H, D)
        self.dx = stream.shared("dnormed", N, C)

        tiles = math.ceil(T / 64)  # the fused kernels take 64 queries by 64 keys at a time
        skips = can_skip(config.weighting)
        self.call = attention.Attention(
            formula=config.weighting,
            temperature=config.temperature,
            relu_alpha=config.alpha if config.attention == "relu" else None,
            layer=layer,
            layers=config.layers,
            documents=stream.documents,
            rotary=stream.rotary,
            norms=stream.new(B, T, 2, H, dtype=stream.ops.wide) if config.qk_norm else None,
            tiles=stream.new(B, H, tiles, tiles, dtype="uint8") if skips else None,
            counts=stream.shared("tile counts", 2, dtype="uint64") if skips else None,
        )

    def declare_scalars(self) -> None:
        """Those of --learn, for each head."""
        config = self.stream.config
        starts = tuple(start for _, start in config.learn)
        tensor = Tensor((len(starts), config.heads), mean=starts, exact=True)
        scalars = self.stream.weight("learned", tensor)
        self.call = self.call._replace(learned=scalars.value, dlearned=scalars.gradient)

    def add_reader(self, reader: Reader) -> None:
        self.to_qkv.keep_input()
        self.readers.append(reader)

    def forward(self, x: Operand) -> Array:
        ops, call = self.stream.ops, self.call
        for reader in self.readers:
            reader.forward(self.to_qkv.input)
        x, weight = self.to_qkv.take(x)
        if self.detour.is_taken:
            self.detour.forward(self.qkv, x, weight, self.qkv_bias.value, call)
        else:
            ops.qkv_forward(self.qkv, x, weight, self.qkv_bias.value, call.rotary)
            if call.norms is not None:
                ops.qk_norm_forward(self.qkv, call.norms)
        if self.past is None:
            ops.attention_forward(self.y, self.lse, self.qkv, call)
        else:
            ops.attention_cached(self.y, self.past, self.qkv, self.stream.start, call)
            ops.scale_heads(self.y, call)
        return self.projection.forward(self.out, self.y)

    def backward(self, dout: Array) -> Array:
        dy = self.projection.backward(self.dx, dout)  # dx is free until the last matmul
        dbias, fp8 = self.qkv_bias.gradient, self.to_qkv.fp8_gradient
        inputs = dy, self.y, self.lse, self.qkv, self.call, self.stream.add
        if self.detour.is_taken:
            dqkv = self.detour.backward(self.dqkv, dbias, inputs, fp8)
        else:
            dqkv = self.stream.ops.attention_backward(self.dqkv, dbias, *inputs, fp8)
        self.to_qkv.backward(self.dx, dqkv)
        for reader in self.readers:
            reader.backward(self.dx)
        return self.dx


class MLP:
    """Up to a wider row, GELU or --mlp, and down again."""

    def __init__(self, stream: Stream) -> None:
        N, C, hidden = stream.rows, stream.config.width, stream.config.mlp_width
        self.stream = stream
        self.up = Linear(stream, "fcw", C, hidden)
        self.up_bias = stream.weight("fcb", Tensor((hidden,)))
        self.down = Linear(stream, "fcprojw", hidden, C, branch_deviation(stream))
        self.bias = stream.weight("fcprojb", Tensor((C,)))
        self.slope = stream.new(N, hidden)  # GELU's derivative: all that its backward needs
        self.out = stream.new(N, C)
        self.dx = stream.shared("dnormed", N, C)

    def forward(self, x: Operand) -> Array:
        ops, mlp, down = self.stream.ops, self.stream.config.mlp, self.down
        x, weight = self.up.take(x)
        hidden = ops.matmul_gelu_forward(
            down.input, self.slope, x, weight, self.up_bias.value, mlp, down.fp8_input
        )
        return down.forward(self.out, hidden)

    def backward(self, dout: Operand) -> Array:
        ops, mlp, add = self.stream.ops, self.stream.config.mlp, self.stream.add
        dout = self.down.weight_backward(dout)
        dhidden = ops.matmul_gelu_backward(
            self.slope, self.up_bias.gradient, dout, self.down.w, mlp, add, self.up.fp8_gradient
        )
        return self.up.backward(self.dx, dhidden)


class Block:
    """Attention and the MLP are branches off the residual stream. The next AddNorm ends each."""

    def __init__(self, stream: Stream, layer: int, bias_below: Weight | None) -> None:
        stream.enter_layer(layer)
        self.norm1 = AddNorm(stream, "ln1", 2 * layer, bias_below)
        self.attention = Attention(stream, layer)
        self.norm2 = AddNorm(stream, "ln2", 2 * layer + 1, self.attention.bias)
        self.mlp = MLP(stream)
        if stream.config.learn:
            self.attention.declare_scalars()
        for name in OPTIONAL_PARTS:
            if getattr(stream.config, name):
                importlib.import_module(f"{parts.__name__}.{name}").add(stream, self)

    def insert(self, place: str, part: Part) -> None:
        """Put an optional part at a place of the block, after those that are there."""
        attention = self.attention
        places: dict[str, Callable[[Part], None]] = {
            "attention_input": attention.to_qkv.insert,
            **{name: partial(attention.detour.insert, name) for name in "qkv"},
            "attention_output": attention.projection.insert,
            "mlp_input": self.mlp.up.insert,
        }
        places[place](part)

    def forward(self, branch: Array) -> Array:
        to_qkv, up = self.attention.to_qkv, self.mlp.up
        x = self.norm1.forward(branch, to_qkv.input, to_qkv.fp8_input)
        branch = self.attention.forward(x)
        x = self.norm2.forward(branch, up.input, up.fp8_input)
        return self.mlp.forward(x)

    def backward(self, dbranch: Array) -> Array:
        dx = self.mlp.backward(dbranch)
        dbranch = self.norm2.backward(dx)
        dx = self.attention.backward(dbranch)
        return self.norm1.backward(dx)
