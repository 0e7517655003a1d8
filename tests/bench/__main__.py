"""Times each kernel against a copy and a bf16 product in the same run, and against PyTorch."""

import argparse
import importlib
import importlib.util
import itertools
import math
import pkgutil
import statistics
import sys
from pathlib import Path

import numpy as np

from llmcupy.data.shards import open_shard
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.runtime.device import ceil_div
from llmcupy.kernels.runtime.driver import gpu_count

from . import CASES, Bench, lengths

BEYOND_L2 = 200e6  # bytes moved before a buffer is used again
VOCAB = 50257


def seconds(run, samples=9):
    """The median. Nothing waits for the host between the samples."""
    import cupy

    events = []
    for _ in range(3 + samples):
        run()
        events.append(cupy.cuda.get_current_stream().record(cupy.cuda.Event()))
    events[-1].synchronize()
    return (
        statistics.median(
            cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(events[2:])
        )
        / 1e3
    )


def in_turn(runs):
    """One function for several calls, which share the cost of starting it, and their number."""
    calls = runs * ceil_div(4, len(runs))
    return lambda: [run() for run in calls], len(calls)


def own_seconds(device, works):
    run, calls = in_turn([work.run for work in works])
    return seconds(device.graph(run)) / calls


def peer_seconds(works):
    import torch

    def tensor(array):
        raw = torch.from_dlpack(array.reshape(-1).view(np.uint8))
        return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    run, calls = in_turn([work.peer(torch, tensor) for work in works])
    return seconds(run, samples=5) / calls  # on the default stream, which the two libraries share


def buffer_sets(bench, name):
    first = CASES[name](bench)
    return [first] + [CASES[name](bench) for _ in range(min(int(BEYOND_L2 / first.traffic), 63))]


def report(bench, names, with_peer):
    """Prints the table, and returns how many measurements failed."""
    failures = []

    def attempt(name, measure, *args, fallback=math.nan):
        try:
            return measure(*args)
        except Exception as error:  # one failure must not cost the other figures
            failures.append(name)
            print(f"{name} failed: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            return fallback

    from llmcupy.kernels.runtime.profile import ceilings

    gemm, copy = (1e3 * rate for rate in ceilings(bench.device, BF16))
    print(f"Ceilings: copy {copy / 1e9:.0f} GB/s, bf16 GEMM {gemm / 1e12:.0f} TFLOP/s\n")
    width = max(map(len, names))
    print(f"{'':{width}} {'ms':>8} {'rate':>13} {'of ceiling':>10} {'PyTorch ms':>10}")
    for name in names:
        if not (works := attempt(name, buffer_sets, bench, name, fallback=None)):
            continue
        work, time = works[0], attempt(name, own_seconds, bench.device, works)
        peer = (
            f"{1e3 * attempt(f'PyTorch on {name}', peer_seconds, works):.3f}"
            if with_peer and work.peer
            else "-"
        )
        amount, ceiling, scale, unit = work.traffic, copy, 1e9, "GB/s"
        if work.flops / gemm > work.traffic / copy:
            amount, ceiling, scale, unit = work.flops, gemm, 1e12, "TFLOP/s"
        rate = amount / time
        figures = (
            f"{1e3 * time:8.4f} {rate / scale:5.0f} {unit:7} {rate / ceiling:10.0%} {peer:>10}"
        )
        print(f"{name:{width}} {figures}", flush=True)
    return len(failures)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="NAME", help="only the cases with one of these in their name"
    )
    parser.add_argument(
        "--tokens", metavar="FILE", type=Path, help="an llm.c shard of GPT-2 tokens"
    )
    parser.add_argument(
        "--lengths", metavar="PICTURE", help="in place of the kernels, plot whole steps against T"
    )
    parser.add_argument(
        "--trained", metavar="RUN", nargs="+", default=[], help="weights for --lengths, at d12"
    )
    options = parser.parse_args()
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name != "__main__":
            importlib.import_module(f"{__package__}.{module.name}")
    for word in options.words:
        if not any(word in name for name in CASES):
            parser.error(f"no case has {word!r} in its name. The cases are:\n" + "\n".join(CASES))
    if options.tokens:
        try:
            shard = open_shard(options.tokens)
            text = shard.read(0, shard.count)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    else:
        rng, odds = np.random.default_rng(0), 1 / np.arange(1, VOCAB + 1)
        text = rng.choice(rng.permutation(VOCAB), 32768, p=odds / odds.sum())
    if not gpu_count():
        parser.exit(
            2, "The benchmark needs an NVIDIA GPU, and none was found (does nvidia-smi list one?)\n"
        )
    from llmcupy.kernels.runtime.gpu import Gpu

    bench = Bench(Gpu(), text)
    print(f"{bench.device.name}; tokens: {options.tokens or 'Zipf-distributed (no --tokens FILE)'}")
    if options.lengths:
        return lengths.report(lengths.measure(bench.device, text, options.trained), options.lengths)
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    return int(report(bench, names, with_peer=bool(importlib.util.find_spec("torch"))) > 0)


if __name__ == "__main__":
    sys.exit(main())
