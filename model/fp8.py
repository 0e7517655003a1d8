"""Training's large products in FP8: qkv, the MLP's two and the head.

Each product has three operands: its input x, its weight, and its output's gradient. Each is cast
once, and written both as it is and transposed, since an FP8 product wants the summed axis last:

    out = x weight'         dx = dout (weight')'         dweight = dout' (x')'

Attention's projection stays as it is, as its casts would cost more than it saves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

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
    role: Literal["qkv", "up", "down", "head"]
    x: Fp8
    weight: Fp8
    dout: Fp8


class Fp8Products:
    """Stands in for the back end's products, and knows each by its weight and its number of rows.

    What goes from one product straight to the next exists only in FP8: GELU's output, and the
    gradients of GELU's input and of the logits.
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

        # The weights and x' wait for the backward. All else passes through two shared buffers.
        head_rows = len(acts.logits)
        size = max(rows * 4 * model.config.width, head_rows * len(wte))
        shared = [ops.zeros(size, np.uint8) for _ in range(2)]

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
                self.products[id(weight), count] = Product(
                    role="head" if is_head else ("qkv", "up", "down")[number % 3],
                    x=operand(number, 0, [shared[0], kept], count, inputs),
                    weight=self.cast_weights[-1],
                    dout=operand(number, 2, shared, count, outputs),
                )

        # Each of an MLP's products casts an operand for the other.
        self.partners = {}
        for p in model.params.layers:
            self.partners[id(p.fcw)] = self.products[id(p.fcprojw), rows]
            self.partners[id(p.fcprojw)] = self.products[id(p.fcw), rows]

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

    def matmul_forward(
        self, out: Array, x: Array, weight: Array, bias: Array | None = None
    ) -> None:
        product = self.products.get((id(weight), len(x)))
        if not product:
            return self.ops.matmul_forward(out, x, weight)
        if product.role != "down":
            self.ops.fp8.cast(product.x, x)
        self.ops.fp8.matmul(out, product.x, product.weight, bias)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        product = self.products.get((id(weight), len(x)))
        if not product:
            return self.ops.matmul_backward(dx, dweight, dout, x, weight, add)
        if product.role in ("qkv", "down"):
            self.ops.fp8.cast(product.dout, dout)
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
        self.matmul_forward(slope, x, weight, bias)
        self.ops.fp8.cast(self.partners[id(weight)].x, slope, gelu=True)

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
        dgelu = gelu  # a buffer that the forward did not need
        self.matmul_backward(dgelu, dweight, dout, gelu, weight, add)
        self.ops.fp8.gelu_backward(self.partners[id(weight)].dout, dbias, dgelu, slope, add)

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        """`scale`, which is 1 / rows, is in the gradient's unit."""
        gradient = self.products[id(self.weights[-1]), len(logits)].dout
        self.ops.fp8.cross_entropy(losses, gradient, logits, targets, vocab, LOSS_CODE)
