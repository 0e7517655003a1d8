"""Drive train.py through its command line, on a tiny model and data that the tests make."""

import gc
import io
import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file

from llmcupy import train
from llmcupy.run.cli import compare, plots
from llmcupy.run.cli.flags import parse

from . import ROOT

# train.py without loss.png, whose drawing takes longer than a tiny run.
WITHOUT_PLOTS = f"""
import sys
sys.path[0] = {str(ROOT)!r}
import train
from llmcupy.run.cli import plots
plots.draw_run = lambda *arguments: None
"""
TINY = (
    "-i text.txt --tokenizer bytes --layers 2 --heads 2 --width 16 -b 2 -t 16 -l 1e-2 -m 3 -s 0 "
    "--device cpu"
)
FOR_GPU = f"{TINY} --width 128 -t 96 -l 1e-3 --device cuda"  # heads of 64


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """An empty working folder, but for 2,500 bytes of text: an epoch of TINY is 70 steps."""
    monkeypatch.chdir(tmp_path)
    words = np.random.default_rng(0).choice(
        ["the", "cat", "sat", "on", "a", "mat.", "café", "dog\n"], 600
    )
    Path("text.txt").write_bytes(
        " ".join(words).encode()[:2400].decode(errors="ignore").encode().ljust(2500)
    )
    # A shell's background job, and nohup, ignore these signals, and so would every child.
    usual = {signal.SIGINT: signal.default_int_handler}
    if hasattr(signal, "SIGHUP"):
        usual[signal.SIGHUP] = signal.SIG_DFL
    previous = {number: signal.signal(number, handler) for number, handler in usual.items()}
    gc.freeze()  # each run ends in a collection, which need not walk all of pytest
    yield
    gc.unfreeze()
    for number, handler in previous.items():
        signal.signal(number, handler)


def mark_as_drawn(curves, path):
    path.write_text(plots.CREATOR)


def call(line, *words, status=0, pictures=False):
    """In this process, and with no `pictures` drawn, which is quick. `words` may hold spaces."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), ExitStack() as patches:
        if not pictures:
            patches.enter_context(patch.object(plots, "draw_run"))
            patches.enter_context(patch.object(compare, "draw_comparison", mark_as_drawn))
        code = train.main([*line.split(), *map(str, words)])
    assert status in (code, None), err.getvalue()
    return subprocess.CompletedProcess(line, code, out.getvalue(), err.getvalue())


def flags_in(line):
    """As keywords of api.train."""
    return parse(line.split())[1].flags


def refusal(line, *words):
    """The message of a user's mistake."""
    message = call(line, *words, status=2).stderr.splitlines()[-1]
    assert message.startswith("error: ")
    return message


@contextmanager
def started(line, launcher=(), whole=False, before="", **options):
    """As a process of its own: the `whole` script, or a quicker one that first runs `before`."""
    script = ["-c", f"{WITHOUT_PLOTS}{before}\nsys.exit(train.main())"]
    if whole:
        script = [str(ROOT / "train.py")]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*launcher, sys.executable, *script, *line.split()], text=True, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    out, err = process.communicate(timeout=180)
    assert status in (process.returncode, None), err
    assert "Traceback" not in (err or "")
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def launch(line, launcher=(), status=0, **options):
    with started(line, launcher, **options) as process:
        return finish(process, status)


def wait_for_step(process, folder, step):
    log, deadline = Path(folder, "main.log"), time.monotonic() + 180
    while not (log.exists() and f"s:{step} trl" in log.read_text()):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def logged(folder, key="loss"):
    """(step, value) of each line of metrics.jsonl that has the key."""
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[key]) for record in records if key in record]


def stored_flags(folder):
    return json.loads(Path(folder, "settings.json").read_text())["flags"]


def saved_steps(folder):
    return sorted(
        int(path.stem.removeprefix("step_")) for path in Path(folder).glob("step_*.safetensors")
    )


def tensors(folder):
    return load_file(max(Path(folder).glob("step_*.safetensors")))


def contents(folder):
    """The bytes of each file that is not hidden, at any depth."""
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def before_each_call(monkeypatch, owner, name, action):
    """Have `action` see the arguments of a method, less self, just before it runs."""
    method = getattr(owner, name)

    def watched(self, *arguments, **options):
        action(*arguments)
        return method(self, *arguments, **options)

    monkeypatch.setattr(owner, name, watched)


def assert_same_run(folder, other):
    """To the bit: every loss, the weights and the optimizer's state."""
    for key in ("loss", "norm", "val_loss"):
        assert logged(folder, key) == logged(other, key)
    assert Path(folder, "main.log").read_text() == Path(other, "main.log").read_text()
    np.testing.assert_equal(tensors(folder), tensors(other))


def assert_close_runs(folder, other, rtol=1e-4):
    for key in ("loss", "val_loss"):
        np.testing.assert_allclose(logged(folder, key), logged(other, key), rtol=rtol)


def write_shard(name, ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    Path(name).write_bytes(header.tobytes() + np.asarray(ids, "<u2").tobytes())


def save_task(name, rows, seq=12):
    """Mostly, to repeat the input. Some rows have many scored targets, and some have one."""
    rng = np.random.default_rng(rows)
    inputs = rng.integers(7, size=(rows, seq))
    answers = np.where(rng.random(inputs.shape) < 0.7, inputs, 0)
    targets = np.where(rng.random(inputs.shape) < rng.random((rows, 1)), answers, -1)
    targets[:, 3] = answers[:, 3]
    np.savez(name, inputs=inputs, targets=targets)
    return inputs, targets
