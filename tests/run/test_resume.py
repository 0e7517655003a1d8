"""However a run ends, -y 1 gives the bits of an unbroken one."""

import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from llmcupy.model.step import Trainer
from llmcupy.run.folder import RunFolder

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_close_runs,
    assert_same_run,
    before_each_call,
    call,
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

LONG = f"{TINY} -x 100 -u 10 -q 0.1 -c 0.1 -r 1 -y 1"  # into a second epoch
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]


def lose_checkpoints_after(folder, step):
    for later in saved_steps(folder):
        if later > step:
            Path(folder, f"step_{later:06d}.safetensors").unlink()


def test_a_signal_writes_a_checkpoint():
    number = signal.SIGTERM
    with started(f"{LONG} -o run") as process:
        wait_for_step(process, "run", 5)
        process.send_signal(number)
        shown = finish(process, 128 + number)
    assert saved_steps("run") == [len(logged("run"))] != [100]
    assert f"stopped by {number.name}" in shown.stderr and "-y 1 -o run" in shown.stdout
    call(f"{LONG} -o run")
    call(f"{LONG} -o unbroken")
    assert_same_run("run", "unbroken")


def test_signals_at_random_moments_lose_no_step(monkeypatch):
    """A timer sends each signal, so it lands anywhere: in a step, a validation, a checkpoint."""
    line = f"{LONG} -x 60 -v 3 -n 7 -nk 1 -s 10 -g 2"
    call(f"{line} -o unbroken")
    random = np.random.default_rng(0)
    trained = []
    timers = []

    def count_and_arm(inputs, targets, step, *rates):
        trained.append(step)
        if timers and timers[-1].ident is None:
            timers[-1].start()

    def wait_for_timer(step):  # the signal must come while the trainer still listens
        timers[-1].join()

    before_each_call(monkeypatch, Trainer, "start_step", count_and_arm)
    before_each_call(monkeypatch, RunFolder, "summary", wait_for_timer)
    while len(trained) < 60:
        number = STOP_SIGNALS[len(timers) % 3]
        timers.append(threading.Timer(random.uniform(0, 0.02), signal.raise_signal, [number]))
        status = call(f"{line} -o run", status=None).returncode
        assert status == (0 if len(trained) == 60 else 128 + number)
        assert saved_steps("run") == [len(trained)]
    assert trained == list(range(60)) and len(timers) > 3
    assert_same_run("run", "unbroken")
    np.testing.assert_equal(tensors("run/best"), tensors("unbroken/best"))


def test_kill_9_again_and_again():
    # Most of its time goes to checkpoints, so kills land inside them.
    line = f"{LONG} -n 2 -nk 1 -o run"
    for step in (0, 31, 68):
        with started(line) as process:
            wait_for_step(process, "run", step)
            process.kill()
            finish(process, -signal.SIGKILL)
    call(line)
    call(f"{LONG} -o unbroken")
    assert_same_run("run", "unbroken")
    np.testing.assert_equal(tensors("run/best"), tensors("unbroken/best"))
    assert not list(Path("run").rglob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    resource = pytest.importorskip("resource")
    line = f"{TINY} -n 4 -nk 1 -y 1 -v 4"
    call(f"{line} -x 4 -o run")
    shown = launch(
        f"{line} -x 12 -o run",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2),
    )
    assert "cannot write run/step_000008" in shown.stderr and saved_steps("run") == [4]
    call(f"{line} -x 12 -o run")
    call(f"{line} -x 12 -o unbroken")
    assert_same_run("run", "unbroken")


