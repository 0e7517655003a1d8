"""Training's large matmuls in FP8: qkv, the MLP's two and the head.

Each matmul has three operands: its input x, its weight, and its output's gradient. Each is cast
once, and written both as it is and transposed, since an FP8 matmul wants the summed axis last:

    out = x weight'         dx = dout (weight')'         dweight = dout' (x')'

Attention's projection stays as it is, as its casts would cost more than it saves.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from . import Array, Fp8, Head, Matmuls, Mistake
from .activations import Activations
from .parameters import Group, Parameters, Tensor

# For x, the weight and dout: the format, and the code that the last step's amax should get. That
# leaves room to grow 4 times below e4m3's 448, and 224 times below e5m2's 57,344.
FORMATS = ("e4m3", "e4m3", "e5m2")
AMAX_CODES = np.array([112, 112, 256])
# Where no amax is known, as in the first step, these leave room for OpenAI's weights. A gradient's
# is that of the sum of the losses.
ASSUMED_AMAX = np.array([112, 7, 1])
LOSS_CODE = 2**15  # of the logits' largest possible gradient, which needs no measuring


class Fp8Matmul:
    """One matmul with its operands, which a part of block.py calls as it would the back end.

    A kernel that is called through it writes its result in FP8, and its usual output is left
    unfilled. So to put a step between such a kernel and the matmul, call the kernel through `ops`:
    an operand that no kernel has written is cast here, in a pass of its own.
    """

    partner: Fp8Matmul  # in the MLP, the matmul on the other side of GELU
    mlp = "gelu"  # or what the forward had in its place

    def __init__(self, acts: Activations, x: Fp8, weight: Fp8, dout: Fp8) -> None:
        self.fp8 = acts.ops.fp8
        self.x = x
        self.weight = weight
        self.dout = dout
        self.x_is_written = False
        self.dout_is_written = False

    def take_x(self, x: Array) -> None:
        if not self.x_is_written:
            self.fp8.cast(self.x, x)

    def weight_gradient(self, dweight: Array, dout: Array, add: bool) -> None:
        if not self.dout_is_written:
            self.fp8.cast(self.dout, dout)
        self.fp8.matmul(dweight, self.dout.T, self.x.T, add=add)

    # The matmuls. Each multiplies by its own copy of `weight`, cast at the step's start.

    def matmul_forward(self, out: Array, x: Array, weight: Array) -> None:
        self.take_x(x)
        self.fp8.matmul(out, self.x, self.weight)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        self.weight_gradient(dweight, dout, add)
        self.fp8.matmul(dx, self.dout, self.weight.T)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        self.take_x(x)
        self.fp8.qkv_forward(qkv, self.x, self.weight, bias, table)

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array, mlp: str = "gelu"
    ) -> None:
        """`slope` keeps GELU's input instead."""
        self.take_x(x)
        self.fp8.matmul_gelu_forward(self.partner.x, slope, self.x, self.weight, bias, mlp)
        self.partner.mlp = mlp
        self.partner.x_is_written = True

    def matmul_gelu_backward(
        self,
        slope: Array,
        dbias: Array,
        dweight: Array,
        dout: Array,
        gelu: Array,
        weight: Array,
        add: bool,
    ) -> None:
        self.weight_gradient(dweight, dout, add)
        self.fp8.matmul_gelu_backward(
            out=self.partner.dout,
            spare=gelu,
            dbias=dbias,
            hidden=slope,
            dout=self.dout,
            weight=self.weight.T,
            add=add,
            mlp=self.mlp,
        )
        self.partner.dout_is_written = True

    # The other kernels that write an operand.

    def residual_layernorm_forward(self, out: Array, **keywords: Any) -> None:
        self.fp8.layernorm_forward(self.x, out, **keywords)
        self.x_is_written = True

    def attention_backward(self, dqkv: Array, **keywords: Any) -> None:
        self.fp8.attention_backward(self.dout, dqkv, **keywords)
        self.dout_is_written = True

    def head_backward(self, head: Head, dx: Array, dweight: Array, add: bool) -> None:
        """head.scale, which is 1 / rows, is part of dout's scale."""
        self.take_x(head.x)
        self.fp8.head(head._replace(scale=LOSS_CODE), self.dout, self.x, self.weight)
        self.dout_is_written = True
        self.matmul_backward(dx, dweight, head.logits, head.x, head.weight, add)


