"""The FP8 operations as launches of kernels and of cuBLASLt."""

from typing import Any, Protocol

import numpy as np

from .. import attention, gelu, matmul, rotary
from ..interface import Array, Fp8, Head
from ..runtime.cublas import FAST_DEPTH
from ..runtime.device import TILE, Device, ceil_div, fp8_arguments
from ..sums import column_sums

WARPS_DOWN = 2  # a block's warps, each of which takes one tile
WARPS_ACROSS = 2


class Launchers(Protocol):
    """Those of the CUDA back end that FP8 shares."""

    device: Device

    def fuses_matmuls(self, width: int) -> bool: ...
    def residual_layernorm_forward(self, *args: Any, **keywords: Any) -> None: ...
    def cross_entropy(self, *args: Any, **keywords: Any) -> None: ...


class CudaFp8:
    def __init__(self, ops: Launchers) -> None:
        self.ops = ops
        self.device = ops.device

    def over_tiles(self, name: str, mode: str, out: Fp8, *arguments: Any, **more: Any) -> None:
        """Runs a kernel of fp8.cu, with a warp for each of out's tiles."""
        rows, columns = out.codes.shape
        shape = {"WARPS_DOWN": WARPS_DOWN, "WARPS_ACROSS": WARPS_ACROSS} | more
        module = self.device.module("fp8", MODE=mode, IS_E5M2=out.format == "e5m2", **shape)
        grid = ceil_div(columns, TILE * WARPS_ACROSS), ceil_div(rows, TILE * WARPS_DOWN)
        module.launch(name, grid, 32 * WARPS_DOWN * WARPS_ACROSS, *arguments, rows, columns)

    def launch(
        self,
        mode: str,
        out: Fp8,
        x: Array,
        dgelu: Array | None = None,
        sums: Array | None = None,
        summed: int = 0,
        mlp: str = "gelu",
    ) -> None:
        """A cast as a pass of its own."""
        arguments = *fp8_arguments(out), sums, x, dgelu, summed
        self.over_tiles("to_fp8", mode, out, *arguments, **gelu.defines(mlp))

    def transpose(self, out: Fp8) -> None:
        self.over_tiles("transpose_fp8", "CAST", out, out.transposed, out.codes)

    def cast(self, out: Fp8, x: Array, centre: Array | None = None) -> None:
        if centre is not None:
            sums = self.device.scratch("bias sums", x.shape[1:], np.float32)
            column_sums(self.device, [sums], centre, add=False)
            self.launch("CENTRE", out, x, sums=sums, summed=len(centre))
        else:
            self.launch("CAST", out, x)

    def layernorm_forward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        self.ops.residual_layernorm_forward(spare, *args, **keywords, fp8=out)
        self.transpose(out)

    def attention_backward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        if spare.shape[1] % 16 == 0:  # so that each sequence starts at a whole store of 16 codes
            attention.fused_backward(self.device, spare, *args, **keywords, fp8=out)
        else:
            attention.fused_backward(self.device, spare, *args, **keywords)
            self.cast(out, spare.reshape(out.codes.shape))

    def fuses(self, x: Fp8) -> bool:
        """Whether matmul_fp8.cu runs, which has only the quick sums."""
        depth = x.codes.shape[1]
        return self.ops.fuses_matmuls(depth) and depth <= FAST_DEPTH

    def own_matmul(
        self, name: str, out: Fp8, a: Fp8, b: Fp8, hidden: Array, other: Array, mlp: str
    ) -> None:
        """One of its kernels. `other` is the bias, or the sums for its gradient."""
        arguments = *fp8_arguments(out), hidden, other, *matmul.operands(a, b), len(hidden)
        matmul.launch(self.device, name, a.codes, b.codes, *arguments, mlp=mlp)

    def matmul_gelu_forward(
        self, out: Fp8, hidden: Array, x: Fp8, weight: Fp8, bias: Array, mlp: str = "gelu"
    ) -> None:
        if self.fuses(x):
            self.own_matmul("matmul_gelu_fp8", out, x, weight, hidden, bias, mlp)
        else:
            self.matmul(hidden, x, weight, bias)
            self.launch("GELU", out, hidden, mlp=mlp)

    def matmul_gelu_backward(
        self,
        out: Fp8,
        spare: Array,
        dbias: Array,
        hidden: Array,
        dout: Fp8,
        weight: Fp8,
        add: bool,
        mlp: str = "gelu",
    ) -> None:
        rows, columns = hidden.shape
        sums = self.device.scratch("bias sums", (ceil_div(rows, TILE), columns), np.float32)
        if self.fuses(dout):
            self.own_matmul("matmul_gelu_backward_fp8", out, dout, weight, hidden, sums, mlp)
        else:
            self.matmul(spare, dout, weight)
            self.launch("GELU_BACKWARD", out, hidden, spare, sums, mlp=mlp)
        column_sums(self.device, [dbias], sums, add)

    def cross_entropy(
        self, losses: Array, out: Fp8, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        self.ops.cross_entropy(losses, logits, targets, vocab, scale, out.codes)
        self.transpose(out)

    def head(self, head: Head, out: Fp8, x: Fp8, weight: Fp8) -> None:
        if self.fuses(x):
            return matmul.head_fp8(self.device, head, out, x, weight)
        self.matmul(head.logits, x, weight)
        self.cross_entropy(head.losses, out, head.logits, head.targets, head.vocab, head.scale)

    def matmul(
        self, out: Array, a: Fp8, b: Fp8, bias: Array | None = None, add: bool = False
    ) -> None:
        self.device.matmul(out, a.codes, b.codes.T, bias, add, fp8=(a, b))

    def qkv_forward(
        self, qkv: Array, x: Fp8, weight: Fp8, bias: Array, table: Array | None
    ) -> None:
        B, T, _, _, D = qkv.shape
        if self.fuses(x) and D == 64:
            arguments = qkv, *matmul.operands(x, weight), bias, table, B * T, T
            return matmul.launch(self.device, "matmul_qkv", x.codes, weight.codes, *arguments)
        self.matmul(qkv.reshape(B * T, -1), x, weight, bias)
        if table is not None:
            rotary.rotate_qkv(self.device, qkv, table, 1)
