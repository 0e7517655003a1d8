"""Attention's weights and their backward in NumPy, for any formula: what the kernels must give.

q is (..., H, queries, D) and k (..., H, keys, D); the queries are the last positions, or those that
`rows` lists. `learned` is (names, H).
"""

import numpy as np

from .base import formula as language
from .base import tree
from .formula_code import SCALE, split
from .interface import ALONE, Array, Attention, Site


def formula_of(kind: Attention) -> language.Formula:
    names = tuple(dict(getattr(kind, "learn", ())))
    return language.formula_of(kind.attention, names, kind.alpha)


class AttentionWeights:
    """`w` is (..., H, queries, keys)."""

    def __init__(
        self,
        q: Array,
        k: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
        rows: Array | None = None,
    ) -> None:
        self.formula = formula_of(kind)

        # The formula's variables, shaped to broadcast over (H, queries, keys).
        heads = q.shape[-3] if q.ndim > 2 else 1
        j = np.arange(k.shape[-2])
        i = j[-q.shape[-2] :, None] if rows is None else rows[:, None]  # in training, all positions
        h = np.arange(heads)[:, None, None]
        s = q @ k.mT * kind.score_scale
        self.variables = {"s": s, "i": i, "j": j, "n": i + 1, "h": h, "H": heads}
        self.variables |= {"layer": site.layer, "layers": site.layers}
        if site.documents is not None:
            documents = site.documents[..., None, :]  # the same for every head
            self.variables["same_doc"] = documents[..., i] == documents[..., j[None]]
        self.learned = [] if learned is None else list(learned[:, :, None, None])
        self.past = j <= i

        # w = f / Z. Softmax takes off each row's peak, so that exp cannot overflow. Its sink is one
        # more key. Where there is none, the lowest number stands in: so a row with no key gives 0.
        offset = self.value(self.formula.offset)
        if self.formula.form == "softmax":
            exponents = self.of_the_past(self.value(self.formula.body), -np.inf)
            sink = offset.clip(np.finfo(s.dtype).min, np.finfo(s.dtype).max)
            self.peak = np.maximum(exponents.max(-1, keepdims=True), sink)
            with np.errstate(over="ignore"):
                f = g = np.exp(exponents - self.peak)
                offset = self.offset_share = np.exp(sink - self.peak)
        else:
            f = g = self.of_the_past(self.value(self.formula.body))
            if self.formula.term != self.formula.body:
                g = self.of_the_past(self.value(self.formula.term))
            self.offset_share = 1  # what the offset adds to the divisor when it grows by 1
        self.divisor = offset + g.sum(-1, keepdims=True)
        self.w = f if self.formula.form == "bare" else f / self.divisor

    def value(self, node: tree.Node) -> Array:
        return language.evaluate(node, self.variables, self.learned)

    def of_the_past(self, values: Array, future: float = 0) -> Array:
        """Whatever a formula gives for a future key is dropped, NaN too."""
        return np.where(self.past, np.broadcast_to(values, self.variables["s"].shape), future)

    def backward(self, dw: Array) -> tuple[Array, Array]:
        """From the weights' gradient (B, H, T, T) to the scores' and the learned scalars'."""
        formula = self.formula

        # Through the divisor, which a whole row shares, to the formula's F and G.
        gradients = {formula.body: dw}
        doffset = np.zeros_like(self.divisor)
        if formula.form != "bare":
            expected = (dw * self.w).sum(-1, keepdims=True)  # the row's weighted mean of dw
            doffset = -expected * self.offset_share / self.divisor
            if formula.form == "softmax":
                gradients = {formula.body: self.w * (dw - expected)}
            elif formula.term == formula.body:
                gradients = {formula.body: (dw - expected) / self.divisor}
            else:
                gradients = {formula.body: dw / self.divisor, formula.term: doffset}

        def along(leaf: tree.Node) -> Array:
            total = np.zeros_like(dw)
            for part, gradient in gradients.items():
                slope = self.value(language.slope(part, leaf))
                if formula.form == "softmax" and not np.isfinite(slope).all():
                    slope = np.where(self.w == 0, 0, slope)  # a hidden key has no gradient
                total += gradient * slope
            return self.of_the_past(total)

        dlearned = np.zeros((len(formula.learned), dw.shape[1]), dw.dtype)
        for index, gradient in enumerate(dlearned):
            scalar = tree.learned(index)
            gradient += along(scalar).sum((0, 2, 3))
            gradient += (doffset * self.value(language.slope(formula.offset, scalar))).sum(
                (0, 2, 3)
            )
        return along(tree.SCORE), dlearned


def attention_weights(
    q: Array, k: Array, kind: Attention, learned: Array | None = None, site: Site = ALONE
) -> tuple[Array, Array]:
    """The weights, and for each query softmax's log Z, a sum's Z, or else the row's factor."""
    weights = AttentionWeights(q, k, kind, learned, site)
    if weights.formula.form == "softmax":
        return weights.w, weights.peak + np.log(weights.divisor)
    if weights.formula.form == "sum":
        return weights.w, weights.divisor
    weights.variables[SCALE.name] = 1
    return weights.w, weights.value(split(weights.formula.body)[0])
