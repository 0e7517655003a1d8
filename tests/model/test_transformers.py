"""Exports and the Python API against transformers itself.

It is slow to import, and imports a package named `kernels`. So one process of its own, away from
the clone, answers all the questions.
"""

import importlib.util
import json
import re
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmcupy import api
from llmcupy.data.tokenizer import NAMED, load_tokenizer
from llmcupy.kernels.formula import values
from llmcupy.kernels.formula.parser import parse
from llmcupy.model.config import Config
from llmcupy.model.formats.architectures import rearrange, their_name
from llmcupy.model.formats.files import fold_temperature
from llmcupy.model.formats.hub import download
from llmcupy.model.formats.huggingface import BY_MODEL_TYPE, export_huggingface
from llmcupy.model.formats.load import load_model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer

from ..formulas import FORGETTING, GALLERY, attention_of, randoms
from ..helpers.models import exact_model, step
from ..helpers.running import ROOT, call, logged, write_shard
from ..helpers.stored import assert_same, on_cpu, random_model

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "transformers"])), reason="needs transformers"
)

IDS = [0, 1, 2, 1, 1, 0, 3, 2, 2]
TEXT = "a é\n\n aa  é"
BASE = Config(layers=2, heads=2, width=8, vocab=4, context=12, temperature=3.0, rope=False)
END = 2  # of text, for same_doc
EVERY_OP = (
    "where(i - j < 3, tanh(s) * -a, sqrt(abs(s) + 1) / n) + min(s, 1) * max(-2, s) / H"
    " + sigmoid(s) ** h - ((s > 0) - (j >= 2)) * (s <= 1) + softplus(2) * log(i - j + exp(a))"
    " + (-2) ** 2 * relu(s) / 2 ** -1 ** 2"
    " + (i // 2 == j % (1 + a)) * min(s, inf) - (layer != layers - 1) * same_doc * (j < 2**h)"
)
OURS = "LlmcupyForCausalLM"
CHARACTERS = {"name": "characters", "vocab": 4, "characters": "a é\n"}
NO_POSITIONS = {"rope": True, "rope_fraction": 0.0}
PARTIAL = {"rope": True, "width": 16, "rope_fraction": 0.5, "rope_base": 30.0}
PARTS = {"kv_shift": True, "value_residual": True, "attention_gate": True}
# Random models: the class that should run each, its tokenizer, and how it differs from BASE.
RANDOM = {
    "gpt2": ("GPT2LMHeadModel", NAMED["bytes"], {}),
    "characters": ("GPT2LMHeadModel", CHARACTERS, {}),
    "rotary": ("GPTNeoXForCausalLM", NAMED["gpt2"], {"rope": True}),
    "spelt_out": ("GPTNeoXForCausalLM", CHARACTERS, {"rope": True, "attention": "softmax( s )"}),
    "relu": (OURS, NAMED["gpt2"], {"rope": True, "attention": "relu", "alpha": 0.25}),
    "consmax": (OURS, NAMED["bytes"], {"attention": "consmax"}),
    "sum": (OURS, CHARACTERS, {"attention": "exp(s) / (c + sum)", "learn": (("c", 1.0),)}),
    "alibi": (OURS, None, {"attention": "alibi", "width": 6} | NO_POSITIONS),
    "no_positions": ("GPTNeoXForCausalLM", None, {"width": 6, "mlp": "relu"} | NO_POSITIONS),
    "partial": ("GPTNeoXForCausalLM", None, {"mlp": "relu2"} | PARTIAL),
    "rounded_down": ("GPTNeoXForCausalLM", None, PARTIAL | {"width": 88, "rope_fraction": 30 / 44}),
    "silu": ("GPT2LMHeadModel", None, {"mlp": "x * sigmoid(x)"}),
    "qk_norm": (OURS, None, {"qk_norm": True, "mlp": "relu2"} | PARTIAL),
    "activation": (OURS, None, {"mlp": "where(x > 0, sqrt(x + 1) - 1, tanh(x) / 4)"}),
    **{name: (OURS, None, {name: True}) for name in PARTS},
    "parts": (OURS, None, PARTS | {"attention": "relu2-fox", "qk_norm": True, "rope": True}),
    "parts_by_document": (OURS, None, PARTS | {"attention": "softmax(s + log(same_doc) - forget)"}),
    "no_score": (OURS, None, {"attention": "1 / n"}),
    "every_op": (OURS, None, {"attention": EVERY_OP, "learn": (("a", 1.0),)}),
}
LEARN_A = {"learn": (("a", 1.0),)}
# Where autograd alone gives NaN or another slope than the trainer's, and rows with no key.
AWKWARD = {
    "guarded": {"attention": "where(s > 0, sqrt(s), 0) / n"},
    "pole": {"attention": "sigmoid(a * log(s * s)) / n"} | LEARN_A,
    "future_pole": {"attention": "a * s * sqrt(i - j) / (n - j)"} | LEARN_A,
    "ties": {"attention": "(max(a, 1) * s + min(1, a * a) + abs(a - 1) + relu(a - 1)) / n"}
    | LEARN_A,
    "no_key": {"attention": "softmax(a * s + log(j < i))"} | LEARN_A,
    "infinite_sink": {"attention": "softmax(s, sink=-a / h)"} | LEARN_A,
    "infinite_mask": {"attention": "sigmoid(s + a * log(same_doc))"} | LEARN_A,
    "overflow": {"attention": "1 / (1 + exp(-s + (i - j) * 30 * a))"} | LEARN_A,
    "masked_rows": {"attention": "softmax(where(i - j >= 3, s, -1e30))"},
    "large_sink": {"attention": "softmax(1000 + s, sink=1000 + a * h - layer)"} | LEARN_A,
}
# The published formulas, with windows of 3.
AWKWARD |= {
    f"gallery_{number}": attention_of(re.sub(r"\b[12]\d\d\b", "3", text))
    for number, text in enumerate(GALLERY)
}
AWKWARD |= {name: attention_of(name) for name in randoms([*range(8), FORGETTING, FORGETTING + 1])}
RANDOM |= {name: (OURS, None, AWKWARD[name] | {"rope": name < "n"}) for name in AWKWARD}
# Each head's comparison is a tie for many keys, so that one wrong bit picks others.
TIES = "where(h < 1, i / 7 * 7 <= i - j / n * n + j, sqrt(i + j) * sqrt(i + j) < i + j) * (j < a)"
TIES += " * ((i / 10 // 0.1 + j) % 2 == 0 or j / 10 % 0.1 < 0.05)"
PICKY = replace(BASE, attention=TIES, context=300, **LEARN_A)
TRAINED = {
    "trained_rotary": "-r 0",
    "trained_relu": "-r 1",
    "trained_formula": "--attention sigmoid(a*s+b) --learn a=1,b=-2",
}
PUBLISHED = ["openai-community/gpt2", "distilbert/distilgpt2"]
SENTENCE = "The ferry left at dawn, and the keeper wrote the tide in her book."


