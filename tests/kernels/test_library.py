"""What the library's operations have in common, and the means by which their tests call them."""

import inspect
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from kernels import library
from kernels.runtime.device import BF16

from ..helpers import ROOT
from ..helpers.harness import TOLERANCE, assert_close

FLOATS = [np.dtype("f4"), np.dtype("f2"), BF16]
LARGE = pytest.mark.parametrize(
    "device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
SEEDED = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def normal(*shapes, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def on_device(arena, function, *args, **keywords):
    """Calls the library on the arena's device, with outputs and scratch poisoned and guarded."""
    device = library.with_own_scratch(arena.device)
    device.empty = lambda shape, dtype: arena.put(
        np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8)
        .view(dtype)
        .reshape(shape)
    )
    with mock.patch.object(library, "device_of", return_value=device):
        return function(*args, **keywords)


def convert(args, change):
    return [change(arg) if isinstance(arg, np.ndarray) else arg for arg in args]


def as_list(results):
    """Without attention's dict of learned scalars."""
    results = results if isinstance(results, tuple) else [results]
    return [result for result in results if not isinstance(result, dict)]


def compare(arena, function, *args, **keywords):
    """The kernels' results, held to NumPy in fp64. They may write no input but the one returned."""
    exact = convert(args, lambda x: x.astype(np.float64) if x.dtype in TOLERANCE else x)
    placed = convert(args, lambda x: arena.put(x).reshape(x.shape))
    results = as_list(on_device(arena, function, *placed, **keywords))
    for number, (result, expected) in enumerate(
        zip(results, as_list(function(*exact, **keywords)), strict=True)
    ):
        assert_close(
            arena.get(result),
            expected,
            TOLERANCE[result.dtype],
            f"{function.__name__}, result {number}",
        )
    for before, after in zip(args, placed, strict=True):
        if isinstance(before, np.ndarray) and after is not results[0]:
            assert arena.device.read(after).tobytes() == before.tobytes()
    return [arena.device.read(result) for result in results]


def assert_gradients(forward, inputs, douts, gradients):
    """Central differences of sum(forward(inputs) * douts), for every element of every input."""

    def loss():
        outs = as_list(forward(*(x.copy() for x in inputs)))
        return sum((out * dout).sum() for out, dout in zip(outs, douts, strict=True))

    for number, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        differences = np.zeros_like(x)
        for at, value in np.ndenumerate(x.copy()):
            for step in (1e-6, -1e-6):
                x[at] = value + step
                differences[at] += loss() / (2 * step)
            x[at] = value
        assert_close(gradient, differences, 1e-6, f"input {number}")


def assert_refused(arena, error, message, function, *args, change=lambda args: args, **keywords):
    """On NumPy arrays and on the device, with every array left as it was."""
    for place, read, call in [
        (np.copy, np.asarray, function),
        (arena.put, arena.device.read, lambda *a, **k: on_device(arena, function, *a, **k)),
    ]:
        placed = convert(args, place)
        with pytest.raises(error, match=message):
            call(*change(placed), **keywords)
        for before, after in zip(args, placed, strict=True):
            assert not isinstance(before, np.ndarray) or read(after).tobytes() == before.tobytes()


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


@pytest.mark.parametrize("name", library.__all__)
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


@pytest.mark.parametrize("name", library.__all__)
def test_arrays_may_start_at_any_element(arena, name):
    def shifted(x):
        return arena.put(np.append(x.flat[0], x))[1:].reshape(x.shape)

    function = getattr(library, name)
    results = as_list(on_device(arena, function, *convert(example(name), shifted)))
    for result, expected in zip(results, as_list(function(*example(name))), strict=True):
        assert result.dtype == expected.dtype
        assert_close(arena.get(result), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", library.__all__)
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
    assert [name for name in library.__all__ if f"{name}(" not in page] == []
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    code = "\n".join(block for block in blocks if "torch" not in block)  # which has its own test
    code = code.replace("llmcupy.kernels", "kernels")
    code = f"import sys; sys.modules['cupy'] = None\n{code}"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert printed == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)) != ""


@pytest.mark.gpu
@pytest.mark.parametrize("name", library.__all__)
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
