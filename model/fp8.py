"""Training's large products in FP8: qkv, the MLP's two and the head.

Each product has three operands: its input x, its weight, and its output's gradient. Each is cast
once, and written both as it is and transposed, since an FP8 product wants the summed axis last:

    out = x weight'         dx = dout (weight')'         dweight = dout' (x')'

Attention's projection stays as it is, as its casts would cost more than it saves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import Mistake
from .activations import Activations
from .gpt2 import GPT2
from .parameters import Group, Tensor

if TYPE_CHECKING:
    from kernels import Array

# For x, the weight and dout: the format, and the code that the last step's peak should get. That
# leaves room to grow 4 times below e4m3's 448, and 224 times below e5m2's 57,344.
FORMATS = ("e4m3", "e4m3", "e5m2")
PEAK_CODES = np.array([112, 112, 256])
# Where no peak is known, as in the first step, these leave room for OpenAI's weights. A gradient's
# is that of the sum of the losses.
ASSUMED_PEAKS = np.array([112, 7, 1])
LOSS_CODE = 2**15  # of the logits' largest possible gradient, which needs no measuring


class Fp8(NamedTuple):
    """A matrix in FP8, as kernels/interface.py describes it."""

    format: str
    codes: Array
    transposed: Array
    unit: Array
    peak: Array

    @property
    def T(self) -> Fp8:
        return self._replace(codes=self.transposed, transposed=self.codes)


class Product(NamedTuple):
    x: Fp8
    weight: Fp8
    dout: Fp8


class Fp8Products:
    """Stands in for the back end's products, and knows each by its weight and its number of rows.

    What only a product reads is written in FP8 by the call that makes it: the outputs of the
    layers' LayerNorms and of GELU, and the gradients of qkv, of GELU's input and of the logits.
    """

    def __init__(self, model: GPT2, acts: Activations) -> None:
        rows = self.rows = len(acts.lnf)
        if rows % 16 or model.config.width % 16:
            raise Mistake("--dtype fp8 needs multiples of 16 for -b times -t and for --width")
        ops = self.ops = model.ops
        self.acts = acts
        wte = model.params.wte
        self.weights = [w for p in model.params.layers for w in (p.qkvw, p.fcw, p.fcprojw)] + [wte]

        # The peaks are all that one step hands to the next. A unit has 16 bytes to itself.
        self.state = Group({"peaks": Tensor((len(self.weights), 3), "vector")}, ops, ops.wide)
        self.peaks = self.state.padded["peaks"]
        self.units = ops.zeros((*self.peaks.shape, 4), ops.wide)

        # The weights and x' wait for the backward. All else passes through two pairs of shared
        # buffers, as one kernel may read an operand of the model's width and write a wider one.
        head_rows = len(acts.logits)
        width = model.config.width
        narrow = [ops.zeros(rows * width, np.uint8) for _ in range(2)]
        wide = [ops.zeros(max(rows * 4 * width, head_rows * len(wte)), np.uint8) for _ in range(2)]

        def operand(number: int, which: int, buffers: list[Array], m: int, n: int) -> Fp8:
            codes = buffers[0][: m * n].reshape(m, n)
            transposed = buffers[1][: m * n].reshape(n, m)
            peak = self.peaks[number, which : which + 1]
            return Fp8(FORMATS[which], codes, transposed, self.units[number, which], peak)

        self.products: dict[tuple[int, int], Product] = {}
        self.cast_weights = []
        for number, weight in enumerate(self.weights):
            outputs, inputs = weight.shape
            own = [ops.zeros(weight.size, np.uint8) for _ in range(2)]
            self.cast_weights.append(operand(number, 1, own, outputs, inputs))
            is_head = weight is wte  # whose last piece may have fewer rows
            for count in {head_rows, (rows - 1) % head_rows + 1} if is_head else {rows}:
                kept = ops.zeros(count * inputs, np.uint8)
                for_x, for_dout = (narrow if n == width else wide for n in (inputs, outputs))
                self.products[id(weight), count] = Product(
                    x=operand(number, 0, [for_x[0], kept], count, inputs),
                    weight=self.cast_weights[-1],
                    dout=operand(number, 2, for_dout, count, outputs),
                )

        # Where a call writes its result, by an argument that only this call has.
        self.results: dict[int, Fp8] = {}
        for p, a in zip(model.params.layers, acts.layers, strict=True):
            qkv, up, down = (self.products[id(w), rows] for w in (p.qkvw, p.fcw, p.fcprojw))
            self.results[id(a.ln1_stats)] = qkv.x
            self.results[id(a.ln2_stats)] = up.x
            self.results[id(p.fcw)] = down.x
            self.results[id(p.fcprojw)] = up.dout
            self.results[id(a.lse)] = qkv.dout

    def prepare(self, ranks: int) -> None:
        """Choose a step's units from the last step's peaks, which the ranks have summed.

        A unit is a power of two, so it changes no rounding except at the ends of the range.
        """
        peaks = self.ops.read(self.peaks) / ranks
        known = (peaks > 0) & np.isfinite(peaks)
        peaks = np.where(known, peaks, ASSUMED_PEAKS / [1, 1, self.rows])
        units = 2 ** np.ceil(np.log2(peaks / PEAK_CODES)).clip(-60, 60)  # two multiply within fp32
        units[-1, 2] = 1 / (LOSS_CODE * self.rows)
        self.ops.write(self.units, np.repeat(units[..., None], 4, axis=-1))
        self.ops.write(self.peaks, np.zeros(self.peaks.shape))

    def round_weights(self) -> None:
        """The head's rows lose a common row, which changes no probability and no exact gradient.

        But a row of the logits' gradient no longer sums to 0 once it is rounded, and what is left
        is multiplied by whatever the likely tokens' rows have in common. So the row that they lose
        is the mean over this micro-batch's tokens. Rare tokens rule the vocabulary's own mean.
        """
        wte = self.weights[-1]
        embedded = self.acts.dx  # free until the backward
        self.ops.encoder_forward(embedded, self.acts.inputs, wte, None, self.acts.start)
        for out, weight in zip(self.cast_weights, self.weights, strict=True):
            self.ops.fp8.cast(out, weight, centre=embedded if weight is wte else None)

    def residual_layernorm_forward(self, out: Array, stats: Array, *rest: Any) -> None:
        if id(stats) in self.results:
            self.ops.fp8.layernorm_forward(self.results[id(stats)], out, stats, *rest)
        else:  # the last, which the head casts piece by piece
            self.ops.residual_layernorm_forward(out, stats, *rest)

    def attention_backward(
        self, dqkv: Array, dbias: Array, dout: Array, out: Array, lse: Array, *rest: Any
    ) -> None:
        self.ops.fp8.attention_backward(self.results[id(lse)], dqkv, dbias, dout, out, lse, *rest)

    def matmul_forward(
        self, out: Array, x: Array, weight: Array, bias: Array | None = None
    ) -> None:
        product = self.products.get((id(weight), len(x)))
        if not product:
            return self.ops.matmul_forward(out, x, weight)
        if weight is self.weights[-1]:  # the head
            self.ops.fp8.cast(product.x, x)
        self.ops.fp8.matmul(out, product.x, product.weight, bias)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        product = self.products.get((id(weight), len(x)))
        if not product:
            return self.ops.matmul_backward(dx, dweight, dout, x, weight, add)
        self.ops.fp8.matmul(dweight, product.dout.T, product.x.T, add=add)
        self.ops.fp8.matmul(dx, product.dout, product.weight.T)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        self.matmul_forward(qkv.reshape(len(x), -1), x, weight, bias)
        if table is not None:
            self.ops.fp8.rotate(qkv, table)

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array
    ) -> None:
        """`slope` keeps GELU's input instead, and `out` is left alone."""
        up = self.products[id(weight), len(x)]
        self.ops.fp8.matmul_gelu_forward(self.results[id(weight)], slope, up.x, up.weight, bias)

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
        """`gelu` holds nothing in FP8, and serves as spare memory."""
        fp8 = self.ops.fp8
        down = self.products[id(weight), len(dout)]
        fp8.cast(down.dout, dout)
        fp8.matmul(dweight, down.dout.T, down.x.T, add=add)
        dhidden = self.results[id(weight)]
        fp8.matmul_gelu_backward(dhidden, gelu, dbias, slope, down.dout, down.weight.T, add)

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        """`scale`, which is 1 / rows, is in the gradient's unit."""
        gradient = self.products[id(self.weights[-1]), len(logits)].dout
        self.ops.fp8.cross_entropy(losses, gradient, logits, targets, vocab, LOSS_CODE)
