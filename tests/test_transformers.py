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

import api
from data.tokenizer import NAMED, load_tokenizer
from model import formula
from model.config import Config
from model.hub import download
from model.huggingface import export_huggingface
from model.load import load_model

from .running import ROOT, call, logged, write_shard
from .test_formats import assert_same, on_cpu, random_model

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "transformers"])), reason="needs transformers"
)

IDS = [0, 1, 2, 1, 1, 0, 3, 2, 2]
TEXT = "a é\n\n aa  é"
BASE = Config(layers=2, heads=2, width=8, vocab=4, context=12, temperature=3.0, rope=False)
EVERY_OP = (
    "where(i - j < 3, tanh(s) * -a, sqrt(abs(s) + 1) / n) + min(s, 1) * max(-2, s) / H"
    " + sigmoid(s) ** h - ((s > 0) - (j >= 2)) * (s <= 1) + softplus(2) * log(i - j + exp(a))"
    " + (-2) ** 2 * relu(s) / 2 ** -1 ** 2"
)
OURS = "LlmcupyForCausalLM"
CHARACTERS = {"name": "characters", "vocab": 4, "characters": "a é\n"}
# Random models: the class that should run each, its tokenizer, and how it differs from BASE.
RANDOM = {
    "gpt2": ("GPT2LMHeadModel", NAMED["bytes"], {}),
    "characters": ("GPT2LMHeadModel", CHARACTERS, {}),
    "rotary": ("GPTNeoXForCausalLM", NAMED["gpt2"], {"rope": True}),
    "spelt_out": ("GPTNeoXForCausalLM", CHARACTERS, {"rope": True, "attention": "softmax( s )"}),
    "relu": (OURS, NAMED["gpt2"], {"rope": True, "attention": "relu", "alpha": 0.25}),
    "consmax": (OURS, NAMED["bytes"], {"attention": "consmax"}),
    "sum": (OURS, CHARACTERS, {"attention": "exp(s) / (c + sum)", "learn": (("c", 1.0),)}),
    "alibi": (OURS, None, {"attention": "softmax(s - (i - j) * 2**(-8 * (h + 1) / H))"}),
    "no_score": (OURS, None, {"attention": "1 / n"}),
    "every_op": (OURS, None, {"attention": EVERY_OP, "learn": (("a", 1.0),)}),
}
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
    return random_model(replace(BASE, vocab=vocab, **change), description)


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
    (folder / "jobs.json").write_text(json.dumps(dict(jobs)))
    manual = (ROOT / "docs/formats.md").read_text("utf-8")
    conversion = re.search(r"^    import torch\n(    .*\n|\n)*", manual, re.MULTILINE)[0]
    (folder / "convert.py").write_text(textwrap.dedent(conversion))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        script = ROOT / "tests/in_transformers.py"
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
    assert np.isfinite(theirs["gradients"]).all()


def test_one_export_uses_every_operation_of_the_language():
    def operations(node):
        return {node.op}.union(*map(operations, node.args))

    assert operations(formula.parse(EVERY_OP, ("a",)).body) >= formula.values.MEANINGS.keys()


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
