"""What the launchers need of a device, and the one checked way to launch a kernel on it.

A bare CuPy launch checks nothing. So `Module.launch` reads each kernel's signature from its source,

    KERNEL(THREADS) scale(floatX* out /* rows, WIDTH */, int rows)

and holds the arguments to its types and to the shapes in its comments.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from operator import mul
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from llmcupy.kernels.arrays import BF16, Array, Fp8
from llmcupy.kernels.runtime.compiler import read_source
from llmcupy.kernels.runtime.host import Host

C_TYPES: dict[str, np.dtype[Any]] = {
    "bf16": BF16,
    "half": np.dtype(np.float16),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "int": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
    "u64": np.dtype(np.uint64),
    "u8": np.dtype(np.uint8),
    "bool": np.dtype(bool),
}
C_NAMES = {dtype: name for name, dtype in C_TYPES.items()}

TILE = 64  # the rows and the columns of a tile, which the tensor-core instructions fix
TILE_BYTES = TILE * TILE * BF16.itemsize

# One parameter of a signature: its type, a star, its name, and the shape in a comment.
PARAMETER = re.compile(r"(?:const )?(\w+)(\*)?(?: __restrict__)?\s+(\w+)(?:\s+/\* (.*?) \*/)?")

Timing = tuple[str, float, int, Any, Any]  # a launch's name, flops, traffic, start and end
Grid = tuple[int, int, int]
# A compiled kernel. It takes the grid, a block's threads and shared bytes, and the arguments.
Function = Callable[[Grid, int, int, Sequence[Any]], None]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pack_size(device: "Device", width: int, *arrays: Array | None) -> int:
    """How many neighbouring values a thread can load at once, which the kernels call VEC.

    That is 16 bytes of the first array, if the width and every address allow it, and otherwise 1.
    """
    given = [array for array in arrays if array is not None]
    values: int = 16 // given[0].itemsize
    aligned = all(device.address(array) % 16 == 0 for array in given)
    return values if aligned and width % values == 0 else 1


def team_size(packs: int) -> int:
    """How many lanes of a warp share a head with this many packs. It is a power of two."""
    return min(32, 1 << (packs - 1).bit_length())


def fp8_arguments(out: Fp8 | None) -> tuple[Array | None, ...]:
    """For a kernel that can write its result in FP8."""
    return (out.codes, out.transposed, out.scale, out.amax) if out else (None,) * 4


def regroups(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether one shape is the other with neighbouring axes joined, as (6, 4) is (2, 3, 4)."""
    if math.prod(shape) != math.prod(wanted):
        return False
    # The running products mark where the axes end. Joining axes only takes marks away.
    marks = {1, *accumulate(shape, mul)}
    wanted_marks = {1, *accumulate(wanted, mul)}
    return marks <= wanted_marks or wanted_marks <= marks or 0 in marks


class Parameter(NamedTuple):
    """A kernel's parameter, as its source declares it."""

    name: str
    c_type: str
    is_pointer: bool
    shape: CodeType | None  # an expression in the defines and the other parameters


