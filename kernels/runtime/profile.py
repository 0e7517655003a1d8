"""Where a step's time goes: each kernel beside its floor.

A kernel's floor is the least time in which the card could do its arithmetic, or move its bytes, at
the rates that a large matmul and a copy reach on it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from llmcupy.kernels.runtime.device import Device, Timing


def mark_time() -> Any:
    """A CUDA event, which takes the time when the GPU gets to this point of the stream."""
    return cupy.cuda.get_current_stream().record(cupy.cuda.Event())


def milliseconds(work: Callable[[], None], at_least: float = 300) -> float:
    """The time of one call, over long enough for the clock to settle under the power limit."""
    work()
    count = 1
    while True:
        start = mark_time()
        for _ in range(count):
            work()
        end = mark_time()
        end.synchronize()
        elapsed = float(cupy.cuda.get_elapsed_time(start, end))
        if elapsed >= at_least:
            return elapsed / count
        count = int(count * min(1.2 * at_least / elapsed, 30)) + 1


def ceilings(device: Device, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Operations and bytes per millisecond: of a large matmul on random numbers, and of a copy."""
    size = 8192
    x = device.empty((size, size), dtype)
    y = device.empty((size, size), dtype)
    noise = np.random.default_rng(0).standard_normal(1_000_003).astype(dtype)
    device.write(x, np.resize(noise, (size, size)))
    product_time = milliseconds(lambda: device.matmul(y, x, x.T), 500)

    source = cupy.empty(2**29, np.uint8)
    copy = cupy.empty(2**29, np.uint8)
    copy_time = milliseconds(lambda: copy.data.copy_from_device_async(source.data, copy.size), 30)
    return 2 * size**3 / product_time, 2 * copy.size / copy_time


def profile(device: Device, dtype: np.dtype[Any], work: Callable[[], None]) -> str:
    """A table of the kernels that `work` launches, the longest first."""
    flop_rate, byte_rate = ceilings(device, dtype)
    replay = device.graph(work)
    step = milliseconds(replay, 500)

    # Time each launch. The GPU first gets a backlog, so that no kernel waits for Python.
    for _ in range(int(200 / step) + 1):
        replay()
    timings: list[Timing] = []
    device.timings = timings
    work()
    device.timings = None
    cupy.cuda.get_current_stream().synchronize()

    # Add up each kernel's calls, time and floor.
    rows: dict[str, Any] = defaultdict(lambda: np.zeros(3))
    for name, flops, traffic, start, end in timings:
        time = cupy.cuda.get_elapsed_time(start, end)
        floor = max(flops / flop_rate, traffic / byte_rate)
        rows[name] += 1, time, floor
    total = np.sum(list(rows.values()), axis=0)
    ranked = sorted(rows.items(), key=lambda row: -row[1][1])
    ranked.append(("all, each with its timer", total))

    lines = [f"{'kernel':<44}{'calls':>6}{'ms':>9}{'share':>8}{'floor ms':>10}"]
    for name, (calls, time, floor) in ranked:
        lines.append(
            f"{name[:43]:<44}{calls:>6.0f}{time:>9.3f}{time / total[1]:>8.1%}{floor:>10.3f}"
        )
    rates = f"{flop_rate / 1e9:.0f} TFLOP/s and {byte_rate / 1e6:.0f} GB/s"
    lines.append(f"As one graph: {step:.2f} ms. Floors from {rates}.")
    return "\n".join(lines)
