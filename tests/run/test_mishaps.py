"""Trained weights survive what the process survives, and a resumed run is the one that began."""

import errno
import io
import os
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from llmcupy import train
from llmcupy.kernels.backend import Backend
from llmcupy.model.step import Trainer
from llmcupy.run import models
from llmcupy.run.cli import plots, terminal
from llmcupy.run.folder import RunFolder, resume_flags
from llmcupy.run.run import Run

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_same_run,
    before_each_call,
    call,
    contents,
    finish,
    launch,
    logged,
    refusal,
    saved_steps,
    started,
    tensors,
    wait_for_step,
    workspace,  # noqa: F401
    write_shard,
)

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
OVERFITS = f"{TINY} -a 1 -v 5 -m -1 -j text.txt -y 1 -o run"  # is best before step 50


@pytest.fixture
def at_step(monkeypatch):
    """Arranges a mishap, once, as a step begins."""

    def arrange(when, mishap):
        pending = [mishap]

        def watch(inputs, targets, step, *rates):
            if step == when and pending:
                pending.pop()()

        before_each_call(monkeypatch, Trainer, "start_step", watch)

    return arrange


@posix
def test_a_closed_terminal_ends_in_a_checkpoint():
    screen, end = os.openpty()
    with started(f"{TINY} -x 100000 -v 2 -o run", stdout=end, stderr=end) as process:
        os.close(end)
        wait_for_step(process, "run", 2)
        os.close(screen)
        wait_for_step(process, "run", len(logged("run")) + 20)  # printing fails, and ends nothing
        process.send_signal(signal.SIGHUP)
        finish(process, 128 + signal.SIGHUP)
    assert saved_steps("run") == [len(logged("run"))] and saved_steps("run/best")