class Module:
    """A .cu file, compiled with its constants."""

    def __init__(self, device: "Device", name: str, defines: dict[str, Any]) -> None:
        self.device = device
        self.source = read_source(name)
        self.defines = {
            key: int(value) if isinstance(value, bool) else C_NAMES.get(value, value)
            for key, value in defines.items()
        }
        self.get_function = device.load(name, self.defines)
        self.kernels: dict[str, tuple[Function, list[Parameter]]] = {}

    def kernel(self, name: str) -> tuple[Function, list[Parameter]]:
        """The compiled kernel, and the parameters that its source declares."""
        if name not in self.kernels:
            declaration = rf"^\w*KERNEL\([^{{]*?\s{name}\(([^{{]*)\) {{"
            (signature,) = re.findall(declaration, self.source, re.MULTILINE)
            parameters = []
            for c_type, star, label, comment in PARAMETER.findall(signature):
                c_type = self.defines.get(c_type, c_type)  # floatX is a define
                shape = compile(f"{comment},".replace("/", "//"), name, "eval") if comment else None
                parameters.append(Parameter(label, c_type, bool(star), shape))
            self.kernels[name] = self.get_function(name), parameters
        return self.kernels[name]

    def checked(self, kernel: str, parameter: Parameter, arg: Any, sizes: dict[str, Any]) -> Any:
        """One argument as the kernel takes it: a C number, an address, or a structure's bytes."""
        if parameter.c_type == "Views":
            return np.frombuffer(arg.tobytes(), [("words", "u8", arg.size)])
        if not parameter.is_pointer and parameter.c_type != "TILES":
            return C_TYPES[parameter.c_type].type(arg)

        dtype = C_TYPES[parameter.c_type] if parameter.is_pointer else BF16
        shape: tuple[int, ...] = eval(parameter.shape, {}, sizes) if parameter.shape else ()
        address = 0
        if arg is not None:
            must = f"{kernel}: {parameter.name} must"
            if not isinstance(arg, self.device.array_type):
                raise TypeError(f"{must} be an array on the device, not a {type(arg)}")
            if arg.dtype != dtype or not arg.flags.c_contiguous:
                found = f"{arg.dtype} in strides {arg.strides}"
                raise TypeError(f"{must} be contiguous {dtype}, not {found}")
            if shape and not regroups(arg.shape, shape):
                raise ValueError(f"{must} have the shape {shape}, not {arg.shape}")
            address = self.device.address(arg)

        if parameter.is_pointer:
            return np.uint64(address)
        batch = shape[0] if len(shape) == 3 else 1
        return self.device.tiles(address, batch, *shape[-2:])

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        *args: Any,
        shared: int = 0,
        flops: float = 0,
        traffic: int | None = None,
        label: str = "",
    ) -> None:
        """Runs a grid of blocks, each with `threads` threads and `shared` bytes of shared memory.

        An argument of None is a null pointer. The last three are only for the profile;
        `traffic` is the bytes read and written, by default those of each array once.
        """
        function, parameters = self.kernel(name)
        pairs = list(zip(parameters, args, strict=True))
        sizes = self.defines | {parameter.name: arg for parameter, arg in pairs}
        values = [self.checked(name, parameter, arg, sizes) for parameter, arg in pairs]

        if isinstance(grid, int):
            grid = (grid,)
        x, y, z = (*grid, 1, 1)[:3]
        if x * y * z == 0:  # CUDA refuses an empty grid
            return
        traffic = traffic or sum(getattr(arg, "nbytes", 0) for arg in args)
        with self.device.timed(label or name, flops, traffic):
            function((x, y, z), threads, shared, values)


class Device(Host, ABC):
    """A GPU (gpu.py), or the tests' simulation of one (tests/sim/)."""

    name: str
    arch: int  # 90 is compute capability 9.0
    array_type: type[Any]
    hopper: bool  # whether to use wgmma and TMA
    multiprocessors: int
    shared_bytes: int  # the most that a block can have

    def __init__(self) -> None:
        self.modules: dict[object, Module] = {}
        self.buffers: dict[str, list[Array]] = {}
        self.timings: list[Timing] | None = None  # a list while a profile is taken
        self.tables: dict[object, tuple[Array, int]] = {}  # of jobs.py, written once

    def module(self, name: str, **defines: Any) -> Module:
        """NAME.cu under kernels/src/, compiled once for each set of defines.

        A dtype becomes its C type, and a bool 0 or 1. A string is one line of C++, taken as it is.
        """
        key = (name, *defines.items())
        if key not in self.modules:
            self.modules[key] = Module(self, name, defines)
        return self.modules[key]

    def scratch(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        buffers = self.buffers.setdefault(name, [])
        if not buffers or buffers[-1].size < size:
            # An outgrown buffer stays in the list, since a graph may still point into it.
            buffers.append(self.empty((size,), np.uint8))
        values: Array = buffers[-1][:size].view(dtype)
        return values.reshape(shape)

    def close(self) -> None:
        """No graph may be replayed after this, as it would point into memory that is gone."""
        self.buffers.clear()
        self.tables.clear()

    def tiles(self, address: int, batch: int, rows: int, width: int) -> Array:
        """The argument for a TILES parameter: the 128 bytes of `struct Tiles` in ptx.cuh."""
        words = [address, batch, rows, width] + [0] * 12
        return np.array([(words,)], [("words", "u8", 16)])

    @contextmanager
    def timed(self, name: str, flops: float, traffic: int) -> Iterator[None]:
        """Surrounds each launch, so that a profile can time it."""
        yield

    @abstractmethod
    def load(self, name: str, defines: dict[str, Any]) -> Callable[[str], Function]:
        """Compiles NAME.cu, and returns a function that finds a kernel in it by name."""


class Launcher:
    """A class whose methods launch kernels."""

    def __init__(self, device: Device) -> None:
        self.device = device
