import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.library import embedding_backward

from ..helpers.library import (
    LARGE,
    SEEDED,
    assert_gradients,
    assert_refused,
    compare,
    normal,
    on_device,
)

F32 = np.dtype("f4")
PATTERNS = {
    "equal": lambda rng, vocab: np.full(2500, vocab - 1),
    "distinct": lambda rng, vocab: rng.permutation(vocab),
    "wrapped twins": lambda rng, vocab: rng.choice([3, 3 - vocab, 0, -vocab, -1, vocab - 1], 200),
    "text": lambda rng, vocab: rng.permutation(vocab)[rng.zipf(1.2, (5, 900)) % vocab],
    "runs that end with the pieces": lambda rng, vocab: np.repeat(
        np.arange(7), [32, 64, 31, 1, 33, 95, 1]
    ),
    "one": lambda rng, vocab: np.array(-2),
    "none": lambda rng, vocab: np.zeros((3, 0), int),
}


def arguments(shape, indices, axis=0, dtype=F32, table_dtype=None):
    dtable, dout = normal(
        shape, np.take(np.empty(shape, bool), indices, axis, mode="wrap").shape, dtype=dtype
    )
    return dtable.astype(table_dtype or dtype), dout, indices, axis


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_finite_differences(axis):
    table, dout, indices, _ = arguments(
        (3, 4, 3), np.array([[0, -1, 2], [2, -3, 2]]), axis, np.float64
    )
    gradient = embedding_backward(np.zeros_like(table), dout, indices, axis)
    assert_gradients(lambda x: np.take(x, indices, axis), [table], [dout], [gradient])
    np.testing.assert_allclose(
        embedding_backward(table.copy(), dout, indices, axis), table + gradient
    )


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "index_dtype", "width"),
    [
        (F32, F32, "i4", 3),
        (F32, F32, "i8", 132),
        (BF16, F32, "i4", 16),
        (BF16, BF16, "i4", 8),
        ("f2", "f2", "i8", 8),
    ],
)
def test_against_numpy(arena, pattern, dtype, table_dtype, index_dtype, width):
    indices = PATTERNS[pattern](np.random.default_rng(0), 700).astype(index_dtype)
    compare(arena, embedding_backward, *arguments((700, width), indices, 0, dtype, table_dtype))


@pytest.mark.parametrize("vocab", [1, 255, 256, 65535, 65536, 70000])
def test_each_number_of_sorting_passes(arena, vocab):
    indices = np.random.default_rng(0).integers(-vocab, vocab, 600, np.int32).repeat(2)[::-1].copy()
    compare(arena, embedding_backward, *arguments((vocab,), indices))


@SEEDED
@given(
    st.data(),
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.lists(st.integers(0, 12), max_size=2),
)
def test_any_shape_and_axis(arena, data, shape, index_shape):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], index_shape, np.int32)
    compare(arena, embedding_backward, *arguments(shape, indices, axis))


def test_terms_are_summed_in_the_order_of_their_indices(arena):
    """The order makes the bits. fp32 loses a 1 added to 2^25: only that after the pair is left."""
    indices, dout = (
        np.tile(np.arange(512, dtype=np.int32), 4),
        np.repeat(np.float32([1, 2**25, -(2**25), 1]), 512),
    )
    dtable = arena.put(np.zeros(512), F32)
    on_device(arena, embedding_backward, dtable, arena.put(dout), arena.put(indices))
    assert (arena.get(dtable) == 1).all()


@LARGE
@pytest.mark.parametrize(
    ("count", "vocab", "width", "dtype"),
    [(2**20, 2, 4, F32), (2**20, 2**18, 4, F32), (8192, 5000, 768, BF16)],
)
def test_many_indices_twice_with_equal_bits(arena, count, vocab, width, dtype):
    indices = np.random.default_rng(0).integers(
        0, vocab, count, np.int64 if dtype == F32 else np.int32
    )
    args = arguments((vocab, width), indices, 0, dtype, F32)
    (first,), (second,) = (compare(arena, embedding_backward, *args) for _ in range(2))
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("wrong", [5, -6, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_is_refused_or_unchecked_and_skipped(arena, wrong):
    dtable, dout = normal((5, 4), (100, 4), dtype=F32)
    indices = np.where(np.arange(100) % 3, wrong, np.arange(100) % 5)
    assert_refused(
        arena,
        IndexError,
        f"index {wrong} is out of range",
        embedding_backward,
        dtable,
        dout,
        indices,
    )
    compare(arena, embedding_backward, dtable, dout, indices, check=False)
    skipping = embedding_backward(dtable.copy(), dout, indices, check=False)
    assert (skipping == embedding_backward(dtable, dout[::3].copy(), indices[::3].copy())).all()


def test_refusals(arena):
    dtable, dout, indices, _ = arguments((5, 4), np.array([1, 2]))
    for axis in 2, -3, 0.5:
        assert_refused(
            arena,
            ValueError,
            "is not an axis of dtable",
            embedding_backward,
            dtable,
            dout,
            indices,
            axis,
        )
    assert_refused(
        arena,
        TypeError,
        "dtable must be float32",
        embedding_backward,
        dtable.astype("f2"),
        dout,
        indices,
    )
    assert_refused(
        arena,
        ValueError,
        "must not overlap",
        embedding_backward,
        dtable,
        indices,
        change=lambda x: [x[0], x[0][:2], x[1]],
    )
    with pytest.raises(ValueError, match="the limit for either is"):
        embedding_backward(np.zeros((2**31, 0), F32), np.zeros((2, 0), F32), indices)
