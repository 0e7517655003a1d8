"""--attention, --learn and the options around them: what they train, show, store and refuse."""

import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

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
OPTIONS = "--attention softmax(s+log(same_doc)) --qk-norm 1 --rope-fraction 0.5 --rope-base 50"
OPTIONS += " --mlp x*sigmoid(x)"


def typed_flags(banner):
    (line,) = (line for line in banner.splitlines() if line.lstrip().startswith("--attention"))
    return shlex.split(line)


@pytest.mark.parametrize(
    "flags", ["--attention consmax", "--attention relu2-alibi", LEARNING, "-r 1 --relu-alpha 0.3"]
)
def test_the_banner_can_be_typed_again(flags):
    typed = typed_flags(call(f"{TINY} -x 3 {flags} -o first").stderr)
    call(f"{TINY} -x 3 -o second", *typed)
    np.testing.assert_allclose(logged("first"), logged("second"), rtol=1e-6)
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
        ("--mlp swish", "relu2 or a formula of x"),
        ("--mlp x*s", "s cannot stand here, at character 3"),
    ],
)
def test_a_mistake_shows_before_the_data_is_read(flags, words, monkeypatch):
    monkeypatch.delattr("llmcupy.data.dataset.open_data")
    assert words in call(f"{TINY} {flags}", status=2).stderr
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
    assert labels == [LEARNING.split(), ["--attention", "softmax"]]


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
        ("softmax(s,sink=2*w)", False),
        ("softmax(s+w,sink=0)", False),
        ("softmax(s+w*same_doc)", False),
        ("relu(s)/(1+sum(exp(w*s)))", False),
    ],
)
def test_a_scalar_that_can_never_move_gets_a_warning(attention, is_fixed):
    shown = call(f"{TINY} -x 0 --separator dog --attention {attention} --learn w=2").stderr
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


def test_the_options_are_shown_stored_and_resumed():
    typed = typed_flags(call(f"{TINY} -x 4 --separator dog {OPTIONS} -o unbroken").stderr)
    call(f"{TINY} -x 2 --separator dog -o run", *typed)
    for other in ("--qk-norm 0", "--mlp gelu", "--positions none", "--rope 0", "--rope-base 9.5"):
        assert f"{other} contradicts" in refusal(f"{TINY} -y 1 -o run {other}")
    call(f"{TINY} -x 3 -y 1 -o run {OPTIONS} --positions rotary")
    call("-x 4 -y 1 -o run --device cpu")
    np.testing.assert_equal(tensors("run"), tensors("unbroken"))
    assert "warning" not in call("sample -e run -g 20 --device cpu").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rope 1 --positions none", "disagree"),
        ("--rope 0 --positions rotary", "disagree"),
        ("--rope 0 --rope-base 500", "--rope-base is for rotary positions"),
        ("--positions none --rope-fraction 0.5", "--rope-fraction is for rotary positions"),
        ("--rope-fraction 0.375", "turns 3 of a head's 8 channels"),
    ],
)
def test_positions_that_cannot_be_are_refused(flags, words):
    assert words in refusal(f"{TINY} {flags}")


def test_same_doc_is_refused_without_an_end_of_text():
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 2, "itos": {0: "a", 1: "b"}}))
    Path("train.bin").write_bytes(np.arange(500, dtype="<u2") % 2)
    line = "-i train.bin --layers 1 --width 16 -t 8 -x 1 --device cpu --attention s*same_doc"
    assert "same_doc needs an end-of-text token" in refusal(line)


def test_a_loaded_model_takes_other_options_with_a_warning():
    call(f"{TINY} -x 30 --mlp relu2 -o run")
    line = "eval -e run --device cpu"
    plain = call(line)
    same = call(f"{line} --mlp relu(x)**2 --qk-norm 0 --positions rotary")
    assert (same.stdout, same.stderr) == (plain.stdout, plain.stderr)
    for flags in ("--mlp gelu", "--qk-norm 1", "--positions none", "--positions learned"):
        other = call(f"{line} {flags}")
        assert "warning" in other.stderr and other.stdout != plain.stdout
    call(f"{line} -j text.txt --separator dog --attention s*same_doc")


def test_alibi_with_no_positions_is_scored_far_beyond_its_length():
    call(f"{TINY} -x 30 --width 18 --attention alibi --positions none -o run")  # heads of 9
    short, long = (
        float(call(f"eval -e run -j text.txt -b 1 -t {seq} --device cpu").stdout.split()[1][:-1])
        for seq in (16, 256)
    )
    assert long < short + 0.05 < 3


def test_compare_groups_and_labels_by_the_options():
    runs = ["", "--positions rotary --qk-norm 0 --mlp gelu --seed 2", "--positions none"]
    runs += ["--mlp relu2", "--mlp relu(x)**2 --seed 2"]
    for number, flags in enumerate(runs):
        call(f"{TINY} -x 2 {flags} -o {number}")
    rows = [re.split(r"  +", row) for row in call("compare 0 1 2 3 4").stdout.splitlines()[1:]]
    counts = {label: count for label, count, *_ in rows}
    assert counts == {
        "--mlp gelu --positions rotary": "2",
        "--positions none": "1",
        "--mlp relu2": "2",
    }
