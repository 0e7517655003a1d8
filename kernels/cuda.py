"""The CUDA back end: backend.py's unfused step, with each small operation a kernel of src/."""

import numpy as np
from numpy.typing import DTypeLike

from llmcupy.kernels.adamw import CudaAdamW
from llmcupy.kernels.attention import CudaFormulas
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.dropout import CudaDropout
from llmcupy.kernels.elementwise import CudaElementwise
from llmcupy.kernels.embedding import CudaEmbedding
from llmcupy.kernels.forget import CudaForget
from llmcupy.kernels.fp8 import CudaFp8Casts
from llmcupy.kernels.gelu import CudaGelu
from llmcupy.kernels.head import LOGIT_ROWS, CudaHead
from llmcupy.kernels.layernorm import CudaLayerNorm
from llmcupy.kernels.muon import CudaMuon
from llmcupy.kernels.qk_norm import CudaQkNorm
from llmcupy.kernels.relu import CudaRelu
from llmcupy.kernels.residual import CudaResidual
from llmcupy.kernels.rotary import CudaRotary
from llmcupy.kernels.runtime.device import Device
from llmcupy.kernels.sums import CudaSums

CUBLAS_BYTES = 384 << 20  # its code and workspaces


class CudaBackend(
    CudaEmbedding,
    CudaResidual,
    CudaLayerNorm,
    CudaRotary,
    CudaQkNorm,
    CudaRelu,
    CudaFormulas,
    CudaForget,
    CudaGelu,
    CudaElementwise,
    CudaFp8Casts,
    CudaHead,
    CudaSums,
    CudaAdamW,
    CudaMuon,
    CudaDropout,
    Backend,
):
    is_gpu = True
    device: Device

    def __init__(self, device: Device, dtype: DTypeLike = np.float32) -> None:
        Backend.__init__(self, dtype, device)

    @property
    def description(self) -> str:
        return f"{self.device.name}, fp32, plain kernels"

    def working_bytes(self, batch: int, seq: int, heads: int, width: int, vocab: int) -> int:
        rows = batch * seq
        floats = 2 * heads * seq * seq + 4 * rows * width + min(rows, LOGIT_ROWS) * vocab
        return 4 * floats + rows * width + CUBLAS_BYTES
