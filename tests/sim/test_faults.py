"""The shim reports a kernel's faults, and runs the next kernel as if nothing had happened."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from llmcupy.kernels.runtime import compiler

from ..helpers import ROOT
from . import Sim

FAULTS = {
    "deadlock": "if (threadIdx.x) __syncthreads(); else __syncwarp();",
    "a bad address in shared memory": "*shared_pointer<u32>(1024) = 0;",
    "work in flight": "copy_async(0, x, true);",
    "may overtake an ldmatrix": "u32 r[4]; load_matrices<false>(r, 0); barrier_arrive(512);",
    "too many arrivals": "barrier_init(0, 0); barrier_arrive(0);",
    "a bulk copy is not aligned": "tma_load_bytes(0, x + 1, 16, 512);",
}
CASES = [*FAULTS.values(), "barrier_init(0, 1); barrier_wait(0, 0);", "x[0] = load<4>(x + 1)[0];"]
SOURCE = f"""#include "common.cuh"
KERNEL(32) faulty(float* x, int which) {{
    {" ".join(f"if (which == {i}) {{ {case} }}" for i, case in enumerate(CASES))}
    x[threadIdx.x] = warp_reduce(threadIdx.x);
}}
"""


def launch(which):
    x = np.zeros(32, np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "read_source", lambda name: SOURCE)
        kernel = Sim().load("faulty", {})("faulty")
    kernel((2, 1, 1), 32, 1024, [np.uint64(x.ctypes.data), np.int32(which)])
    return x


@pytest.mark.parametrize(("which", "message"), list(enumerate([*FAULTS, "deadlock"])))
def test_a_fault_is_reported(which, message):
    with pytest.raises(RuntimeError, match=message):
        launch(which)
    assert launch(-1).tolist() == [sum(range(32))] * 32


def test_a_misaligned_load_ends_the_process():
    script = "import clone; from llmcupy.tests.sim.test_faults import launch; "
    script += f"launch({len(CASES) - 1})"
    status = subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode
    assert -status in (signal.SIGILL, signal.SIGTRAP)
