import functools

import pytest

from kernels import gpu_count

from .harness import Arena
from .sim import Sim


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no GPU")


@functools.cache
def open_device(name):
    if name.startswith("sim"):
        return Sim(hopper=name == "sim-hopper")
    from kernels.gpu import Gpu

    gpu = Gpu(portable=name == "gpu")
    if name == "gpu-hopper" and not gpu.hopper:
        pytest.skip("not a Hopper GPU")
    return gpu


ON_GPU, ON_HOPPER = (pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-hopper"))


@pytest.fixture(params=["sim", ON_GPU])
def device(request):
    """The host shim, and the card where there is one."""
    return open_device(request.param)


@pytest.fixture(params=["sim", "sim-hopper", ON_GPU, ON_HOPPER])
def tensor_cores(request):
    """The same, with the portable kernels and with Hopper's."""
    return open_device(request.param)


@pytest.fixture(params=[ON_GPU, ON_HOPPER])
def card(request):
    """For sizes beyond the shim."""
    return open_device(request.param)


@pytest.fixture
def arena(device):
    yield (arena := Arena(device))
    arena.check_guards()
