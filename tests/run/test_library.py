"""run/ without the terminal: checked settings, silence, threads, and memory that goes back."""

import gc
import json
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from llmcupy import Mistake, api
from llmcupy.kernels.runtime.host import Host
from llmcupy.run.folder import read_metrics
from llmcupy.run.settings import keywords

from ..helpers.running import (
    FOR_GPU,
    ROOT,
    TINY,
    assert_same_run,
    call,
    flags_in,
    logged,
    refusal,
    workspace,  # noqa: F401
)


def trained(line=TINY, **settings):
    """The run's folder."""
    return api.train(**flags_in(line) | settings).folder


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch", -3),
        ("batch", 2.5),
        ("batch", "4"),
        ("batch", None),
        ("learning_rate", float("nan")),
        ("schedule", "step"),
        ("train_data", 3),
        ("output", ""),
    ],
)
def test_a_wrong_value_is_refused_however_it_comes(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        trained(**{name: value})

    call(f"{TINY} -x 1 --save 0 -o run")
    stored = json.loads(Path("run/settings.json").read_text())
    stored["flags"][name] = value
    Path("run/settings.json").write_text(json.dumps(stored))
    for line in ("-y 1 -o run", "compare run"):
        assert f"damaged: {name} must be" in refusal(line)


def test_keywords_take_the_types_of_python_and_numpy():
    given = keywords(batch=np.int64(2), rope=1, clip=1, output=Path("run"), val_data=None)
    assert json.dumps(given.flags) == '{"batch": 2, "rope": true, "clip": 1.0, "output": "run"}'
    assert given.words["batch"] == "-b 2"
    with pytest.raises(Mistake, match="batch_size is no setting"):
        trained(batch_size=4)


def test_a_run_is_silent_handles_no_signal_and_gives_the_bits_of_the_command(capfd, monkeypatch):
    Path("books").mkdir()
    Path("text.txt").rename("books/text.txt")
    Path("books/cover.png").touch()
    line = f"{TINY} -i books -x 6 -v 3 -s 3 -r 1"
    assert "Leaving out" in call(f"{line} -o command").stderr
    with monkeypatch.context() as without_signals:
        without_signals.delattr(signal, "signal")
        assert_same_run(trained(line), "command")
    assert capfd.readouterr() == ("", "")


def test_runs_in_threads_keep_apart():
    def work(seed):
        rows = []
        return trained(callback=rows.append, steps=8, seed=seed), rows

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, [1, 2]))
    for seed, (folder, rows) in enumerate(results, 1):
        assert rows == read_metrics(folder)
        assert logged(folder) == logged(trained(steps=8, seed=seed))


@pytest.mark.parametrize(
    "ending", [None, False, FloatingPointError, ZeroDivisionError, MemoryError, Mistake]
)
def test_no_array_outlives_a_run_even_while_its_error_is_kept(ending, monkeypatch):
    arrays, alive_at_close = [], []
    zeros = Host.zeros

    def watched_zeros(ops, *arguments):
        array = zeros(ops, *arguments)
        arrays.append(weakref.ref(array))
        return array

    def graph(ops, work):  # a closure, as on a GPU
        def replay():
            if ending in (MemoryError, Mistake):
                raise ending
            work()

        return replay

    def close(ops):
        alive_at_close.append(sum(array() is not None for array in arrays))

    monkeypatch.setattr(Host, "zeros", watched_zeros)
    monkeypatch.setattr(Host, "graph", graph)
    monkeypatch.setattr(Host, "close", close)
    settings = {
        False: {"callback": lambda row: row["step"] > 1},  # a stop, and no error
        FloatingPointError: {"learning_rate": 1e30},
        ZeroDivisionError: {"callback": lambda row: 1 / (row["step"] - 1) > 9},
    }
    gc.disable()
    try:
        with pytest.raises(ending) if ending else nullcontext():
            trained(steps=6, **settings.get(ending, {}))
    finally:
        gc.enable()
    assert arrays and alive_at_close == [0]


def test_the_loop_is_imported_without_the_terminal():
    script = (
        "import sys, api, train; assert not {'llmcupy.run.cli', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["-s 2", "--optimizer muon --dtype fp8", "-l 1e30"])
def test_a_run_in_a_thread_gives_the_gpus_memory_back(flags):
    import cupy

    pool = cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(trained, f"{FOR_GPU} -x 6 {flags}").exception()
    assert isinstance(error, FloatingPointError) if "1e30" in flags else error is None
    assert pool.used_bytes() == before and (before or pool.total_bytes() == 0)
