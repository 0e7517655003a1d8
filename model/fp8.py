"""The operands of training's large matmuls in FP8, and their scales (Micikevicius et al., 2022).

- A matmul has three operands: its input x, its weight, and its output's gradient. Each is cast
  once, and written both as it is and transposed.
- Each is divided by a scale first, which follows from its largest magnitude (amax) in the last
  step. That is delayed scaling.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.arrays import Array, Fp8
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.head import HeadRows
from llmcupy.model.tensors import Group, Table, Tensor

# For x, the weight and dout: the format, and the code that the last step's amax should get. That
# leaves room to grow 4 times below e4m3's 448, and 224 times below e5m2's 57,344.
FORMATS = ("e4m3", "e4m3", "e5m2")
AMAX_CODES = np.array([112, 112, 256])
# Where no amax is known, as in the first step, these leave room for OpenAI's weights. A gradient's
# is that of the sum of the losses.
ASSUMED_AMAX = np.array([112, 7, 1])
LOSS_CODE = 2**15  # of the logits' largest possible gradient, which needs no measuring


class Operands(NamedTuple):
    x: Fp8
    weight: Fp8
    dout: Fp8


def shrunk(matrix: Fp8, rows: int, columns: int) -> Fp8:
    """A smaller matrix in the same memory."""
    codes = matrix.codes.reshape(-1)[: rows * columns].reshape(rows, columns)
    transposed = matrix.transposed.reshape(-1)[: rows * columns].reshape(columns, rows)
    return replace(matrix, codes=codes, transposed=transposed)


class Fp8Matmuls:
    def __init__(
        self, ops: Backend, table: Table, rows: int, head_rows: int, shared: Callable[..., Array]
    ) -> None:
        """`shared` is the stream's, and gives the memory."""
        self.ops = ops
        self.table = table
        self.rows = rows
        self.shared = shared
        padded_vocab, self.width = table["wte"].padded_shape
        if rows % 16 or self.width % 16:
            raise Mistake("--dtype fp8 needs multiples of 16 for -b times -t and for --width")
        self.names = [name for name, tensor in table.items() if tensor.fp8] + ["wte"]
        widest = max(max(table[name].shape) for name in self.names[:-1])
        self.largest = max(rows * widest, head_rows * padded_vocab)

        # Each operand's amax is all that one step hands to the next. Checkpoints call them peaks.
        self.state = Group({"peaks": Tensor((len(self.names), 3))}, ops, ops.wide)
        self.amax = self.state.padded["peaks"]
        self.scales = ops.zeros((len(self.names), 3, 4), ops.wide)  # each has 16 bytes to itself
        self.weights: dict[str, Fp8] = {}
        self.of_head = self.operands("wte", head_rows)

    def operands(self, name: str, rows: int) -> Operands:
        """Those of the matmul by this weight."""
        number = self.names.index(name)
        outputs, inputs = self.table[name].padded_shape

        def buffer(owner: str | None, layout: str, m: int, n: int) -> Array:
            """What the backward reads has an owner. All else passes through two shared buffers in
            each layout, as a kernel may read an operand of width C and write a wider one."""
            size = m * n if owner or m * n == self.rows * self.width else self.largest
            return self.shared((owner, layout), size, dtype=np.uint8)[: m * n].reshape(m, n)

        def operand(which: int, m: int, n: int, owners: tuple[str | None, str | None]) -> Fp8:
            codes = buffer(owners[0], "codes", m, n)
            transposed = buffer(owners[1], "transposed", n, m)
            amax = self.amax[number, which : which + 1]
            return Fp8(FORMATS[which], codes, transposed, self.scales[number, which], amax)

        x = operand(0, rows, inputs, (None, f"input of {name}"))
        self.weights[name] = operand(1, outputs, inputs, (name, name))
        dout = operand(2, rows, outputs, (None, None))
        return Operands(x, self.weights[name], dout)

    def choose_scales(self) -> None:
        """A scale is a power of two, so it changes no rounding except at the ends of the range."""
        amax = self.ops.read(self.amax)
        known = (amax > 0) & np.isfinite(amax)
        amax = np.where(known, amax, ASSUMED_AMAX / [1, 1, self.rows])
        scales = 2 ** np.ceil(np.log2(amax / AMAX_CODES)).clip(-60, 60)  # two multiply within fp32
        scales[-1, 2] = 1 / (LOSS_CODE * self.rows)
        self.ops.write(self.scales, np.repeat(scales[..., None], 4, axis=-1))
        self.ops.write(self.amax, np.zeros(self.amax.shape))

    def cast_weights(self, values: Mapping[str, Array]) -> None:
        """Those of the layers."""
        for name in self.names[:-1]:
            self.ops.cast(self.weights[name], values[name])

    def cast_table(self, table: Array, embedded: Array) -> None:
        """One common row is taken off all rows of the head's weights, which changes no probability.

        In FP8, a row of the logits' gradient no longer sums to 0, and what is left is multiplied by
        whatever the likely tokens' rows have in common. So we take off the mean of `embedded`, this
        micro-batch's rows. The mean of all rows would not do: most are of rare tokens, which
        training pushes far from the likely ones.
        """
        self.ops.cast(shrunk(self.of_head.weight, *table.shape), table, embedded)

    def head(self, head: HeadRows, dx: Array, dweight: Array, add: bool) -> None:
        """The head's forward and backward. Its 1 / rows is part of dout's scale."""
        assert not isinstance(head.x, Fp8)
        x = shrunk(self.of_head.x, *dx.shape)
        weight = shrunk(self.of_head.weight, *dweight.shape)
        dout = shrunk(self.of_head.dout, *head.logits.shape)
        self.ops.cast(x, head.x)
        head = head._replace(x=x, weight=weight, scale=LOSS_CODE)
        self.ops.head_forward(head)
        self.ops.cast_logits_gradient(dout, head)
        self.ops.matmul(dweight, dout.T, x, add=add)
        self.ops.matmul(dx, dout, weight)
