"""Arrays that show a kernel's stray and missing writes, and the measure of its error."""

import numpy as np

from llmcupy.kernels.arrays import BF16

GUARD = 512  # bytes on either side
# Twice the worst error of rounding once to bf16 or fp16; for fp32 and fp64, room for long sums too.
TOLERANCE = {BF16: 2**-7, np.dtype("f2"): 2**-10, np.dtype("f4"): 1e-5, np.dtype("f8"): 1e-12}


class Arena:
    """Puts arrays on a device between guard bands."""

    def __init__(self, device):
        self.device, self.buffers = device, []

    def put(self, values, dtype=None):
        values = np.ascontiguousarray(values, dtype)
        guard = np.full(GUARD, 0xFF, np.uint8)  # NaN, so that a stray read shows too
        whole = np.concatenate([guard, values.reshape(-1).view(np.uint8), guard])
        self.buffers.append(buffer := self.device.empty(whole.shape, np.uint8))
        self.device.write(buffer, whole)
        return buffer[GUARD:-GUARD].view(values.dtype).reshape(values.shape)

    def poisoned(self, shape, dtype):
        return self.put(np.full(shape, np.nan), dtype)

    def get(self, array):
        return self.device.read(array).astype(np.float64)

    def check_guards(self):
        for buffer in self.buffers:
            for guard in (buffer[:GUARD], buffer[-GUARD:]):
                assert (self.device.read(guard) == 0xFF).all(), "a kernel wrote outside an array"


def assert_close(actual, expected, tolerance, name=""):
    """Every element within `tolerance` of its own size plus the typical size. NaN never passes."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    if expected.size:
        worst = np.max(
            abs(actual - expected) / (abs(expected) + np.sqrt(np.mean(expected**2)) + 1e-30)
        )
        assert worst <= tolerance, (
            f"{name}: an error of {worst:.3g} against a tolerance of {tolerance:.3g}"
        )
