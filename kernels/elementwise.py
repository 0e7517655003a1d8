"""Any elementwise formula over named arrays, such as `y * 2 * sigmoid(z)`, and its gradients.

The result is (N, H, D). An operand is (N, H, D) or (N, H, 1), or the same for all tokens: (H, D) or
(H, 1). Its rows may lie apart, as those of k do in qkv. `previous(x)` is x at the token before.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array, store
from llmcupy.kernels.formula import code
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.parser import Reader
from llmcupy.kernels.formula.tree import ZERO, Node, plus, times, variable
from llmcupy.kernels.formula.values import evaluate_at_once
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size
from llmcupy.kernels.sums import sum_columns

Arrays = Mapping[str, Array]
THREADS = 128
SLAB = 32  # rows that one thread takes
IN_FLIGHT = 8  # loads that it starts before it waits for one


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
    """It gets its value's sum over the axes that it lacks."""

    array: Array
    value: Node
    for_previous: Node = ZERO  # which is added to the previous token's row
    add: bool = False


class Elementwise:
    def elementwise_forward(
        self, out: Array, expression: Expression, kept: Arrays, before: Arrays
    ) -> None:
        """`out` may be an operand. `kept` gets copies of operands, for the backward of one that is
        overwritten. `before` has an operand's row before its first, in sampling."""
        names = list(expression.operands)
        outputs = [Output(out, expression.tree())]
        outputs += [Output(copy, current(names.index(name))) for name, copy in kept.items()]
        edges = {names.index(name): row for name, row in before.items()}
        self.evaluate(outputs, list(expression.operands.values()), expression.follows, edges)

    def elementwise_backward(
        self, gradients: Arrays, dout: Array, expression: Expression, added: Collection[str]
    ) -> None:
        """The gradients that are named, of which one may be dout. It adds to those in `added`."""
        tree = expression.tree()
        inputs = [*expression.operands.values(), dout]
        outer = current(len(inputs) - 1)
        outputs = []
        for name, gradient in gradients.items():
            k = list(expression.operands).index(name)
            own, earlier = (times(outer, derivative(tree, leaf(k))) for leaf in (current, previous))
            add = name in added
            if add and gradient.shape == dout.shape:  # as an input, it is loaded with the rest
                own = plus(own, current(len(inputs)))
                inputs.append(gradient)
                add = False
            outputs.append(Output(gradient, own, earlier, add))
        self.evaluate(outputs, inputs, expression.follows, {})

    def copy(self, out: Array, x: Array) -> None:
        self.evaluate([Output(out, current(0))], [x], None, {})

    def evaluate(
        self,
        outputs: list[Output],
        inputs: list[Array],
        follows: Array | None,
        before: Mapping[int, Array],
    ) -> None:
        shape = np.broadcast_shapes(outputs[0].array.shape, *(x.shape for x in inputs))
        has_previous = np.zeros(shape[0], bool) if follows is None else follows > 0
        variables = {"s": outputs[0].array}  # which gives the results' type
        for k, x in enumerate(inputs):
            variables[current(k).name] = x.copy()  # as an output may overwrite it
            if x.ndim == 3:
                earlier = np.concatenate([before.get(k, x[:1]), x[:-1]])
                variables[previous(k).name] = np.where(has_previous[:, None, None], earlier, 0)

        for out in outputs:
            value = evaluate_at_once(out.value, variables, ()) + np.zeros(shape, out.array.dtype)
            if out.for_previous != ZERO:
                share = evaluate_at_once(out.for_previous, variables, ())
                value[:-1] += np.where(has_previous[:, None, None], share, 0)[1:]
            value = value.sum(0) if out.array.ndim == 2 else value
            value = value.sum(-1, keepdims=True) if out.array.shape[-1] == 1 else value
            store(out.array, value, out.add)


