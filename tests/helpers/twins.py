"""One operation on a device and on the float64 reference at once."""

from types import SimpleNamespace

import numpy as np
import pytest

from kernels.cuda import CudaBackend
from kernels.reference import NumpyBackend
from kernels.runtime.device import BF16

from .harness import TOLERANCE, Arena, assert_close

FP32 = np.dtype(np.float32)
dtypes = pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)


class Twins:
    """Runs an operation on a device and on the reference, with the same numbers."""

    def __init__(self, device, dtype):
        self.arena, self.dtype, self.rng = Arena(device), dtype, np.random.default_rng(0)
        self.ops, self.reference = CudaBackend(device, dtype), NumpyBackend(np.float64)

    def given(self, values, dtype=None):
        rounded = np.asarray(values).astype(dtype or self.dtype)
        exact = rounded.astype(int if rounded.dtype.kind in "iu" else float)
        return SimpleNamespace(device=self.arena.put(rounded), exact=exact)

    def random(self, *shape, scale=1, mean=0, dtype=None):
        return self.given(self.rng.normal(mean, scale, shape), dtype)

    def poisoned(self, *shape, dtype=None):
        return self.given(np.full(shape, np.nan), dtype)

    def gradient(self, *shape, add):
        return self.random(*shape, dtype=FP32) if add else self.poisoned(*shape, dtype=FP32)

    def run(self, name, *args):
        for ops, side in ((self.ops, "device"), (self.reference, "exact")):
            getattr(ops, name)(
                *(getattr(arg, side) if isinstance(arg, SimpleNamespace) else arg for arg in args)
            )
        self.arena.check_guards()

    def check(self, roundings=1, **twins):
        """Then the reference goes on from the device's numbers, so that errors do not pile up."""
        for name, twin in twins.items():
            actual = self.arena.get(twin.device)
            assert_close(actual, twin.exact, TOLERANCE[self.dtype] * roundings, name)
            twin.exact[...] = actual
