"""From attention's scores to its weights and back, for any formula.

Scores are q . k / sqrt(D), as (..., H, queries, keys). docs/attention.md has the equations.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.formula import code, tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.values import evaluate
from llmcupy.kernels.runtime.device import Device, Launcher, Module, ceil_div
from llmcupy.kernels.sums import sum_columns

WARPS = 4  # in a block; each takes a row


class Attention(NamedTuple):
    """One layer's attention: all that its operations need, beside q, k and v."""

    formula: tree.Formula
    temperature: float = 1.0
    relu_alpha: float | None = None  # if the formula is that of -r 1, which has kernels of its own
    layer: int = 0
    layers: int = 1
    learned: Array | None = None  # (names, H) in fp32: the formula's scalars
    dlearned: Array | None = None
    documents: Array | None = None  # (B, T) int32: equal for the tokens of one document
    sums: Array | None = None  # the running sums of forget.py, if the formula reads `forget`
    dsums: Array | None = None  # (B, H, T)
    log_gains: Array | None = None  # (N, H): each head's output is multiplied by exp of this
    dlog_gains: Array | None = None
    # What q and k came through, and the backward goes back through.
    rotary: Array | None = None
    norms: Array | None = None  # of QK-norm
    # For the fast path to skip dead tiles: a byte for each, and two uint64 that grow by the tiles
    # computed and by all tiles.
    tiles: Array | None = None
    counts: Array | None = None

    def of_sequence(self, b: int) -> "Attention":
        by_sequence: dict[str, Any] = {
            "documents": self.documents,
            "sums": self.sums,
            "dsums": self.dsums,
        }
        return self._replace(**{name: x[b] for name, x in by_sequence.items() if x is not None})


def by_head(packed: Array) -> Array:
    """(..., T, n, H, D) seen as n tensors (..., H, T, D)."""
    *batch, T, n, H, D = range(packed.ndim)
    return packed.transpose(n, *batch, H, T, D)


def thirds(qkv: Array) -> Array:
    """(B, T, 3, H, D) seen as three tensors (N, H, D)."""
    return qkv.reshape(-1, *qkv.shape[2:]).swapaxes(0, 1)


def scores_of(q: Array, k: Array) -> Array:
    return np.asarray(q @ k.mT * (1 / math.sqrt(q.shape[-1])))


class AttentionWeights:
    """`w` has the weights. The queries are the last positions, or those that `rows` lists."""

    def __init__(self, scores: Array, attention: Attention, rows: Array | None = None) -> None:
        self.formula = attention.formula
        self.temperature = attention.temperature

        # The formula's variables, shaped to broadcast over (H, queries, keys).
        heads, queries, keys = scores.shape[-3:]
        j = np.arange(keys)
        i = j[-queries:, None] if rows is None else rows[:, None]
        h = np.arange(heads)[:, None, None]
        s = scores / attention.temperature
        self.variables = {"s": s, "i": i, "j": j, "n": i + 1, "h": h, "H": heads}
        self.variables |= {"layer": attention.layer, "layers": attention.layers}
        if attention.documents is not None:
            documents = attention.documents[..., None, :]  # the same for every head
            self.variables["same_doc"] = documents[..., i] == documents[..., j[None]]
        if attention.sums is not None:
            sums = attention.sums.sum(-1, np.float64)
            self.variables["forget"] = (sums[..., i] - sums[..., j[None]]).astype(s.dtype)
        self.learned = [] if attention.learned is None else list(attention.learned[..., None, None])
        self.past = j <= i

        # w = f / Z. Softmax takes off each row's maximum, so that exp cannot overflow. Its sink is
        # one more key. Where there is none, the lowest number stands in: a row with no key gives 0.
        offset = self.value(self.formula.offset)
        if self.formula.form == "softmax":
            exponents = self.of_the_past(self.value(self.formula.body), -np.inf)
            sink = offset.clip(np.finfo(s.dtype).min, np.finfo(s.dtype).max)
            highest = np.maximum(exponents.max(-1, keepdims=True), sink)
            with np.errstate(over="ignore"):
                f = g = np.exp(exponents - highest)
                offset = self.offset_share = np.exp(sink - highest)
        else:
            f = g = self.of_the_past(self.value(self.formula.body))
            if self.formula.term != self.formula.body:
                g = self.of_the_past(self.value(self.formula.term))
            self.offset_share = 1  # what the offset adds to the divisor when it grows by 1
        self.divisor = offset + g.sum(-1, keepdims=True)
        self.w = f if self.formula.form == "bare" else f / self.divisor

    def value(self, node: tree.Node) -> Array:
        return evaluate(node, self.variables, self.learned)

    def of_the_past(self, values: Array, future: float = 0) -> Array:
        """Whatever a formula gives for a future key is dropped, NaN too."""
        return np.where(self.past, np.broadcast_to(values, self.variables["s"].shape), future)

    def chain(self, gradient: Array, part: tree.Node, leaf: tree.Node) -> Array:
        """A gradient of 0, such as a hidden key's, stays 0 where the derivative is infinite."""
        inner = self.value(derivative(part, leaf))
        if not np.isfinite(inner).all():
            inner = np.where(gradient == 0, 0, inner)
        return np.asarray(gradient * inner)

    def backward(self, dw: Array) -> tuple[Array, Array]:
        """From the weights' gradient to the scores', and the learned scalars' (names, ..., H).
        That of the running sums is left in `dsums`."""
        formula = self.formula

        # Through the divisor, which a whole row shares, to the formula's F and G.
        gradients = {formula.body: dw}
        doffset = np.zeros_like(self.divisor)
        if formula.form != "bare":
            delta = (dw * self.w).sum(-1, keepdims=True)  # the row's weighted mean of dw
            doffset = -delta * self.offset_share / self.divisor
            if formula.form == "softmax":
                gradients = {formula.body: self.w * (dw - delta)}
            elif formula.term == formula.body:
                gradients = {formula.body: (dw - delta) / self.divisor}
            else:
                gradients = {formula.body: dw / self.divisor, formula.term: doffset}

        def along(leaf: tree.Node) -> Array:
            total = np.zeros_like(dw)
            for part, gradient in gradients.items():
                total += self.chain(gradient, part, leaf)
            return self.of_the_past(total)

        if "forget" in self.variables:  # a sum is added in its row, and taken off in its column
            dforget = np.tril(along(tree.FORGET), -1)
            self.dsums = dforget.sum(-1, np.float64) - dforget.sum(-2, np.float64)

        dlearned = np.zeros((len(formula.learned), *dw.shape[:-2]), dw.dtype)
        for index, gradient in enumerate(dlearned):
            scalar = tree.learned(index)
            gradient += along(scalar).sum((-2, -1))
            gradient += self.chain(doffset, formula.offset, scalar).sum((-2, -1))
        return along(tree.SCORE) / self.temperature, dlearned


