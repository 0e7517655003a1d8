import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.sums import CudaSums

from ..helpers.harness import assert_close


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (67, 72), (130, 37), (2100, 8)])
@pytest.mark.parametrize("add", [False, True])
def test_column_sums(arena, dtype, rows, width, add):
    x = arena.put(np.random.default_rng(0).normal(size=(rows, width)), dtype)
    out = arena.put(np.full(width, 3 if add else np.nan), np.float32)
    CudaSums(arena.device).column_sums(out, x, add)
    assert_close(arena.get(out), arena.get(x).sum(0) + 3 * add, 1e-5)


def test_the_launcher_refuses_what_a_kernel_would_misread(arena):
    module = arena.device.module("sums", floatX=np.dtype("f4"), VEC=1, ACROSS=8, DOWN=64)
    out, x = arena.poisoned(6, np.float32), arena.put(np.ones((4, 6)), np.float32)
    for wrong, error in [
        (arena.put(np.ones((4, 6))), "must be contiguous float32"),
        (arena.put(np.ones((4, 12)), np.float32)[:, ::2], "must be contiguous float32"),
        (x.reshape(6, 4), "must have the shape"),
        (x[:3], "must have the shape"),
        ([1.0] * 24, "must be an array on the device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"column_sums: x {error}"):
            module.launch("column_sums", 1, 512, out, None, None, wrong, 1, 4, 6, 6, 1, False)
    assert np.isnan(arena.get(out)).all()