def stored_model(name):
    _, description, change = RANDOM[name]
    vocab = description["vocab"] if description else BASE.vocab
    model = random_model(replace(BASE, vocab=vocab, end_of_text=END, **change), description)
    if name == "ties":
        model.weights["h.0.learned"][:] = 1
    return model


def export_random_models(folder):
    for name, (their_class, description, _) in RANDOM.items():
        with suppress(ConnectionError):  # of GPT-2's tokenizer
            files = load_tokenizer(description).huggingface_files() if description else {}
            export_huggingface(stored_model(name), folder / name, files)
            job = {"folder": name, "ids": [IDS], "save": True, "trust": their_class == OURS}
            yield name, job | {"text": TEXT if description else None}

    # Where a size stands under both its names, transformers decides.
    export_huggingface(random_model(BASE), folder / "aliases", {})
    path = folder / "aliases/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_attention_heads": 4}))
    yield "aliases", {"folder": "aliases", "ids": [IDS]}


def export_for_questions(folder):
    for rope in (False, True):
        attention = "exp(s - j / 2 + 3 * same_doc - forget) / sum"
        config = replace(BASE, attention=attention, rope=rope, end_of_text=END, **PARTS)
        model = random_model(config)
        export_huggingface(model, folder / f"places{rope}", {})
        yield f"places{rope}", {"question": "positions", "folder": f"places{rope}", "ids": [IDS]}
    for name, attention in {"stock": "softmax", "ours": "softmax(s + 0)"}.items():
        export_huggingface(random_model(replace(BASE, attention=attention)), folder / name, {})
        yield name, {"question": "calls", "folder": name, "ids": [IDS]}

    model = random_model(PICKY)
    model.weights["h.0.learned"][:] = 256.1  # which is 256 in bf16 and in fp16
    export_huggingface(model, folder / "picky", {})
    yield "picky", {"question": "picked_keys", "folder": "picky", "ids": [[1] * PICKY.context]}