class Fp8Matmuls:
    """Making one gives the parts of `acts` their FP8 matmuls. It looks after all their scales."""

    def __init__(self, acts: Activations, params: Parameters) -> None:
        rows = acts.rows
        width = acts.config.width
        if rows % 16 or width % 16:
            raise Mistake("--dtype fp8 needs multiples of 16 for -b times -t and for --width")
        ops = self.ops = acts.ops
        self.acts = acts
        self.weights = [w for p in params.layers for w in (p.qkvw, p.fcw, p.fcprojw)] + [params.wte]

        # Each operand's amax is all that one step hands to the next. Checkpoints call them peaks.
        self.state = Group({"peaks": Tensor((len(self.weights), 3), "vector")}, ops, ops.wide)
        self.amax = self.state.padded["peaks"]
        self.scales = ops.zeros((len(self.weights), 3, 4), ops.wide)  # each has 16 bytes to itself

        # The weights and x' wait for the backward. All else passes through two pairs of shared
        # buffers, as one kernel may read an operand of the model's width and write a wider one.
        def pair(size: int) -> list[Array]:
            return [ops.zeros(size, np.uint8) for _ in range(2)]

        narrow = pair(rows * width)
        wide = pair(max(rows * acts.config.mlp_width, acts.logits.size))

        def operand(number: int, which: int, buffers: list[Array], m: int, n: int) -> Fp8:
            codes = buffers[0][: m * n].reshape(m, n)
            transposed = buffers[1][: m * n].reshape(n, m)
            amax = self.amax[number, which : which + 1]
            return Fp8(FORMATS[which], codes, transposed, self.scales[number, which], amax)

        self.fp8_weights = [
            operand(number, 1, pair(weight.size), weight.shape[0], weight.shape[1])
            for number, weight in enumerate(self.weights)
        ]

        def matmul(number: int, rows: int) -> Fp8Matmul:
            outputs, inputs = self.weights[number].shape
            for_x, for_dout = (narrow if n == width else wide for n in (inputs, outputs))
            kept = ops.zeros(rows * inputs, np.uint8)
            x = operand(number, 0, [for_x[0], kept], rows, inputs)
            dout = operand(number, 2, for_dout, rows, outputs)
            return Fp8Matmul(acts, x, self.fp8_weights[number], dout)

        for layer, block in enumerate(acts.layers):
            to_qkv, up, down = (matmul(3 * layer + n, rows) for n in range(3))
            up.partner = down
            down.partner = up
            block.attention.to_qkv = block.norm1.reader = cast("Matmuls", to_qkv)
            block.mlp.up = block.norm2.reader = cast("Matmuls", up)
            block.mlp.down = cast("Matmuls", down)
        acts.head = {count: cast("Matmuls", matmul(-1, count)) for count in acts.head}

    def prepare(self, ranks: int) -> None:
        """Choose a step's scales from the last step's amax, which the ranks have summed.

        A scale is a power of two, so it changes no rounding except at the ends of the range.
        """
        rows = self.acts.rows
        amax = self.ops.read(self.amax) / ranks
        known = (amax > 0) & np.isfinite(amax)
        amax = np.where(known, amax, ASSUMED_AMAX / [1, 1, rows])
        scales = 2 ** np.ceil(np.log2(amax / AMAX_CODES)).clip(-60, 60)  # two multiply within fp32
        scales[-1, 2] = 1 / (LOSS_CODE * rows)
        self.ops.write(self.scales, np.repeat(scales[..., None], 4, axis=-1))
        self.ops.write(self.amax, np.zeros(self.amax.shape))

    def cast_weights(self) -> None:
        """The head's rows lose a common row, which changes no probability and no exact gradient.

        But a row of the logits' gradient no longer sums to 0 once it is rounded, and what is left
        is multiplied by whatever the likely tokens' rows have in common. So the row that they lose
        is the mean over this micro-batch's tokens. Rare tokens rule the vocabulary's own mean.
        """
        wte = self.weights[-1]
        embedded = self.acts.dx  # free until the backward
        self.ops.encoder_forward(embedded, self.acts.inputs, wte, None, self.acts.start)
        for out, weight in zip(self.fp8_weights[:-1], self.weights[:-1], strict=True):
            self.ops.fp8.cast(out, weight)
        self.ops.fp8.cast(self.fp8_weights[-1], wte, centre=embedded)