def test_a_disk_too_full_for_a_checkpoint_is_refused_at_the_start(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    assert "a checkpoint needs" in refusal(f"{TINY} -x 1 -o run")
    call(f"{TINY} -x 1 -o run --save 0")


def test_a_closed_pipe_ends_a_sample_but_not_a_run():
    reader, writer = os.pipe()
    os.close(reader)
    launch(f"{TINY} -x 3 -s 1 -o run", stdout=writer, stderr=subprocess.STDOUT)
    launch("sample -e run -g 1000000000 --device cpu", stdout=writer)
    os.close(writer)
    assert saved_steps("run") == [3]


def test_the_folder_alone_is_enough_even_from_elsewhere_and_with_a_torn_log(monkeypatch):
    call(f"{TINY} -x 9 -n 4 -v 2 -q 0 -o unbroken")
    shutil.copytree("unbroken", "moved/run")
    monkeypatch.chdir("moved")
    lose_checkpoints_after("run", 4)
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 9, "lo')
    call("-y 1 -o run --device cpu")
    assert_same_run("run", "../unbroken")


def test_another_micro_batch_goes_on_with_the_same_steps():
    call(f"{TINY} -x 8 -n 4 -o unbroken")
    shutil.copytree("unbroken", "run")
    lose_checkpoints_after("run", 4)
    call(f"{TINY} -b 1 -y 1 -o run")
    assert_close_runs("run", "unbroken")


@pytest.mark.parametrize("flags", ["", "--save 0"])
def test_a_finished_run_is_left_as_it_is(flags):
    call(f"{TINY} -x 3 -y 1 -o run {flags}")
    before = Path("run/metrics.jsonl").read_text()
    call(f"{TINY} -x 3 -y 1 -o run {flags}")
    assert Path("run/metrics.jsonl").read_text() == before and saved_steps("run") == (
        [] if flags else [3]
    )


@pytest.mark.parametrize(
    "flags",
    [
        "-r 1",
        "--rope 0",
        "-l 0.5",
        "-t 8",
        "-d 64",
        "--seed 1",
        "--width 32",
        "-e d6",
        "-x 2",
        "--tokenizer gpt2",
        "-i other.txt",
        "-j other.txt",
    ],
)
def test_a_contradiction_is_refused_and_changes_nothing(flags):
    Path("other.txt").write_text("other words " * 50)
    call(f"{TINY} -x 3 -o run")
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*.*")}
    assert flags.split()[0] in refusal(f"{TINY} -y 1 -o run {flags}")
    assert {path: path.read_bytes() for path in before} == before


def test_a_folder_is_neither_overwritten_nor_shared():
    with started(f"{TINY} -x 100000 -o run") as process:
        wait_for_step(process, "run", 0)
        assert "another run is using run" in refusal(f"{TINY} -y 1 -o run")
    assert "-y 1" in refusal(f"{TINY} -o run")
    Path("llmc").mkdir()
    Path("llmc/main.log").write_text("s:0 tel:11.0\n")
    assert (
        "llmc" in refusal(f"{TINY} -y 1 -o llmc")
        and Path("llmc/main.log").read_text() == "s:0 tel:11.0\n"
    )


def test_a_bad_token_deep_in_the_data_costs_no_work(monkeypatch):
    monkeypatch.setattr(
        "llmcupy.data.shards.QUICK", 1000
    )  # as for shards too large to read at the start
    ids = np.ones(5_000_000, "<u2")
    ids[65_536 + 100] = 60_000  # between the windows that are checked at the start
    write_shard("deep.bin", ids)
    message = refusal(
        "-i deep.bin --tokenizer bytes --layers 1 --width 8 -b 64 -t 64 --shuffle 0 "
        "--device cpu -o run"
    )
    assert "deep.bin: token 65,636 has id 60000" in message and saved_steps("run") == [16]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["-r 0 --rope 0", "-r 1 -d 384"])
def test_resume_is_bit_exact_in_bf16(flags):
    line = f"{FOR_GPU} --dtype bf16 {flags} -x 30 -u 5 -q 0.1 -c 0.1 -v 4 -n 7 -y 1"
    call(f"{line} -o unbroken")
    shutil.copytree("unbroken", "run")
    lose_checkpoints_after("run", 7)
    launch(f"{line} -o run")
    assert_same_run("run", "unbroken")


@pytest.mark.gpu
def test_a_checkpoint_moves_between_gpu_and_cpu():
    line = f"{FOR_GPU} --dtype fp32 -v 3 -y 1"
    call(f"{line} -x 9 -o unbroken --device cpu")
    for steps, device in [(3, "cuda"), (6, "cpu"), (9, "cuda")]:
        call(f"{line} -x {steps} -o run --device {device}")
    assert_close_runs("run", "unbroken")
