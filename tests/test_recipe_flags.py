"""--optimizer, --muon-lr, --dropout, --beta1, --beta2 and --clip."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cli.plan import MUON_SCHEDULE

from .running import (
    FOR_GPU,
    TINY,
    assert_close_runs,
    assert_same_run,
    call,
    logged,
    refusal,
    workspace,  # noqa: F401
)


def stored_flags(folder):
    return json.loads(Path(folder, "settings.json").read_text())["flags"]


@pytest.mark.parametrize(
    ("both", "flags"),
    [
        ("-u 0 -q 1", "--optimizer muon"),
        ("--optimizer muon -u 0", "--muon-lr 0.1"),
        ("", "--dropout 0.2"),
        ("", "--beta1 0.5"),
        ("", "--beta2 0.5"),
        ("", "--clip 0"),
    ],
)
def test_a_flag_reaches_the_losses_and_cannot_change(both, flags):
    call(f"{TINY} -x 12 {both} -o plain")
    banner = call(f"{TINY} -x 12 {both} {flags} -o other").stderr
    assert flags.removeprefix("--optimizer ") in banner.lower()
    assert abs(np.subtract(logged("plain"), logged("other"))).max() > 1e-3
    assert "contradicts" in refusal(f"{TINY} {flags} -y 1 -o plain")
    assert flags.split()[0] in call("compare plain other").stdout


def test_muon_brings_a_schedule_that_beats_a_preset_and_gives_way_to_a_flag():
    line = "-i text.txt --tokenizer bytes --device cpu -s 0 -x 1 --optimizer muon"
    call(f"{line} -o bare")
    assert MUON_SCHEDULE.items() <= stored_flags("bare").items()
    call(f"{line} -l 0.5 -u 0 -o chosen")
    assert logged("chosen", "lr") == [(0, 0.5)]
    assert "--optimizer muon" in refusal(f"{TINY} --muon-lr 0.1")


@pytest.mark.parametrize("line", [TINY, pytest.param(FOR_GPU, marks=pytest.mark.gpu)])
def test_muon_and_dropout_resume_to_the_bit(line):
    call(f"{line} --optimizer muon --dropout 0.1 -u 2 -x 8 -n 4 -v 2 -o unbroken")
    shutil.copytree("unbroken", "run")
    Path("run/step_000008.safetensors").unlink()
    call(f"-y 1 -o run --device {line.split()[-1]}")
    assert_same_run("run", "unbroken")


def test_dropout_goes_by_the_seed_and_not_by_the_batch():
    call(f"{TINY} -x 0 -o base")
    line = f"{TINY} -e base --shuffle 0 --dropout 0.3 -x 4 -d 64 --val-tokens 64"
    call(f"{line} -o two")
    call(f"{line} -b 1 -o one")
    assert_close_runs("one", "two")
    call(f"{line} --seed 2 -o other")
    assert logged("other")[0] != logged("two")[0]
    assert logged("other", "val_loss")[0] == logged("two", "val_loss")[0]
