"""A real GPU, through CuPy: memory, modules and graphs. Work goes to CuPy's current stream.

host.py and device.py say what each method does.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from llmcupy.kernels.arrays import Array, Fp8, Operand
from llmcupy.kernels.runtime.compiler import cubin_path
from llmcupy.kernels.runtime.cublas import WORKSPACE_BYTES, Cublas
from llmcupy.kernels.runtime.device import Device, Function, Grid
from llmcupy.kernels.runtime.driver import tensor_map
from llmcupy.kernels.runtime.profile import mark_time, profile

MAX_SHARED = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Gpu(Device):
    array_type = cupy.ndarray

    def __init__(self, portable: bool = False) -> None:
        """CuPy's current device."""
        super().__init__()
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
        self.name = card["name"].decode()
        self.arch = 10 * card["major"] + card["minor"]
        self.multiprocessors = card["multiProcessorCount"]
        self.shared_bytes = card["sharedMemPerBlockOptin"]
        self.hopper = self.arch == 90 and not portable

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas()

    def load(self, name: str, defines: dict[str, Any]) -> Callable[[str], Function]:
        # We compile by NVRTC ourselves, since CuPy would add -arch=sm_90, and wgmma needs sm_90a.
        path = cubin_path(name, defines, self.arch)
        if str(path).isascii():
            module = cupy.RawModule(path=str(path)).module
        else:  # on Windows the driver cannot open a path with an accent, so it gets the bytes
            module = cupy.cuda.Module()
            module.load(path.read_bytes())

        def get_function(kernel_name: str) -> Function:
            kernel = module.get_function(kernel_name)

            def run(grid: Grid, threads: int, shared: int, args: Sequence[Any]) -> None:
                # A kernel must ask for more than 48 KiB of shared memory before it is launched.
                if shared > cupy.cuda.driver.funcGetAttribute(MAX_SHARED, kernel.ptr):
                    cupy.cuda.driver.funcSetAttribute(kernel.ptr, MAX_SHARED, shared)
                kernel(grid, (threads,), tuple(args), shared_mem=shared)

            return run

        return get_function

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> cupy.ndarray:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> cupy.ndarray:
        return cupy.zeros(shape, dtype)

    def address(self, array: cupy.ndarray) -> int:
        return int(array.data.ptr)

    def write(self, out: cupy.ndarray, values: Array) -> None:
        out.set(np.ascontiguousarray(values, out.dtype).reshape(out.shape))

    def read(self, array: cupy.ndarray) -> np.ndarray[Any, Any]:
        return np.asarray(array.get())

    def memory(self) -> tuple[int, int]:
        free, total = cupy.cuda.runtime.memGetInfo()
        return free + cupy.get_default_memory_pool().free_bytes(), total

    def close(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        super().close()
        gc.collect()  # a model and its graphs hold each other
        cupy.get_default_memory_pool().free_all_blocks()

    def tiles(self, address: int, batch: int, rows: int, width: int) -> Array:
        argument = super().tiles(address, batch, rows, width)
        if self.hopper:  # the same 128 bytes hold a descriptor for TMA
            return np.frombuffer(tensor_map(address, batch, rows, width), argument.dtype)
        return argument

    def matmul(
        self,
        out: Array,
        a: Operand,
        b: Operand,
        bias: Array | None = None,
        add: bool = False,
        scale: float = 1.0,
        plus: tuple[float, Array] | None = None,
    ) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        work = self.scratch("cublas", (WORKSPACE_BYTES,), np.uint8)
        name = f"cuBLASLt {a.shape[-2]} x {a.shape[-1]} x {b.shape[-1]}"
        flops = 2 * out.size * a.shape[-1]
        fp8 = [operand for operand in (b, a) if isinstance(operand, Fp8)]
        if fp8:  # which the card multiplies at twice the rate
            name += ", FP8"
            flops //= 2
        left = a.codes if isinstance(a, Fp8) else a
        right = b.transposed.T if isinstance(b, Fp8) else b
        with self.timed(name, flops, out.nbytes + left.nbytes + right.nbytes):
            self.cublas.matmul(
                out, left, right, bias, scale, plus or (float(add), out), fp8, work, stream
            )

    def profile(self, work: Callable[[], None], dtype: Any) -> str:
        return profile(self, dtype, work)

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = None

        def replay() -> None:
            nonlocal graph
            if graph:
                graph.launch()
                return
            # The first call does the work, which also compiles and allocates, as a capture must
            # not. Then it records the launches, without running them, for all later calls.
            work()
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                try:
                    work()
                finally:
                    graph = stream.end_capture()

        return replay

    @contextmanager
    def timed(self, name: str, flops: float, traffic: int) -> Iterator[None]:
        if self.timings is None:
            yield
            return
        start = mark_time()
        yield
        self.timings.append((name, flops, traffic, start, mark_time()))
