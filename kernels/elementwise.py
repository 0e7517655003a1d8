"""Any elementwise formula over named arrays, such as `y * 2 * sigmoid(z)`, and its gradients.

The result is (N, H, D). An operand is (N, H, D) or (N, H, 1), or the same for all tokens: (H, D) or
(H, 1). Its rows may lie apart, as those of k do in qkv. `previous(x)` is x at the token before.
A result may overwrite an operand, unless the formula has `previous`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array, Fp8, Gradient, Operand, store
from llmcupy.kernels.formula import code
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.parser import Reader
from llmcupy.kernels.formula.tree import ZERO, Node, plus, times, variable
from llmcupy.kernels.formula.values import evaluate_at_once
from llmcupy.kernels.runtime.device import Launcher, ceil_div, fp8_arguments, pack_size, team_size
from llmcupy.kernels.sums import sum_columns

Arrays = Mapping[str, Array]
Target = Array | Gradient  # of a result
THREADS = 128
SLAB = 16  # rows that one thread takes: as many FP8 codes as make one store
IN_FLIGHT = 12  # loads that it starts before it waits for one
IN_FLIGHT_FP8 = 4  # the same beside a cast, which needs the registers
# The bits of the kernel's Kind.
GIVEN, BY_TOKEN, BY_CHANNEL, IS_FLOAT, IS_FP8, ADDS, IS_LATE = (1 << bit for bit in range(7))


def current(k: int) -> Node:
    """Input number k, as a leaf of a tree."""
    return variable(f"in[{2 * k}]")


def previous(k: int) -> Node:
    return variable(f"in[{2 * k + 1}]")


class Expression(NamedTuple):
    formula: str
    operands: Arrays
    follows: Array | None = None  # (N) int32: 0 for a token whose `previous` is 0

    def tree(self) -> Node:
        words = {name: current(k) for k, name in enumerate(self.operands)}
        words |= {f"previous_{name}": previous(k) for k, name in enumerate(self.operands)}
        reader = Reader(re.sub(r"previous\((\w+)\)", r"previous_\1", self.formula), words)
        return reader.read(reader.syntax())


class Output(NamedTuple):
    """An array gets its value's sum over the axes that it lacks."""

    to: Operand
    value: Node
    for_previous: Node = ZERO  # which is added to the previous token's row
    add: bool = False  # only for a sum


def outputs_for(target: Target, value: Node, for_previous: Node = ZERO) -> list[Output]:
    if not isinstance(target, Gradient):
        return [Output(target, value, for_previous)]
    dbias = Output(target.dbias, value, for_previous, target.add)
    return [Output(target.values, value, for_previous), dbias]


class Elementwise:
    cast: Callable[..., None]  # the back end's

    def elementwise_forward(self, out: Target, expression: Expression, before: Arrays) -> None:
        """`before` has an operand's row before its first, in sampling."""
        names = list(expression.operands)
        rows = {names.index(name): row for name, row in before.items()}
        inputs = list(expression.operands.values())
        self.evaluate(outputs_for(out, expression.tree()), inputs, expression.follows, rows)

    def elementwise_backward(
        self,
        gradients: Mapping[str, Target],
        dout: Array,
        expression: Expression,
        added: Collection[str],
    ) -> None:
        """The gradients that are named. It adds to those in `added`."""
        tree = expression.tree()
        inputs = [*expression.operands.values(), dout]
        outer = current(len(inputs) - 1)
        outputs = []
        for name, gradient in gradients.items():
            k = list(expression.operands).index(name)
            own, earlier = (times(outer, derivative(tree, leaf(k))) for leaf in (current, previous))
            if isinstance(gradient, Gradient) or name not in added:
                outputs += outputs_for(gradient, own, earlier)
            elif gradient.shape == dout.shape:  # as an input, it is loaded with the rest
                outputs.append(Output(gradient, plus(own, current(len(inputs))), earlier))
                inputs.append(gradient)
            else:
                outputs.append(Output(gradient, own, earlier, add=True))
        self.evaluate(outputs, inputs, expression.follows, {})

    def copy(self, out: Target, x: Array) -> None:
        self.evaluate(outputs_for(out, current(0)), [x], None, {})

    def evaluate(
        self,
        outputs: list[Output],
        inputs: list[Array],
        follows: Array | None,
        before: Mapping[int, Array],
    ) -> None:
        shape = shape_of(outputs, inputs)
        has_previous = np.zeros(shape[0], bool) if follows is None else follows > 0
        variables = {"s": inputs[0]}  # which gives the results' type
        for k, x in enumerate(inputs):
            variables[current(k).name] = x.copy()  # as an output may overwrite it
            if x.ndim == 3:
                earlier = np.concatenate([before.get(k, x[:1]), x[:-1]])
                variables[previous(k).name] = np.where(has_previous[:, None, None], earlier, 0)

        for out in outputs:
            value = evaluate_at_once(out.value, variables, ()) + np.zeros(shape, inputs[0].dtype)
            if out.for_previous != ZERO:
                share = evaluate_at_once(out.for_previous, variables, ())
                value[:-1] += np.where(has_previous[:, None, None], share, 0)[1:]
            if isinstance(out.to, Fp8):
                self.cast(out.to, value.reshape(out.to.shape))
                continue
            value = value.sum(0) if out.to.ndim == 2 else value
            value = value.sum(-1, keepdims=True) if out.to.shape[-1] == 1 else value
            store(out.to, value, out.add)


