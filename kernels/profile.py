"""Where a step's time goes: each kernel beside its floor, which is what the card's measured ceilings allow."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from .device import Device
from .gpu import Gpu


def milliseconds(work: Callable[[], None], at_least: float = 300) -> float:
    """The time of one call, over long enough for the card's clock to settle under its power limit."""
    work()
    count = 1
    while True:
        start = cupy.cuda.get_current_stream().record(cupy.cuda.Event())
        for _ in range(count):
            work()
        end = cupy.cuda.get_current_stream().record(cupy.cuda.Event())
        end.synchronize()
        if (elapsed := float(cupy.cuda.get_elapsed_time(start, end))) >= at_least:
            return elapsed / count
        count = int(count * min(1.2 * at_least / elapsed, 30)) + 1


def ceilings(device: Device, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Operations and bytes per millisecond: of a large product on random numbers, and of a copy."""
    n = 8192
    x, y = device.empty((n, n), dtype), device.empty((n, n), dtype)
    device.write(
        x, np.resize(np.random.default_rng(0).standard_normal(1_000_003).astype(dtype), (n, n))
    )
    flop_rate = 2 * n**3 / milliseconds(lambda: device.matmul(y, x, x.T), 500)
    x, y = device.empty(2**29, np.uint8), device.empty(2**29, np.uint8)
    return flop_rate, 2 * x.size / milliseconds(
        lambda: y.data.copy_from_device_async(x.data, x.size), 30
    )


def profile(device: Device, dtype: np.dtype[Any], work: Callable[[], None]) -> str:
    assert isinstance(device, Gpu)
    flop_rate, byte_rate = ceilings(device, dtype)
    replay = device.graph(work)
    step = milliseconds(replay, 500)
    for _ in range(int(200 / step) + 1):  # a head start, so that no kernel below waits for Python
        replay()
    timings: list[tuple[str, float, int, Any, Any]] = []
    device.timings = timings
    work()
    device.timings = None
    cupy.cuda.get_current_stream().synchronize()
    rows: dict[str, Any] = defaultdict(lambda: np.zeros(3))
    for name, flops, traffic, start, end in timings:
        rows[name] += (
            1,
            cupy.cuda.get_elapsed_time(start, end),
            max(flops / flop_rate, traffic / byte_rate),
        )
    total = np.sum(list(rows.values()), axis=0)
    ranked = [
        *sorted(rows.items(), key=lambda row: -row[1][1]),
        ("all, each with its timer", total),
    ]
    lines = [f"{'kernel':<34}{'calls':>6}{'ms':>9}{'share':>8}{'floor ms':>10}"]
    for name, (calls, time, floor) in ranked:
        lines.append(f"{name:<34}{calls:>6.0f}{time:>9.3f}{time / total[1]:>8.1%}{floor:>10.3f}")
    lines.append(
        f"As one graph: {step:.2f} ms. Floors from {flop_rate / 1e9:.0f} TFLOP/s and {byte_rate / 1e6:.0f} GB/s."
    )
    return "\n".join(lines)