def train_and_export(folder):
    tokens = np.random.default_rng(0).integers(0, 20, 600).cumsum() % 50
    write_shard(folder / "train.bin", tokens[65:])
    write_shard(folder / "val.bin", tokens[:65])
    rows = [tokens[first : first + 17].tolist() for first in range(0, 64, 16)]
    for name, flags in TRAINED.items():
        sizes = "--layers 2 --heads 2 --width 16 -b 4 -t 16 --tokenizer bytes --device cpu"
        paths = ["-i", folder / "train.bin", "-j", folder / "val.bin", "-o", folder / f"{name}-run"]
        call(f"{sizes} -x 30 -l 1e-2 -m 1 -s 0 {flags}", *paths)
        call("export --format hf -e", folder / f"{name}-run", "-o", folder / name)
        yield name, {"folder": name, "ids": rows, "trust": True}


def download_published_models():
    for name in PUBLISHED:
        with suppress(ConnectionError):
            ids = load_tokenizer(NAMED["gpt2"]).encode(SENTENCE)
            folder = download(name.removeprefix("openai-community/"))
            yield f"published_{Path(name).name}", {"folder": str(folder), "ids": [ids]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    jobs = [*export_random_models(folder), *train_and_export(folder), *download_published_models()]
    jobs += export_for_questions(folder)
    (folder / "jobs.json").write_text(json.dumps(dict(jobs)))
    manual = (ROOT / "docs/formats.md").read_text("utf-8")
    conversion = re.search(r"^    import torch\n(    .*\n|\n)*", manual, re.MULTILINE)[0]
    (folder / "convert.py").write_text(textwrap.dedent(conversion))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        script = ROOT / "tests/model/in_transformers.py"
        subprocess.run([sys.executable, "-I", script], cwd=folder, check=True)
    return folder


def answers(folder, name):
    if not (folder / f"{name}.npz").exists():
        pytest.skip("needs a download")
    return np.load(folder / f"{name}.npz")


@pytest.mark.parametrize("name", TRAINED)
def test_transformers_gives_the_trainers_validation_loss(folder, name):
    (_, first), *_, (_, last) = logged(folder / f"{name}-run", "val_loss")
    assert last < first - 1
    assert answers(folder, name)["loss"] == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize("name", RANDOM)
def test_an_export_has_the_models_logits_and_attention(folder, name):
    theirs = answers(folder, name)
    model = on_cpu(stored_model(name))
    assert theirs["class"] == RANDOM[name][0]
    np.testing.assert_allclose(theirs["logits"], model.logits(IDS), atol=2e-5)
    np.testing.assert_allclose(theirs["attention"], model.attention(IDS), atol=2e-5)


@pytest.mark.parametrize("name", RANDOM)
def test_an_export_has_the_trainers_gradients(folder, name):
    theirs = answers(folder, name)
    config, weights, *_ = model = stored_model(name)
    trainer = Trainer(exact_model(config, weights), 1, len(IDS) - 1, Recipe())
    step(trainer, np.array([IDS[:-1]], np.int32), np.array([IDS[1:]], np.int32))
    (kind,) = (kind for kind in BY_MODEL_TYPE.values() if kind.class_name == RANDOM[name][0])
    gradients = {
        part: rearrange(part, theirs[kind.prefix + their_name(part, kind)], config, kind, True)
        for part in weights
    }
    if RANDOM[name][0] != OURS:  # the chain rule divides by the temperature once more
        gradients = fold_temperature(model._replace(weights=gradients), "")
    for part, ours in trainer.grads.read().items():
        gradient = gradients[part]
        assert np.isfinite(gradient).all(), part
        np.testing.assert_allclose(gradient, ours, rtol=1e-4, atol=2e-5, err_msg=part)


def test_a_formula_export_takes_every_argument_as_the_stock_class_does(folder):
    stock, ours = answers(folder, "stock"), answers(folder, "ours")
    assert len(stock) > 15
    for call_name, expected in stock.items():
        np.testing.assert_allclose(ours[call_name], expected, atol=1e-5, err_msg=call_name)


@pytest.mark.parametrize("rope", [False, True])
@pytest.mark.parametrize(
    "case", ["packed", "spread", "padded", "by_place", "gap", "static", "booleans"]
)
def test_a_formulas_positions_follow_packing_padding_and_the_cache(folder, rope, case):
    found, expected = answers(folder, f"places{rope}")[case]
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_a_formula_export_cannot_do_is_refused_by_name(folder):
    names = ["attention_mask", "is_causal", "encoder_hidden_states", "QuantizedCache", "eager"]
    names.append("inputs_embeds")
    for name, message in zip(names, answers(folder, "placesTrue")["refusals"], strict=True):
        assert name in message


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_comparisons_of_positions_are_correctly_rounded_fp32(folder, precision):
    j = np.arange(PICKY.context, dtype=np.float32)
    i = j[:, None]
    heads = [i / 7 * 7 <= i - j / (i + 1) * (i + 1) + j, np.sqrt(i + j) ** 2 < i + j]
    tenth = np.float64(np.float32(0.1))
    steps = ((i / 10 // tenth + j) % 2 == 0) | (j / 10 % tenth < 0.05)
    expected = np.tril(heads) & (j < 257) & steps
    np.testing.assert_array_equal(answers(folder, "picky")[precision], expected)


def test_one_export_uses_every_operation_of_the_language():
    def operations(node):
        return {node.op}.union(*map(operations, node.args))

    assert operations(parse(EVERY_OP, ("a",)).body) >= values.MEANINGS.keys()


@pytest.mark.parametrize("name", RANDOM)
def test_an_export_generates_from_a_padded_batch_with_its_cache(folder, name):
    theirs = answers(folder, name)
    model = on_cpu(stored_model(name))
    assert theirs["fed"].tolist() == [5, 1, 1, 1]
    for row, prompt in enumerate([IDS[:5], IDS[:2]]):
        sample = model.generate(prompt, 4, temperature=0)
        assert theirs["generated"][row].tolist() == sample
        logits = model.logits(prompt + sample[:-1])[-4:]
        np.testing.assert_allclose(theirs["generated_logits"][row], logits, atol=2e-5)


@pytest.mark.parametrize("name", [name for name in RANDOM if RANDOM[name][1]])
def test_an_export_has_the_models_tokenizer(folder, name):
    theirs = answers(folder, name)
    ours = load_tokenizer(RANDOM[name][1])
    assert theirs["ids"].tolist() == ours.encode(TEXT)
    assert theirs["text"] == TEXT
    assert theirs["vocab_and_end"] == str([ours.vocab, ours.end_of_text])


@pytest.mark.parametrize("name", RANDOM)
def test_an_export_that_transformers_saved_again_is_the_same_model(folder, name):
    answers(folder, name)
    assert_same(load_model(str(folder / f"{name}-back")), load_model(str(folder / name)))


def test_a_size_under_two_names_is_read_as_transformers_reads_it(folder):
    ours = api.load(folder / "aliases", "cpu").attention(IDS)
    np.testing.assert_allclose(answers(folder, "aliases")["attention"], ours, atol=2e-5)


def test_the_manuals_conversion_of_a_nanogpt_checkpoint(folder):
    ours = api.load(folder / "converted", "cpu").logits([1, 2, 3])
    np.testing.assert_allclose(np.load(folder / "nanogpt.npy"), ours, atol=2e-5)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_api_gives_a_published_models_logits_and_attention(folder, name):
    theirs = answers(folder, f"published_{Path(name).name}")
    model = api.load(name, "cpu")
    ids = model.encode(SENTENCE)
    np.testing.assert_allclose(model.logits(ids), theirs["logits"], rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(model.attention(ids), theirs["attention"], atol=2e-5)
    assert model.losses(ids).mean() == pytest.approx(theirs["loss"], abs=2e-5)
    assert model.generate(ids[:5], 4, temperature=0) == theirs["generated"][0].tolist()
