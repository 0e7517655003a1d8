"""ReLU with its temperature: what `-r 1` has in place of softmax (Wortsman et al., 2023).

Arrays are (..., T, T), with a row for each query. An output may be one of the inputs.
"""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size

WARPS = 4  # in a block; each takes a row


def row_factors(scores: Array, alpha: float) -> Array:
    """Query i sees i + 1 keys, so its weights are divided by a power of that."""
    seen = np.arange(1.0, scores.shape[-1] + 1)[:, None]
    return np.asarray(seen**-alpha, scores.dtype)


class Relu:
    def relu_forward(self, weights: Array, scores: Array, temperature: float, alpha: float) -> None:
        positive = np.maximum(scores / temperature, 0)
        weights[...] = np.tril(positive * row_factors(scores, alpha))  # the future gets no weight

    def relu_backward(
        self, dscores: Array, dweights: Array, scores: Array, temperature: float, alpha: float
    ) -> None:
        passed = dweights * row_factors(scores, alpha) / temperature
        blocked = np.maximum(scores, 0)  # 0, unless the score is NaN
        dscores[...] = np.tril(np.where(scores > 0, passed, blocked))


class CudaRelu(Launcher, Relu):
    def relu_forward(self, weights: Array, scores: Array, temperature: float, alpha: float) -> None:
        self.launch_relu("relu_forward", [weights, scores], temperature, alpha)

    def relu_backward(
        self, dscores: Array, dweights: Array, scores: Array, temperature: float, alpha: float
    ) -> None:
        self.launch_relu("relu_backward", [dscores, dweights, scores], temperature, alpha)

    def launch_relu(self, kernel: str, arrays: list[Array], *settings: float) -> None:
        out = arrays[0]
        rows = math.prod(out.shape[:-1])
        seq = out.shape[-1]
        # This compiles src/relu.cu, with the keywords as its #defines.
        vec = pack_size(self.device, seq, *arrays)
        module = self.device.module("relu", floatX=out.dtype, VEC=vec, WARPS=WARPS)
        # For the profile: all of the output is written, and each input's lower triangle is read.
        traffic = out.nbytes + (len(arrays) - 1) * rows * (seq + 1) // 2 * out.itemsize
        arguments = *arrays, rows, seq, *settings
        module.launch(kernel, ceil_div(rows, WARPS), 32 * WARPS, *arguments, traffic=traffic)
