"""A run from start to end: what it learns, shows and writes."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.fast.backend import FastBackend

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_close_runs,
    assert_same_run,
    call,
    finish,
    launch,
    logged,
    saved_steps,
    started,
    tensors,
    workspace,  # noqa: F401
    write_shard,
)
from ..sim import Sim


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def unreachable(address):
        raise OSError("no network")

    monkeypatch.setenv("LLMCUPY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("llmcupy.data.download.from_url", unreachable)
    monkeypatch.setattr("llmcupy.data.download.from_hub", unreachable)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_bare_run_learns_even_offline(offline, device):
    shown = call(f"-r 1 --device {device}")
    (folder,) = Path("runs").iterdir()
    losses = [loss for _, loss in logged(folder, "val_loss")]
    assert len(losses) >= 5 and losses[0] - losses[-1] > 2
    assert "Python's own documentation" in shown.stderr and "byte tokenizer" in shown.stderr
    assert "relu(q.k / (sqrt(" in shown.stderr


def test_what_a_run_writes_and_shows():
    shown = launch(
        f"{TINY} -x 12 -v 5 -u 4 -k linear -q 0 -s 6 -g 5 --prompt Once -o run", whole=True
    )
    assert [step for step, _ in logged("run")] == list(range(12))
    assert [step for step, _ in logged("run", "val_loss")] == [0, 5, 10, 12]
    assert all(speed > 0 for _, speed in logged("run", "tokens_per_s"))
    rates = [0.25, 0.5, 0.75, 1, *(1 - np.arange(8) / 8)]
    np.testing.assert_allclose([lr for _, lr in logged("run", "lr")], 1e-2 * np.array(rates))
    lines = Path("run/main.log").read_text().splitlines()
    assert (
        len(lines) == 16 and lines[0].startswith("s:0 tel:") and lines[-1].startswith("s:12 tel:")
    )
    assert all(
        re.fullmatch(r"s:\d+ (tel:\d\.\d{4}|trl:\d\.\d{4} lr:\d\.\d{6} norm:\d+\.\d\d)", line)
        for line in lines
    )
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(Path("run/settings.json").read_text())["flags"]["step_tokens"] == 32
    assert saved_steps("run") == [12]
    assert shown.stdout.count("Once") == 2 and "step 12: validation loss" in shown.stdout
    assert "step 12/12: loss" in shown.stderr and "\r" not in shown.stderr


def test_a_terminal_gets_a_bar():
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(terminal, (24, 120))
    with started(f"{TINY} -x 4 -v 2 -o run", stderr=terminal) as process:
        finish(process)
    assert re.search(
        r"\d/4 \[.*<.*loss \d\.\d+, [\d,]+ tokens/s", os.read(screen, 1 << 16).decode()
    )


@pytest.mark.parametrize("flags", ["-b 1", "-b 4", "-v 1", "-s 2 -g 3", "-n 2"])
def test_a_step_depends_only_on_the_seed_and_its_size(flags):
    call(f"{TINY} -x 6 -d 64 -o plain")
    call(f"{TINY} -x 6 -d 64 -o other {flags}")
    np.testing.assert_allclose(logged("plain"), logged("other"), rtol=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 2",
        "--shuffle 0",
        "--shuffle 2",
        "-r 1",
        "--temperature 0.01",
        "--rope 0",
        "-c 1",
        "-u 3",
        "-q 0",
        "-a 1",
    ],
)
def test_a_flag_reaches_the_losses(flags):
    call(f"{TINY} -x 12 -o plain")
    call(f"{TINY} -x 12 -o other {flags}")
    assert abs(np.subtract(logged("plain"), logged("other"))).max() > 1e-3  # far more than rounding


def test_relu_alpha_reaches_the_losses():
    call(f"{TINY} -x 12 -r 1 -o plain")
    call(f"{TINY} -x 12 -r 1 -o other --relu-alpha 0")
    assert abs(np.subtract(logged("plain"), logged("other"))).max() > 1e-3


def test_a_text_that_is_trained_for_one_epoch_says_so():
    assert "70 steps: -x sets" in call(f"{TINY} -v 0").stderr
    assert "-x sets" not in call(f"{TINY} -x 1").stderr


def test_one_batch_is_learnt_by_heart():
    call(f"{TINY} -x 80 -a 1 -r 1 -o run")
    assert logged("run")[-1][1] < 0.1


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("-x 0", 0),
        ("-x 1", 1),
        ("-x 3 -u 3", 3),
        ("-x 3 -u 9", 3),
        ("-x 2 -v 0", 2),
        ("-x 2 -t 1 -s 1", 2),
        ("", 70),
    ],
)
def test_edges_run(flags, steps):
    call(f"{TINY} {flags} -o run")
    assert len(logged("run")) == steps and saved_steps("run") == [steps]
    assert bool(logged("run", "val_loss")) == ("-v 0" not in flags)


def test_a_small_text_alone_just_works():
    Path("my [notes].txt").write_text("Hello, world. " * 5)
    shown = call("--tokenizer bytes --device cpu -x 3 -o run -i", "my [notes].txt")
    assert "-b 1 x -t 63" in shown.stderr and len(logged("run", "val_loss")) == 2


def test_shards_need_no_tokenizer_and_one_batch_is_enough(offline):
    write_shard("train.bin", range(33))
    write_shard("val.bin", range(32))  # one token short of a batch
    shown = call("-i train.bin -j val.bin --layers 1 --width 8 -b 2 -t 16 -g 3 --device cpu -o run")
    assert len(logged("run")) == 1 and "validating on 31" in shown.stderr
    assert re.search(r"^( \d+){3}$", shown.stdout, re.M)


def test_validation_on_a_number_of_tokens_ignores_the_batch():
    call(f"{TINY} -x 2 -d 96 --val-tokens 100 -b 2 -o two")
    call(f"{TINY} -x 2 -d 96 --val-tokens 100 -b 3 -o three")
    assert_close_runs("two", "three")


def test_the_best_weights_are_kept_when_a_run_overfits():
    shown = call(f"{TINY} -x 60 -a 1 -v 5 -m -1 -n 10 -nk 2 -nm 20 -o run -j text.txt")
    step, loss = min(logged("run", "val_loss"), key=lambda pair: pair[1])
    assert 0 < step < 50 and f"best validation loss {loss:.4f} at step {step}" in shown.stdout
    assert saved_steps("run/best") == [step] and saved_steps("run") == [20, 40, 50, 60]
    assert f"loss {loss:.5f}" in call("eval -e run/best -j text.txt -b 2 --device cpu").stdout


def test_the_best_weights_of_a_bf16_run_keep_learned_scalars_unrounded(monkeypatch):
    """With the CUDA sources on the host, and heads of 64 for the kernels of bf16."""
    monkeypatch.setattr("llmcupy.run.models.open_backend", lambda *arguments: FastBackend(Sim()))
    formula = "--attention sigmoid(a*s+b) --learn a=1.001,b=-2.003"
    call(f"{TINY} --layers 1 --heads 1 --width 64 -b 1 -m 1 -x 1 -l 1e-3 {formula} -o run")
    assert saved_steps("run/best") == [1]
    for name, best in tensors("run/best").items():
        master = tensors("run")[name]
        rounded = master.astype(BF16).astype(np.float32)
        if name.endswith("learned"):
            assert (master != rounded).all()
        np.testing.assert_equal(best, master if name.endswith("learned") else rounded)


def test_a_run_that_diverges_stops_and_keeps_what_was_good():
    shown = call(f"{TINY} -x 50 -l 1e30 -o run", status=1)
    assert "is not finite" in shown.stderr and "lower -l" in shown.stderr
    assert len(logged("run")) < 50 and np.isfinite(logged("run")).all()
    assert all(np.isfinite(tensor).all() for tensor in tensors("run/best").values())


def test_fine_tuning_starts_from_the_model_and_warns_of_overrides():
    call(f"{TINY} -x 10 --rope 0 --temperature 2 -o base")
    tune = "-e base -i text.txt -b 2 -m 3 -x 1 -s 0 --device cpu"
    assert "warning" not in call(f"{tune} -o same").stderr
    assert logged("same", "val_loss")[0][1] == logged("base", "val_loss")[-1][1]
    shown = call(f"{tune} -r 1 --rope 1 -t 24 -o changed").stderr
    assert "now runs with relu" in shown and "drops its position table" in shown
    assert "weights.wpe" in tensors("same") and "weights.wpe" not in tensors("changed")


def test_tensorboard_gets_the_losses():
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    call(f"{TINY} -x 3 --tensorboard 1 -o run")
    (path,) = Path("run/tensorboard").iterdir()
    content, losses = path.read_bytes(), []
    while content:  # a length, its checksum, an event, its checksum
        length = int.from_bytes(content[:8], "little")
        event, content = (
            event_pb2.Event.FromString(content[12 : 12 + length]),
            content[16 + length :],
        )
        losses += [
            (event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"
        ]
    np.testing.assert_allclose(losses, logged("run"), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["-r 0", "-r 1", "--dtype fp32"])
def test_the_same_command_gives_the_same_bits(flags):
    for folder in ("first", "second"):
        launch(f"{FOR_GPU} {flags} -x 12 -v 4 -d 384 -o {folder}")
    assert_same_run("first", "second")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["-r 0", "-r 1"])
def test_long_runs_that_share_the_card_give_the_same_bits(flags):
    """A race that a small model never loses needs a full card and thousands of launches."""
    write_shard("train.bin", np.random.default_rng(0).integers(257, size=2**20))
    line = "-i train.bin --tokenizer bytes -e d12 --layers 2 -b 8 -t 1024 -x 2000 -s 0"
    line += f" --device cuda {flags} -o"
    with started(f"{line} first") as first, started(f"{line} second") as second:
        finish(first), finish(second)
    assert_same_run("first", "second")


@pytest.mark.gpu
def test_the_best_weights_from_a_gpu_give_the_best_loss():
    call(f"{FOR_GPU} -x 40 -a 1 -v 4 -m -1 -j text.txt -o run")
    best = min(loss for _, loss in logged("run", "val_loss"))
    assert f"loss {best:.5f}" in call("eval -e run/best -j text.txt -b 2 --device cuda").stdout


@pytest.mark.gpu
def test_profile_prints_a_table_and_writes_nothing():
    assert "attention" in call(f"{FOR_GPU} --profile").stdout
    assert not Path("runs").exists()
