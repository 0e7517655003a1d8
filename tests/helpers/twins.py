"""One operation on a device and on the float64 reference at once."""

from types import SimpleNamespace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.attention import Attention
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.dropout import NO_DROPOUT, Mask
from llmcupy.kernels.head import HeadRows
from llmcupy.kernels.layernorm import Branch, Norm

from .devices import backend_on
from .harness import TOLERANCE, Arena, assert_close

FP32 = np.dtype(np.float32)
dtypes = pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)


def side_of(argument, side):
    """An argument for the "device" or for the "exact" reference."""
    if isinstance(argument, Attention | Branch | HeadRows | Mask | Norm):
        return argument._make(side_of(field, side) for field in argument)
    return getattr(argument, side) if isinstance(argument, SimpleNamespace) else argument


def transposed(twin):
    return SimpleNamespace(device=twin.device.T, exact=twin.exact.T)


class Twins:
    """Runs an operation on a device and on the reference, with the same numbers."""

    def __init__(self, device, dtype):
        self.arena, self.dtype, self.rng = Arena(device), dtype, np.random.default_rng(0)
        self.ops, self.reference = backend_on(device, dtype), Backend(np.float64)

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
            getattr(ops, name)(*(side_of(arg, side) for arg in args))
        self.arena.check_guards()

    def check(self, roundings=1, **twins):
        """Then the reference goes on from the device's numbers, so that errors do not pile up."""
        for name, twin in twins.items():
            actual = self.arena.get(twin.device)
            assert_close(actual, twin.exact, TOLERANCE[self.dtype] * roundings, name)
            twin.exact[...] = actual


def check_residual_layernorm(t, rows, C, skip, mask=NO_DROPOUT):
    """With `skip`, the weights' gradients are also added to what was there."""
    out, x, stats = t.poisoned(rows, C), t.random(rows, C, mean=1), t.poisoned(rows, 2, dtype=FP32)
    dx_bias, dgain, dbias = (t.gradient(C, add=skip) for _ in range(3))
    norm = Norm(x, stats, t.random(C), t.random(C), dgain, dbias)
    dropped = t.poisoned(rows, C) if mask.rate else None
    branch = Branch(t.random(C) if skip else None, dx_bias, mask, dropped)
    t.run("residual_layernorm_forward", out, norm, t.random(rows, C) if skip else None, branch)
    t.check(x=x, stats=stats)
    t.check(roundings=2, out=out)

    dx = t.random(rows, C) if skip else t.poisoned(rows, C)
    dout = t.random(rows, C)
    t.run("residual_layernorm_backward", dx, dout, dx if skip else None, norm, skip, branch)
    if dropped:
        np.testing.assert_array_equal(t.arena.get(dropped.device) == 0, dropped.exact == 0)
        t.check(dropped=dropped)
    t.check(dx=dx, dx_bias=dx_bias, dgain=dgain, dbias=dbias)
