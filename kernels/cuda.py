"""The CUDA back end: interface.py's operations, as launches of the kernels in src/."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import attention, embedding, interface, matmul, muon, qk_norm, residual, rotary
from .dropout import threshold
from .fp8.cuda import CudaFp8
from .gelu import backward as gelu_backward
from .gelu import forward as gelu_forward
from .interface import (
    ALONE,
    CHUNK,
    LAYERNORM_EPSILON,
    Array,
    Attention,
    Dropout,
    Fp8,
    Fp8Operations,
    Head,
    Site,
)
from .runtime.device import BF16, TILE, Device, Module, ceil_div, fp8_arguments, pack_size
from .sums import column_sums

ENCODER_THREADS = 128  # in a block, which takes one token
LAYERNORM_RESIDENT = 384  # threads of the backward that a multiprocessor has registers for
LOSS_THREADS = 512  # in a block, which takes one row of logits
LOSS_BLOCKS = 2  # that share a multiprocessor, so that one computes while the other loads
UPDATE_THREADS = 512  # in a block of the optimizer's kernels
UPDATE_VEC = 4  # weights that such a thread takes at a time


def dropout_arguments(dropout: Dropout | None) -> tuple[Array | None, int, int]:
    return (dropout.counters, dropout.place, dropout.seq) if dropout else (None, 0, 0)


class CudaBackend:
    is_gpu = True

    def __init__(self, device: Device, dtype: DTypeLike, notice: str = "") -> None:
        self.device = device
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.wide: np.dtype[Any] = np.dtype(np.float32)
        self.notice = notice
        self.fused = self.dtype == BF16  # in fp32, each small step is a kernel of its own
        self.hopper = self.fused and device.hopper
        self.description = f"{device.name}, fp32, plain kernels"
        if self.fused:
            kernels = "Hopper" if self.hopper else "portable"
            self.description = f"{device.name}, bf16, {kernels} kernels"
        self.fp8: Fp8Operations = CudaFp8(self)
        self.zeros = device.zeros
        self.write = device.write
        self.read = device.read
        self.graph = device.graph
        self.memory = device.memory
        self.close = device.close

    def profile(self, work: Callable[[], None]) -> str:
        from .runtime.profile import profile  # which needs CuPy

        return profile(self.device, self.dtype, work)

    def fuses_matmuls(self, width: int) -> bool:
        """Whether matmul.cu runs, which takes whole tiles of the width."""
        return self.hopper and width % TILE == 0

    def working_bytes(self, batch: int, seq: int, heads: int, width: int) -> int:
        hidden = batch * seq * interface.MLP_RATIO * width
        dgelu = 0 if self.fuses_matmuls(width) else hidden * self.dtype.itemsize
        plan = batch * heads * ceil_div(seq, TILE) ** 2 * 4  # in case the formula skips tiles
        scores = plan if self.fused else 2 * heads * seq * seq * 4
        partial_sums = batch * seq * width
        return dgelu + scores + partial_sums + (384 << 20)  # cuBLASLt's code and workspaces

    def encoder_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        B, T = tokens.shape
        C = wte.shape[1]
        vec = pack_size(self.device, C, out)
        module = self.device.module("encoder", floatX=self.dtype, THREADS=ENCODER_THREADS, VEC=vec)
        arguments = (out, tokens, wte, wpe, start, B, T, C)
        module.launch("encoder_forward", B * T, ENCODER_THREADS, *arguments, traffic=2 * out.nbytes)

    def encoder_backward(
        self, dwte: Array, dwpe: Array | None, dout: Array, tokens: Array, add: bool
    ) -> None:
        B, T = tokens.shape
        embedding.backward(self.device, dwte, dout, tokens.reshape(-1))
        if dwpe is not None:
            column_sums(self.device, [dwpe[:T].reshape(-1)], dout.reshape(B, -1), add)

    def layernorm(
        self, C: int, dropout: Dropout | None = None, fp8: bool = False
    ) -> tuple[Module, int, int]:
        """The kernels for one width, a block's threads, and the rows that it has in flight."""
        threads = 32 * ceil_div(C, 32 * 8)  # whole warps, with eight columns to a thread
        rows = 1  # or as many as fit in the registers
        if self.fused and threads <= 256:
            rows = 3 if dropout else 4
        sizes = {"C": C, "THREADS": threads, "ROWS": rows, "EPSILON": f"{LAYERNORM_EPSILON}f"}
        sizes["RESIDENT"] = max(LAYERNORM_RESIDENT // threads, 1)
        rate = dropout.rate if dropout else 0.0
        sizes |= {"DROPOUT": threshold(rate), "KEPT_SCALE": f"{1 / (1 - rate)}f"}
        return self.device.module("layernorm", floatX=self.dtype, FP8=fp8, **sizes), threads, rows

    def residual_layernorm_forward(
        self,
        out: Array,
        stats: Array,
        x: Array,
        skip: Array | None,
        x_bias: Array | None,
        gain: Array,
        bias: Array,
        dropout: Dropout | None = None,
        *,
        fp8: Fp8 | None = None,
    ) -> None:
        """Given `fp8`, the output goes to its codes and not to `out`."""
        N, C = x.shape
        if skip is not None and not (self.fused or dropout):
            residual.forward(self.device, x, skip, final_bias=x_bias)
            skip = x_bias = None
        module, threads, rows = self.layernorm(C, dropout, bool(fp8))
        codes, _, scale, amax = fp8_arguments(fp8)
        options = (*dropout_arguments(dropout), codes, scale, amax)
        arguments = (out, stats, x, skip, x_bias, gain, bias, N, *options)
        traffic = x.nbytes * (1 if skip is None else 3) + (out if codes is None else codes).nbytes
        module.launch("layernorm_forward", ceil_div(N, rows), threads, *arguments, traffic=traffic)

    def residual_layernorm_backward(
        self,
        dx: Array,
        dx_bias: Array | None,
        dgain: Array,
        dbias: Array,
        dout: Array,
        dskip: Array | None,
        x: Array,
        stats: Array,
        gain: Array,
        add: bool,
        dropout: Dropout | None = None,
    ) -> None:
        N, C = x.shape
        module, threads, rows = self.layernorm(C, dropout)
        # No more blocks than can run at once: each leaves three rows of sums, to be added up.
        at_once = self.device.multiprocessors * int(module.defines["RESIDENT"])
        blocks = min(ceil_div(N, 2 * rows), at_once)
        sums = self.device.scratch("bias sums", (3, blocks, C), np.float32)
        dropped = dropout.dx if dropout else None
        arguments = (dx, sums, dout, dskip, x, stats, gain, N, blocks, dropped)
        options = dropout_arguments(dropout)
        module.launch("layernorm_backward", blocks, threads, *arguments, *options)
        fused = self.fused or dropout
        column_sums(self.device, [dgain, dbias, dx_bias if fused else None], sums, add)
        if dx_bias is not None and not fused:
            residual.backward(self.device, dfinal_bias=dx_bias, dout=dx, add=add)

    def matmul_forward(self, out: Array, x: Array, weight: Array) -> None:
        self.device.matmul(out, x, weight.T)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        self.device.matmul(dweight, dout.T, x, add=add)
        self.device.matmul(dx, dout, weight)

    def own_matmul(self, name: str, x: Array, weight: Array, *arguments: Any, **more: Any) -> None:
        """One of matmul.cu's kernels."""
        matmul.launch(self.device, name, x, weight, *arguments, **more)

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array, mlp: str = "gelu"
    ) -> None:
        if self.fuses_matmuls(x.shape[1]) and len(x) >= 64:
            self.own_matmul("matmul_gelu", x, weight, out, slope, x, weight, bias, len(x), mlp=mlp)
        else:
            self.device.matmul(out, x, weight.T, bias)
            gelu_forward(self.device, out, slope, mlp)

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
        device = self.device
        N, hidden = slope.shape
        if self.fuses_matmuls(dout.shape[1]):  # it also leaves the column sums of every 64 rows
            sums = device.scratch("bias sums", (ceil_div(N, 64), hidden), np.float32)
            arguments = (slope, sums, dout, weight, N)
            traffic = 2 * slope.nbytes + dout.nbytes
            self.own_matmul("matmul_gelu_backward", dout, weight, *arguments, traffic=traffic)
            device.matmul(dweight, dout.T, gelu, add=add)
            column_sums(device, [dbias], sums, add)
        else:
            dgelu = device.scratch("dgelu", slope.shape, self.dtype)
            self.matmul_backward(dgelu, dweight, dout, gelu, weight, add)
            gelu_backward(device, slope, dgelu)
            column_sums(device, [dbias], slope, add)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        _, T, _, _, D = qkv.shape
        if self.hopper and len(x) >= 64 and D == 64:
            arguments = qkv, *matmul.operands(x, weight), bias, table, len(x), T
            return self.own_matmul("matmul_qkv", x, weight, *arguments)
        self.device.matmul(qkv.reshape(len(x), -1), x, weight.T, bias)
        if table is not None:
            rotary.rotate_qkv(self.device, qkv, table, 1)

    def qk_norm_forward(self, qkv: Array, norms: Array) -> None:
        qk_norm.launch(self.device, "forward", qkv, norms)

    def attention_forward(
        self,
        out: Array,
        lse: Array,
        qkv: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        if self.fused:
            attention.fused_forward(self.device, out, lse, qkv, kind, learned, site)
        else:
            attention.plain_forward(self.device, out, qkv, kind, learned, site)

    def attention_backward(
        self,
        dqkv: Array,
        dbias: Array,
        dout: Array,
        out: Array,
        lse: Array,
        qkv: Array,
        table: Array | None,
        kind: Attention,
        add: bool,
        learned: Array | None = None,
        dlearned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        rest = (qkv, table, kind, add, learned, dlearned, site)
        if self.fused:
            attention.fused_backward(self.device, dqkv, dbias, dout, out, lse, *rest)
        else:
            attention.plain_backward(self.device, dqkv, dbias, dout, *rest)

    def attention_cached(
        self,
        out: Array,
        cache: Array,
        qkv: Array,
        start: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        attention.cached(self.device, out, cache, qkv, start, kind, learned, site)

    def cross_entropy(
        self,
        losses: Array,
        logits: Array,
        targets: Array,
        vocab: int,
        scale: float,
        codes: Array | None = None,
    ) -> None:
        """Given `codes`, the gradient goes there, in FP8."""
        rows, padded = logits.shape
        # As much of a row as fits waits in the block's part of shared memory, in whole lines of 128
        # logits. 2 KiB stay free for CUDA's own use and the block's sums.
        room = self.device.shared_bytes // LOSS_BLOCKS - 2048
        kept = min(padded, room // logits.itemsize // 128 * 128)
        sizes = {"THREADS": LOSS_THREADS, "BLOCKS": LOSS_BLOCKS, "FP8": codes is not None}
        # The keywords become #defines. The launch checks the arguments against the C signature.
        module = self.device.module("cross_entropy", floatX=self.dtype, **sizes)
        arguments = (losses, logits, codes, targets, rows, vocab, padded, kept, scale)
        shared = kept * logits.itemsize
        traffic = logits.nbytes + (logits if codes is None else codes).nbytes
        module.launch(
            "cross_entropy", rows, LOSS_THREADS, *arguments, shared=shared, traffic=traffic
        )

    def head_backward(self, head: Head, dx: Array, dweight: Array, add: bool) -> None:
        if self.fuses_matmuls(head.x.shape[1]):
            return matmul.head_backward(self.device, head, dx, dweight, add)
        head.score(self)
        self.matmul_backward(dx, dweight, head.logits, head.x, head.weight, add)

    def total(self, out: Array, values: Array, add: bool) -> None:
        column_sums(self.device, [out], values.reshape(-1, 1), add)

    def over_weights(self, size: int, subset: bool = False) -> tuple[Module, int]:
        """The kernels that walk over `size` weights, and how many blocks share the walk."""
        sizes = {"CHUNK": CHUNK, "THREADS": UPDATE_THREADS, "VEC": UPDATE_VEC, "SUBSET": subset}
        blocks = min(ceil_div(size, UPDATE_THREADS * UPDATE_VEC), 16 * self.device.multiprocessors)
        return self.device.module("adamw", floatX=self.dtype, **sizes), blocks

    def cast(self, out: Array, values: Array) -> None:
        module, blocks = self.over_weights(out.size)
        module.launch("round_weights", blocks, UPDATE_THREADS, out, values, out.size)

    def adamw(
        self,
        params: Array,
        master: Array,
        m: Array,
        v: Array,
        norm: Array,
        grads: Array,
        decayed: Array,
        settings: Array,
        chunks: Array | None = None,
    ) -> None:
        size = grads.size
        module, blocks = self.over_weights(size, subset=chunks is not None)
        squares = self.device.scratch("squares", (blocks,), np.float32)
        module.launch("gradient_norm", blocks, UPDATE_THREADS, squares, grads, size, blocks)
        arguments = (params, master, m, v, norm, grads, decayed, settings, squares, size, blocks)
        traffic = m.size * (7 * m.itemsize + params.itemsize)
        module.launch("adamw", blocks, UPDATE_THREADS, *arguments, chunks, m.size, traffic=traffic)

    def muon(
        self,
        params: Array,
        master: Array,
        momentum: Array,
        work: Array,
        starts: Array,
        grads: Array,
        norm: Array,
        settings: Array,
    ) -> None:
        muon.update(self.device, params, master, momentum, work, starts, grads, norm, settings)
