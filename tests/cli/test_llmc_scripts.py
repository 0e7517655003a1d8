"""The command lines of llm.c's scripts, shrunk, and the flags and names that they use."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from llmcupy import api
from llmcupy.run.cli import plots
from llmcupy.run.folder import read_metrics
from llmcupy.run.models import SIZES, new_config

from ..helpers.running import (
    TINY,
    assert_same_run,
    call,
    flags_in,
    logged,
    refusal,
    saved_steps,
    tensors,
    workspace,  # noqa: F401
    write_shard,
)

DATA = "-i web/web_train_*.bin -j web/web_val_*.bin -o log"
SHRUNK = "--layers 1 --width 8 -m 1 --device cpu"
GPT2_124M = (
    f"{DATA} -v 2 -s 20000 -g 3 -h 1 -b 2 -t 16 -d 64 -r 0 -z 1 -c 0.1 -l 0.0006 -q 0.0 -u 2 -n 2 "
    f"-y 1 -e d12 {SHRUNK}"
)
GPT3_125M = (
    f"{DATA} -v 2 -s 20000 -g 3 -h 1 -b 1 -t 32 -d 64 -r 0 -z 1 -c 0.1 -l 0.0006 -q 0.1 -u 2 -n 1 "
    f"-nk 1 -nm 2 -ge 1 -sl 7.0 -sg 7.0 -y 1 -x 5 -e gpt3:c768 {SHRUNK}"
)


@pytest.fixture
def web(monkeypatch):
    """Shards of five steps and a bit, and no network for the samples' tokenizer."""

    def unreachable(description):
        raise ConnectionError("no network")

    monkeypatch.setattr("llmcupy.data.tokenizer.load_tokenizer", unreachable)
    Path("web").mkdir()
    for name in ("train_000001", "train_000002", "val_000000"):
        write_shard(f"web/web_{name}.bin", np.arange(170) % 7)


def write_llmc_hellaswag():
    words = []
    for index in range(3):
        body = [index, index, 4, 2, 1, 2, 1, 3, 1, 4, 1, 5, 1, 6]  # two tokens, then four endings
        words += [65535, 2 * (len(body) + 2), *body]
    path = Path("dev/data/hellaswag/hellaswag_val.bin")
    path.parent.mkdir(parents=True)
    header = struct.pack("<4i", 20240522, 1, 3, 32).ljust(1024, b"\0")
    path.write_bytes(header + np.array(words, "<u2").tobytes())


def done_steps():
    return sorted(int(path.name.removeprefix("DONE_")) for path in Path("log").glob("DONE_*"))


def test_the_script_of_gpt2_124m(web):
    write_llmc_hellaswag()
    shown = call(GPT2_124M)
    assert Path("log/DONE_00000005").read_bytes() == b""  # the last step of one epoch
    assert shown.stderr.count("Ignoring -z:") == 1
    assert logged("log", "hellaswag") == [(step, 1 / 3) for step in (0, 2, 4, 5)]
    assert "s:4 eval:0.3333\n" in Path("log/main.log").read_text()

    # Killed between the last checkpoint and its mark, the script must still come to an end.
    Path("log/DONE_00000005").unlink()
    call(GPT2_124M)
    assert done_steps() == [2, 4, 5] and len(logged("log", "hellaswag")) == 4


def test_the_script_of_gpt3_125m(web):
    shown = call(GPT3_125M)
    assert done_steps() == saved_steps("log") == [2, 4, 5]
    assert "Ignoring -z, -ge:" in shown.stderr and "warning: ignoring -sl, -sg" in shown.stderr
    assert "no HellaSwag" in shown.stderr and not logged("log", "hellaswag")
    assert tensors("log")["weights.wpe"].shape == (2048, 8)


@pytest.mark.parametrize("flag", ["-z", "-ge", "-w", "-f", "-lg", "-sl", "-sg"])
def test_recompute_is_never_taken_for_relu(flag):
    message = refusal(f"{TINY} -r 1 {flag} 1")
    assert "recompute" in message and "ReLU" in message
    assert flags_in(f"--relu 1 {flag} 1") == {"relu": 1}


def test_a_step_of_minus_one_is_one_batch():
    call(f"{TINY} -x 2 -o plain")
    call(f"{TINY} -x 2 -d -1 -o other")
    assert_same_run("plain", "other")


@pytest.mark.parametrize(
    ("name", "layers", "head_size", "context", "rope"),
    [
        ("d12", 12, 64, 256, True),
        ("gpt2:d12", 12, 64, 1024, False),
        ("gpt2:d72", 72, 96, 1024, False),
        ("gpt3:c1536", 24, 96, 2048, False),
        ("gpt3:c2560", 32, 80, 2048, False),
    ],
)
def test_named_sizes(name, layers, head_size, context, rope):
    call(f"{TINY} -e {name} -t 256 -b 1 -x 0 -v 0 -o run")
    assert api.load("run", "cpu").config.context == context
    config = new_config(name, {})
    assert (config.layers, config.head_size) == (layers, head_size)
    assert config.rope == rope


def test_a_wrong_size_or_length_is_refused():
    assert all(name in refusal(f"{TINY} -e gpt3:c769") for name in SIZES)
    assert "1024 learned positions" in refusal(f"{TINY} -e gpt2:d12 -b 1 -t 1025")


def test_hellaswag_in_training_is_that_of_eval_and_changes_no_loss(monkeypatch):
    endings = ["QZ", "XJ#@ Q", "the cat sat on a mat. the dog", "9"]
    examples = [{"ctx": "a cat sat on", "endings": endings, "label": label} for label in (2, 2, 0)]
    Path("swag.jsonl").write_text("\n".join(map(json.dumps, examples)))
    call(f"{TINY} -x 60 -o plain")
    call(f"{TINY} -x 60 -h 1 --hellaswag swag.jsonl -o run")
    assert logged("run") == logged("plain")
    assert logged("run", "hellaswag")[-1] == (60, 2 / 3)
    assert "missing.jsonl" in refusal(f"{TINY} -h 1 --hellaswag missing.jsonl")

    figure, panels = plots.new_figure(["step"], "loss")
    monkeypatch.setattr(plots, "new_figure", lambda *labels: (figure, panels))
    plots.draw_run(Path("run"), read_metrics(Path("run")), "softmax")
    assert figure.axes[1].lines[0].get_ydata()[-1] == 2 / 3
