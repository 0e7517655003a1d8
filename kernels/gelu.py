"""The MLP's activation: GELU in its tanh form (Hendrycks and Gimpel, 2016), or a formula of --mlp.

The forward leaves the derivative too, so that the backward is one multiplication.
"""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.formula import code, tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.mlp import activation_of
from llmcupy.kernels.formula.values import evaluate
from llmcupy.kernels.runtime.device import Launcher, ceil_div

SCALE = math.sqrt(2 / math.pi)
CUBIC = 0.044715
THREADS = 256
VEC = 4  # values for each thread; the MLP's width is a multiple of it


class Gelu:
    def gelu_forward(self, x: Array, slope: Array, mlp: str = "gelu") -> None:
        """Replace x with its activation, and write the derivative to `slope`."""
        if activation := activation_of(mlp):
            slope[...] = evaluate(derivative(activation, tree.SCORE), {"s": x})
            x[...] = evaluate(activation, {"s": x})
            return
        gate = 0.5 + 0.5 * np.tanh(SCALE * x * (1 + CUBIC * x * x))
        # The gate is a sigmoid of twice tanh's argument, whose derivative is:
        inner = 2 * SCALE + 6 * SCALE * CUBIC * x * x
        x *= gate
        slope[...] = gate + x * (1 - gate) * inner  # by the product rule

    def gelu_backward(self, slope: Array, dout: Array) -> None:
        """Replace the slope with the gradient of the activation's input."""
        slope *= dout


class CudaGelu(Launcher, Gelu):
    def gelu_forward(self, x: Array, slope: Array, mlp: str = "gelu") -> None:
        self.launch_gelu("gelu_forward", x, slope, mlp)

    def gelu_backward(self, slope: Array, dout: Array) -> None:
        self.launch_gelu("gelu_backward", slope, dout)

    def launch_gelu(self, kernel: str, out: Array, other: Array, mlp: str = "gelu") -> None:
        activation = code.activation_defines(mlp, fast=out.itemsize == 2)
        module = self.device.module(
            "gelu", floatX=out.dtype, VEC=VEC, THREADS=THREADS, **activation
        )
        blocks = ceil_div(out.size, THREADS * VEC)
        module.launch(kernel, blocks, THREADS, out, other, out.size, traffic=3 * out.nbytes)