class Formulas:
    def formula_forward(self, weights: Array, scores: Array, attention: Attention) -> None:
        """For one sequence: (H, T, T)."""
        weights[...] = AttentionWeights(scores, attention).w

    def formula_backward(self, gradient: Array, scores: Array, attention: Attention) -> None:
        """The weights' gradient becomes that of the scores. It also fills dlearned and dsums."""
        weights = AttentionWeights(scores, attention)
        gradient[...], dlearned = weights.backward(gradient)
        if attention.dsums is not None:
            attention.dsums[...] = weights.dsums
        if attention.dlearned is not None:
            attention.dlearned[...] = dlearned

    def attention_cached(
        self, out: Array, cache: Array, qkv: Array, start: Array, attention: Attention
    ) -> None:
        """In sampling: put one sequence's k and v in cache (positions, 2, H, D) from start[0], and
        attend to all that it then holds. The documents are those of the cache's positions."""
        end = start[0] + qkv.shape[1]
        cache[start[0] : end] = qkv[0, :, 1:]
        q = by_head(qkv)[0]
        k, v = by_head(cache[None, :end])
        y = AttentionWeights(scores_of(q, k), attention).w @ v
        out[...] = y.swapaxes(1, 2).reshape(out.shape)


def with_formula(device: Device, name: str, attention: Attention, **defines: Any) -> Module:
    """A source with the formula compiled into it, by default with accurate functions."""
    usual = {"FAST": False, "PACKED": False}
    return device.module(name, **code.defines(attention.formula) | usual | defines)


def formula_arguments(attention: Attention) -> tuple[Any, ...]:
    """What a formula may read, as every attention kernel takes it."""
    if attention.documents is None and attention.formula.uses(tree.SAME_DOC):
        raise ValueError("the formula reads same_doc, and was given no documents")
    return attention.learned, attention.documents, attention.sums, attention.layer, attention.layers


class CudaFormulas(Launcher, Formulas):
    def launch_formula(self, kernel: str, attention: Attention, out: Array, *arrays: Any) -> None:
        H, T, _ = out.shape
        module = with_formula(self.device, "attention_plain", attention, WARPS=WARPS)
        arguments = out, *arrays, *formula_arguments(attention), H, T, 1 / attention.temperature
        module.launch(kernel, ceil_div(H * T, WARPS), 32 * WARPS, *arguments)

    def formula_forward(self, weights: Array, scores: Array, attention: Attention) -> None:
        self.launch_formula("weights_forward", attention, weights, scores)

    def formula_backward(self, gradient: Array, scores: Array, attention: Attention) -> None:
        shape = scores.shape[1], len(attention.formula.learned) * len(scores)
        of_rows = self.device.scratch("partial sums", shape, np.float32)
        self.launch_formula("weights_backward", attention, gradient, of_rows, scores)
        if attention.dlearned is not None:
            sum_columns(self.device, [attention.dlearned], of_rows, add=False)
        if attention.dsums is not None:
            H, T, _ = scores.shape
            module = with_formula(self.device, "attention_plain", attention, WARPS=WARPS)
            module.launch(
                "sums_backward",
                ceil_div(H * T, 32 * WARPS),
                32 * WARPS,
                scores,
                attention.dsums,
                H,
                T,
            )

    def attention_cached(
        self, out: Array, cache: Array, qkv: Array, start: Array, attention: Attention
    ) -> None:
        _, T, _, H, D = qkv.shape
        warps = 32 if D <= 128 else 1  # each warp has a row of D floats in shared memory
        shape = {"floatX": qkv.dtype, "D": D, "WARPS": warps}
        module = with_formula(self.device, "attention_cached", attention, **shape)
        sizes = len(cache), T, H, 1 / (math.sqrt(D) * attention.temperature)
        arguments = out, cache, qkv, *formula_arguments(attention), start, *sizes
        module.launch("attention_cached", (T, H), 32 * warps, *arguments)
