"""`eval` on a run's own validation data, and by position."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from ..helpers.running import TINY, call, logged, refusal, workspace, write_shard  # noqa: F401


def figures(text):
    """The loss and the number of tokens in each line."""
    pairs = re.findall(r"loss ([\d.]+),.* over ([\d,]+) tokens", text)
    return [(float(loss), int(count.replace(",", ""))) for loss, count in pairs]


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ("", "run"),
        ("-j other.txt", "run/best"),
        ("-j other.txt --separator ;", "run/step_000005.safetensors"),
    ],
)
def test_without_j_a_run_is_scored_on_its_own_validation_data(flags, model, monkeypatch):
    Path("other.txt").write_text("the cat sat;a dog sat;" * 9)
    call(f"{TINY} -x 5 -m -1 {flags} -o run")
    _, expected = logged("run", "val_loss")[-1]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    ((loss, _),) = figures(call(f"eval -e ../{model} --device cpu").stdout)
    assert loss == pytest.approx(expected, abs=1e-5)


def test_without_such_data_eval_asks_for_j():
    write_shard("train.bin", range(200))
    call(f"{TINY} -x 1 -i train.bin -o blind")
    call(f"{TINY} -x 1 -o run")
    shutil.copy("run/step_000001.safetensors", "alone.safetensors")
    Path("text.txt").write_text("another text " * 50)
    for model in ("blind", "run", "alone.safetensors"):
        assert "give -j" in refusal(f"eval -e {model} --device cpu")


def test_loss_by_position():
    call(f"{TINY} -x 20 -o run")
    ids = np.frombuffer(Path("text.txt").read_bytes()[:41], np.uint8)
    write_shard("one.bin", ids)  # a single sequence, so that a prefix has its first positions
    line = "eval -e run -j one.bin -t 48 --device cpu"
    shown = call(f"{line} --by-position 1").stdout
    assert re.findall(r"positions (\d+ to \d+)", shown) == [
        "0 to 7",
        "8 to 15",
        "16 to 31",
        "32 to 39",
    ]
    _, *stretches = figures(shown)
    total = 0
    scored = 0
    for loss, count in stretches:
        total += loss * count
        scored += count
        ((prefix, _),) = figures(call(f"{line} --val-tokens {scored}").stdout)
        assert total / scored == pytest.approx(prefix, abs=2e-5)
