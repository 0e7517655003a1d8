"""One call of a library function: the checks of its arrays, and the side on which it runs."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.arrays import BF16, Array
from llmcupy.kernels.runtime.device import Device
from llmcupy.kernels.runtime.host import Host

F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
Operations = TypeVar("Operations")


@functools.cache
def open_gpu(number: int) -> Device:
    """`number` is that of CuPy's current device."""
    from llmcupy.kernels.runtime.gpu import Gpu

    return Gpu()


def device_of(array: Array) -> Device | None:
    """None stands for the CPU."""
    cupy = sys.modules.get("cupy")
    if not cupy or not isinstance(array, cupy.ndarray):
        return None
    return with_own_scratch(open_gpu(cupy.cuda.Device().id))


def with_own_scratch(device: Device) -> Device:
    """The same device, with its compiled kernels, but with scratch memory for one call alone.

    So streams and threads share none, and CuPy's pool gets it back when the call is over.
    """
    twin = copy.copy(device)
    vars(twin).update(buffers={}, module=device.module)
    return twin


def exact(value: Any) -> Any:
    """An array of floats as a plain one in fp64: np.matrix has a `*` of its own."""
    if not isinstance(value, np.ndarray):
        return value
    return np.asarray(value, None if value.dtype.kind == "i" else F64)


class Call:
    """The arrays that it starts with must all be like the first."""

    def __init__(self, dtypes: Sequence[Any] = (), /, **arrays: Array) -> None:
        self.name, first = next(iter(arrays.items()))
        self.gpu = device_of(first)
        self.device = self.gpu or Host()
        if not dtypes:
            dtypes = [F32, F16, BF16] if self.gpu else [F32, F16, BF16, F64]
        self.check(None, dtypes, **{self.name: first})
        self.shape = first.shape
        self.dtype = first.dtype
        self.wide = F64 if first.dtype == F64 else F32  # for sums
        self.check(self.shape, **arrays)

    def check(
        self, shape: tuple[int, ...] | None, dtypes: Sequence[Any] = (), /, **arrays: Array
    ) -> None:
        """Each array must have this shape, if one is given, and one of `dtypes` or the call's."""
        allowed = dict.fromkeys(dtypes or [self.dtype])
        array_type: Any = self.gpu.array_type if self.gpu else np.ndarray
        for name, array in arrays.items():
            if not isinstance(array, array_type):
                wanted = f"the same kind of array as {self.name}"
                if name == self.name:
                    wanted = "a CuPy or NumPy array"
                found = f"{type(array).__module__}.{type(array).__name__}"
                raise TypeError(f"{name} must be {wanted}, not {found}")
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError(f"{name} has a mask, which no operation heeds: pass its .filled()")
            on_gpu = array_type is not np.ndarray
            if on_gpu and array.device.id != sys.modules["cupy"].cuda.Device().id:
                raise Mistake(f"{name} is on GPU {array.device.id}, not on CuPy's current device")
            if array.dtype not in allowed:
                wanted = " or ".join(map(str, allowed))
                raise TypeError(f"{name} must be {wanted}, not {array.dtype}")
            if shape is not None and array.shape != shape:
                raise Mistake(f"{name} must have the shape {shape}, not {array.shape}")
            if not array.flags.c_contiguous:
                found = f"a view with the strides {array.strides}"
                raise Mistake(f"{name} must be C-contiguous, not {found}")

    def check_apart(self, name: str, written: Array, others: Sequence[Array]) -> None:
        """The array that is written must share no byte with the others."""
        address = self.device.address
        for other in others:
            start = max(address(written), address(other))
            end = min(address(written) + written.nbytes, address(other) + other.nbytes)
            if start < end:
                raise Mistake(f"{name} is written in place, and must not overlap another argument")

    def new(self, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Array:
        """An output, by default like the call's first array."""
        make = self.gpu.empty if self.gpu else np.zeros
        return make(shape or self.shape, self.dtype if dtype is None else dtype)

    def choose(
        self, in_numpy: Callable[[], Operations], in_cuda: Callable[[Device], Operations]
    ) -> Operations:
        return in_cuda(self.gpu) if self.gpu else in_numpy()

    def run(self, operation: Callable[..., object], outputs: Sequence[Array], *inputs: Any) -> None:
        """operation(*outputs, *inputs). NumPy works on copies in fp64, and so rounds only once."""
        inputs = tuple(x.item() if isinstance(x, np.generic) else x for x in inputs)
        if self.gpu:
            operation(*outputs, *inputs)
            return
        results = [exact(output) for output in outputs]
        operation(*results, *map(exact, inputs))
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
