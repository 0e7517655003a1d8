"""The launchers of Hopper's own matmuls, each with a pass fused into it."""

from typing import Any

from llmcupy.kernels import gelu
from llmcupy.kernels.interface import MLP_RATIO, Array, Fp8
from llmcupy.kernels.runtime.device import BF16, TILE_BYTES, Device, Module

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
