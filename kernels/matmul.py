"""The launchers of Hopper's own matmuls, each with a pass fused into it."""

from typing import Any

import numpy as np

from . import gelu
from .interface import MLP_RATIO, Array, Fp8, Head
from .runtime.device import BF16, TILE_BYTES, Device, Module, ceil_div, fp8_arguments

THREADS = 3 * 128  # two warpgroups multiply, and one fetches
CLUSTER = 2  # blocks that share the weights that they fetch
STAGES = 5  # how far the fetching may run ahead
SHARED_BYTES = (4 * STAGES + 8) * TILE_BYTES + 256  # the stages, the output tiles, the barriers
LAYOUT = dict(THREADS=THREADS, CLUSTER=CLUSTER, STAGES=STAGES, SHARED_BYTES=SHARED_BYTES)


def operands(x: Array | Fp8, weight: Array | Fp8) -> tuple[Any, ...]:
    """As the kernels take them: FP8's codes in pairs, and then their scales."""
    if isinstance(x, Fp8) and isinstance(weight, Fp8):
        return x.codes.view(BF16), weight.codes.view(BF16), x.scale, weight.scale
    return x, weight, None, None


def run(module: Module, name: str, x: Array, weight: Array, *args: Any, **cost: Any) -> None:
    # One block on each multiprocessor, where it stays until all the work is done.
    blocks = module.device.multiprocessors // CLUSTER * CLUSTER
    flops = len(x) * weight.nbytes  # FP8 is multiplied at twice the rate
    module.launch(name, blocks, THREADS, *args, shared=SHARED_BYTES, flops=flops, **cost)


def launch(
    device: Device, name: str, x: Array, weight: Array, *args: Any, mlp: str = "gelu", **cost: Any
) -> None:
    """Runs a kernel on `args`. x (rows, C) and `weight` give the sizes and the type."""
    sizes = dict(C=x.shape[1], HIDDEN=MLP_RATIO * x.shape[1], FP8=x.itemsize == 1)
    source = "matmul_fp8" if name.endswith("fp8") else "matmul"
    module = device.module(source, **sizes, **LAYOUT, **gelu.defines(mlp))
    run(module, name, x, weight, *args, **cost)


def head_forward(
    device: Device, head: Head, x: Array | Fp8, weight: Array | Fp8
) -> tuple[Module, Array]:
    """The losses. head.logits become their gradient, but for the factors that this returns."""
    rows, padded = head.logits.shape
    module = device.module(
        "head", C=head.x.shape[1], PADDED=padded, FP8=isinstance(x, Fp8), **LAYOUT
    )
    factors = references = device.scratch("head rows", (rows,), np.float32)
    sums = device.scratch("bias sums", (rows, padded // 128), np.float32)
    inputs = operands(x, weight)
    by_rows(module, "head_references", references, *inputs, head.targets, traffic=2 * head.x.nbytes)
    run(module, "matmul_exp", *inputs[:2], head.logits, sums, references, *inputs, head.vocab, rows)
    arguments = head.losses, factors, head.logits, sums, head.targets
    by_rows(module, "head_losses", *arguments, scale=(head.scale,), traffic=sums.nbytes)
    return module, factors


def by_rows(
    module: Module, name: str, *arrays: Any, scale: tuple[float, ...] = (), **cost: Any
) -> None:
    rows = len(arrays[0])
    module.launch(name, ceil_div(32 * rows, THREADS), THREADS, *arrays, rows, *scale, **cost)


def head_backward(device: Device, head: Head, dx: Array, dweight: Array, add: bool) -> None:
    module, factors = head_forward(device, head, head.x, head.weight)
    scaled_x = dx  # which is free until its own matmul
    by_rows(module, "head_scale", scaled_x, head.x, factors)
    device.matmul(dweight, head.logits.T, scaled_x, add=add)
    device.matmul(dx, head.logits, head.weight)
    by_rows(module, "head_scale", dx, dx, factors)


def head_fp8(device: Device, head: Head, out: Fp8, x: Fp8, weight: Fp8) -> None:
    module, factors = head_forward(device, head, x, weight)
    rows, padded = head.logits.shape
    arguments = *fp8_arguments(out), head.logits, factors, head.targets, rows
    module.launch("head_to_fp8", (padded // 128, ceil_div(rows, 128)), 128, *arguments)
