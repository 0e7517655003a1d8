"""QK-norm (Henry et al., 2020): each head of q and of k gets a mean square of 1."""

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size, team_size

EPSILON = 1e-6
THREADS = 256


class QkNorm:
    def qk_norm_forward(self, qkv: Array, norms: Array) -> None:
        """In place. `norms` (B, T, 2, H) gets what each head was multiplied by."""
        qk = qkv[:, :, :2]
        norms[...] = 1 / np.sqrt((qk * qk).mean(-1) + EPSILON)
        qk *= norms[..., None]

    def qk_norm_backward(self, dqkv: Array, qkv: Array, norms: Array) -> None:
        """The part of the gradient that lies along a head changes only its length, and is lost."""
        qk = qkv[:, :, :2]
        dqk = dqkv[:, :, :2]
        dqk -= qk * (dqk * qk).mean(-1, keepdims=True)
        dqk *= norms[..., None]


class CudaQkNorm(Launcher, QkNorm):
    def qk_norm_forward(self, qkv: Array, norms: Array) -> None:
        self.launch_qk_norm("qk_norm_forward", qkv, norms)

    def qk_norm_backward(self, dqkv: Array, qkv: Array, norms: Array) -> None:
        self.launch_qk_norm("qk_norm_backward", dqkv, qkv, norms)

    def launch_qk_norm(self, kernel: str, qkv: Array, *others: Array | int | None) -> None:
        B, T, _, H, D = qkv.shape
        vec = pack_size(self.device, D, qkv)
        lanes = team_size(D // vec)
        sizes = {"THREADS": THREADS, "D": D, "VEC": vec, "TEAM": lanes}
        module = self.device.module("qk_norm", floatX=qkv.dtype, EPSILON=f"{EPSILON}f", **sizes)
        blocks = ceil_div(B * T * 2 * H * lanes, THREADS)
        module.launch(kernel, blocks, THREADS, qkv, *others, B * T, H, traffic=qkv.nbytes * 4 // 3)
