"""--attention and --learn: what they train, show, store and refuse."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from formula import NAMED

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_same_run,
    call,
    logged,
    refusal,
    tensors,
    workspace,  # noqa: F401
)

LEARNING = "--attention sigmoid(a*s+b) --learn a=1,b=-2"


def typed_flags(banner):
    (line,) = (line for line in banner.splitlines() if line.lstrip().startswith("--attention"))
    return shlex.split(line)


@pytest.mark.parametrize(
    "flags", [*(f"--attention {name}" for name in NAMED), LEARNING, "-r 1 --relu-alpha 0.3"]
)
def test_the_banner_can_be_typed_again(flags):
    typed = typed_flags(call(f"{TINY} -x 3 {flags} -o first").stderr)
    call(f"{TINY} -x 3 -o second", *typed)
    np.testing.assert_allclose(logged("first"), logged("second"), rtol=1e-6)
    assert shlex.split(json.loads(Path("first/settings.json").read_text())["typed"]) == typed
    call(f"{TINY} -x 3 -y 1 -o first", *typed)
    call(f"{TINY} -x 3 -y 1 -o first {flags}")


@pytest.mark.parametrize("flags", ["--attention relu", "-r 1 --attention relu(s)/n**0.5"])
def test_the_attention_of_r_1_by_other_names(flags):
    call(f"{TINY} -x 3 -r 1 -o plain")
    call(f"{TINY} -x 3 {flags} -o other")
    assert_same_run("plain", "other")
    assert "(all alike)" in call("compare plain other").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-r 0 --attention relu", "disagree"),
        ("-r 1 --attention relu2", "disagree"),
        ("--attention rellu", "relu2"),
        ("--attention sigmoid(a*s)", "--learn"),
        ("--attention __import__('os')", "softplus"),
        ("--attention sigmoid(a*s) --learn a", "NAME=START"),
    ],
)
def test_a_mistake_shows_before_the_data_is_read(flags, words):
    assert words in call(f"{TINY} -i missing.txt {flags}", status=2).stderr
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("line", [TINY, pytest.param(FOR_GPU, marks=pytest.mark.gpu)])
def test_learned_scalars_are_trained_and_resumed(line):
    call(f"{line} {LEARNING} -x 8 -n 4 -o unbroken")
    assert (tensors("unbroken")["weights.h.0.learned"] != [[1], [-2]]).all()
    shutil.copytree("unbroken", "run")
    Path("run/step_000008.safetensors").unlink()
    for other in ("-r 0", "--attention relu2", "--learn a=2,b=-2"):
        assert "contradicts" in refusal(f"{line} -y 1 -o run {other}")
    call(f"-y 1 -o run --device {line.split()[-1]}")
    assert_same_run("run", "unbroken")


def test_a_loaded_model_takes_another_formula():
    call(f"{TINY} -x 3 -o base")
    assert "now runs with sigmoid" in call(f"{TINY} -e base -x 0 {LEARNING} -o new").stderr
    assert (tensors("new")["weights.h.1.learned"] == [[1], [-2]]).all()

    # With no flag it keeps its formula and what it learnt, and with -r 0 it drops them.
    call(f"{TINY} -e new -x 3 -o trained")
    assert "warning" not in call(f"{TINY} -e trained -x 0 -o same").stderr
    assert logged("same", "val_loss")[0][1] == logged("trained", "val_loss")[-1][1]
    assert "now runs with softmax" in call("eval -e trained -r 0 --device cpu").stderr
    call("sample -e base -g 3 --attention consmax --device cpu")


def test_compare_carries_the_formula():
    call(f"{TINY} -x 3 -o softmax")
    call(f"{TINY} -x 3 {LEARNING} -o other")
    rows = call("compare softmax other").stdout.splitlines()[1:]
    labels = sorted(shlex.split(row.split("  ")[0]) for row in rows)
    assert labels == [LEARNING.split(), ["-r", "0"]]


@pytest.mark.parametrize("validation", ["", "-v 0"])
def test_a_formula_that_overflows_is_named_at_step_0(validation):
    message = call(f"{TINY} {validation} --attention exp(s+100)", status=1).stderr.splitlines()[-1]
    assert "step 0 is not finite" in message and "exp(s" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--attention relu(s)/sum", "a row that sums to 0"),
        ("--attention relu(s)/sum -v 0", "a row that sums to 0"),
        ("--attention log(s)", "log(s)"),
        ("--temperature 1e-300", "--temperature"),
    ],
)
def test_no_learning_rate_is_blamed_before_the_first_update(flags, cause):
    message = call(f"{TINY} {flags}", status=1).stderr.splitlines()[-1]
    assert cause in message and " -l " not in message and " -u" not in message


@pytest.mark.parametrize(
    ("attention", "is_fixed"),
    [
        ("softmax(where(i-j<w,s,-1e30))", True),
        ("relu(s)*(j>w)/n", True),
        ("softmax(s+w*i)", True),
        ("softmax(s+w*j)", False),
        ("relu(s)*(j>w)/(w+sum)", False),
    ],
)
def test_a_scalar_that_can_never_move_gets_a_warning(attention, is_fixed):
    shown = call(f"{TINY} -x 0 --attention {attention} --learn w=2").stderr
    assert ("warning: w will never be learnt" in shown) == is_fixed


def test_a_model_keeps_its_scalars_under_another_spelling():
    call(f"{TINY} -x 4 -o unbroken {LEARNING} --temperature 2")
    call(f"{TINY} -x 2 -o run {LEARNING} --temperature 2")
    call(f"{TINY} -x 3 -y 1 -o run --learn b=-2,a=1")
    call(f"{TINY} -x 4 -y 1 -o run --attention", "sigmoid(a*s + b)")
    np.testing.assert_equal(tensors("run"), tensors("unbroken"))
    line = "eval -e run --device cpu"
    plain = call(line)
    for flags in (["--attention", "sigmoid(a * s + b)"], ["--learn", "b=0,a=0"]):
        shown = call(line, *flags)
        assert (shown.stdout, shown.stderr) == (plain.stdout, plain.stderr)
    assert "now runs with" in call(f"{line} --attention sigmoid(a*s)").stderr
