"""The back end for bf16. Each method does what backend.py's does, in fewer passes over memory."""

import numpy as np

from llmcupy.kernels.arrays import BF16, Array, Fp8, Gradient, Operand
from llmcupy.kernels.attention import Attention, thirds
from llmcupy.kernels.cuda import CUBLAS_BYTES, CudaBackend
from llmcupy.kernels.fast import attention as flash
from llmcupy.kernels.fast import embedding, matmul
from llmcupy.kernels.head import LOGIT_ROWS, HeadRows
from llmcupy.kernels.layernorm import Branch, Norm
from llmcupy.kernels.runtime.device import TILE, Device, ceil_div, fp8_arguments


class FastBackend(CudaBackend):
    def __init__(self, device: Device) -> None:
        super().__init__(device, BF16)

    @property
    def description(self) -> str:
        kernels = "Hopper" if self.device.hopper else "portable"
        return f"{self.device.name}, bf16, {kernels} kernels"

    def working_bytes(self, batch: int, seq: int, heads: int, width: int, vocab: int) -> int:
        rows = batch * seq
        plan = 4 * batch * heads * ceil_div(seq, TILE) ** 2  # in case the formula skips tiles
        partial_sums = rows * width
        unfused = 8 * rows * width + 4 * min(rows, LOGIT_ROWS) * vocab  # dgelu, and the logits
        is_fused = self.device.hopper and width % TILE == 0
        return plan + partial_sums + (0 if is_fused else unfused) + CUBLAS_BYTES

    def embedding_backward(self, dtable: Array, dout: Array, tokens: Array) -> None:
        embedding.backward(self.device, dtable, dout, tokens)

    def residual_layernorm_forward(
        self, out: Array, norm: Norm, skip: Array | None, branch: Branch, fp8: Fp8 | None = None
    ) -> Operand:
        self.layernorm_forward(out, norm, skip, branch, fp8)
        if fp8:  # LayerNorm works row by row, and so cannot write the transpose
            self.launch_fp8("transpose_fp8", fp8, fp8.transposed, fp8.codes)
        return fp8 or out

    def residual_layernorm_backward(
        self, dx: Array, dout: Array, dskip: Array | None, norm: Norm, add: bool, branch: Branch
    ) -> None:
        self.layernorm_backward(dx, dout, dskip, norm, add, branch)

    def matmul_gelu_forward(
        self,
        out: Array,
        slope: Array,
        x: Operand,
        weight: Operand,
        bias: Array,
        mlp: str,
        fp8: Fp8 | None = None,
    ) -> Operand:
        """In FP8, `slope` keeps GELU's input, from which the backward finds the derivative."""
        rows = len(out)
        if fp8 and matmul.can_take(self.device, x):
            arguments = *fp8_arguments(fp8), slope, bias, *matmul.operands(x, weight), rows
            matmul.launch(self.device, "matmul_gelu_fp8", x, weight, *arguments, mlp=mlp)
        elif fp8:
            self.matmul(slope, x, weight.T, bias)
            self.launch_fp8(
                "to_fp8", fp8, *fp8_arguments(fp8), None, slope, None, 0, mode="GELU", mlp=mlp
            )
        elif matmul.can_take(self.device, x) and rows >= TILE:
            matmul.launch(
                self.device, "matmul_gelu", x, weight, out, slope, x, weight, bias, rows, mlp=mlp
            )
        else:
            super().matmul_gelu_forward(out, slope, x, weight, bias, mlp)
        return fp8 or out

    def matmul_gelu_backward(
        self,
        slope: Array,
        dbias: Array,
        dout: Operand,
        weight: Operand,
        mlp: str,
        add: bool,
        fp8: Fp8 | None = None,
    ) -> Operand:
        rows, columns = slope.shape
        # Each of these kernels also leaves the column sums of every 64 rows.
        sums = self.device.scratch("partial sums", (ceil_div(rows, TILE), columns), np.float32)
        if fp8 and matmul.can_take(self.device, dout):
            arguments = *fp8_arguments(fp8), slope, sums, *matmul.operands(dout, weight.T), rows
            matmul.launch(
                self.device, "matmul_gelu_backward_fp8", dout, weight, *arguments, mlp=mlp
            )
        elif fp8:
            dgelu = self.device.scratch("dgelu", slope.shape, self.dtype)
            self.matmul(dgelu, dout, weight)
            arguments = *fp8_arguments(fp8), sums, slope, dgelu, 0
            self.launch_fp8("to_fp8", fp8, *arguments, mode="GELU_BACKWARD", mlp=mlp)
        elif matmul.can_take(self.device, dout):
            matmul.launch(
                self.device,
                "matmul_gelu_backward",
                dout,
                weight,
                slope,
                sums,
                dout,
                weight,
                rows,
                mlp=mlp,
            )
        else:
            return super().matmul_gelu_backward(slope, dbias, dout, weight, mlp, add)
        self.column_sums(dbias, sums, add)
        return fp8 or slope

    def qkv_forward(
        self, qkv: Array, x: Operand, weight: Operand, bias: Array, rotary: Array | None
    ) -> None:
        B, T, _, _, D = qkv.shape
        if not (matmul.can_take(self.device, x) and D == TILE and B * T >= TILE):
            return super().qkv_forward(qkv, x, weight, bias, rotary)
        arguments = qkv, *matmul.operands(x, weight), bias, rotary, B * T, T
        matmul.launch(self.device, "matmul_qkv", x, weight, *arguments)

    def rotary_qk_norm_forward(
        self, qkv: Array, q_from: Array, rotary: Array | None, norms: Array | None
    ) -> None:
        if rotary is None:
            return super().rotary_qk_norm_forward(qkv, q_from, rotary, norms)
        self.launch_qk_norm("rotary_qk_norm", qkv, q_from, norms, rotary, qkv.shape[1])

    def attention_forward(self, out: Array, lse: Array, qkv: Array, attention: Attention) -> None:
        flash.forward(self.device, out, lse, qkv, attention)

    def attention_backward(
        self,
        dqkv: Array,
        dbias: Array | None,
        dout: Array,
        out: Array,
        lse: Array,
        qkv: Array,
        attention: Attention,
        add: bool,
        fp8: Fp8 | None = None,
        dq_to: Gradient | None = None,
    ) -> Operand:
        B, T, _, H, _ = qkv.shape
        inputs = dout, out, lse, qkv, attention, add
        if T % 16 == 0:  # in FP8, a sequence must start at a whole store of 16 codes
            flash.backward(self.device, dqkv, dbias, *inputs, fp8, dq_to)
            return fp8 or dqkv.reshape(B * T, -1)
        flash.backward(self.device, dqkv, dbias, *inputs, None, None)
        if dq_to is not None:
            self.copy(dq_to.third(0, H), thirds(dqkv)[0])
        return dqkv.reshape(B * T, -1)

    def head_exp(self, head: HeadRows, patches: Array, exponents: Array) -> None:
        if not matmul.can_take(self.device, head.x):
            return super().head_exp(head, patches, exponents)
        rows, padded = head.logits.shape
        inputs = *matmul.operands(head.x, head.weight), head.log_counts, head.targets
        arguments = head.logits, patches, exponents, *inputs, head.vocab, rows
        matmul.launch(self.device, "matmul_exp", head.x, head.weight, *arguments, PADDED=padded)
