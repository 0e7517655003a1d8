"""The launchers of gelu.cu, and the defines that put another activation in GELU's place."""

from functools import cache
from typing import Any

from .base import formula, tree
from .formula_code import PRODUCT, filling_out
from .interface import Array
from .runtime.device import Device, ceil_div

THREADS = 256
VEC = 4  # values for each thread; the MLP's width is a multiple of it


@cache
def unscaled(node: tree.Node) -> tree.Node:
    """The tree with a plain x for the score, which attention's code would scale."""
    if not node.uses(tree.SCORE):
        return node
    return PRODUCT if node == tree.SCORE else tree.apply(node.op, *map(unscaled, node.args))


@cache
def defines(mlp: str, fast: bool = True) -> dict[str, Any]:
    """Those of gelu.cuh."""
    activation = formula.activation_of(mlp)
    if activation is None:
        return {}
    nodes = [unscaled(activation), unscaled(formula.slope(activation, tree.SCORE))]
    return {"ACTIVATION": filling_out(nodes, None), "FAST": fast, "PACKED": False}


def forward(device: Device, x: Array, slope: Array, mlp: str = "gelu") -> None:
    """Replaces x with its GELU, and writes the slope there."""
    launch(device, "gelu_forward", x, slope, **defines(mlp, fast=x.itemsize == 2))


def backward(device: Device, slope: Array, dout: Array) -> None:
    """Replaces the slope with the gradient of GELU's input."""
    launch(device, "gelu_backward", slope, dout)


def launch(device: Device, kernel: str, out: Array, other: Array, **more: Any) -> None:
    module = device.module("gelu", floatX=out.dtype, VEC=VEC, THREADS=THREADS, **more)
    blocks = ceil_div(out.size, THREADS * VEC)
    module.launch(kernel, blocks, THREADS, out, other, out.size, traffic=3 * out.nbytes)
