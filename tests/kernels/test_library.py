"""What the library's operations have in common."""

import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llmcupy.kernels import library

from ..helpers import ROOT
from ..helpers.harness import assert_close
from ..helpers.library import as_list, assert_refused, compare, convert, normal, on_device

PUBLIC = ["causal_attention", "causal_relu", "rotary_embedding", "residual_add", "cross_hadamard"]
PUBLIC += [f"{name}_backward" for name in PUBLIC]
PUBLIC += ["embedding_backward", "cross_hadamard_summary", "cross_hadamard_update"]


def example(name, dtype=np.float32):
    """Valid arguments for a public function."""
    x, head, row, summary = (2, 4, 4), (2, 3, 4, 4), (4,), np.full((3, 14), 2, dtype)
    qkv = (2, 3, 3, 4, 4)
    shapes = {
        "causal_attention": [qkv],
        "causal_attention_backward": [head, head, (2, 4, 3), qkv],
        "causal_relu": [x],
        "causal_relu_backward": [x, x],
        "rotary_embedding": [x, head, head, head, head],
        "rotary_embedding_backward": [x, head, head],
        "residual_add": [x, x, x, row, row],
        "residual_add_backward": [x],
        "embedding_backward": [(5, 4), (3, 4), np.array([4, 0, -1])],
        "cross_hadamard_summary": [(5, 8), 2],
        "cross_hadamard": [(5, 8), summary, np.int64(2)],
        "cross_hadamard_update": [summary, (5, 8), 2],
        "cross_hadamard_backward": [(5, 14), (5, 8), summary, 2],
    }[name]
    return [
        normal(x, dtype=dtype, seed=i)[0] if isinstance(x, tuple) else x
        for i, x in enumerate(shapes)
    ]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_checked(arena, name):
    function, args = getattr(library, name), example(name)
    for i, (label, arg) in enumerate(
        zip(inspect.signature(function).parameters, args, strict=False)
    ):
        if not isinstance(arg, np.ndarray):
            continue

        def having(value, args, i=i):
            return [*args[:i], value, *args[i + 1 :]]

        assert_refused(
            arena,
            TypeError,
            f"^{label} must be .*, not int16",
            function,
            *having(arg.astype("i2"), args),
        )
        assert_refused(
            arena,
            TypeError,
            f"^{label} must be .*array.*list",
            function,
            *having(arg.tolist(), args),
        )
        if name != "residual_add_backward" and label != "qkv":  # which take any last axis
            assert_refused(
                arena, ValueError, "must have (a|the) shape", function, *having(arg[..., 1:], args)
            )
        assert_refused(
            arena,
            ValueError,
            f"^{label} must be C-contiguous",
            function,
            *having(arg.repeat(2, -1), args),
            change=lambda placed, i=i: having(placed[i][..., ::2], placed, i),
        )


@pytest.mark.parametrize("name", PUBLIC)
def test_arrays_may_start_at_any_element(arena, name):
    def shifted(x):
        return arena.put(np.append(x.flat[0], x))[1:].reshape(x.shape)

    function = getattr(library, name)
    results = as_list(on_device(arena, function, *convert(example(name), shifted)))
    for result, expected in zip(results, as_list(function(*example(name))), strict=True):
        assert result.dtype == expected.dtype
        assert_close(arena.get(result), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", PUBLIC)
def test_a_matrix_counts_as_an_array_and_a_masked_array_is_refused(name):
    def arguments():  # a matrix has two axes
        args = example(name)
        if name.startswith(("causal_relu", "residual")):
            return convert(args, lambda x: x[0] if x.ndim == 3 else x)
        return args

    function = getattr(library, name)
    matrices = convert(arguments(), lambda x: np.asmatrix(x) if x.ndim == 2 else x)
    expected = as_list(function(*arguments()))
    for result, wanted in zip(as_list(function(*matrices)), expected, strict=True):
        assert np.array_equal(result, wanted)
    with pytest.raises(TypeError, match="has a mask"):
        function(*convert(arguments(), np.ma.masked_array))


def test_numpys_small_numbers_do_not_wrap(arena):
    x, scores, dout = normal((3, 400), (5, 5), (2, 1), dtype=np.float32)
    summary = library.cross_hadamard_summary(x, np.uint8(100))
    assert summary.shape == (3, 700)
    (out,) = compare(arena, library.cross_hadamard, x, summary, np.uint8(100))
    assert_close(out, library.cross_hadamard(x, summary, 100), 1e-5)

    small = dict(temperature=np.float16(3), alpha=np.uint8(1))
    (weights,) = compare(arena, library.causal_relu, scores, **small)
    assert_close(weights, library.causal_relu(scores, temperature=3, alpha=1), 1e-5)

    dtable = np.zeros((2, 300), np.float32)
    library.embedding_backward(dtable, dout, np.array([299]), np.uint8(1))
    assert np.array_equal(dtable[:, 299:], dout)


def test_the_manual_names_every_function_and_its_examples_run_without_cupy():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [name for name in PUBLIC if f"{name}(" not in page] == []
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    code = "\n".join(block for block in blocks if "torch" not in block)  # which has its own test
    code = f"import clone, sys; sys.modules['cupy'] = None\n{code}"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert printed == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)) != ""


@pytest.mark.gpu
@pytest.mark.parametrize("name", PUBLIC)
def test_cupy_arrays_on_streams_and_threads_of_their_own(name):
    import cupy

    function = getattr(library, name)

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            return [
                result.get() for result in as_list(function(*convert(example(name), cupy.asarray)))
            ]

    with ThreadPoolExecutor(2) as pool:
        for results in [work(0), *pool.map(work, range(4))]:
            for result, expected in zip(results, as_list(function(*example(name))), strict=True):
                assert_close(result, expected, 1e-5)


@pytest.mark.gpu
def test_cupy_and_numpy_arrays_do_not_mix():
    import cupy

    x = np.ones((3, 3), np.float32)
    for dweights, scores in (cupy.asarray(x), x), (x, cupy.asarray(x)):
        with pytest.raises(TypeError, match="dweights must be the same kind of array as scores"):
            library.causal_relu_backward(dweights, scores)