class CudaElementwise(Launcher, Elementwise):
    def evaluate(
        self,
        outputs: list[Output],
        inputs: list[Array],
        follows: Array | None,
        before: Mapping[int, Array],
    ) -> None:
        arrays = [*inputs, *(out.array for out in outputs)]
        N, H, D = np.broadcast_shapes(*(array.shape for array in arrays))
        nodes = [node for out in outputs for node in (out.value, out.for_previous)]
        if not N:
            return

        def by_slab(view: int) -> Array:
            shape = ceil_div(N, SLAB), *arrays[view].shape[-2:]
            return self.device.scratch(f"slabs of view {view}", shape, np.float32)

        # The row before a slab is another thread's. If that may overwrite it, it is copied first.
        edges: list[Array | None] = [None] * len(arrays)
        written = [self.device.address(out.array) for out in outputs]
        for k, x in enumerate(inputs):
            is_at_risk = self.device.address(x) in written or k in before
            if is_at_risk and any(node.uses(previous(k)) for node in nodes):
                edge = edges[k] = by_slab(k)
                self.copy(edge[1:], x[SLAB - 1 : -1 : SLAB])
                if k in before:
                    self.copy(edge[:1], before[k])
        views = list(arrays)
        for view, out in enumerate(outputs, len(inputs)):
            edges[view] = by_slab(view) if out.for_previous != ZERO else None
            views[view] = by_slab(view) if out.array.ndim == 2 else out.array

        # Each view's address and stride, and its Kind.
        table = np.zeros((2 * len(views), 2), np.int64)
        kinds = [0] * len(table)
        for k, (array, like) in enumerate(zip([*views, *edges], arrays * 2, strict=True)):
            if array is not None:
                table[k] = self.device.address(array), array.strides[0] // array.itemsize
                kinds[k] = (
                    1 + 2 * (like.ndim == 3) + 4 * (like.shape[-1] == D) + 8 * (array.itemsize == 4)
                )
        for view, out in enumerate(outputs, len(inputs)):
            kinds[view] += 16 * (out.add and out.array.ndim == 3)

        narrowest = min(arrays, key=lambda array: array.itemsize)
        by_channel = sorted((x for x in arrays if x.shape[-1] == D), key=lambda x: x.itemsize)
        vec = pack_size(self.device, D, *by_channel)
        team = min(32, 1 << (D // vec - 1).bit_length())  # a power of two
        loads = sum(x.shape == (N, H, D) for x in inputs) or 1
        ahead = 1 << max(IN_FLIGHT // loads, 1).bit_length() - 1
        sizes = {"THREADS": THREADS, "D": D, "VEC": vec, "TEAM": team, "SLAB": SLAB, "AHEAD": ahead}
        sizes |= {"INPUTS": len(inputs), "OUTPUTS": len(outputs)}
        formula = {"KINDS": str(kinds)[1:-1], "FORMULA": code.filling_out(nodes, None)}
        types = {"floatX": narrowest.dtype, "FAST": narrowest.itemsize == 2, "PACKED": False}
        module = self.device.module("elementwise", **types, **sizes, **formula)
        blocks = ceil_div(ceil_div(N, SLAB) * H * team, THREADS)
        traffic = sum(array.nbytes for array in arrays)
        label = f"elementwise, {len(inputs)} in, {len(outputs)} out, {traffic >> 20} MiB"
        module.launch(
            "elementwise", blocks, THREADS, table, follows, N, H, traffic=traffic, label=label
        )

        # Add up the slabs' sums, and give each slab's last row what the next slab owes it.
        for view, out in enumerate(outputs, len(inputs)):
            if out.array.ndim == 2:
                sum_columns(
                    self.device, [out.array], views[view].reshape(-1, out.array.size), out.add
                )
            elif (owed := edges[view]) is not None:
                rows = out.array[SLAB - 1 : -1 : SLAB]
                self.evaluate(
                    [Output(rows, plus(current(0), current(1)))], [rows, owed[1:]], None, {}
                )
