"""LayerNorm (Ba et al., 2016): a row gets mean 0 and variance 1, then a gain and a bias."""

from typing import NamedTuple

import numpy as np

from llmcupy.kernels.arrays import Array, Fp8, store
from llmcupy.kernels.dropout import NO_DROPOUT, Mask
from llmcupy.kernels.runtime.device import Launcher, Module, ceil_div, fp8_arguments
from llmcupy.kernels.sums import sum_columns

EPSILON = 1e-5
RESIDENT_THREADS = 384  # of the backward, that a multiprocessor has registers for


class Norm(NamedTuple):
    """One LayerNorm's arrays."""

    x: Array  # (N, C)
    stats: Array  # (N, 2): each row's mean and 1 / deviation, from the forward to the backward
    gain: Array
    bias: Array
    dgain: Array
    dbias: Array


class Branch(NamedTuple):
    """What happens to x on its way into the residual stream, before a LayerNorm."""

    x_bias: Array | None = None
    dx_bias: Array | None = None
    mask: Mask = NO_DROPOUT
    dropped: Array | None = None  # with dropout, gets the gradient of x


NO_BRANCH = Branch()


class LayerNorm:
    def layernorm_forward(self, out: Array, norm: Norm) -> None:
        mean, scale = np.split(norm.stats, 2, axis=1)
        mean[...] = norm.x.mean(1, keepdims=True)
        scale[...] = 1 / np.sqrt(norm.x.var(1, keepdims=True) + EPSILON)
        out[...] = (norm.x - mean) * scale * norm.gain + norm.bias

    def layernorm_backward(
        self, dx: Array, dout: Array, dskip: Array | None, norm: Norm, add: bool
    ) -> None:
        """dx also gets `dskip`, the gradient that has reached x by the residual stream."""
        mean, scale = np.split(norm.stats, 2, axis=1)
        normed = (norm.x - mean) * scale
        dnormed = dout * norm.gain
        # Each x also moves its row's mean and deviation, and through them the whole row.
        by_mean = dnormed.mean(1, keepdims=True)
        by_deviation = normed * (dnormed * normed).mean(1, keepdims=True)
        dx[...] = (dnormed - by_mean - by_deviation) * scale + (0 if dskip is None else dskip)
        store(norm.dgain, (dout * normed).sum(0), add)
        store(norm.dbias, dout.sum(0), add)


class CudaLayerNorm(Launcher, LayerNorm):
    """The further arguments are for the fast path, which fuses more into these kernels."""

    def layernorm_module(self, x: Array, mask: Mask, fp8: bool = False) -> tuple[Module, int, int]:
        """The kernels for one width, a block's threads, and the rows that it has in flight."""
        C = x.shape[1]
        threads = 32 * ceil_div(C, 32 * 8)  # whole warps, with eight columns to a thread
        rows = 1  # or as many as fit in the registers
        if x.itemsize == 2 and threads <= 256:
            rows = 3 if mask.rate else 4
        sizes = {"C": C, "THREADS": threads, "ROWS": rows, "EPSILON": f"{EPSILON}f"}
        sizes["RESIDENT"] = max(RESIDENT_THREADS // threads, 1)
        module = self.device.module("layernorm", floatX=x.dtype, FP8=fp8, **sizes, **mask.defines)
        return module, threads, rows

    def layernorm_forward(
        self,
        out: Array,
        norm: Norm,
        skip: Array | None = None,
        branch: Branch = NO_BRANCH,
        fp8: Fp8 | None = None,
    ) -> None:
        x, mask = norm.x, branch.mask
        module, threads, rows = self.layernorm_module(x, mask, bool(fp8))
        codes, _, scale, amax = fp8_arguments(fp8)
        options = mask.counters, mask.place, mask.seq, codes, scale, amax
        arguments = out, norm.stats, x, skip, branch.x_bias, norm.gain, norm.bias, len(x), *options
        traffic = x.nbytes * (1 if skip is None else 3) + (out if codes is None else codes).nbytes
        blocks = ceil_div(len(x), rows)
        module.launch("layernorm_forward", blocks, threads, *arguments, traffic=traffic)

    def layernorm_backward(
        self,
        dx: Array,
        dout: Array,
        dskip: Array | None,
        norm: Norm,
        add: bool,
        branch: Branch = NO_BRANCH,
    ) -> None:
        N, C = dx.shape
        mask = branch.mask
        module, threads, rows = self.layernorm_module(dx, mask)
        # No more blocks than can run at once: each leaves three rows of sums, to be added up.
        at_once = self.device.multiprocessors * int(module.defines["RESIDENT"])
        blocks = min(ceil_div(N, 2 * rows), at_once)
        sums = self.device.scratch("partial sums", (3, blocks, C), np.float32)
        options = branch.dropped, mask.counters, mask.place, mask.seq
        arguments = dx, sums, dout, dskip, norm.x, norm.stats, norm.gain, N, blocks, *options
        module.launch("layernorm_backward", blocks, threads, *arguments)
        sum_columns(self.device, [norm.dgain, norm.dbias, branch.dx_bias], sums, add)
