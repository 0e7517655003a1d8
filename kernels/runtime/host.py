"""The CPU as a device: its memory and its matmul. device.py's class overrides these for a GPU."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from llmcupy import Mistake
from llmcupy.kernels.arrays import Array, Fp8, Operand

MEMINFO = Path("/proc/meminfo")
CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]


class Host:
    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def scratch(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Memory of unknown content, valid until the same name is asked for again."""
        return self.empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def write(self, out: Array, values: Array) -> None:
        """Copy from the host."""
        out[...] = np.reshape(values, out.shape)

    def read(self, array: Array) -> Array:
        """A copy on the host, once the work so far is done."""
        return np.array(array)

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
        """out = scale * (a @ b), and at most one more term.

        That is `bias`; or out's old value, if `add`; or factor * array, if `plus` is such a pair.
        The arrays may be views. They have two or three axes, with a unit stride in the last two.
        """
        left = a.decoded() if isinstance(a, Fp8) else a
        right = b.T.decoded().T if isinstance(b, Fp8) else b
        addend = out.copy() if add else bias
        np.matmul(left, right, out=out)
        if scale != 1:
            out *= scale
        if addend is not None:
            out += addend
        if plus:
            out += plus[0] * plus[1]

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work`, made cheap to repeat. It must always make the same calls on the same arrays."""
        return np.errstate(all="ignore")(work)  # as on a GPU, only the loss shows an overflow

    def profile(self, work: Callable[[], None], dtype: DTypeLike) -> str:
        """A table of where `work` spends its time."""
        raise Mistake("--profile times CUDA kernels, and this run is on the CPU")

    def close(self) -> None:
        """Give back the scratch memory, and that of all arrays and graphs that are gone."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, as far as the system tells."""
        if not MEMINFO.exists():
            total = 2**62  # Windows: no limit is known
            if hasattr(os, "sysconf"):
                total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return total, total
        lines = [line.split() for line in MEMINFO.read_text().splitlines()]
        sizes = {words[0]: 1024 * int(words[1]) for words in lines}
        settings = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
        limits = [int(setting) for setting in settings if setting.isdecimal()]  # "max" is no limit
        total = min([sizes["MemTotal:"], *limits])
        free = sizes.get("MemAvailable:", sizes["MemFree:"])
        return min(free, total), total
