import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.library import residual_add, residual_add_backward
from llmcupy.kernels.residual import CudaResidual

from ..helpers.harness import TOLERANCE, assert_close
from ..helpers.library import (
    FLOATS,
    LARGE,
    SEEDED,
    assert_gradients,
    assert_refused,
    compare,
    normal,
    on_device,
)

MODES = [
    dict(mp_size=m, mlp_after_attn=after, preln=preln, add_bias=add_bias)
    for m, after, preln, add_bias in itertools.product([1, 2], *[[True, False]] * 3)
]


def inputs(shape, dtype=np.float64):
    return normal(shape, shape, shape, shape[-1], shape[-1], dtype=dtype)


def both_ways(arena, shape, dtype, modes):
    arrays = inputs(shape, dtype)
    for mode in modes:
        compare(arena, residual_add, *arrays, **mode)
        compare(arena, residual_add_backward, arrays[0], **mode)


@pytest.mark.parametrize("mode", MODES)
def test_the_formula_and_finite_differences(mode):
    h, r, a, ba, bf = arrays = inputs((2, 2, 3))
    m, hidden = mode["mp_size"], h.copy()
    if mode["mlp_after_attn"]:
        expected = h + (r + a + ba + bf) / m if mode["preln"] else h + r + bf
    else:
        expected = h + a + (r + ba + bf) / m if mode["add_bias"] else h + a + (r + bf) / m
    assert residual_add(hidden, r, a, ba, bf, **mode) is hidden
    assert_close(hidden, expected, 1e-12)
    (dout,) = normal(h.shape, seed=1)
    assert_gradients(
        lambda *x: residual_add(*x, **mode), arrays, [dout], residual_add_backward(dout, **mode)
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1, 512), (2, 67, 37), (1, 3, 1232), (5,), (0, 8), (3, 0)])
def test_against_numpy(arena, dtype, shape):
    both_ways(arena, shape, dtype, [MODES[i] for i in (0, 8, 10, 12, 15)])


@SEEDED
@given(
    st.integers(1, 300),
    st.integers(1, 70),
    st.sampled_from(FLOATS),
    st.sampled_from(MODES),
    st.integers(1, 7),
)
def test_any_shape(arena, rows, width, dtype, mode, mp_size):
    both_ways(arena, (rows, width), dtype, [mode | {"mp_size": mp_size}])


@LARGE
@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("shape", list(itertools.product([1, 2], [1, 128, 255], [512, 1232, 4096])))
def test_deepspeeds_sizes(arena, dtype, shape):
    both_ways(arena, shape, dtype, [MODES[i] for i in (0, 8, 10, 12, 15)])


def test_it_rounds_once(arena):
    h, *small = (
        np.full(8, value, BF16) for value in (256, 0.5, 0.5, 0.5, 0.5)
    )  # each alone would be rounded away
    assert (compare(arena, residual_add, h, *small)[0] == 258).all()


def test_an_input_that_the_mode_leaves_out_does_not_count(arena):
    h, r, a, ba, bf = inputs((3, 8), np.float32)
    a[...] = ba[...] = np.nan
    compare(arena, residual_add, h, r, a, ba, bf, preln=False)
    _, _, da, dba, _ = on_device(arena, residual_add_backward, arena.put(a), preln=False)
    assert not arena.get(da).any() and not arena.get(dba).any()


@pytest.mark.parametrize("dtype", [np.dtype("f4"), BF16])
@pytest.mark.parametrize("add", [False, True])
def test_the_trainers_form(arena, dtype, add):
    h, r, _, _, bias = (arena.put(x) for x in inputs((300, 72), dtype))
    expected, dbias = (
        arena.get(h) + arena.get(r) + arena.get(bias),
        arena.put(np.full(72, 3 if add else np.nan), "f4"),
    )
    CudaResidual(arena.device).residual_forward(h, r, bias)
    CudaResidual(arena.device).residual_backward(dbias, r, add)
    assert_close(arena.get(h), expected, TOLERANCE[dtype])
    assert_close(arena.get(dbias), arena.get(r).sum(0) + 3 * add, 1e-5)


def test_refusals(arena):
    arrays = inputs((3, 8), np.float32)
    for mp_size in 0, 1.5:
        assert_refused(
            arena,
            ValueError,
            "mp_size must be a whole number",
            residual_add,
            *arrays,
            mp_size=mp_size,
        )
    assert_refused(
        arena,
        ValueError,
        "must not overlap",
        residual_add,
        *arrays,
        change=lambda x: [*x[:4], x[0][1]],
    )
    assert_refused(
        arena,
        TypeError,
        "final_bias must be float32",
        residual_add,
        *arrays[:4],
        arrays[4].astype("f2"),
    )
