import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmcupy.kernels.library import (
    cross_hadamard,
    cross_hadamard_backward,
    cross_hadamard_summary,
    cross_hadamard_update,
)

from ..helpers.harness import assert_close
from ..helpers.library import LARGE, SEEDED, assert_gradients, assert_refused, compare, normal

DTYPES = [np.float32, np.float64]


def arguments(rows, fields, size, dtype=np.float64):
    """A uniform gradient or the initial summary would hide a mix-up of a and b, or of n and Q."""
    x, dout = normal((rows, 2 * fields * size), (rows, fields * (3 * size + 1)), dtype=dtype)
    summary = np.random.default_rng(1).uniform([[1], [-2], [1]], 5, (3, dout.shape[1]))
    return dout, x, summary.astype(dtype)


def all_three(arena, rows, fields, size, dtype):
    dout, x, summary = arguments(rows, fields, size, dtype)
    compare(arena, cross_hadamard, x, summary, fields)
    compare(arena, cross_hadamard_backward, dout, x, summary, fields)
    if rows:
        compare(arena, cross_hadamard_update, summary, x, fields, decay=0.9, eps=0.01)


def test_the_formula():
    _, x, summary = arguments(4, 2, 3)
    z = np.array(
        [np.concatenate([[*a, *b, *a * b, a @ b] for a, b in row.reshape(2, 2, 3)]) for row in x]
    )
    n, total, squares = summary.copy()
    assert_close(cross_hadamard(x, summary, 2), (z - total / n) * np.sqrt(n / squares), 1e-12)
    assert cross_hadamard_update(summary, x, 2) is summary
    decay, variance = 0.9999999, ((z - total / n) ** 2).mean(0)
    assert_close(
        summary,
        [decay * n + 1, decay * total + z.mean(0), decay * squares + variance + 1e-4],
        1e-12,
    )
    assert cross_hadamard_summary(x, 2).tolist() == [[1e4] * 20, [0] * 20, [1e4] * 20]


def test_finite_differences():
    dout, x, summary = arguments(3, 2, 3)
    dx = cross_hadamard_backward(dout, x, summary, 2)
    assert_gradients(lambda x: cross_hadamard(x, summary, 2), [x], [dout], [dx])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "fields", "size"),
    [
        (1, 1, 1),
        (70, 3, 11),
        (41, 16, 32),
        (9, 12, 100),
        (500, 4, 4),
        (3, 4, 600),
        (2, 4, 2048),
        (0, 2, 2),
    ],
)
def test_against_numpy(arena, dtype, rows, fields, size):
    all_three(arena, rows, fields, size, dtype)


@SEEDED
@given(st.integers(1, 80), st.integers(1, 8), st.integers(1, 40), st.sampled_from(DTYPES))
def test_any_shape(arena, rows, fields, size, dtype):
    all_three(arena, rows, fields, size, dtype)


@LARGE
@pytest.mark.parametrize("dtype", DTYPES)
def test_many_rows(arena, dtype):
    all_three(arena, 4099, 16, 32, dtype)


def test_refusals(arena):
    _, x, summary = arguments(3, 2, 3, np.float32)
    for error, message, args, keywords in [
        (TypeError, "x must be float32 or float64", (summary, x.astype("f2"), 2), {}),
        (ValueError, "fields must be a whole number", (summary, x, 0), {}),
        (ValueError, "summary must have the shape", (summary, x, 3), {}),
        (ValueError, "x has no rows", (summary, x[:0], 2), {}),
        (ValueError, "decay must be from 0 to 1", (summary, x, 2), {"decay": 1.5}),
        (ValueError, "the limits are E = 2048", (summary, np.ones((1, 4098), "f4"), 1), {}),
    ]:
        assert_refused(arena, error, message, cross_hadamard_update, *args, **keywords)
