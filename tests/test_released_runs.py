"""What users stored with a release goes on working.

The fixture run-05678d2 is as if killed while it wrote the checkpoint of its last step:
the checkpoint of step 4 is there, and the log holds the release's own losses up to step 8.
run-7805087 has Muon, dropout, learned scalars and prepared shards, and was stopped by a signal at
step 5. Its whole/ has the log of the same run, left to finish.
run-6b7d3dc has a run on prepared shards and one on a text with <|endoftext|>, which that release
read as text. Each has its checkpoint of step 4, and its own log up to step 8.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmcupy import api
from llmcupy.run.record import read_record

from .helpers.running import (
    ROOT,
    TINY,
    assert_close_runs,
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


@pytest.mark.parametrize(("run", "data"), [("run", "shards"), ("text-run", "stories.txt")])
def test_a_run_of_6b7d3dc_goes_on_to_the_losses_of_that_release(run, data):
    fixture = ROOT / "tests/fixtures/run-6b7d3dc"
    shutil.copytree(fixture, ".", dirs_exist_ok=True)
    assert "going on from step 4" in call(f"-y 1 -o {run} -i {data} --device cpu").stderr
    assert saved_steps(run) == [4, 8]
    assert_close_runs(run, fixture / run, rtol=1e-6)

    # It keeps its reading in its later checkpoints too.
    call(f"-y 1 -o {run} -x 9 --device cpu")
    assert "own validation data" in call(f"eval -e {run} --device cpu").stderr


@pytest.mark.parametrize("run", ["05678d2/run", "7805087/run", "6b7d3dc/run", "6b7d3dc/text-run"])
def test_old_settings_give_the_model_of_the_checkpoint(run):
    folder = ROOT / f"tests/fixtures/run-{run}"
    config = api.load(folder, "cpu").config
    of_the_data = {name: getattr(config, name) for name in ("vocab", "context", "end_of_text")}
    assert replace(read_record(folder).config, **of_the_data) == config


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


def test_a_flag_that_an_older_run_lacks_means_its_default():
    call(f"{TINY} -x 2 --save 0 -o older")
    stored = json.loads(Path("older/settings.json").read_text())
    del stored["flags"]["overfit"]
    Path("older/settings.json").write_text(json.dumps(stored))
    call(f"{TINY} -x 2 --seed 2 -o newer")
    assert "(all alike)" in call("compare older newer").stdout
    assert "(-a 0)" in refusal(f"{TINY} -y 1 -o older -a 1")
    call(f"{TINY} -y 1 -o older -a 0")
