"""--recipe fast, and the flags that it stands for."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.model.config import Config
from llmcupy.model.sampled_softmax import FIRST_STEPS
from llmcupy.run import fast_recipe, plan
from llmcupy.run.settings import Settings

from ..helpers.devices import DryRun, backend_on
from ..helpers.running import (
    assert_same_run,
    call,
    logged,
    refusal,
    stored_flags,
    workspace,  # noqa: F401
)

SMALL = "-i text.txt --tokenizer bytes --device cpu -s 0 -x 25 -t 16 --layers 4 --width 32 -m 2"


def config_of(folder):
    return json.loads(Path(folder, "settings.json").read_text())["config"]


def test_the_banner_spells_out_flags_that_give_the_same_run():
    banner = call(f"{SMALL} --recipe fast -o word").stderr
    (flags,) = [line[6:] for line in banner.splitlines() if line.startswith("recipe")]
    call(f"{SMALL} -o flags", *shlex.split(flags))
    assert logged("word") == logged("flags")
    assert logged("word")[-1][1] < logged("word")[0][1] - 1
    stored = stored_flags("word") | config_of("word")
    assert (plan.MUON_SCHEDULE | fast_recipe.FLAGS | fast_recipe.RATES).items() <= stored.items()


def test_a_flag_beside_it_wins():
    call(f"{SMALL} --recipe fast -r 1 --rope 0 --kv-shift 0 --muon-lr 0.003 -o run")
    config = config_of("run")
    assert (config["attention"], config["temperature"], config["rope"]) == ("relu", 4, False)
    assert (config["kv_shift"], config["value_residual"]) == (False, True)
    assert stored_flags("run")["muon_lr"] == 0.003


@pytest.mark.parametrize(
    ("flags", "positions"),
    [("-e gpt2:d6", (False, 1)), ("--positions none", (True, 0)), ("--rope 1", (True, 0.5))],
)
def test_only_rotary_positions_turn_half_the_channels(flags, positions):
    call(f"{SMALL} --heads 2 -x 1 --recipe fast {flags} -o run")
    assert (config_of("run")["rope"], config_of("run")["rope_fraction"]) == positions


def test_adamw_beside_it_gets_none_of_muons_rates():
    call(f"{SMALL} --recipe fast --optimizer adamw -o run")
    flags = stored_flags("run")
    assert (flags["muon_lr"], flags["learning_rate"]) == (None, Settings.learning_rate)


def test_it_resumes_to_the_bit_with_a_sampled_softmax():
    line = f"{SMALL} -x 70 --recipe fast --sampled-softmax 256 -n 50"
    call(f"{line} -o whole")
    call(f"{line} -o cut")
    Path("cut/step_000070.safetensors").unlink()
    Path("cut/DONE_00000070").unlink()
    call(f"{line} -o cut -y 1")
    assert_same_run("whole", "cut")
    call(f"{SMALL} -x 70 --recipe fast -o unsampled")
    assert logged("whole")[:FIRST_STEPS] == logged("unsampled")[:FIRST_STEPS]
    assert logged("whole")[FIRST_STEPS] != logged("unsampled")[FIRST_STEPS]
    assert "contradicts" in refusal("-o cut -y 1 --sampled-softmax 0")


def test_mistakes_are_named():
    call(f"{SMALL} -x 1 -o trained")
    assert "makes a new model" in refusal(f"{SMALL} --recipe fast -e trained")
    assert "a multiple of 128" in refusal(f"{SMALL} --sampled-softmax 1000")
    assert "does nothing" in call(f"{SMALL} -x 1 --sampled-softmax 1024").stderr


@pytest.mark.parametrize(("seq", "batch"), [(1024, 16), (8192, 2), (65536, 1)])
def test_on_a_gpu_a_step_keeps_its_tokens_at_any_length(seq, batch):
    flags = {"recipe": "fast", "device": "cuda", "seq": seq}
    assert plan.presets(flags, is_text=False)["batch"] == batch


@pytest.mark.parametrize(
    ("arch", "dtype", "seq", "expected"),
    [
        (90, BF16, 64, True),
        (80, BF16, 64, False),
        (90, np.float32, 64, False),
        (90, BF16, 7, False),
    ],
)
def test_fp8_comes_only_where_it_can_run(arch, dtype, seq, expected):
    device = DryRun(hopper=False)
    device.arch = arch
    ops = backend_on(device, dtype)
    assert fast_recipe.can_use_fp8(Settings(seq=seq), Config(1, 1, 64), ops) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--dtype bf16 --kernels portable", "--dtype fp32"])
def test_it_learns_on_the_card_and_repeats_to_the_bit(flags):
    line = f"-i text.txt --tokenizer bytes -s 0 -x 70 --layers 4 --width 128 -b 4 -t 128 {flags}"
    for name in "first", "second":
        call(f"{line} --recipe fast --sampled-softmax 256 -o {name}")
    assert_same_run("first", "second")
    assert logged("first")[-1][1] < logged("first")[0][1] - 1
