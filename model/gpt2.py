"""GPT-2's forward and backward: two mirrored lists of calls.

All arithmetic is the back end's: kernels/interface.py says what each call means, and `products`
knows in which precision to multiply. Outputs come first. B sequences of T tokens make N rows of
width C, in H heads of size D. `dx` is the loss's gradient with respect to x. Of one layer, `p` is
the weights, `g` their gradients and `a` the activations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .activations import Activations
from .config import Config
from .parameters import Parameters, Weights

if TYPE_CHECKING:
    from kernels import Array, Backend


class GPT2:
    def __init__(self, config: Config, ops: Backend, weights: Weights) -> None:
        self.config = config
        self.ops = ops
        self.master = Parameters(config, ops, ops.wide)  # what the optimizer updates
        self.master.write(weights)
        self.params = self.master  # what the kernels read: in bf16, a rounded copy
        if ops.dtype != ops.wide:
            self.params = Parameters(config, ops, ops.dtype)
            ops.cast(self.params.flat, self.master.flat)

    def forward(self, acts: Activations, cache: Array | None = None) -> None:
        """From acts.inputs to acts.lnf. With a key-value cache, they go on from acts.start."""
        ops = self.ops
        products = acts.products
        params = self.params
        add_and_norm = products.residual_layernorm_forward

        ops.encoder_forward(acts.layers[0].x, acts.inputs, params.wte, params.wpe, acts.start)
        # Attention and the MLP are branches off the residual stream. Each leaves its bare product
        # in the stream's next buffer x. There add_and_norm makes x = dropout(x + bias) + skip, with
        # the stream from before the branch as the skip, and then takes x's LayerNorm.
        skip = None
        bias = None
        for layer, (p, a) in enumerate(zip(params.layers, acts.layers, strict=True)):
            # Attention.
            add_and_norm(a.ln1, a.ln1_stats, a.x, skip, bias, p.ln1w, p.ln1b, a.x_mask)  # (N, C)
            products.qkv_forward(a.qkv, a.ln1, p.qkvw, p.qkvb, acts.rotary)  # (B, T, 3, H, D)
            learned = self.master.layers[layer].learned  # never rounded to bf16
            if cache is None:
                ops.attention_forward(a.att, a.lse, a.qkv, self.config, learned)  # (N, C)
            else:
                ops.attention_cached(a.att, cache[layer], a.qkv, acts.start, self.config, learned)
            products.matmul_forward(a.mid, a.att, p.attprojw)  # (N, C)
            # The MLP.
            add_and_norm(a.ln2, a.ln2_stats, a.mid, a.x, p.attprojb, p.ln2w, p.ln2b, a.mid_mask)
            products.matmul_gelu_forward(a.gelu, a.slope, a.ln2, p.fcw, p.fcb)  # (N, 4C)
            products.matmul_forward(acts.after(layer), a.gelu, p.fcprojw)  # (N, C)
            skip = a.mid
            bias = p.fcprojb
        add_and_norm(
            acts.lnf,
            acts.lnf_stats,
            acts.last,
            skip,
            bias,
            params.lnfw,
            params.lnfb,
            acts.last_mask,
        )

    def head(self, acts: Activations, grads: Parameters | None = None, add: bool = False) -> None:
        """From acts.lnf to acts.losses and, given `grads`, back to acts.dln.

        It takes some rows at a time, as the logits of all would be the largest tensor by far.
        """
        products = acts.products
        vocab = self.config.vocab
        wte = self.params.wte
        targets = acts.targets.reshape(-1)
        N = len(targets)
        for first in range(0, N, len(acts.logits)):
            rows = slice(first, first + len(acts.logits))
            logits = acts.logits[: N - first]  # the whole buffer, except for the last rows
            lnf = acts.lnf[rows]
            products.matmul_forward(logits, lnf, wte)  # (rows, padded vocab)
            products.cross_entropy(acts.losses[rows], logits, targets[rows], vocab, 1 / N)
            if grads:  # the logits have become their own gradient
                products.matmul_backward(acts.dln[rows], grads.wte, logits, lnf, wte, add)
                add = True  # later rows add to the gradient of the first

    def backward(
        self, acts: Activations, grads: Parameters, add: bool, done: Callable[[Array], None]
    ) -> None:
        """From acts.dln to `grads`, which are overwritten unless `add`.

        `done` gets each stretch of `grads` (a bucket) once it is final, for the sum over ranks.
        """
        ops = self.ops
        products = acts.products
        params = self.params
        norm_backward = ops.residual_layernorm_backward
        dx = acts.dx
        # Each norm_backward updates dx, and with it the gradient of the branch that ended there.
        dbranch = acts.dbranch  # without dropout, another name for dx
        dln = acts.dln
        dqkv = acts.dqkv
        # It also gives the gradient of the bias that it added. For a layer's first LayerNorm that
        # is the bias of the MLP in the layer below, so this list is shifted by one.
        dbiases = [None, *(g.fcprojb for g in grads.layers)]

        norm_backward(
            dx,
            dbiases[-1],
            grads.lnfw,
            grads.lnfb,
            dln,
            None,  # no skip leaves the last LayerNorm's input
            acts.last,
            acts.lnf_stats,
            params.lnfw,
            add,
            acts.last_mask,
        )
        for layer in reversed(range(self.config.layers)):
            p = params.layers[layer]
            g = grads.layers[layer]
            a = acts.layers[layer]
            # The MLP. Its hidden values' gradient takes the place of GELU's slope.
            dfc = a.slope
            products.matmul_gelu_backward(dfc, g.fcb, g.fcprojw, dbranch, a.gelu, p.fcprojw, add)
            products.matmul_backward(dln, g.fcw, dfc, a.ln2, p.fcw, add)
            norm_backward(
                dx, g.attprojb, g.ln2w, g.ln2b, dln, dx, a.mid, a.ln2_stats, p.ln2w, add, a.mid_mask
            )
            # Attention. Its output's gradient borrows dln, which is free until the next product.
            datt = dln
            products.matmul_backward(datt, g.attprojw, dbranch, a.att, p.attprojw, add)
            saved = (a.att, a.lse, a.qkv, acts.rotary, self.config)
            learned = self.master.layers[layer].learned
            products.attention_backward(dqkv, g.qkvb, datt, *saved, add, learned, g.learned)
            products.matmul_backward(dln, g.qkvw, dqkv.reshape(len(dx), -1), a.ln1, p.qkvw, add)
            done(grads.buckets[layer + 1])
            norm_backward(
                dx, dbiases[layer], g.ln1w, g.ln1b, dln, dx, a.x, a.ln1_stats, p.ln1w, add, a.x_mask
            )
        ops.encoder_backward(grads.wte, grads.wpe, dbranch, acts.inputs, add)
        done(grads.buckets[0])


class Scorer:
    """The loss of each token, for batches of one shape."""

    def __init__(
        self, model: GPT2, batch: int, seq: int, training: bool = False, fp8: bool = False
    ) -> None:
        self.model = model
        self.ops = model.ops
        self.acts = Activations(model.config, model.ops, batch, seq, training, fp8)
        self.replay_score = self.ops.graph(self.score)

    def score(self) -> None:
        self.model.forward(self.acts)
        self.model.head(self.acts)

    def losses(self, inputs: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
        """(B, T); a target of -1 scores 0."""
        self.ops.write(self.acts.tokens, np.stack([inputs, targets]))
        self.replay_score()
        return self.ops.read(self.acts.losses).reshape(inputs.shape)
