"""Scores and samples keep to the length of training, and use all of it."""

import shutil
from pathlib import Path

import pytest

from llmcupy import api
from llmcupy.model.sampling import Sampler
from llmcupy.run.record import trained_length

from ..helpers.running import (
    ROOT,
    TINY,
    before_each_call,
    call,
    logged,
    refusal,
    workspace,  # noqa: F401
)

WITH_1024_POSITIONS = f"{TINY} -e gpt2:d6 -x 20 -m -1"  # of which -t trains 16


@pytest.fixture
def windows(monkeypatch):
    """For each sample, the most tokens that the model may see."""
    seen = []
    before_each_call(
        monkeypatch, Sampler, "generate", lambda cache, *_: seen.append(cache.capacity)
    )
    return seen


def test_eval_and_sample_keep_to_the_length_of_training(windows):
    Path("val.txt").write_text("the cat sat on a dog\n" * 9)
    call(f"{WITH_1024_POSITIONS} -j val.txt -o run")
    shutil.copy("run/step_000020.safetensors", "last")
    shutil.copy("run/best/step_000020.safetensors", "best.safetensors")
    call("export -e run --format hf -o export")

    for name in ["run", "run/best", "last", "best.safetensors", "export"]:
        windows.clear()
        loss = call(f"eval -e {name} -j val.txt --device cpu").stdout.split()[1]
        assert float(loss.rstrip(",")) == pytest.approx(logged("run", "val_loss")[-1][1], abs=1e-5)
        call(f"sample -e {name} -g 24 --device cpu")
        call(f"sample -e {name} -g 24 --device cpu -t 20")
        api.load(name, "cpu").generate("a", 24)
        assert windows == [16, 20, 16]


@pytest.mark.parametrize("release", ["05678d2", "7805087"])
@pytest.mark.parametrize("part", ["", "best"])
def test_a_stored_run_knows_its_length(release, part):
    run = ROOT / f"tests/fixtures/run-{release}/run"
    config = api.load(run, "cpu").config
    longer = type(config)(1, 1, 2, context=4096)
    assert trained_length(str(run / part), longer) == config.context < 4096


def test_a_sample_in_training_keeps_to_its_length(windows):
    call(f"{WITH_1024_POSITIONS} -v 0 -s -1 -g 24 -o run")
    assert windows == [16]


@pytest.mark.parametrize("flags", ["", "--rope 0", "--attention softmax(s+log(same_doc))"])
def test_each_token_is_predicted_from_the_whole_window(flags):
    call(f"{TINY} -x 30 --separator dog {flags} -o run")
    model = api.load("run", "cpu")
    for seq in (None, 5) if "rope" in flags else (None, 5, 24):
        text = [256, 116, 104, 256, 99]
        sampler = Sampler(257, seed=1)
        sample = model.generate(text, 40, seed=1, seq=seq)
        for _ in range(40):
            text.append(sampler.pick(model.logits(text[-(seq or 16) :])[-1]))
        assert sample == text[5:]


def test_a_window_beyond_the_learned_positions_is_refused():
    call(f"{TINY} -x 1 --rope 0 -o run")
    assert "16 learned positions" in refusal("sample -e run -t 17 --device cpu")
    with pytest.raises(ValueError, match="seq must be"):
        api.load("run", "cpu").generate([1], seq=0)


def test_temperature_alone_is_ambiguous_for_a_sample():
    for flags in ("--temperature 0.8", "--temperature=0", "-r 1 --temperature 2"):
        assert "--sample-temperature" in refusal(f"sample -e run {flags}")
    call(f"{TINY} -x 1 -o run")
    shown = call("sample -e run --device cpu -g 1 --attention softmax --temperature 2")
    assert "* 2))" in shown.stderr
