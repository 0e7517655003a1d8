"""The launcher of matmul.cu and matmul_fp8.cu: Hopper's own matmul, with a pass fused into it."""

from typing import Any

from . import gelu
from .interface import MLP_RATIO, Array
from .runtime.device import TILE_BYTES, Device

THREADS = 3 * 128  # two warpgroups multiply, and one fetches
CLUSTER = 2  # blocks that share the weights that they fetch
STAGES = 5  # how far the fetching may run ahead
SHARED_BYTES = (4 * STAGES + 8) * TILE_BYTES + 256  # the stages, the output tiles, the barriers


def launch(
    device: Device, name: str, x: Array, weight: Array, *args: Any, mlp: str = "gelu", **cost: Any
) -> None:
    """Runs a kernel on `args`. x (rows, C) and `weight` give the sizes and the type."""
    fp8 = x.itemsize == 1
    layout = dict(THREADS=THREADS, CLUSTER=CLUSTER, STAGES=STAGES, SHARED_BYTES=SHARED_BYTES)
    sizes = dict(C=x.shape[1], HIDDEN=MLP_RATIO * x.shape[1])
    source = "matmul_fp8" if fp8 else "matmul"
    module = device.module(source, **sizes, **layout, **gelu.defines(mlp))
    # One block on each multiprocessor, where it stays until all the work is done.
    blocks = device.multiprocessors // CLUSTER * CLUSTER
    flops = len(x) * weight.size * (1 if fp8 else 2)  # FP8 is multiplied at twice the rate
    module.launch(name, blocks, THREADS, *args, shared=SHARED_BYTES, flops=flops, **cost)
