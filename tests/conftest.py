import inspect
import os
import re

import pytest

import clone  # noqa: F401
from llmcupy.kernels.runtime.driver import gpu_count

from .helpers.devices import ON_GPU, ON_HOPPER, open_device
from .helpers.harness import Arena

# tokenizers is among them because transformers brings another version of it.
ASKS_FOR_TORCH = r"(importorskip|find_spec)\W+(torch|transformers|accelerate|tokenizers)\b"


def pytest_addoption(parser):
    about = "only the tests that need PyTorch or transformers and no GPU; a skip is a failure"
    parser.addoption("--torch", action="store_true", help=about)


def needs_torch(item):
    """Whether the test asks for it, or the part of its file that all tests share does."""
    shared = re.sub(r"(?ms)^def test_.*?(?=^\S|\Z)", "", inspect.getsource(item.module))
    return re.search(ASKS_FOR_TORCH, shared + inspect.getsource(item.function))


def is_too_much_for_the_shim(item):
    return item.get_closest_marker("breadth") and not item.get_closest_marker("gpu")


def pytest_collection_modifyitems(config, items):
    items[:] = [one for one in items if not is_too_much_for_the_shim(one)]
    if config.getoption("torch"):
        items[:] = [one for one in items if not one.get_closest_marker("gpu") and needs_torch(one)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if item.config.getoption("torch") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"--torch allows no skip: {call.excinfo.value}"
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "breadth: a further case, for the card but not for the shim")
    if config.getoption("numprocesses", None):  # the workers fill the cores, so BLAS need not
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no GPU")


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
