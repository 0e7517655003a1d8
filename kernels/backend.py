"""A back end: the model's memory and arithmetic. This class is NumPy's, and the specification.

Each small operation has a file, with its NumPy form and then its CUDA launcher. The methods below
put them together into the unfused step, which the CPU runs, and a GPU in fp32. fast/backend.py
overrides them with fused kernels. Those may write their result as `fp8`, where that is given, and
so each method returns its result.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from llmcupy.kernels.adamw import AdamW
from llmcupy.kernels.arrays import Array, Fp8, Gradient, Operand
from llmcupy.kernels.attention import Attention, Formulas, by_head, thirds
from llmcupy.kernels.dropout import Dropout
from llmcupy.kernels.elementwise import Elementwise, Expression
from llmcupy.kernels.embedding import Embedding
from llmcupy.kernels.forget import Forget
from llmcupy.kernels.fp8 import Fp8Casts
from llmcupy.kernels.gelu import Gelu
from llmcupy.kernels.head import Head
from llmcupy.kernels.layernorm import Branch, LayerNorm, Norm
from llmcupy.kernels.muon import Muon
from llmcupy.kernels.qk_norm import QkNorm
from llmcupy.kernels.relu import Relu
from llmcupy.kernels.residual import Residual
from llmcupy.kernels.rotary import Rotary
from llmcupy.kernels.runtime.host import Host
from llmcupy.kernels.sums import Sums


class Backend(
    Embedding,
    Residual,
    LayerNorm,
    Rotary,
    QkNorm,
    Relu,
    Formulas,
    Forget,
    Gelu,
    Elementwise,
    Head,
    Sums,
    AdamW,
    Muon,
    Dropout,
    Fp8Casts,
):
    is_gpu = False
    notice = ""  # why this back end was chosen, if the user should know

    def __init__(self, dtype: DTypeLike = np.float32, device: Host | None = None) -> None:
        self.dtype = np.dtype(dtype)  # of activations, and of the weights that the operations read
        self.wide = np.promote_types(dtype, np.float32)  # of sums and the weights' gradients
        self.device = device or Host()
        self.zeros = self.device.zeros
        self.write = self.device.write
        self.read = self.device.read
        self.matmul = self.device.matmul

    @property
    def description(self) -> str:
        return f"CPU, NumPy, fp{8 * self.dtype.itemsize}"

    def working_bytes(self, batch: int, seq: int, heads: int, width: int, vocab: int) -> int:
        """What the operations take for themselves at their peak: attention's, or the MLP's."""
        return max(10 * heads * seq * seq, 20 * batch * seq * width) * self.dtype.itemsize

    def residual_layernorm_forward(
        self, out: Array, norm: Norm, skip: Array | None, branch: Branch, fp8: Fp8 | None = None
    ) -> Operand:
        """x = dropout(x + x_bias) + skip, in place. Then out = LayerNorm(x)."""
        x_bias = branch.x_bias
        if branch.mask.rate:
            self.dropout(norm.x, norm.x, x_bias, branch.mask)
            x_bias = None
        if skip is not None:
            self.residual_forward(norm.x, skip, x_bias)
        self.layernorm_forward(out, norm)
        return out

    def residual_layernorm_backward(
        self, dx: Array, dout: Array, dskip: Array | None, norm: Norm, add: bool, branch: Branch
    ) -> None:
        """dx is the gradient of `skip`, and also that of x unless there is dropout."""
        self.layernorm_backward(dx, dout, dskip, norm, add)  # which adds dskip, the stream's own
        if branch.dropped is not None:
            self.dropout(branch.dropped, dx, None, branch.mask)
            dx = branch.dropped
        if branch.dx_bias is not None:
            self.residual_backward(branch.dx_bias, dx, add)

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
        """out = GELU(x @ weight.T + bias). `slope` is for the backward."""
        self.matmul(out, x, weight.T, bias)
        self.gelu_forward(out, slope, mlp)
        return out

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
        """Back through the matmul after GELU, and GELU. `slope` becomes its input's gradient."""
        dgelu = self.device.scratch("dgelu", slope.shape, self.dtype)
        self.matmul(dgelu, dout, weight)
        self.gelu_backward(slope, dgelu)
        self.column_sums(dbias, slope, add)
        return slope

    def qkv_forward(
        self, qkv: Array, x: Operand, weight: Operand, bias: Array, rotary: Array | None
    ) -> None:
        """qkv (B, T, 3, H, D) = x @ weight.T + bias, with q and k turned by their positions."""
        self.matmul(qkv.reshape(x.shape[0], -1), x, weight.T, bias)
        if rotary is not None:
            self.rotary_forward(qkv, rotary)

    def rotary_qk_norm_forward(
        self, qkv: Array, q_from: Array, rotary: Array | None, norms: Array | None
    ) -> None:
        """Take q from another qkv, if it is another. Then each of the two steps that is given."""
        if q_from is not qkv:
            self.copy(thirds(qkv)[0], thirds(q_from)[0])
        if rotary is not None:
            self.rotary_forward(qkv, rotary)
        if norms is not None:
            self.qk_norm_forward(qkv, norms)

    def attention_weights(self, q: Array, k: Array, attention: Attention) -> tuple[Array, Array]:
        """One sequence's scores and weights, each (H, T, T), from its q and k (H, T, D)."""
        H, T, D = q.shape
        scores = self.device.scratch("scores", (H, T, T), self.dtype)
        weights = self.device.scratch("weights", (H, T, T), self.dtype)
        self.matmul(scores, q, k.swapaxes(1, 2), scale=1 / math.sqrt(D))
        if attention.relu_alpha is not None:
            self.relu_forward(weights, scores, attention.temperature, attention.relu_alpha)
        else:
            self.formula_forward(weights, scores, attention)
        return scores, weights

    def attention_forward(self, out: Array, lse: Array, qkv: Array, attention: Attention) -> None:
        """out (N, C) = each query's weighted sum of the values. The fused kernels also keep each
        row's divisor for their backward, in `lse`."""
        B, T, _, H, D = qkv.shape
        for b in range(B):
            q, k, v = by_head(qkv[b])
            y = out.reshape(B, T, H, D)[b].swapaxes(0, 1)
            _, weights = self.attention_weights(q, k, attention.of_sequence(b))
            self.matmul(y, weights, v)
        self.scale_heads(out, attention)

    def scale_heads(self, y: Array, attention: Attention) -> None:
        """Multiply each head's output, or its gradient, by its gain, if there are gains."""
        if attention.log_gains is not None:
            y = y.reshape(*attention.log_gains.shape, -1)
            operands = {"y": y, "g": attention.log_gains[..., None]}
            self.elementwise_forward(y, Expression("y * exp(g)", operands), {})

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
        """Back through attention, QK-norm, the rotation and qkv's bias. The result is (N, 3C).
        With `dq_to`, q's gradient goes there in its place. With gains, dout is overwritten."""
        B, T, _, H, D = qkv.shape
        if attention.dlog_gains is not None:
            by_heads = {"y": out.reshape(-1, H, D), "dy": dout.reshape(-1, H, D)}
            dlog_gains = attention.dlog_gains[..., None]  # which sums over a head's channels
            self.elementwise_forward(dlog_gains, Expression("y * dy", by_heads), {})
            self.scale_heads(dout, attention)
        names = len(attention.formula.learned)
        dlearned = self.device.scratch("dlearned", (B, names, H), self.wide)
        for b in range(B):
            q, k, v = by_head(qkv[b])
            dq, dk, dv = by_head(dqkv[b])
            dy = dout.reshape(B, T, H, D)[b].swapaxes(0, 1)
            # The weights again, as keeping them would take B H T T numbers a layer.
            own = attention.of_sequence(b)._replace(dlearned=dlearned[b] if names else None)
            scores, weights = self.attention_weights(q, k, own)
            self.matmul(dv, weights.swapaxes(1, 2), dy)

            # The weights' buffer is reused for their gradient, and then for the scores'.
            gradient = weights
            self.matmul(gradient, dy, v.swapaxes(1, 2))
            if own.relu_alpha is not None:
                self.relu_backward(gradient, gradient, scores, own.temperature, own.relu_alpha)
            else:
                self.formula_backward(gradient, scores, own)
            self.matmul(dq, gradient, k, scale=1 / math.sqrt(D))
            self.matmul(dk, gradient.swapaxes(1, 2), q, scale=1 / math.sqrt(D))

        if attention.dlearned is not None:
            self.column_sums(attention.dlearned.reshape(-1), dlearned.reshape(B, -1), add)
        if attention.norms is not None:
            self.qk_norm_backward(dqkv, qkv, attention.norms)
        if attention.rotary is not None:
            self.rotary_backward(dqkv, attention.rotary)
        if dbias is not None:
            self.column_sums(dbias, dqkv.reshape(B * T, -1), add)
        if dq_to is not None:
            self.copy(dq_to.third(0, H), thirds(dqkv)[0])
        return dqkv.reshape(B * T, -1)
