"""Calls of the stand-alone operations, on a device and against NumPy."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.library import call as calls

from .harness import TOLERANCE, assert_close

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
    device = calls.with_own_scratch(arena.device)
    device.empty = lambda shape, dtype: arena.put(
        np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8)
        .view(dtype)
        .reshape(shape)
    )
    with mock.patch.object(calls, "device_of", return_value=device):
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
