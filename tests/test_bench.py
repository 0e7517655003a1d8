"""Every benchmark's launches are checked against the kernels' signatures, with no GPU."""

from unittest import mock

import numpy as np
import pytest

from .bench import CASES, Bench, operations, trainer  # noqa: F401 (they add the cases)
from .sim import Sim


class Idle(Sim):
    """It compiles and computes nothing, so its large arrays take no memory."""

    def __init__(self):
        super().__init__(hopper=True)
        self.kernel = mock.Mock()

    def load(self, name, defines):
        return lambda kernel: self.kernel

    def empty(self, shape, dtype):
        return np.empty(shape, dtype)

    zeros = empty

    def matmul(self, out, a, b, *args, **options):
        assert a.shape[-1] == b.shape[-2] and out.shape[-2:] == (a.shape[-2], b.shape[-1])


# Those left out fill a whole GPT-2 124M with weights.
@pytest.mark.parametrize("name", [name for name in CASES if "124M" not in name])
def test_a_case_launches_its_kernels(name):
    bench = Bench(Idle(), np.arange(100))
    bench.random = bench.device.empty
    work = CASES[name](bench)
    bench.device.kernel.reset_mock()
    work.run()
    assert bench.device.kernel.called and work.traffic > 0
