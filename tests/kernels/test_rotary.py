import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.attention import by_head
from llmcupy.kernels.library import rotary_embedding, rotary_embedding_backward
from llmcupy.kernels.rotary import CudaRotary, Rotary, rotary_table

from ..helpers.harness import TOLERANCE, assert_close
from ..helpers.library import (
    FLOATS,
    LARGE,
    SEEDED,
    assert_gradients,
    assert_refused,
    compare,
    normal,
)


def both_ways(arena, shape, dtype, angles=None):
    if angles is None:
        angles = (
            np.random.default_rng(1)
            .uniform(-131072, 131072, (shape[0], *shape[2:]))
            .astype(np.float32)
        )
    tensors = normal(*[shape] * 4, dtype=dtype)
    compare(arena, rotary_embedding, angles, *tensors)
    compare(arena, rotary_embedding_backward, angles, *tensors[:2])


def model_angles(start, count, size):
    return np.outer(
        np.arange(start, start + count), 10000.0 ** (-2 * (np.arange(size) % (size // 2)) / size)
    )


def test_the_models_form_is_a_case_of_the_general_one():
    (qkv,) = normal((2, 5, 3, 4, 6))
    q, k, _ = by_head(qkv).copy()
    q_rot, k_rot = (np.concatenate([-x[..., 3:], x[..., :3]], -1) for x in (q, k))
    outs = rotary_embedding(np.stack([model_angles(0, 5, 6)] * 2), q, q_rot, k, k_rot)
    Rotary().rotary_forward(qkv, rotary_table(0, 5, 6))
    assert_close(outs, by_head(qkv)[:2], 1e-12)


def test_finite_differences():
    angles, dout_q, dout_k, *inputs = normal((2, 3, 4), *[(2, 2, 3, 4)] * 6)
    gradients = rotary_embedding_backward(angles, dout_q, dout_k)
    assert_gradients(lambda *x: rotary_embedding(angles, *x), inputs, [dout_q, dout_k], gradients)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (3, 2, 19, 7), (2, 3, 33, 64), (2, 2, 4, 6), (2, 0, 3, 8)]
)
def test_against_numpy(arena, dtype, shape):
    both_ways(arena, shape, dtype)


@SEEDED
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 20), st.integers(1, 40)),
    st.sampled_from(FLOATS),
)
def test_any_shape(arena, shape, dtype):
    both_ways(arena, shape, dtype)


@LARGE
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_position_to_131072(arena, dtype):
    both_ways(arena, (1, 2, 131073, 8), dtype, model_angles(0, 131073, 8)[None].astype(np.float32))


@pytest.mark.parametrize("dtype", [np.dtype("f4"), BF16])
@pytest.mark.parametrize(("heads", "size"), [(1, 2), (3, 10), (2, 24), (17, 64)])
@pytest.mark.parametrize("way", ["rotary_forward", "rotary_backward"])
def test_the_models_form(arena, dtype, heads, size, way):
    qkv, table = arena.put(*normal((2, 5, 3, heads, size)), dtype), rotary_table(131068, 5, size)
    expected = arena.get(qkv)
    getattr(CudaRotary(arena.device), way)(qkv, arena.put(table, np.float32))
    getattr(Rotary(), way)(expected, table)
    assert_close(arena.get(qkv), expected, TOLERANCE[dtype])
    assert (arena.get(qkv)[:, :, 2] == expected[:, :, 2]).all()


def test_angles_in_16_bits_are_refused(arena):
    arrays = normal((1, 2, 4), (1, 3, 2, 4), (1, 3, 2, 4), dtype=np.float16)
    assert_refused(
        arena, TypeError, "angles must be float32, not float16", rotary_embedding_backward, *arrays
    )
