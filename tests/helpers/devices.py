"""The host shim and the card, each opened once."""

import functools

import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.fast.backend import FastBackend

from ..sim import Sim

ON_GPU, ON_HOPPER = (pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-hopper"))
# Each formula and head size is compiled anew, which is slow on the shim. So a test of something
# that the portable kernels and Hopper's share takes one kind there, and both on the card.
portable_on_the_shim, hopper_on_the_shim = (
    pytest.mark.parametrize("tensor_cores", [shim, ON_GPU, ON_HOPPER], indirect=True)
    for shim in ("sim", "sim-hopper")
)


def breadth(*cases):
    """Further cases of a test, which only the card runs. A tuple has several arguments."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*case, marks=pytest.mark.breadth) for case in cases]


class DryRun(Sim):
    """Runs nothing, and notes what it was asked to compile."""

    def __init__(self, hopper):
        super().__init__(hopper)
        self.wanted = []

    def load(self, name, defines):
        self.wanted.append((name, defines))
        return lambda kernel: lambda *launch: None

    def write(self, *args):
        pass

    def matmul(self, *args, **keywords):
        pass


def backend_on(device, dtype):
    return FastBackend(device) if dtype == BF16 else CudaBackend(device)


@functools.cache
def open_device(name):
    if name.startswith("sim"):
        return Sim(hopper=name == "sim-hopper")
    from llmcupy.kernels.runtime.gpu import Gpu

    gpu = Gpu(portable=name == "gpu")
    if name == "gpu-hopper" and not gpu.hopper:
        pytest.skip("not a Hopper GPU")
    return gpu
