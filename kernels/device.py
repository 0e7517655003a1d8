"""What the launchers need of a device, and the one checked way to launch a kernel on it.

A bare CuPy launch checks nothing, so `Module.launch` reads each kernel's signature from its source, as in
`KERNEL(256) scale(floatX* out /* rows, WIDTH */, int rows)`, and holds the arguments to its types and shape comments.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from operator import mul
from typing import Any

import ml_dtypes
import numpy as np

from .compiler import SOURCES
from .reference import Array

BF16 = np.dtype(ml_dtypes.bfloat16)
C_TYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(dtype)
    for name, dtype in dict(
        bf16=BF16, half="f2", float="f4", double="f8", int="i4", u32="u4", i64="i8", u8="u1"
    ).items()
} | {"bool": np.dtype(bool)}
C_NAMES = {dtype: name for name, dtype in C_TYPES.items()}
PARAMETER = re.compile(r"(?:const )?(\w+)(\*)?(?: __restrict__)?\s+(\w+)(?:\s+/\* (.*?) \*/)?")
Grid = tuple[int, int, int]
Function = Callable[
    [Grid, int, int, Sequence[Any]], None
]  # grid, threads, bytes of shared memory, arguments


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pack_size(device: "Device", width: int, *arrays: Array | None) -> int:
    """How many values of the first array fill 16 bytes, if the width and every address allow such loads; else 1."""
    given = [array for array in arrays if array is not None]
    vec: int = 16 // given[0].itemsize
    return (
        vec if width % vec == 0 and all(device.address(array) % 16 == 0 for array in given) else 1
    )


def regroups(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether one shape is the other with neighbouring axes joined."""
    cuts, wanted_cuts = ({1, *accumulate(sizes, mul)} for sizes in (shape, wanted))
    return math.prod(shape) == math.prod(wanted) and (
        cuts <= wanted_cuts or wanted_cuts <= cuts or 0 in cuts
    )


class Module:
    """A .cu file with its compile-time constants."""

    def __init__(self, device: "Device", name: str, defines: dict[str, Any]) -> None:
        self.device, self.source = device, (SOURCES / f"{name}.cu").read_text()
        self.defines = {
            key: int(x) if isinstance(x, bool) else C_NAMES.get(x, x) for key, x in defines.items()
        }
        self.get_function = device.load(name, self.defines)
        self.kernels: dict[str, tuple[Function, list[tuple[str, str, str, Any]]]] = {}

    def kernel(self, name: str) -> tuple[Function, list[tuple[str, str, str, Any]]]:
        if name not in self.kernels:
            (signature,) = re.findall(
                rf"^KERNEL\([^{{]*?\s{name}\(([^{{]*)\) {{", self.source, re.MULTILINE
            )
            self.kernels[name] = (
                self.get_function(name),
                [
                    (
                        self.defines.get(kind, kind),
                        star,
                        label,
                        shape and compile(f"{shape},".replace("/", "//"), name, "eval"),
                    )
                    for kind, star, label, shape in PARAMETER.findall(signature)
                ],
            )
        return self.kernels[name]

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        *args: Any,
        shared: int = 0,
        flops: float = 0,
        traffic: int | None = None,
    ) -> None:
        """None is a null pointer. `flops` and `traffic` (by default each array's bytes once) are for the profile."""
        function, parameters = self.kernel(name)
        sizes = self.defines | {
            label: arg for (_, _, label, _), arg in zip(parameters, args, strict=True)
        }
        values = []
        for (kind, star, label, shape), arg in zip(parameters, args, strict=True):
            if not star and kind != "TILES":
                values.append(C_TYPES[kind].type(arg))
                continue
            wanted, dtype = shape and eval(shape, {}, sizes), C_TYPES[kind] if star else BF16
            if arg is not None and not isinstance(arg, self.device.array_type):
                raise TypeError(
                    f"{name}: {label} must be an array on the device, not a {type(arg)}"
                )
            if arg is not None and (arg.dtype != dtype or not arg.flags.c_contiguous):
                raise TypeError(
                    f"{name}: {label} must be contiguous {dtype}, not {arg.dtype} in strides {arg.strides}"
                )
            if arg is not None and wanted and not regroups(arg.shape, wanted):
                raise ValueError(f"{name}: {label} must have the shape {wanted}, not {arg.shape}")
            address = 0 if arg is None else self.device.address(arg)
            values.append(
                np.uint64(address) if star else self.device.tiles(address, *(1, *wanted)[-3:])
            )
        x, y, z = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        if x * y * z:
            with self.device.timed(
                name, flops, traffic or sum(getattr(arg, "nbytes", 0) for arg in args)
            ):
                function((x, y, z), threads, shared, values)


class Device(ABC):
    """A GPU, or the tests' simulation of one."""

    name: str
    arch: int  # 90 is compute capability 9.0
    array_type: type[Any]
    hopper: bool  # whether to use wgmma and TMA
    multiprocessors: int
    shared_bytes: int  # the most that a block can have

    def __init__(self) -> None:
        self.modules: dict[object, Module] = {}
        self.buffers: dict[str, list[Array]] = {}

    def module(self, name: str, **defines: Any) -> Module:
        """kernels/src/NAME.cu. A define that is a dtype becomes its C type."""
        if (key := (name, *defines.items())) not in self.modules:
            self.modules[key] = Module(self, name, defines)
        return self.modules[key]

    def scratch(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory of unknown content, valid until the same name is asked for again."""
        size, buffers = (
            math.prod(shape) * np.dtype(dtype).itemsize,
            self.buffers.setdefault(name, []),
        )
        if not buffers or buffers[-1].size < size:
            buffers.append(
                self.empty((size,), np.uint8)
            )  # a graph may still point into the outgrown one
        return buffers[-1][:size].view(dtype).reshape(shape)

    def tiles(self, address: int, batch: int, rows: int, width: int) -> Array:
        """The argument for a TILES parameter: see ptx.cuh."""
        return np.array([([address, batch, rows, width] + [0] * 12,)], [("words", "u8", 16)])

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work`, made cheap to repeat. It must launch the same kernels on the same memory each time."""
        return work

    @contextmanager
    def timed(self, name: str, flops: float, traffic: int) -> Iterator[None]:
        yield

    @abstractmethod
    def load(self, name: str, defines: dict[str, Any]) -> Callable[[str], Function]: ...
    @abstractmethod
    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array: ...
    @abstractmethod
    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array: ...
    @abstractmethod
    def address(self, array: Array) -> int: ...
    @abstractmethod
    def write(self, out: Array, values: Array) -> None: ...
    @abstractmethod
    def read(self, array: Array) -> np.ndarray[Any, Any]: ...
    @abstractmethod
    def memory(self) -> tuple[int, int]: ...
    @abstractmethod
    def matmul(
        self, out: Array, a: Array, b: Array, bias: Array | None = None, add: bool = False
    ) -> None:
        """out = a @ b + bias, or out += a @ b, on views of two or three axes with a unit stride in the last two."""
