"""What is asked of NVIDIA's driver directly: is there a GPU, and descriptors for Hopper's TMA."""

import ctypes
import sys
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache

from llmcupy import Mistake
from llmcupy.kernels.runtime.device import TILE

# From cuda.h.
STUB_LIBRARY = 34
NO_DEVICE = 100
BFLOAT16 = 9
NO_INTERLEAVE = 0
SWIZZLE_128B = 3
L2_PROMOTION_128B = 2
FILL_WITH_ZEROS = 0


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
    count = c_int()
    status = status or library().cuDeviceGetCount(byref(count))
    if status:
        cure = "mend it until nvidia-smi works, or use --device cpu"
        raise Mistake(f"NVIDIA's driver fails with error {status}: {cure}")
    return count.value


def driver_version() -> int:
    """The newest CUDA that it runs: 12080 is 12.8."""
    version = c_int()
    library().cuDriverGetVersion(byref(version))
    return version.value


def tensor_map(address: int, batch: int, rows: int, width: int) -> bytes:
    """Describes a bf16 tensor as swizzled 64 x 64 tiles, with zeros beyond its edges."""
    # The descriptor's 128 bytes must start at a multiple of 64.
    space = ctypes.create_string_buffer(128 + 63)
    descriptor = c_void_p((ctypes.addressof(space) + 63) // 64 * 64)

    # The driver lists the axes from the innermost, and strides in bytes from the second.
    sizes = (c_uint64 * 3)(width, rows, batch)
    strides = (c_uint64 * 2)(2 * width, 2 * width * rows)
    tensor = BFLOAT16, len(sizes), c_void_p(address), sizes, strides
    box = (c_uint32 * 3)(TILE, TILE, 1)
    steps = (c_uint32 * 3)(1, 1, 1)
    tile = box, steps, NO_INTERLEAVE, SWIZZLE_128B, L2_PROMOTION_128B, FILL_WITH_ZEROS
    status = library().cuTensorMapEncodeTiled(descriptor, *tensor, *tile)
    if status:
        raise RuntimeError(f"cuTensorMapEncodeTiled gave error {status} for {batch, rows, width}")
    return ctypes.string_at(descriptor, 128)
