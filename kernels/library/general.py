"""The library's forms of rotary positions, the residual add and the embedding gradient.

They are more general than the model's. Each comes in NumPy, and then in CUDA.
"""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.fast import embedding
from llmcupy.kernels.residual import CudaResidual
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size

THREADS = 128
# Of a residual add: the factor on the residual and the biases, the factor on attention, and whether
# attention's bias takes part.
Mode = tuple[float, float, bool]


def residual_factors(mode: Mode) -> tuple[float, ...]:
    """Of hidden, residual, attention, attention's bias and the final bias."""
    share, attention_share, biased = mode
    return 1, share, attention_share, share if biased else 0, share


class General:
    def rotary_forward(self, out_q: Array, out_k: Array, angles: Array, *inputs: Array) -> None:
        angles = angles[:, None]  # the same for every head
        for out, x, x_rot in zip((out_q, out_k), inputs[::2], inputs[1::2], strict=True):
            out[...] = x * np.cos(angles) + x_rot * np.sin(angles)

    def rotary_backward(self, *arrays: Array) -> None:
        dq, dq_rot, dk, dk_rot, angles, dout_q, dout_k = arrays
        for dx, dx_rot, dout in (dq, dq_rot, dout_q), (dk, dk_rot, dout_k):
            dx[...] = dout * np.cos(angles[:, None])
            dx_rot[...] = dout * np.sin(angles[:, None])

    def residual_forward(self, hidden: Array, mode: Mode, *others: Array) -> None:
        terms = zip(residual_factors(mode), (hidden, *others), strict=True)
        hidden[...] = sum(factor * x for factor, x in terms if factor)  # 0 times NaN is NaN

    def residual_backward(self, *arrays: Array, mode: Mode) -> None:
        *gradients, dout = arrays
        total = dout.sum(tuple(range(dout.ndim - 1)))  # for the two biases
        sources = dout, dout, dout, total, total
        for gradient, factor, source in zip(
            gradients, residual_factors(mode), sources, strict=True
        ):
            gradient[...] = factor * source if factor else 0

    def embedding_backward(self, dtable: Array, dout: Array, indices: Array, axis: int) -> None:
        vocab = dtable.shape[axis]
        terms = dout.reshape(*dtable.shape[:axis], indices.size, *dtable.shape[axis + 1 :])
        keys = indices.reshape(-1)
        valid = (-vocab <= keys) & (keys < vocab)
        np.add.at(dtable.swapaxes(0, axis), keys[valid], terms.swapaxes(0, axis)[valid])


class CudaGeneral(Launcher, General):
    def launch_rotary(self, kernel: str, *arrays: Array) -> None:
        batch, heads = arrays[0].shape[:2]
        plane = math.prod(arrays[0].shape[2:])  # the values of one head
        vec = pack_size(self.device, plane, *arrays)
        module = self.device.module(
            "rotary_angles", floatX=arrays[0].dtype, VEC=vec, THREADS=THREADS
        )
        blocks = ceil_div(batch * plane, THREADS * vec)
        module.launch(kernel, blocks, THREADS, *arrays, batch, heads, plane)

    def rotary_forward(self, out_q: Array, out_k: Array, angles: Array, *inputs: Array) -> None:
        self.launch_rotary("rotary_forward", out_q, out_k, angles, *inputs)

    def rotary_backward(self, *arrays: Array) -> None:
        self.launch_rotary("rotary_backward", *arrays)

    def residual_forward(self, hidden: Array, mode: Mode, *others: Array) -> None:
        residual, attention, attention_bias, bias = others
        _, attention_share, biased = mode
        branch = attention if attention_share else None, attention_bias if biased else None
        CudaResidual(self.device).residual_forward(hidden, residual, bias, branch, mode[:2])

    def residual_backward(self, *arrays: Array, mode: Mode) -> None:
        *copies, dattention_bias, dbias, dout = arrays
        CudaResidual(self.device).residual_backward(dbias, dout, False, tuple(copies), mode[:2])
        dattention_bias[...] = dbias if mode[2] else 0

    def embedding_backward(self, dtable: Array, dout: Array, indices: Array, axis: int) -> None:
        embedding.backward(self.device, dtable, dout, indices, axis)