def shape_of(outputs: list[Output], inputs: list[Array]) -> tuple[int, ...]:
    arrays = [out.to for out in outputs if not isinstance(out.to, Fp8)] + inputs
    return np.broadcast_shapes(*(array.shape for array in arrays))


class CudaElementwise(Launcher, Elementwise):
    def evaluate(
        self,
        outputs: list[Output],
        inputs: list[Array],
        follows: Array | None,
        before: Mapping[int, Array],
    ) -> None:
        device = self.device
        N, H, D = shape_of(outputs, inputs)
        outputs = sorted(outputs, key=lambda out: not isinstance(out.to, Fp8))
        fp8 = outputs[0].to if isinstance(outputs[0].to, Fp8) else None
        arrays = inputs + [out.to for out in outputs if not isinstance(out.to, Fp8)]

        # Where all have one value for each head, a team takes the heads as one head's channels.
        heads, size = (1, H) if D == 1 else (H, D)
        by_channel = sorted((x for x in arrays if x.shape[-1] == D), key=lambda x: x.itemsize)
        vec = pack_size(device, size, *by_channel)
        team = team_size(size // vec)
        blocks = ceil_div(N, SLAB * THREADS // team)

        table = []  # each view's address, stride and Kind

        def view(x: Array | None, kind: int) -> None:
            if x is None:
                return table.append((0, 0, 0))
            kind |= GIVEN | BY_CHANNEL * (x.shape[-1] == D) | IS_FLOAT * (x.itemsize == 4)
            table.append((device.address(x), x.strides[0] // x.itemsize, kind))

        partial_sums = []
        for x in inputs:
            view(x, BY_TOKEN * (x.ndim == 3))
        for number, (to, _, for_previous, add) in enumerate(outputs):
            late = IS_LATE * (for_previous != ZERO)
            if isinstance(to, Fp8):
                view(to.codes, BY_TOKEN | IS_FP8 | late)
            elif to.ndim == 3:
                view(to, BY_TOKEN | ADDS * add | late)
            else:
                of_blocks = device.scratch(f"sums {number}", (blocks, *to.shape), np.float32)
                partial_sums.append(([to], of_blocks.reshape(blocks, -1), add))
                view(of_blocks, late)
        for k in range(len(inputs)):
            view(before.get(k), 0)
        for more in fp8_arguments(fp8)[1:]:
            view(more, 0)
        views, kinds = np.hsplit(np.array(table, np.int64), [2])

        narrowest = min(arrays, key=lambda array: array.itemsize)
        loads = sum(x.shape == (N, H, D) for x in inputs)
        in_flight = IN_FLIGHT_FP8 if fp8 else IN_FLIGHT
        sizes = {"THREADS": THREADS, "D": size, "VEC": vec, "TEAM": team, "SLAB": SLAB}
        sizes |= {"AHEAD": max(in_flight // max(loads, 1), 1)}
        sizes |= {"INPUTS": len(inputs), "OUTPUTS": len(outputs)}
        nodes = [node for out in outputs for node in (out.value, out.for_previous)]
        formula = {
            "KINDS": ",".join(map(str, kinds.flat)),
            "FORMULA": code.filling_out(nodes, None),
        }
        types = {"floatX": narrowest.dtype, "FAST": narrowest.itemsize == 2, "PACKED": False}
        module = device.module("elementwise", **types, **sizes, **formula)
        traffic = sum(array.nbytes for array in arrays) + (2 * fp8.codes.size if fp8 else 0)
        label = f"elementwise, {len(inputs)} in, {len(outputs)} out, {traffic >> 20} MiB"
        arguments = views, follows, N, heads
        module.launch(
            "elementwise", blocks * heads, THREADS, *arguments, traffic=traffic, label=label
        )
        for sums in partial_sums:
            sum_columns(device, *sums)
