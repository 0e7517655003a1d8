"""A simulated GPU: the shipped .cu files, compiled by g++, behind the shipped launchers.

NumPy plays cuBLASLt.
"""

import contextlib
import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from llmcupy.kernels.runtime.compiler import SOURCES, read_sources
from llmcupy.kernels.runtime.device import Device

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "sim"
FLAGS = "-std=c++17 -pipe -fPIC -w -fno-strict-aliasing -fno-gnu-unique -fno-exceptions"
FLAGS += " -fno-asynchronous-unwind-tables -fno-semantic-interposition -fvisibility-inlines-hidden"
FLAGS += " -U_FORTIFY_SOURCE -fcf-protection=none"  # these guards would refuse the coroutines
# Most kernels run for less time than they take to compile.
KERNEL_FLAGS = f"{FLAGS} -Og"
KERNEL_FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"  # as a GPU faults
# A kernel's cluster size, if it has one, and its name.
KERNEL = re.compile(r"^(?:KERNEL\(|CLUSTER_KERNEL\((\w+),).*?\)\s+(\w+)\(", re.MULTILINE)


def compiled(name, files, *commands):
    """A folder in the cache that holds what the commands make of the files."""
    key = hashlib.sha256(repr((files, commands)).encode()).hexdigest()
    folder = BUILD / f"{name}-{key[:16]}"
    if not folder.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            work = Path(scratch, "work")
            work.mkdir()
            for file, text in files.items():
                (work / file).write_text(text)
            for command in commands:
                subprocess.run(["g++", *command.split()], cwd=work, check=True)
            with contextlib.suppress(OSError):  # another worker was quicker
                work.rename(folder)
    return folder


@functools.cache
def runtime():
    """The folder of what all kernels share: a library, and threads.h precompiled."""
    paths = [SOURCES / "include/common.cuh", *sorted(HERE.glob("*.*[hp]"))]
    folder = compiled(
        "runtime",
        {path.name: path.read_text() for path in paths},
        f"{FLAGS} -O3 -shared threads.cpp ptx.cpp -o runtime.so",
        f"{KERNEL_FLAGS} threads.h -o threads.h.gch",
    )
    ctypes.CDLL(folder / "runtime.so", ctypes.RTLD_GLOBAL)
    return folder


def build(name, defines):
    source, headers = read_sources(name, defines)
    exports = [f"EXPORT({kernel}, {cluster or 1})" for cluster, kernel in KERNEL.findall(source)]
    files = headers | {"ptx.cuh": (HERE / "ptx.cuh").read_text()}
    files["kernel.cpp"] = "\n".join(['#include "threads.h"', source, *exports])
    # It is linked to nothing, which is quicker: the runtime is loaded by then, and brings libm.
    command = f"{KERNEL_FLAGS} -I../../{runtime().name} -shared -nostdlib kernel.cpp -o kernel.so"
    # PyDLL holds the interpreter's lock, as the runtime serves one launch at a time.
    return ctypes.PyDLL(compiled(name, files, command) / "kernel.so")


class Sim(Device):
    name, array_type = "host shim", np.ndarray
    arch = 90
    multiprocessors = 2  # few, so that persistent blocks take several turns at small sizes

    def __init__(self, hopper=False):
        super().__init__()
        self.hopper = hopper
        self.shared_bytes = 232448 if hopper else 101376

    def load(self, name, defines):
        library = build(name, defines)

        def get_function(kernel):
            launch = getattr(library, f"launch_{kernel}")
            launch.restype = ctypes.c_char_p

            def run(grid, threads, shared, args):
                assert shared <= self.shared_bytes and threads <= 1024 and max(grid[1:]) <= 65535
                values = [np.array(arg) for arg in args]
                pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                if failure := launch(pointers, (ctypes.c_uint * 3)(*grid), threads, shared):
                    raise RuntimeError(f"{kernel}: {failure.decode()}")

            return run

        return get_function

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.full(size, 0xFF, np.uint8).view(dtype).reshape(shape)  # NaN, or -1

    def memory(self):
        return 2**40, 2**40

    def matmul(self, out, a, b, bias=None, add=False, scale=1.0, plus=None):
        """It sums in fp32, and rounds once."""

        def wide(x):
            return x.astype(np.float32) if isinstance(x, np.ndarray) else x

        result = wide(out)
        super().matmul(
            result, wide(a), wide(b), wide(bias), add, scale, plus and (plus[0], wide(plus[1]))
        )
        out[...] = result
