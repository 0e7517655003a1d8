"""Times kernels on the GPU. Any file here may add cases with `@case`, as operations.py does."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import clone  # noqa: F401

CASES = {}


@dataclass
class Work:
    run: Callable  # launches the kernels, and is captured in a CUDA graph
    traffic: int  # bytes: each needed input once, each output once
    flops: float = 0
    peer: Callable | None = (
        None  # given `torch` and a function that views an array as a tensor, PyTorch's `run`
    )


def case(name, /, **keywords):
    """Registers `function(bench, **keywords) -> Work`, which is called until L2 is outgrown."""

    def register(function):
        CASES[name] = functools.partial(function, **keywords)
        return function

    return register


@functools.cache
def noise(dtype):
    return np.random.default_rng(0).standard_normal(2**22 + 1, np.float32).astype(dtype)


@dataclass
class Bench:
    """What a case is given."""

    device: object
    text: np.ndarray  # tokens

    def put(self, values, dtype):
        array = self.device.empty(np.shape(values), dtype)
        self.device.write(array, values)
        return array

    def random(self, shape, dtype):
        """Normal values. One stretch is repeated, since drawing gigabytes would take long."""
        array, values = self.device.empty(shape, dtype), noise(np.dtype(dtype))
        for first in range(0, array.size, len(values)):
            piece = array.reshape(-1)[first : first + len(values)]
            self.device.write(piece, values[: piece.size])
        return array
