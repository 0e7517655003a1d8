"""`check` passes what is right, and names what is wrong."""

import re
import shlex

import pytest

from llmcupy.kernels import attention, gelu
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.formula import code, tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.names import NAMED

from ..helpers import ROOT
from ..helpers.running import TINY, call, refusal, workspace  # noqa: F401

PAGE = (ROOT / "docs/attention.md").read_text(encoding="utf-8")
GALLERY = PAGE.partition("## The gallery")[2].partition("\n## ")[0]
LINES = re.findall(r"^    python train.py (.*?)(?: --separator .*)?$", GALLERY, re.MULTILINE)
LINES += [f"--attention {name}" for name in NAMED]
JUMPS = ['--attention "(s > 0) / n" --mlp "x if x > 1 else 0"', "-r 1 --mlp relu --rope 0"]
SMALL = "check --width 8 --heads 1 -t 40 --device cpu"
SPARSE = ["--attention", "relu(a * s)**2 * (i - j < 9) / (1 + sum)", "--learn", "a=1"]


def run_on(device, monkeypatch):
    def open_backend(_, dtype, *others):
        return CudaBackend(device) if dtype == "fp32" else FastBackend(device)

    monkeypatch.setattr("llmcupy.run.models.open_backend", open_backend)


@pytest.mark.parametrize("line", LINES + JUMPS)
def test_no_false_alarm(line):
    assert call(SMALL, *shlex.split(line)).stdout.count(": right") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("line", LINES + JUMPS)
def test_no_false_alarm_on_a_card(line):
    assert call("check --device cuda -t 576", *shlex.split(line)).stdout.count(": right") == 3


def test_the_kernels_pass_in_both_types(tensor_cores, monkeypatch):
    run_on(tensor_cores, monkeypatch)
    shown = call("check -t 70", *SPARSE).stdout
    assert shown.count(": right") == 3 and "fp32, plain" in shown and "bf16" in shown


def test_a_stored_model_brings_its_settings():
    call(f"{TINY} -x 0 --attention consmax --mlp relu2 --positions learned -o run")
    shown = call("check -e run -t 40 --device cpu").stdout
    assert "exp(s - b) / g with s = q.k / (sqrt(8) * 1): right" in shown


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        ("--attention relu2", "h.1.qkvb"),
        ("--attention consmax", "h.1.qkvb"),
        ("--mlp relu2", "h.1.fcb"),
    ],
)
def test_a_halved_slope_in_numpy_is_found_where_it_starts(flags, first, monkeypatch):
    def halved(node, leaf):
        return tree.times(tree.number(0.5), right(node, leaf))

    right = derivative
    for module in (attention, gelu):
        monkeypatch.setattr(module, "derivative", halved)
    wrong = re.findall(r"^    (\S+): the backward", call(f"{SMALL} {flags}", status=1).stdout, re.M)
    assert wrong[0] == first and wrong[-1] == "wte"


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_halved_slope_in_the_kernels_is_found_there_alone(device, dtype, monkeypatch):
    def halved(parsed):
        defines = right(parsed)
        return defines | {"GRAD_FACTOR": defines["GRAD_FACTOR"] + " / 2"}

    right = code.defines
    monkeypatch.setattr(code, "defines", halved)
    run_on(device, monkeypatch)
    shown = call(f"check -t 70 --dtype {dtype}", status=1).stdout
    assert ": right" in shown and "attention_backward: dqkv" in shown
    assert set(re.findall(r"^    (\w+):", shown, re.MULTILINE)) == {"attention_backward"}


def test_what_is_not_finite_is_called_so():
    for text, what in ("relu(s) / sum", "its gradient"), ("exp(60 * s)", "attention_forward: out"):
        assert f"{what} is not finite" in call(SMALL, "--attention", text, status=1).stderr


def test_mistakes_are_refused():
    assert "not allowed" in call(SMALL, "--attention", "s^2", status=2).stderr
    assert "lower -t" in refusal(f"{SMALL} -t 1000000")
