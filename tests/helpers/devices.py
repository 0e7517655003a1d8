"""The host shim and the card, each opened once."""

import functools

import pytest

from ..sim import Sim


@functools.cache
def open_device(name):
    if name.startswith("sim"):
        return Sim(hopper=name == "sim-hopper")
    from kernels.runtime.gpu import Gpu

    gpu = Gpu(portable=name == "gpu")
    if name == "gpu-hopper" and not gpu.hopper:
        pytest.skip("not a Hopper GPU")
    return gpu
