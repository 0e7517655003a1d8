"""The launcher of Hopper's own matmuls, each of which has a pass fused into its epilogue."""

import math
from typing import Any

from llmcupy.kernels.arrays import BF16, Fp8, Operand
from llmcupy.kernels.formula.code import activation_defines
from llmcupy.kernels.runtime.cublas import FAST_DEPTH
from llmcupy.kernels.runtime.device import TILE, TILE_BYTES, Device

THREADS = 3 * 128  # two consumer warpgroups, and the producer
CLUSTER = 2  # blocks that share the weights that they fetch
STAGES = 5  # how far the producer may run ahead
SHARED_BYTES = (4 * STAGES + 8) * TILE_BYTES + 256  # the stages, the output tiles, the barriers
LAYOUT = dict(THREADS=THREADS, CLUSTER=CLUSTER, STAGES=STAGES, SHARED_BYTES=SHARED_BYTES)
SOURCES = dict.fromkeys(["matmul_gelu_fp8", "matmul_gelu_backward_fp8"], "matmul_fp8")
SOURCES["matmul_exp"] = "matmul_exp"  # the others are in matmul.cu


def can_take(device: Device, x: Operand) -> bool:
    """They need whole tiles of depth. In FP8 they have only the fast, less exact accumulation."""
    depth = x.shape[1]
    return device.hopper and depth % TILE == 0 and (depth <= FAST_DEPTH or not isinstance(x, Fp8))


def operands(x: Operand, weight: Operand) -> tuple[Any, ...]:
    """As the kernels take them: FP8's codes in pairs, and then their scales."""
    if isinstance(x, Fp8) and isinstance(weight, Fp8):
        return x.codes.view(BF16), weight.codes.view(BF16), x.scale, weight.scale
    return x, weight, None, None


def launch(
    device: Device,
    kernel: str,
    x: Operand,
    weight: Operand,
    *args: Any,
    mlp: str = "gelu",
    **more: int,
) -> None:
    """Runs a kernel on `args`. x (rows, C) and `weight` give the sizes and the type."""
    rows, C = x.shape
    is_fp8 = isinstance(x, Fp8)
    defines = {"C": C, "FP8": is_fp8, **LAYOUT, **activation_defines(mlp), **more}
    module = device.module(SOURCES.get(kernel, "matmul"), HIDDEN=4 * C, **defines)
    # The kernels are persistent: one block on each multiprocessor, until all the work is done.
    blocks = device.multiprocessors // CLUSTER * CLUSTER
    flops = rows * math.prod(weight.shape) * (1 if is_fp8 else 2)  # FP8 runs at twice the rate
    module.launch(kernel, blocks, THREADS, *args, shared=SHARED_BYTES, flops=flops)
