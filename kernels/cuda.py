"""The CUDA back end: reference.py's operations as launches. What each one computes is said there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import attention, embedding, residual, rotary
from .device import BF16, Device, Module, ceil_div, pack_size
from .reference import Array, Attention
from .sums import column_sums


class CudaBackend:
    is_gpu = True

    def __init__(self, device: Device, dtype: Any, notice: str = "") -> None:
        self.device, self.dtype, self.wide, self.notice = (
            device,
            np.dtype(dtype),
            np.dtype(np.float32),
            notice,
        )
        self.fused = self.dtype == BF16
        self.hopper = self.fused and device.hopper
        kernels = "Hopper" if self.hopper else "portable" if self.fused else "plain"
        self.description = f"{device.name}, {'bf16' if self.fused else 'fp32'}, {kernels} kernels"
        self.zeros, self.write, self.read = device.zeros, device.write, device.read
        self.graph, self.memory = device.graph, device.memory

    def profile(self, work: Callable[[], None]) -> str:
        from .profile import profile

        return profile(self.device, self.dtype, work)

    def working_bytes(self, batch: int, seq: int, heads: int, width: int) -> int:
        dgelu = 0 if self.hopper else batch * seq * 4 * width * self.dtype.itemsize
        scores = 0 if self.fused else 2 * heads * seq * seq * 4
        return (
            dgelu + scores + batch * seq * width + (384 << 20)
        )  # partial sums; cuBLASLt's code and workspaces

    def encoder_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        C = wte.shape[1]
        module = self.device.module(
            "encoder", floatX=self.dtype, VEC=pack_size(self.device, C, out)
        )
        arguments = out, tokens, wte, wpe, start, *tokens.shape, C
        module.launch("encoder_forward", tokens.size, 128, *arguments, traffic=2 * out.nbytes)

    def encoder_backward(
        self, dwte: Array, dwpe: Array | None, dout: Array, tokens: Array, add: bool
    ) -> None:
        embedding.backward(self.device, dwte, dout, tokens.reshape(-1))
        if dwpe is not None:
            column_sums(
                self.device,
                [dwpe[: tokens.shape[1]].reshape(-1)],
                dout.reshape(len(tokens), -1),
                add,
            )

    def layernorm(self, C: int) -> tuple[Module, int, int]:
        threads = 32 * ceil_div(C, 256)
        rows = 4 if self.fused and threads <= 256 else 1  # as many as fit in the registers
        return (
            self.device.module("layernorm", floatX=self.dtype, C=C, THREADS=threads, ROWS=rows),
            threads,
            rows,
        )

    def residual_layernorm_forward(
        self,
        out: Array,
        stats: Array,
        x: Array,
        skip: Array | None,
        x_bias: Array | None,
        gain: Array,
        bias: Array,
    ) -> None:
        if skip is not None and not self.fused:
            residual.forward(self.device, x, skip, final_bias=x_bias)
            skip = x_bias = None
        module, threads, rows = self.layernorm(x.shape[1])
        arguments, traffic = (
            (out, stats, x, skip, x_bias, gain, bias, len(x)),
            x.nbytes * (2 if skip is None else 4),
        )
        module.launch(
            "layernorm_forward", ceil_div(len(x), rows), threads, *arguments, traffic=traffic
        )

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
    ) -> None:
        module, threads, rows = self.layernorm(x.shape[1])
        blocks = min(
            ceil_div(len(x), 2 * rows), self.device.multiprocessors * max(384 // threads, 1)
        )
        sums = self.device.scratch("bias sums", (3, blocks, x.shape[1]), np.float32)
        module.launch(
            "layernorm_backward",
            blocks,
            threads,
            dx,
            sums,
            dout,
            dskip,
            x,
            stats,
            gain,
            len(x),
            blocks,
        )
        column_sums(self.device, [dgain, dbias, dx_bias if self.fused else None], sums, add)
        if dx_bias is not None and not self.fused:
            residual.backward(self.device, dfinal_bias=dx_bias, dout=dx, add=add)

    def matmul_forward(self, out: Array, x: Array, weight: Array) -> None:
        self.device.matmul(out, x, weight.T)

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        self.device.matmul(dweight, dout.T, x, add=add)
        self.device.matmul(dx, dout, weight)

    def own_matmul(
        self, name: str, x: Array, weight: Array, *arguments: Any, traffic: int | None = None
    ) -> None:
        """One of matmul.cu's kernels, with a cluster of two blocks on each pair of multiprocessors."""
        module = self.device.module("matmul", C=x.shape[1])
        blocks, shared = self.device.multiprocessors // 2 * 2, 28 * attention.TILE_BYTES + 256
        module.launch(
            name,
            blocks,
            384,
            *arguments,
            shared=shared,
            flops=2 * len(x) * weight.size,
            traffic=traffic,
        )

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array
    ) -> None:
        if self.hopper and len(x) >= 64:
            return self.own_matmul("matmul_gelu", x, weight, out, slope, x, weight, bias, len(x))
        self.device.matmul(out, x, weight.T, bias)
        module = self.device.module("gelu", floatX=self.dtype)
        module.launch(
            "gelu_forward",
            ceil_div(out.size, 1024),
            256,
            out,
            slope,
            out.size,
            traffic=3 * out.nbytes,
        )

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
        if self.hopper:
            sums = device.scratch(
                "bias sums", (ceil_div(len(slope), 64), slope.shape[1]), np.float32
            )
            arguments, traffic = (
                (slope, sums, dout, weight, len(dout)),
                2 * slope.nbytes + dout.nbytes,
            )
            self.own_matmul("matmul_gelu_backward", dout, weight, *arguments, traffic=traffic)
            device.matmul(dweight, dout.T, gelu, add=add)
            return column_sums(device, [dbias], sums, add)
        dgelu, size = device.scratch("dgelu", slope.shape, self.dtype), slope.size
        self.matmul_backward(dgelu, dweight, dout, gelu, weight, add)
        module = device.module("gelu", floatX=self.dtype)
        module.launch(
            "gelu_backward", ceil_div(size, 1024), 256, slope, dgelu, size, traffic=3 * slope.nbytes
        )
        column_sums(device, [dbias], slope, add)

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        _, T, _, _, D = qkv.shape
        if self.hopper and len(x) >= 64 and D == 64:
            return self.own_matmul("matmul_qkv", x, weight, qkv, x, weight, bias, table, len(x), T)
        self.device.matmul(qkv.reshape(len(x), -1), x, weight.T, bias)
        if table is not None:
            rotary.rotate_qkv(self.device, qkv, table, 1)

    def attention_forward(self, out: Array, lse: Array, qkv: Array, kind: Attention) -> None:
        if self.fused:
            attention.fused_forward(self.device, out, lse, qkv, kind)
        else:
            attention.plain_forward(self.device, out, qkv, kind)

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
    ) -> None:
        if self.fused:
            attention.fused_backward(
                self.device, dqkv, dbias, dout, out, lse, qkv, table, kind, add
            )
        else:
            attention.plain_backward(self.device, dqkv, dbias, dout, qkv, table, kind, add)

    def attention_cached(
        self, out: Array, cache: Array, qkv: Array, start: Array, kind: Attention
    ) -> None:
        attention.cached(self.device, out, cache, qkv, start, kind)

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        rows, padded = logits.shape
        kept = min(
            padded, (self.device.shared_bytes // 2 - 2048) // logits.itemsize // 128 * 128
        )  # two blocks fit
        self.device.module("cross_entropy", floatX=self.dtype).launch(
            "cross_entropy",
            rows,
            512,
            losses,
            logits,
            targets,
            rows,
            vocab,
            padded,
            kept,
            scale,
            shared=kept * logits.itemsize,
            traffic=2 * logits.nbytes,
        )

    def total(self, out: Array, values: Array, add: bool) -> None:
        column_sums(self.device, [out], values.reshape(-1, 1), add)

    def over_weights(self, size: int) -> tuple[Module, int]:
        blocks = min(ceil_div(size, 2048), 16 * self.device.multiprocessors)
        return self.device.module("adamw", floatX=self.dtype, CHUNK=128), blocks

    def cast(self, out: Array, values: Array) -> None:
        module, blocks = self.over_weights(out.size)
        module.launch("round_weights", blocks, 512, out, values, out.size)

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
    ) -> None:
        module, blocks = self.over_weights(grads.size)
        squares = self.device.scratch("squares", (blocks,), np.float32)
        module.launch("gradient_norm", blocks, 512, squares, grads, grads.size, blocks)
        arguments = (
            params,
            master,
            m,
            v,
            norm,
            grads,
            decayed,
            settings,
            squares,
            grads.size,
            blocks,
        )
        module.launch("adamw", blocks, 512, *arguments, traffic=7 * grads.nbytes + params.nbytes)
