"""llmcupy.api. test_transformers.py holds it to transformers, and test_packaging.py runs the
example from an installed wheel."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmcupy import Mistake, api
from llmcupy.data.tokenizer import NAMED
from llmcupy.model.config import Config
from llmcupy.model.formats.huggingface import export_huggingface

from .helpers.running import TINY, call, workspace, write_shard  # noqa: F401
from .helpers.stored import CLASSIC, on_cpu, random_model

IDS = [5, 0, 256, 5, 7]
ATTENTIONS = ["softmax", "relu", "relu2", "consmax"]


def test_a_run_gives_the_loss_of_eval_and_the_text_of_sample():
    call(f"{TINY} -x 20 -r 1 -o run")
    model = api.load(Path("run"), device="cpu")
    ids = model.encode("a café on a mat")
    assert model.decode(ids) == model.decode(np.array(ids)) == "a café on a mat"
    write_shard("val.bin", ids)
    assert (
        f"loss {model.losses(ids).mean():.4f}" in call("eval -e run -j val.bin --device cpu").stdout
    )
    options = "-g 30 --seed 3 --top-k 5 --top-p 0.9 --sample-temperature 2 --device cpu"
    text = model.generate("the", 30, temperature=2, top_k=5, top_p=0.9, seed=3)
    assert call(f"sample -e run --prompt the {options}").stdout == f"the{text}\n"


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_results_agree_with_each_other_and_are_the_callers_own(attention):
    model = on_cpu(random_model(replace(CLASSIC, attention=attention)))
    methods = [model.logits, model.attention, model.losses]
    logits, maps, losses = results = [method(IDS) for method in methods]
    assert [result.shape for result in results] == [(5, 257), (2, 2, 5, 5), (4,)]
    np.testing.assert_allclose(
        losses, np.logaddexp.reduce(logits[:4], 1) - logits[range(4), IDS[1:]], atol=1e-5
    )
    assert not np.triu(maps, 1).any() and not np.allclose(maps[0], maps[1])
    assert np.allclose(maps.sum(-1), 1) == (attention == "softmax")

    for method, result in zip(methods, results, strict=True):
        before = result.copy()
        method(IDS[::-1])
        np.testing.assert_equal(result, before)
        result[...] = np.nan
        np.testing.assert_equal(method(IDS), before)


def test_generation_repeats_by_seed_and_can_stop_at_the_end_of_a_document():
    model = on_cpu(random_model(tokenizer=NAMED["bytes"]))
    whole = model.generate(IDS, 100, temperature=9, seed=0)
    assert len(whole) == 100
    stopped = model.generate(IDS, 100, temperature=9, seed=0, stop_at_end=True)
    assert stopped == whole[: whole.index(256)]
    assert model.generate(IDS, 30) != model.generate(IDS, 30)
    assert model.generate("", 9, seed=1) == model.decode(model.generate([256], 9, seed=1))
    assert model.generate("a", 0) == ""


def test_only_learned_positions_limit_the_length():
    model = on_cpu(random_model())
    assert len(model.logits([0] * 6)) == len(model.losses([0] * 7)) == 6
    for method in (model.logits, model.attention, model.losses):
        with pytest.raises(Mistake, match="6 learned positions"):
            method([0] * 8)
    assert len(on_cpu(random_model(replace(CLASSIC, rope=True))).logits([0] * 20)) == 20


@pytest.mark.parametrize("ids", ["text", 3, [], [[1, 2]], [1.0, 2.0], [1, -1], [1, 257]])
def test_wrong_ids_are_refused(ids):
    model = on_cpu(random_model())
    for method in (model.logits, model.attention, model.losses, model.generate):
        with pytest.raises(Mistake, match="ids"):
            method(ids)


def test_wrong_options_are_refused():
    with pytest.raises(Mistake, match="cpu or cuda"):
        api.load("gpt2", device="gpu")
    with pytest.raises(Mistake, match="top_p"):
        on_cpu(random_model()).generate(IDS, top_p=90)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2.5},
        {"tokens": None},
        {"seed": -1},
        {"seed": "a"},
        {"temperature": "1"},
        {"top_p": None},
    ],
)
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(Mistake, match=next(iter(options))):
        on_cpu(random_model()).generate(IDS, **options)


@pytest.mark.parametrize("wrong", [None, 3, b"text", ["text"]])
def test_text_of_the_wrong_type_is_refused(wrong):
    model = on_cpu(random_model(tokenizer=NAMED["bytes"]))
    for function in (model.encode, model.decode, model.generate, api.load):
        with pytest.raises(Mistake, match="must be"):
            function(wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2, 37, 130])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
@pytest.mark.parametrize("rope", [False, True])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_the_gpu_gives_what_the_cpu_gives(attention, rope, dtype, tolerance, length):
    stored = random_model(Config(2, 2, 128, 257, 130, attention, rope=rope))
    for name, weight in stored.weights.items():
        if weight.ndim == 2 and not name.endswith("learned"):
            weight /= 4  # scores of about 1, so that rounding is not blown up
    export_huggingface(stored, Path("model"), {})
    cpu = api.load("model", "cpu")
    gpu = api.load("model", "cuda", dtype)
    ids = np.random.default_rng(0).integers(0, 257, length)
    for method in ("logits", "attention", "losses"):
        expected = getattr(cpu, method)(ids)
        error = np.linalg.norm(getattr(gpu, method)(ids) - expected)
        assert error <= tolerance * np.linalg.norm(expected), method
    if dtype == "fp32":
        assert gpu.generate(ids, 8, temperature=0) == cpu.generate(ids, 8, temperature=0)
