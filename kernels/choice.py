"""The choice of a back end for this machine."""

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.fast.attention import HEAD_SIZES
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.runtime.device import Device
from llmcupy.kernels.runtime.driver import driver_version, gpu_count

FP8_ARCH = 89
CURE = (
    "pip uninstall -y cupy cupy-cuda11x cupy-cuda12x cupy-cuda13x\n"
    '    pip install cupy-cuda12x "nvidia-cuda-nvrtc-cu12>=12.8" nvidia-cublas-cu12 '
    "nvidia-cuda-runtime-cu12"
)


def open_gpu(index: int, portable: bool) -> Device:
    """Meets every library that training needs, so that a broken one is named before long work."""
    if driver_version() < 12000:
        cure = "install version 525 or later, or use --device cpu"
        raise Mistake(f"NVIDIA's driver is too old for CUDA 12: {cure}")
    try:
        import cupy

        from llmcupy.kernels.runtime.gpu import Gpu

        cupy.cuda.Device(index).use()
        gpu = Gpu(portable)
        CudaBackend(gpu).adamw_module(np.zeros(1, np.float32))[0].kernel(
            "adamw"
        )  # compiles, and loads
        gpu.cublas  # noqa: B018
    except Mistake:
        raise
    except Exception as error:  # CuPy and its loader raise many kinds
        cause = " ".join(str(error).strip().splitlines()[:2])
        raise Mistake(
            f"there is a GPU, but CUDA does not work ({type(error).__name__}: {cause}). "
            f"Use --device cpu, or install it anew:\n    {CURE}"
        ) from error
    return gpu


def open_backend(
    device: str = "auto",
    dtype: str | None = None,
    head_size: int = 64,
    portable: bool = False,
    local_rank: int = 0,
) -> Backend:
    """fp8 gets the bf16 back end, to whose matmuls a Trainer then gives operands in FP8."""
    count = 0 if device == "cpu" else gpu_count()
    if not count:
        if device == "cuda":
            raise Mistake("--device cuda: no NVIDIA GPU was found (does nvidia-smi list one?)")
        if dtype == "bf16":
            raise Mistake("--dtype bf16 needs a GPU; the CPU back end computes in fp32")
        if dtype == "fp8" and device == "auto":
            raise Mistake("--dtype fp8 needs a GPU, as bf16 does; --device cpu imitates it, slowly")
        ops = Backend()
        if device == "auto":
            ops.notice = "No GPU found: running on the CPU, with NumPy."
        return ops

    gpu = open_gpu(local_rank % count, portable)
    if dtype == "fp32":
        return CudaBackend(gpu)
    if dtype == "fp8" and gpu.arch < FP8_ARCH:
        obstacle = f"fp8 needs compute capability 8.9, and the {gpu.name} has {gpu.arch / 10}"
        if gpu.arch < 80:
            raise Mistake(f"{obstacle}: it has no bf16 either, so use --dtype fp32")
        raise Mistake(f"{obstacle}: use --dtype bf16")
    if gpu.arch < 80:
        obstacle = f"bf16 needs compute capability 8.0, and the {gpu.name} has {gpu.arch / 10}"
    elif head_size not in HEAD_SIZES:
        obstacle = (
            f"bf16 attention needs a head size that is a multiple of 16, up to 128, not {head_size}"
        )
    else:
        return FastBackend(gpu)
    if dtype:
        raise Mistake(f"{obstacle}: use --dtype fp32")
    ops = CudaBackend(gpu)
    ops.notice = f"Running in fp32: {obstacle}."
    return ops
