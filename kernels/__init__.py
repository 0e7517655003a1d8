"""The two back ends, and the choice between them."""

import numpy as np

from .attention import FUSED_HEAD_SIZES
from .cuda import CudaBackend
from .device import BF16, Device
from .driver import driver_version, gpu_count
from .reference import Array, NumpyBackend

Backend = NumpyBackend | CudaBackend
__all__ = ["Array", "Backend", "gpu_count", "open_backend"]

CURE = """pip uninstall -y cupy cupy-cuda11x cupy-cuda12x cupy-cuda13x
    pip install cupy-cuda12x "nvidia-cuda-nvrtc-cu12>=12.8" nvidia-cublas-cu12 nvidia-cuda-runtime-cu12"""


def open_gpu(index: int, portable: bool) -> Device:
    """Meets every library that training needs, so that a broken one is named before any long work."""
    if driver_version() < 12000:
        raise ValueError(
            "NVIDIA's driver is too old for CUDA 12: install version 525 or later, or use --device cpu"
        )
    try:
        import cupy

        from .gpu import Gpu

        cupy.cuda.Device(index).use()
        gpu = Gpu(portable)
        gpu.module("softmax").kernel("softmax_forward")
        gpu.cublas  # noqa: B018
    except Exception as error:  # CuPy and its loader raise many kinds
        cause = str(error).strip().splitlines()[:2]
        raise ValueError(
            f"there is a GPU, but CUDA does not work ({type(error).__name__}: {' '.join(cause)}). "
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
    if device == "cpu" or not (count := gpu_count()):
        if device == "cuda":
            raise ValueError("--device cuda: no NVIDIA GPU was found (does nvidia-smi list one?)")
        if dtype == "bf16":
            raise ValueError("--dtype bf16 needs a GPU; the CPU back end computes in fp32")
        return NumpyBackend(
            notice="No GPU found: running on the CPU, with NumPy." if device == "auto" else ""
        )
    gpu, obstacle = open_gpu(local_rank % count, portable), ""
    if gpu.arch < 80:
        obstacle = f"bf16 needs compute capability 8.0, and the {gpu.name} has {gpu.arch / 10}"
    elif head_size not in FUSED_HEAD_SIZES:
        obstacle = f"bf16 attention needs heads of size 64 or 128, not {head_size}"
    if obstacle and dtype == "bf16":
        raise ValueError(f"{obstacle}: use --dtype fp32")
    if dtype == "fp32":
        return CudaBackend(gpu, np.float32)
    return (
        CudaBackend(gpu, np.float32, f"Running in fp32: {obstacle}.")
        if obstacle
        else CudaBackend(gpu, BF16)
    )
