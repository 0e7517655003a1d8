"""What is asked of NVIDIA's driver directly: whether there is a GPU, and descriptors for Hopper's copy engine."""

import ctypes
import sys
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache

# From cuda.h.
STUB_LIBRARY, NO_DEVICE = 34, 100
BFLOAT16, NO_INTERLEAVE, SWIZZLE_128B, L2_PROMOTION_128B, FILL_WITH_ZEROS = 9, 0, 3, 2, 0


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def gpu_count() -> int:
    """Without CuPy, so that a broken CuPy is not mistaken for a missing GPU."""
    try:
        status = library().cuInit(0)
    except OSError:
        return 0
    if status in (STUB_LIBRARY, NO_DEVICE):
        return 0
    if status := status or library().cuDeviceGetCount(byref(count := c_int())):
        raise ValueError(
            f"NVIDIA's driver fails with error {status}: mend it until nvidia-smi works, or use --device cpu"
        )
    return count.value


def driver_version() -> int:
    """The newest CUDA that it runs: 12080 is 12.8."""
    library().cuDriverGetVersion(byref(version := c_int()))
    return version.value


def tensor_map(address: int, batch: int, rows: int, width: int) -> bytes:
    """Describes a bf16 tensor as swizzled 64 x 64 tiles, with zeros beyond its edges."""
    space = ctypes.create_string_buffer(128 + 63)
    aligned = (ctypes.addressof(space) + 63) & ~63
    sizes, strides = (c_uint64 * 3)(width, rows, batch), (c_uint64 * 2)(2 * width, 2 * width * rows)
    box, steps = (c_uint32 * 3)(64, 64, 1), (c_uint32 * 3)(1, 1, 1)
    if status := library().cuTensorMapEncodeTiled(
        c_void_p(aligned),
        BFLOAT16,
        3,
        c_void_p(address),
        sizes,
        strides,
        box,
        steps,
        NO_INTERLEAVE,
        SWIZZLE_128B,
        L2_PROMOTION_128B,
        FILL_WITH_ZEROS,
    ):
        raise RuntimeError(
            f"cuTensorMapEncodeTiled failed with error {status} on the shape {batch, rows, width}"
        )
    return ctypes.string_at(aligned, 128)
