"""The two back ends, and the choice between them."""

from .reference import Array, NumpyBackend

Backend = NumpyBackend
__all__ = ["Array", "Backend", "gpu_count", "open_backend"]


def gpu_count() -> int:
    return 0


def open_backend(
    device: str = "auto", dtype: str | None = None, head_size: int = 64, portable: bool = False, local_rank: int = 0
) -> Backend:
    if device == "cuda":
        raise ValueError("--device cuda: no NVIDIA GPU was found (does nvidia-smi list one?)")
    if dtype == "bf16":
        raise ValueError("--dtype bf16 needs a GPU; the CPU back end computes in fp32")
    return NumpyBackend(notice="No GPU found: running on the CPU, with NumPy." if device == "auto" else "")
