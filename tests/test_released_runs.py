"""What users stored with a release, and the programs that they wrote on it, go on working.

The fixture run-05678d2 is as if killed while it wrote the checkpoint of its last step:
the checkpoint of step 4 is there, and the log holds the release's own losses up to step 8.
run-7805087 has Muon, dropout, learned scalars and prepared shards, and was stopped by a signal at
step 5. Its whole/ has the log of the same run, left to finish.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import train
from cli import flags, folder, progress, ranks
from run.settings import TRAINING

from .helpers.running import (
    ROOT,
    TINY,
    assert_close_runs,
    assert_same_run,
    call,
    contents,
    logged,
    refusal,
    saved_steps,
    tensors,
    workspace,  # noqa: F401
)

RELEASED = ROOT / "tests/fixtures/run-05678d2"
RESUME = "-y 1 -o run -i text.txt --device cpu"


@pytest.fixture
def released_run():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def test_a_released_run_goes_on_to_the_losses_of_the_release(released_run):
    assert "going on from step 4" in call(RESUME).stderr
    assert saved_steps("run") == [4, 8]
    assert_close_runs("run", RELEASED / "run", rtol=1e-6)
    np.testing.assert_allclose(logged("run", "norm"), logged(RELEASED / "run", "norm"), rtol=1e-5)


def test_a_run_of_7805087_goes_on_to_the_losses_of_that_release():
    shutil.copytree(ROOT / "tests/fixtures/run-7805087", ".", dirs_exist_ok=True)
    assert "5.3172" in call("eval -e run/best -j shards/val_000000.bin -t 16 --device cpu").stdout
    assert "going on from step 5" in call("-y 1 -o run -i shards --device cpu").stderr
    assert saved_steps("run") == [5, 8]
    assert saved_steps("run/best") == [8]
    assert_close_runs("run", "whole", rtol=1e-6)
    np.testing.assert_allclose(logged("run", "norm"), logged("whole", "norm"), rtol=1e-5)


def test_a_released_run_keeps_its_best_weights(released_run):
    """They are of step 8, and their loss is only in the part of the log that resuming cuts."""
    best = tensors("run/best")
    call(f"{RESUME} -x 5")
    call(f"{RESUME} -x 6")
    np.testing.assert_equal(tensors("run/best"), best)


@pytest.mark.parametrize("lost", ["metrics.jsonl", "step_000004.safetensors"])
def test_a_released_run_that_lost_a_file_is_left_as_it_is(released_run, lost):
    Path("run", lost).unlink()
    before = contents("run")
    assert "run/best" in refusal(RESUME).replace("\\", "/")
    assert contents("run") == before


def test_a_flag_that_an_older_run_lacks_means_its_default(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("run.plan.TRAINING", [name for name in TRAINING if name != "overfit"])
        call(f"{TINY} -x 2 -o older")
    assert "overfit" not in Path("older/settings.json").read_text()
    call(f"{TINY} -x 2 --seed 2 -o newer")
    assert "(all alike)" in call("compare older newer").stdout
    assert "(-a 0)" in refusal(f"{TINY} -y 1 -o older -a 1")
    call(f"{TINY} -y 1 -o older -a 0")


def test_a_program_that_makes_its_own_run():
    _, given = flags.parse(f"{TINY} -x 6 -v 3 -o own".split())
    with folder.RunFolder() as run_folder:
        run = train.Run(given, ranks.Ranks(), run_folder)
        with progress.deferred_signals() as signals:
            run_folder.begin(run.stored, None)
            train.train(run, signals)
    call(f"{TINY} -x 6 -v 3 -o usual")
    assert_same_run("own", "usual")

    loss, _ = train.mean_loss(run.trainer, run.data.val, run.settings, run.world)
    assert loss == logged("own", "val_loss")[-1][1]
    assert train.open_model(flags.Settings(model="own")).config == run.trainer.model.config


def test_a_program_that_calls_the_commands_of_the_release():
    """In a process of its own, where nothing else has opened a terminal."""
    program = f"""if True:
        import pathlib, train
        from cli import flags, plots, progress, ranks
        from model.gpt2 import GPT2
        train.train_command(flags.parse("{TINY} -x 2 --rope 0 -o own".split())[1], ranks.Ranks())
        s = flags.Settings(model="own", device="cpu", prompt="Once", sample_tokens=2)
        config, weights, description = train.open_model(s)
        assert train.with_context(train.with_attention(config, s), 16) == config
        assert train.new_config(flags.Settings(model="d6"), 99).layers == 6
        train.sample_printer(s, GPT2(config, train.backend(s, config), weights), description)()
        train.sample_command(dict(model="own", device="cpu", prompt="Twice"))
        train.eval_command(dict(model="own", device="cpu"))
        train.export_command(dict(model="own", format="llmc", output="own.bin"))
        train.prepare_command(dict(paths=["text.txt"], output="shards", tokenizer="bytes"))
        train.compare_command(dict(paths=["own"]))
        assert len(list(progress.counted(plots.read_metrics(pathlib.Path("own"))))) == 4
        assert flags.one_of("a", "b")("b") == "b"
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    shown = subprocess.check_output([sys.executable, "-c", program], env=environment)
    for words in b"step 2: validation", b"Once", b"Twice", b"perplexity", b"wrote", b"final loss":
        assert words in shown
    assert Path("own/loss.png").exists() and Path("shards/shards.json").exists()
