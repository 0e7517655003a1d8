"""--optimizer, --muon-lr, --dropout, --beta1, --beta2, --clip and --dtype fp8."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from llmcupy.model.config import Config
from llmcupy.run.plan import MUON_FINE_TUNING, MUON_SCHEDULE
from llmcupy.run.utilisation import peak_tokens_per_s

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_close_runs,
    assert_same_run,
    call,
    logged,
    refusal,
    stored_flags,
    tensors,
    workspace,  # noqa: F401
)


@pytest.mark.parametrize(
    ("both", "flags"),
    [
        ("-u 0 -q 1", "--optimizer muon"),
        ("--optimizer muon -u 0", "--muon-lr 0.1"),
        ("--optimizer muon -u 0", "--muon-beta 0.5"),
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


@pytest.mark.parametrize("flag", ["--beta1", "--beta2", "--muon-beta", "--dropout"])
def test_a_share_of_one_is_refused(flag):
    assert f"{flag} must be a number from 0 to below 1" in refusal(f"{TINY} {flag} 1")


def test_muon_brings_a_schedule_that_beats_a_preset_and_gives_way_to_a_flag():
    line = "-i text.txt --tokenizer bytes --device cpu -s 0 -x 1 --optimizer muon"
    call(f"{line} -o bare")
    assert MUON_SCHEDULE.items() <= stored_flags("bare").items()
    call(f"{line} -l 0.5 -u 0 -o chosen")
    assert logged("chosen", "lr") == [(0, 0.5)]
    assert "--optimizer muon" in refusal(f"{TINY} --muon-lr 0.1")


def test_muon_is_gentle_with_a_loaded_model():
    call(f"{TINY} -x 60 -o base")
    call("-e base -i text.txt -b 2 -m 3 -s 0 -x 30 --device cpu --optimizer muon -o tuned")
    assert MUON_FINE_TUNING.items() <= stored_flags("tuned").items()
    losses = [loss for _, loss in logged("tuned", "val_loss")]
    assert losses == sorted(losses, reverse=True)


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


@pytest.mark.parametrize("line", [TINY, pytest.param(FOR_GPU, marks=pytest.mark.gpu)])
def test_fp8_reaches_the_losses_resumes_to_the_bit_and_leaves_an_ordinary_model(line):
    device = f"--device {line.split()[-1]}"
    line += " --optimizer muon -l 1e-3 --dropout 0.1 --attention consmax -u 2 -x 8 -n 4 -v 2"
    call(f"{line} -o plain")
    assert "FP8" in call(f"{line} --dtype fp8 -o unbroken").stderr
    assert logged("unbroken") != logged("plain")
    assert_close_runs("unbroken", "plain", rtol=1e-2)
    assert (tensors("unbroken")["fp8.peaks"][:-1] > 0).all()

    shutil.copytree("unbroken", "run")
    Path("run/step_000008.safetensors").unlink()
    call(f"-y 1 -o run {device}")
    assert_same_run("run", "unbroken")
    loss = float(call(f"eval -e run -b 2 -m 3 {device}").stdout.split()[1].rstrip(","))
    assert loss == pytest.approx(logged("run", "val_loss")[-1][1], abs=1e-5)

    # A run may also go into FP8 and out of it.
    assert "goes on on" in call(f"-y 1 -o plain -x 10 --dtype fp8 {device}").stderr
    call(f"-y 1 -o plain -x 12 --dtype fp32 {device}")
    assert "fp8.peaks" not in tensors("plain")


def test_what_fp8_refuses(monkeypatch):
    assert "multiples of 16" in refusal(f"{TINY} --dtype fp8 -t 15")
    call(f"{TINY} -x 0 -o base")
    assert "ordinary" in refusal("export -e base --format llmc --dtype fp8 -o model.bin")
    monkeypatch.setattr("llmcupy.kernels.choice.gpu_count", lambda: 0)
    assert "bf16" in refusal(f"{TINY} --dtype fp8 --device auto")


def test_utilisation_shows_where_the_peak_is_known(monkeypatch):
    # GPT-2 124M takes 0.798 GFLOP a token.
    gpt2 = Config(12, 12, 768), 1024
    peak = peak_tokens_per_s("NVIDIA H100 80GB HBM3, bf16, Hopper kernels", *gpt2)
    assert peak == pytest.approx(989e12 / 0.798e9, rel=1e-3)
    for other in "H100 80GB HBM3, fp32", "GeForce RTX 4090 Laptop GPU, bf16", "A10, bf16":
        assert not peak_tokens_per_s(f"NVIDIA {other}", *gpt2)

    assert "utilisation" not in call(f"{TINY} -x 2 -o unknown").stderr
    assert not logged("unknown", "utilisation")
    monkeypatch.setattr("llmcupy.run.run.peak_tokens_per_s", lambda *_: 1e4)
    assert "% utilisation" in call(f"{TINY} -x 2 -o known").stderr
    speeds = np.array(logged("known", "tokens_per_s")) / [1, 1e4]
    np.testing.assert_allclose(logged("known", "utilisation"), speeds, atol=1e-4)
