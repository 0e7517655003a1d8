"""The launchers of gelu.cu."""

from .interface import Array
from .runtime.device import Device, ceil_div

THREADS = 256
VEC = 4  # values for each thread; the MLP's width is a multiple of it


def forward(device: Device, x: Array, slope: Array) -> None:
    """Replaces x with its GELU, and writes the slope there."""
    launch(device, "gelu_forward", x, slope)


def backward(device: Device, slope: Array, dout: Array) -> None:
    """Replaces the slope with the gradient of GELU's input."""
    launch(device, "gelu_backward", slope, dout)


def launch(device: Device, kernel: str, out: Array, other: Array) -> None:
    module = device.module("gelu", floatX=out.dtype, VEC=VEC, THREADS=THREADS)
    blocks = ceil_div(out.size, THREADS * VEC)
    module.launch(kernel, blocks, THREADS, out, other, out.size, traffic=3 * out.nbytes)
