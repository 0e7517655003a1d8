"""A real GPU, through CuPy: memory, modules, streams and graphs. Work goes to CuPy's current stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from .compiler import cubin_path
from .cublas import WORKSPACE_BYTES, Cublas
from .device import Device, Function, Grid
from .driver import tensor_map
from .reference import Array


class Gpu(Device):
    array_type = cupy.ndarray

    def __init__(self, portable: bool = False) -> None:
        """CuPy's current device."""
        super().__init__()
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
        self.name, self.arch = card["name"].decode(), 10 * card["major"] + card["minor"]
        self.multiprocessors, self.shared_bytes = (
            card["multiProcessorCount"],
            card["sharedMemPerBlockOptin"],
        )
        self.hopper = self.arch == 90 and not portable
        self.timings: list[tuple[str, float, int, Any, Any]] | None = (
            None  # a list while a profile is taken
        )

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas()

    def load(self, name: str, defines: dict[str, Any]) -> Callable[[str], Function]:
        module = cupy.RawModule(path=str(cubin_path(name, defines, self.arch)))

        def get_function(kernel_name: str) -> Function:
            kernel = module.get_function(kernel_name)

            def run(grid: Grid, threads: int, shared: int, args: Sequence[Any]) -> None:
                if shared > kernel.max_dynamic_shared_size_bytes:
                    kernel.max_dynamic_shared_size_bytes = shared
                kernel(grid, (threads,), tuple(args), shared_mem=shared)

            return run

        return get_function

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return cupy.zeros(shape, dtype)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def write(self, out: Array, values: Array) -> None:
        out.set(np.ascontiguousarray(values, out.dtype).reshape(out.shape))

    def read(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array.get())

    def memory(self) -> tuple[int, int]:
        free, total = cupy.cuda.runtime.memGetInfo()
        return free + cupy.get_default_memory_pool().free_bytes(), total

    def tiles(self, address: int, batch: int, rows: int, width: int) -> Array:
        plain = super().tiles(address, batch, rows, width)
        return (
            np.frombuffer(tensor_map(address, batch, rows, width), plain.dtype)
            if self.hopper
            else plain
        )

    def matmul(
        self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False
    ) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        work = self.scratch("cublas", (WORKSPACE_BYTES,), np.uint8)
        name = f"cuBLASLt {a.shape[-2]} x {a.shape[-1]} x {b.shape[-1]}"
        with self.timed(name, 2 * out.size * a.shape[-1], out.nbytes + a.nbytes + b.nbytes):
            self.cublas.matmul(out, a, b, bias, add, work, stream)

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = None

        def replay() -> None:
            nonlocal graph
            if graph:
                graph.launch()
                return
            work()  # compiles and allocates, which a capture must not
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
        start = cupy.cuda.get_current_stream().record(cupy.cuda.Event())
        yield
        self.timings.append(
            (name, flops, traffic, start, cupy.cuda.get_current_stream().record(cupy.cuda.Event()))
        )
