"""A simulated GPU: the shipped .cu files, compiled by g++, behind the shipped launchers.

NumPy plays cuBLASLt.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from kernels.fp8.reference import decode
from kernels.runtime.compiler import read_sources
from kernels.runtime.device import Device

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "sim"
FLAGS = "-std=c++17 -O1 -shared -fPIC -w -fno-strict-aliasing -fno-gnu-unique"
FLAGS += " -U_FORTIFY_SOURCE -fcf-protection=none"  # these guards would refuse the coroutines
FLAGS += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"  # as a GPU faults
# A kernel's cluster size, if it has one, and its name.
KERNEL = re.compile(r"^(?:KERNEL\(|CLUSTER_KERNEL\((\w+),).*?\)\s+(\w+)\(", re.MULTILINE)


def build(name, defines):
    source, headers = read_sources(name, defines)
    headers |= {path.name: path.read_text() for path in sorted(HERE.glob("*.*h"))}
    exports = [f"EXPORT({kernel}, {cluster or 1})" for cluster, kernel in KERNEL.findall(source)]
    files = headers | {"kernel.cpp": "\n".join(['#include "threads.h"', source, *exports])}
    library = BUILD / f"{name}-{hashlib.sha256(repr((files, FLAGS)).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            for file, text in files.items():
                Path(folder, file).write_text(text)
            subprocess.run(
                ["g++", *FLAGS.split(), "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True
            )
            os.replace(Path(folder, "kernel.so"), library)
    return ctypes.CDLL(library)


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

    def zeros(self, shape, dtype):
        return np.zeros(shape, dtype)

    def address(self, array):
        return array.ctypes.data

    def write(self, out, values):
        out[...] = np.reshape(values, out.shape)

    def read(self, array):
        return array.copy()

    def memory(self):
        return 2**40, 2**40

    def matmul(self, out, a, b, bias=None, add=False, scale=1.0, plus=None, fp8=None):
        if fp8:
            a, b = decode(fp8[0]), decode(fp8[1]).T
        product = np.float32(scale) * (a.astype(np.float32) @ b.astype(np.float32))
        if plus is not None:
            factor, array = plus
            product += np.float32(factor) * array.astype(np.float32)
        if bias is not None:
            product += bias.astype(np.float32)
        if add:
            product += out.astype(np.float32)
        out[...] = product