@posix
def test_nohup_keeps_its_meaning(at_step):
    at_step(2, lambda: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        call(f"{TINY} -x 5 -o run")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert saved_steps("run") == [5]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_failure_to_print_ends_no_run_but_fails_a_subcommand():
    Path("books").mkdir()
    shutil.copy("text.txt", "books")
    Path("books/cover.png").touch()  # for a notice from data/
    with open("/dev/full", "w") as full:
        launch(f"{TINY} -i books -x 3 -s 1 -o run", whole=True, stdout=full, stderr=full)
        shown = launch("sample -e run --device cpu", status=1, stdout=full)
    assert saved_steps("run") == [3] and "cannot print" in shown.stderr


def test_the_broken_pipe_of_windows_is_a_reader_that_left():
    class Broken(io.StringIO):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    call(f"{TINY} -x 1 -o run")
    with redirect_stdout(Broken()), redirect_stderr(io.StringIO()):
        assert train.main(["sample", "-e", "run", "-g", "1000000000", "--device", "cpu"]) == 0


def test_the_hint_has_the_quotes_of_the_system(monkeypatch):
    path = Path("my run")
    monkeypatch.setattr("sys.platform", "linux")
    assert resume_flags(path) == "-y 1 -o 'my run'"
    monkeypatch.setattr("sys.platform", "win32")
    assert resume_flags(path) == '-y 1 -o "my run"'


@pytest.mark.parametrize(("shard", "step"), [("train.bin", 3), ("val.bin", 5)])
def test_a_shard_that_is_cut_ends_in_a_checkpoint(at_step, shard, step):
    def write_shards():
        write_shard("train.bin", np.arange(50_000) % 251)
        write_shard("val.bin", np.arange(50_000) % 241)

    line = f"{TINY} -i train.bin -j val.bin -x 9 -v 5 -y 1"
    write_shards()
    call(f"{line} -o unbroken")
    at_step(2, lambda: os.truncate(shard, 0))
    shown = call(f"{line} -o run", status=None)
    assert shown.returncode in (1, 2) and shard in shown.stderr.splitlines()[-1]
    assert saved_steps("run") == [step] and f"checkpoint of step {step}" in shown.stdout
    write_shards()
    call(f"{line} -o run")
    assert_same_run("run", "unbroken")


def test_logs_that_cannot_be_written_cost_no_weights(at_step, monkeypatch):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(3, lambda: monkeypatch.setattr(RunFolder, "flush", full))
    assert "-y 1 -o run" in call(f"{TINY} -x 9 -o run", status=1).stderr
    assert saved_steps("run") == [4]


def test_there_is_no_advice_to_go_on_from_a_checkpoint_that_was_never_written(monkeypatch):
    def full(*arguments, **groups):
        raise OSError("the disk is full")

    monkeypatch.setattr("llmcupy.model.formats.checkpoint.save_checkpoint", full)
    assert call(f"{TINY} -x 2 -o run", status=1).stderr.endswith("the disk is full\n")


@pytest.mark.parametrize("when", [4, 8])
def test_ctrl_c_twice_during_a_validation_keeps_the_weights(when, monkeypatch):
    line = f"{TINY} -x 8 -v 4 -y 1"
    call(f"{line} -o unbroken")

    def press_twice(step):
        if step == when:
            assert saved_steps("run") == ([8] if when == 8 else [])
            signal.raise_signal(signal.SIGINT)
            assert "Ctrl-C again" in sys.stderr.getvalue()
            later = terminal.time.monotonic() + 2
            impatient.setattr("time.monotonic", lambda: later)
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as impatient:
        before_each_call(impatient, Run, "validate", press_twice)
        call(f"{line} -o run", status=130)
    assert saved_steps("run") == [when]
    call(f"{line} -o run")
    assert_same_run("run", "unbroken")
    np.testing.assert_equal(tensors("run/best"), tensors("unbroken/best"))


def test_weights_that_fail_validation_push_out_no_checkpoint(monkeypatch):
    call(f"{TINY} -x 2 -nk 1 -o run")
    monkeypatch.setattr("llmcupy.run.scores.mean_loss", lambda *arguments: (np.nan, 1))
    call(f"{TINY} -x 4 -y 1 -o run", status=1)
    assert 2 in saved_steps("run")


@pytest.mark.parametrize("flags", ["", "-v 0"])
def test_a_run_whose_checkpoints_are_gone_does_not_start_over(flags):
    call(f"{TINY} -x 3 {flags} -o run")
    Path("run/step_000003.safetensors").unlink()
    before = contents("run")
    assert "are gone" in refusal(f"{TINY} {flags} -y 1 -o run")
    assert contents("run") == before


def test_a_damaged_checkpoint_is_not_resumed_and_pushes_out_no_good_one():
    call(f"{TINY} -x 4 -n 2 -o run")
    with open("run/step_000004.safetensors", "r+b") as file:
        file.seek(-40_000, os.SEEK_END)
        file.write(bytes(32 << 10))
    before = contents("run")
    assert "step_000004" in refusal(f"{TINY} -y 1 -o run -x 6 -nk 1")
    assert contents("run") == before
    Path("run/step_000004.safetensors").rename("damaged")
    assert "going on from step 2" in call(f"{TINY} -y 1 -o run").stderr


def test_the_best_weights_know_their_own_loss():
    call(f"{OVERFITS} -x 50")
    best = contents("run/best")
    Path("run/metrics.jsonl").unlink()
    shown = call(f"{OVERFITS} -x 60")
    assert contents("run/best") == best
    assert f"at step {saved_steps('run/best')[0]}, kept in" in shown.stdout


def test_the_best_weights_alone_are_not_written_over():
    call(f"{TINY} -x 3 -o run")
    shutil.copytree("run/best", "left/best")
    assert "already holds a run" in refusal(f"{TINY} -o left")
    assert "give it to -e" in refusal(f"{TINY} -y 1 -o run/best")


@posix
def test_a_run_whose_folder_was_removed_saves_elsewhere(at_step):
    line = f"{TINY} -x 12 -n 2 -nk 1 -v 4"
    call(f"{line} -o unbroken")
    newcomer = {}

    def replace_the_run():
        shutil.rmtree("run")
        call(f"{TINY} -x 1 --seed 2 -o run")
        newcomer.update(contents("run"))

    at_step(5, replace_the_run)
    shown = call(f"{line} -o run")
    (rescued,) = Path().glob("run-rescued-*")
    assert rescued.name in shown.stderr and contents("run") == newcomer
    assert_same_run(rescued, "unbroken")
    np.testing.assert_equal(tensors(rescued / "best"), tensors("unbroken/best"))


def test_a_resumed_run_keeps_its_dtype_and_kernels(monkeypatch):
    asked = []

    def recording(device, dtype, head_size, portable, local_rank):
        asked.append((dtype, portable))
        monkeypatch.setattr(Backend, "description", "a GPU" if device == "cuda" else "CPU")
        return Backend()

    monkeypatch.setattr(models, "open_backend", recording)
    call(f"{TINY} -x 1 -o plain")
    call(f"{TINY} -x 1 --dtype fp32 --kernels portable -o run")
    call("-x 2 -y 1 -o run")
    call("-x 3 -y 1 -o run --device cuda --dtype bf16 --kernels auto")
    call("-x 4 -y 1 -o run --device cpu")  # which has no bf16
    assert asked == [(None, False), ("fp32", True), ("fp32", True), ("bf16", False), (None, False)]


def test_a_run_that_changes_its_hardware_says_so(monkeypatch):
    call(f"{TINY} -x 1 -o run")
    assert "the run was on" not in call(f"{TINY} -x 2 -y 1 -o run").stderr
    monkeypatch.setattr(Backend, "description", "another machine")
    assert "and goes on on another machine" in call(f"{TINY} -x 3 -y 1 -o run").stderr


@pytest.mark.gpu
def test_an_fp32_run_goes_on_in_fp32():
    call(f"{FOR_GPU} --dtype fp32 -x 4 -v 2 -o unbroken")
    call(f"{FOR_GPU} --dtype fp32 -x 2 -v 2 -o run")
    call("-y 1 -o run -x 4")
    assert_same_run("run", "unbroken")


def test_one_epoch_is_checked_like_any_length():
    line = f"{TINY} -d 640 -v 0 -y 1"  # an epoch is 3 steps
    call(f"{line} -x 2 -o short")
    assert "-x goes from 2 to 3" in call(f"{line} -x -1 -o short").stderr
    assert "warning" not in call(f"{line} -x -1 -o short").stderr
    call(f"{line} -x 4 -o long")
    assert "-x -1 ends at step 3" in refusal(f"{line} -x -1 -o long")


def test_a_resumed_run_is_not_told_to_change_its_step():
    call(f"{TINY} -x 1 -d 64 -o run")
    assert refusal(f"{TINY} -y 1 -o run -b 3").endswith("use -b 2")


def test_a_long_log_is_drawn_with_few_points(monkeypatch):
    rows = [{"step": step, "loss": step % 2} for step in range(20_000)]
    figure, (panel,) = plots.new_figure(["step"], "loss")
    monkeypatch.setattr(plots, "new_figure", lambda *labels: (figure, [panel]))
    plots.draw_run(Path(), rows, "softmax")
    assert list(panel.lines[0].get_ydata()) == [0.5] * plots.MAX_POINTS


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" * 9, lambda data: b""]
)
def test_damage_in_best_stops_no_run(damage):
    call(f"{TINY} -x 6 -v 2 -o unbroken")
    call(f"{TINY} -x 4 -v 2 -o run")
    (path,) = Path("run/best").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert f"warning: {path} is damaged" in call("-x 6 -y 1 -o run --device cpu").stderr
    assert_same_run("run", "unbroken")
    np.testing.assert_equal(tensors("run/best"), tensors("unbroken/best"))


def test_drawing_takes_a_small_share_of_a_run(monkeypatch):
    clock = SimpleNamespace(now=0)
    drawings = []

    def take_twenty_seconds(*arguments):
        clock.now += 20

    def draw_for_a_second(*arguments):
        drawings.append(clock.now)
        clock.now += 1

    before_each_call(monkeypatch, Trainer, "start_step", take_twenty_seconds)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(plots, "draw_run", draw_for_a_second)
    call(f"{TINY} -x 8 -v 1", pictures=True)
    assert drawings == [20, 81, 142, 163]


def test_a_run_in_fp8_on_the_cpu_goes_on_from_its_folder_alone(monkeypatch):
    monkeypatch.setattr("llmcupy.run.plan.gpu_count", lambda: 0)
    call(f"{TINY} --dtype fp8 -x 3 -o unbroken")
    call(f"{TINY} --dtype fp8 -x 1 -o run")
    call("-x 3 -y 1 -o run")
    np.testing.assert_equal(tensors("run"), tensors("unbroken"))
