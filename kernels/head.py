"""The head: the logits of the next token, their cross-entropy, and its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array, Operand
from llmcupy.kernels.runtime.device import Launcher, Module, ceil_div, pack_size

THREADS = 128
PATCH = 128  # logits that share a reference, as head.cuh explains
LOGIT_ROWS = 1024  # whose fp32 logits are stored at a time


class HeadRows(NamedTuple):
    """Some rows at the head. A target of -1, and a logit from `vocab` on, take no part."""

    losses: Array  # (rows)
    logits: Array  # (rows, padded vocabulary): room for them, and then for their gradient
    x: Operand
    weight: Operand
    targets: Array
    vocab: int
    scale: float  # the gradient is that of scale * sum(losses)
    log_counts: Array | None = None  # for each PATCH of logits, a number that is added to them


class Head:
    matmul: Callable[..., None]  # the back end's

    def head_forward(self, head: HeadRows) -> None:
        losses, logits, x, weight, targets, vocab, scale, log_counts = head
        self.matmul(logits, x, weight.T)
        if log_counts is not None:
            logits += np.repeat(log_counts, PATCH)
        rows = np.arange(len(targets))
        scored = targets >= 0
        real = logits[:, :vocab]  # all that follows is in place, as this is the largest tensor
        real -= real.max(1, keepdims=True)  # so that exp cannot overflow
        target_logits = real[rows, targets]
        totals = np.exp(real, out=real).sum(1)
        losses[...] = np.where(scored, np.log(totals) - target_logits, 0)
        # The gradient is the probabilities, less 1 at the target.
        real *= (scale / totals * scored)[:, None]
        real[rows, targets] -= scale * scored
        logits[:, vocab:] = 0

    def head_backward(self, head: HeadRows, dx: Array, dweight: Array, add: bool) -> None:
        """It follows head_forward at once, as the next rows' logits take the same room."""
        self.matmul(dx, head.logits, head.weight)
        self.matmul(dweight, head.logits.T, head.x, add=add)


class CudaHead(Launcher, Head):
    """Here head.logits become their gradient but for a factor in each row, as head.cuh explains."""

    def head_module(self, head: HeadRows) -> Module:
        vec = pack_size(self.device, head.x.shape[1], head.logits)
        sizes = {"THREADS": THREADS, "VEC": vec, "PADDED": head.logits.shape[1]}
        return self.device.module("head", floatX=head.logits.dtype, **sizes)

    def head_factors(self, head: HeadRows) -> Array:
        return self.device.scratch("head factors", head.losses.shape, np.float32)

    def head_exp(self, head: HeadRows, patches: Array, exponents: Array) -> None:
        for first in range(0, len(patches), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            logits = self.device.scratch("logits", head.logits[rows].shape, np.float32)
            self.matmul(logits, head.x[rows], head.weight.T)
            outputs = head.logits[rows], patches[rows], exponents[rows]
            inputs = logits, head.log_counts, head.targets[rows]
            arguments = *outputs, *inputs, head.vocab, len(logits)
            blocks = ceil_div(logits.size, 4 * THREADS)
            self.head_module(head).launch("head_exp", blocks, THREADS, *arguments)

    def head_forward(self, head: HeadRows) -> None:
        rows, padded = head.logits.shape
        patches = self.device.scratch("partial sums", (rows, padded // PATCH, 2), np.float32)
        exponents = self.device.scratch("head exponents", (rows,), np.float32)
        self.head_exp(head, patches, exponents)
        outputs = head.losses, self.head_factors(head), head.logits
        arguments = *outputs, patches, exponents, head.targets, rows, head.scale
        self.head_module(head).launch(
            "head_losses", rows, THREADS, *arguments, traffic=patches.nbytes
        )

    def head_backward(self, head: HeadRows, dx: Array, dweight: Array, add: bool) -> None:
        module = self.head_module(head)
        factors = self.head_factors(head)
        blocks = ceil_div(dx.size, THREADS * int(module.defines["VEC"]))
        scaled_x = dx  # which is free until its own matmul
        module.launch("head_scale", blocks, THREADS, scaled_x, head.x, factors, *dx.shape)
        self.matmul(dweight, head.logits.T, scaled_x, add=add)
        self.matmul(dx, head.logits, head.weight)
        module.launch("head_scale", blocks, THREADS, dx, dx, factors, *dx.shape)
