import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmcupy.kernels.library import causal_relu, causal_relu_backward
from llmcupy.kernels.relu import CudaRelu

from ..helpers.harness import assert_close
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


def both_ways(arena, shape, dtype, **settings):
    scores, dweights = normal(shape, shape, dtype=dtype)
    compare(arena, causal_relu, scores, **settings)
    compare(arena, causal_relu_backward, dweights, scores, **settings)


def test_the_formula():
    (scores,) = normal((2, 5, 5))
    weights = causal_relu(scores, temperature=3, alpha=0.7)
    for (b, i, j), score in np.ndenumerate(scores):
        assert weights[b, i, j] == pytest.approx(
            max(score / 3, 0) / (i + 1) ** 0.7 if j <= i else 0
        )


def test_finite_differences():
    scores, dweights = normal((2, 5, 5), (2, 5, 5))
    assert_gradients(causal_relu, [scores], [dweights], [causal_relu_backward(dweights, scores)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 3, 37, 37), (3, 64, 64), (131, 131), (520, 520), (0, 8, 8), (2, 0, 0)]
)
def test_against_numpy(arena, dtype, shape):
    both_ways(arena, shape, dtype)


@SEEDED
@given(
    st.integers(1, 3),
    st.integers(1, 150),
    st.sampled_from(FLOATS),
    st.floats(0.25, 32),
    st.floats(0, 1),
)
def test_any_shape(arena, batch, seq, dtype, temperature, alpha):
    both_ways(arena, (batch, seq, seq), dtype, temperature=temperature, alpha=alpha)


@LARGE
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seq", [1024, 2049])
def test_long_rows(arena, dtype, seq):
    both_ways(arena, (seq, seq), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_stays_and_what_is_masked_does_not_count(arena, dtype):
    scores = np.where(np.tri(8), -1, np.nan).astype(dtype)
    scores[5, 2], scores[6, 6], scores[7, 0] = np.nan, np.nan, 0
    expected = np.zeros((8, 8))
    expected[5, 2] = expected[6, 6] = np.nan
    for function, args in (
        (causal_relu, [scores]),
        (causal_relu_backward, [np.full_like(scores, np.inf), scores]),
    ):
        np.testing.assert_array_equal(function(*args).astype(float), expected)
        np.testing.assert_array_equal(
            arena.get(on_device(arena, function, *map(arena.put, args))), expected
        )


def test_an_output_may_be_an_input(arena):
    scores, dweights = normal((2, 36, 36), (2, 36, 36), dtype=np.float32)
    weights, dscores = arena.put(scores), arena.put(dweights)
    ops = CudaRelu(arena.device)
    ops.relu_backward(dscores, dscores, weights, 4, 0.5)
    ops.relu_forward(weights, weights, 4, 0.5)
    assert_close(arena.get(weights), causal_relu(scores, temperature=4, alpha=0.5), 1e-5)
    assert_close(
        arena.get(dscores), causal_relu_backward(dweights, scores, temperature=4, alpha=0.5), 1e-5
    )


@pytest.mark.parametrize(
    "wrong", [{"temperature": 0}, {"temperature": -1}, {"temperature": np.nan}, {"alpha": np.inf}]
)
def test_wrong_settings(arena, wrong):
    assert_refused(
        arena,
        ValueError,
        "temperature must be positive",
        causal_relu,
        np.ones((2, 2), "f4"),
        **wrong,
    )
