"""--watch and eval --recall."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from llmcupy import api
from llmcupy.data import shards
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.run import scores, watch
from llmcupy.run.cli import plots
from llmcupy.run.folder import read_metrics

from ..helpers.running import (  # noqa: F401
    TINY,
    assert_same_run,
    call,
    logged,
    refusal,
    tensors,
    workspace,
    write_shard,
)

LEARNING = ["--attention", "relu(a * s) * (1 + same_doc) / n", "--learn", "a=2"]
LEARNING += ["--separator", "dog"]  # same_doc needs documents


def watched(folder, step):
    return [row for row in read_metrics(Path(folder)) if "layer" in row and row["step"] == step]


@pytest.mark.parametrize("pairs", [2**16, 64])
def test_the_figures_are_those_of_the_models_maps(pairs, monkeypatch):
    monkeypatch.setattr(watch, "PAIRS", pairs)
    ids = [*b"the cat", 256, *b"sat on a mat"]  # two documents
    write_shard("val.bin", ids)
    call(f"{TINY} -j val.bin -x 3 --watch 1 -o run", *LEARNING)
    model = api.load("run", "cpu")
    i = np.arange(16) if pairs > 64 else np.array([1, 4, 8, 11, 14])
    maps = model.attention(ids[:16])[:, :, i]
    same_doc = (i[:, None] < 7) == (np.arange(16) < 7)
    distance = i[:, None] - np.arange(16)
    for row, w, a in zip(watched("run", 3), maps, model.learned["a"], strict=True):
        live = w.sum(-1) > 0
        p = w[live] / w[live].sum(-1, keepdims=True)
        expected = {
            "zeros": (w[:, distance >= 0] == 0).mean(),
            "row_total": w.sum(-1).mean(),
            "entropy": -(p * np.log(np.where(p, p, 1))).sum(-1).mean(),
            "first_key": w[..., 0].mean(),
            "distance": (p * np.broadcast_to(distance, w.shape)[live]).sum(-1).mean(),
            "max_score": (w * (i[:, None] + 1) / (1 + same_doc) / a[:, None, None]).max(),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert row["learned_a"] == a.tolist()


def test_a_layers_gradient_is_its_part_of_the_steps():
    call(f"{TINY} -d 64 -x 1 --clip 0 --beta1 0 --watch 1 -o run")  # so AdamW's m is the gradient
    stored = tensors("run")
    for layer, row in enumerate(watched("run", 1)):
        squares = [(m**2).sum() for name, m in stored.items() if name.startswith(f"m.h.{layer}.")]
        assert row["gradient_norm"] == pytest.approx(sum(squares) ** 0.5, rel=1e-5)
    assert layer == 1 and "gradient_norm" not in watched("run", 0)[0]


def test_it_can_start_on_resuming_and_all_readers_cope():
    line = f"{TINY} -v 2 --dropout 0.1 --dtype fp8 -y 1"
    call(f"{line} -x 6 -o plain", *LEARNING)
    for more in "-x 2", "-x 4 --watch 1", "-x 6":
        call(f"{line} {more} -o run", *LEARNING)
    assert_same_run("run", "plain")
    assert logged("run", "layer") == [(4, 0), (4, 1), (6, 0), (6, 1)]
    assert "(all alike)" in call("compare run plain").stdout
    plots.draw_run(Path("run"), read_metrics(Path("run")), "ReLU")
    assert Path("run/watch.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_gets_each_layer():
    pytest.importorskip("tensorboardX")
    call(f"{TINY} -x 1 --watch 1 --tensorboard 1 -o run", *LEARNING)
    (events,) = Path("run/tensorboard").iterdir()
    assert b"learned_a/layer_1" in events.read_bytes()


def test_with_no_validation():
    write_shard("train.bin", range(200))
    call(f"{TINY} -i train.bin -x 1 --watch 1 -o run")
    assert len(watched("run", 1)) == 2
    assert "--watch does nothing with -v 0" in call(f"{TINY} -x 1 --watch 1 -v 0").stderr


def falls(text):
    return np.array(re.findall(r"distance (\d+):.* by (\S+) ± (\S+)", text), float)


def test_both_on_the_kernels(device, monkeypatch):
    monkeypatch.setattr(scores, "report_recall", partial(scores.report_recall, passages=3))
    line = f"{TINY} --heads 1 -x 2 -m 1 --dropout 0.1"
    scoring = "eval -e cpu -j text.txt -t 128 -b 2 -m 1 --recall 1 --device cpu"
    call(f"{line} --watch 1 -o cpu", *LEARNING)
    expected = falls(call(scoring).stdout)

    monkeypatch.setattr("llmcupy.run.models.open_backend", lambda *arguments: FastBackend(device))
    np.testing.assert_allclose(falls(call(scoring).stdout), expected, atol=2e-3)
    call(f"{line} --dtype fp8 --watch 1 -o run", *LEARNING)
    call(f"{line} --dtype fp8 -o plain", *LEARNING)
    assert_same_run("run", "plain")
    for ours, theirs in zip(watched("run", 0), watched("cpu", 0), strict=True):
        for name in "row_total", "max_score", "learned_a":
            assert ours[name] == pytest.approx(theirs[name], rel=2**-5)
    assert watched("run", 2)[0]["gradient_norm"] > 0


def test_recall_of_a_model_that_copies_from_128_tokens_back(monkeypatch):
    def losses(inputs, targets):
        assert inputs.all(), "an end-of-text"
        assert all(len(set(row)) in (400, 400 - 64) for row in targets), "a context has its passage"
        return np.where(np.roll(inputs, 127, 1) == targets, 1.0, 3.0) + targets % 7

    lines = []
    monkeypatch.setattr(scores, "result", lines.append)
    ids = np.arange(1200)
    ids[::50] = 0
    tokens = shards.Tokens("ids", [shards.in_memory("ids", ids)], len(ids))
    model = SimpleNamespace(config=SimpleNamespace(end_of_text=0))
    stream = SimpleNamespace(inputs=np.zeros((4, 400)))
    scores.report_recall(SimpleNamespace(model=model, stream=stream, losses=losses), tokens)
    assert "18 passages" in lines[0]
    assert falls("\n".join(lines)).tolist() == [[64, 0, 0], [128, 2, 0], [256, 0, 0], [336, 0, 0]]


def test_recall_sees_across_documents_but_not_beyond_a_window():
    Path("many.txt").write_text(Path("text.txt").read_text(encoding="utf-8")[:1300], "utf-8")
    window = "softmax(where(same_doc and i - j < 40, s, -inf))"
    call(f"{TINY} -x 100 -v 100 --separator dog -o run --attention", window)
    line = "eval -e run -j many.txt --separator dog -t 256 --recall 1 --device cpu"
    near, _, far = falls(call(line).stdout)
    assert near[2] > 0 and far.tolist() == [192, 0, 0]
    assert "needs -t 128" in refusal(f"{line} -t 100")
    assert "1,024 tokens" in refusal("eval -e run -t 128 --recall 1 --device cpu")
