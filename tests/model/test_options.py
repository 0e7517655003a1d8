"""The gallery of docs/attention.md, and what each option around attention means."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from llmcupy import api
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.rotary import rotary_table
from llmcupy.model import decoder
from llmcupy.model.formats.files import StoredModel
from llmcupy.model.formats.load import load_model
from llmcupy.model.sampling import Sampler

from ..helpers import ROOT
from ..helpers.models import (
    check_finite_differences,
    exact_model,
    gelu_and_slope,
    random_batch,
    rough_weights,
    scorer_of,
    whole_logits,
    with_everything,
)
from ..helpers.running import TINY, call, logged, workspace  # noqa: F401

PAGE = (ROOT / "docs/attention.md").read_text(encoding="utf-8")
GALLERY = PAGE.partition("## The gallery")[2].partition("\n## ")[0]
LINES = re.findall(r"^    python train.py (.*)", GALLERY, re.MULTILINE)
LINES = [line.replace(r"\n\n", "dog") for line in LINES]  # a --separator that the tests' text has
DOCUMENTS = with_everything(attention="softmax(where(same_doc, s, -inf))", learn=())


def test_the_gallery_has_18_attentions_with_their_sources():
    assert len(re.findall(r"^    # \d+\. .*\(.*20\d\d\)", GALLERY, re.MULTILINE)) == 18
    assert len(LINES) >= 18


@pytest.mark.parametrize("line", LINES)
def test_a_line_of_the_gallery_trains_with_the_right_gradient(line):
    call(f"{TINY} -x 3 -o run", *shlex.split(line))
    (_, before), (_, after) = logged("run", "val_loss")
    assert after < before

    # Windows and chunks shrink until they hide some of 9 keys, and documents get short.
    config = load_model("run").config
    attention = re.sub(r"\b(128|256|512)\b", "3", config.attention)
    config = replace(config, attention=attention, vocab=7, end_of_text=3)
    check_finite_differences(config, random_batch(config, 2, 9), directions=1)


def test_only_the_first_pairs_turn():
    table = rotary_table(5, 1, 16, fraction=0.25, base=100.0)[0]
    angles = [5, 5 / 10, 0, 0, 0, 0, 0, 0]
    np.testing.assert_allclose(table, np.stack([np.cos(angles), np.sin(angles)], -1))


def test_with_no_positions_one_layer_sees_no_order():
    config = with_everything(attention="softmax", learn=(), layers=1, rope_fraction=0.0, width=6)
    scorer = scorer_of(exact_model(config), 2, 12)
    inputs = np.array([[*range(11), 5], [*reversed(range(11)), 5]])
    losses = scorer.losses(inputs, np.ones_like(inputs))
    assert losses[0, -1] == pytest.approx(losses[1, -1], rel=1e-12)


def test_qk_norm_forgets_the_lengths_of_q_and_k():
    config, weights = with_everything(), rough_weights(with_everything())
    longer = {name: weight.copy() for name, weight in weights.items()}
    for name in "h.0.qkvw", "h.0.qkvb":
        longer[name][: 2 * config.width] *= 7
    batch = random_batch(config, 2, 9)
    losses = [scorer_of(exact_model(config, w), 2, 9).losses(*batch) for w in (weights, longer)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_each_activation_means_its_own_values():
    x = np.array([-2.0, 0, 3])
    np.testing.assert_equal(gelu_and_slope(x, "relu"), ([0, 0, 3], [0, 0, 1]))
    np.testing.assert_equal(gelu_and_slope(x, "relu2"), ([0, 0, 9], [0, 0, 6]))
    np.testing.assert_equal(gelu_and_slope(x, "x if x > 0 else x / 2"), ([-1, 0, 3], [0.5, 0.5, 1]))


def test_an_end_of_text_begins_a_document():
    model = api.Model(StoredModel(DOCUMENTS, rough_weights(DOCUMENTS), None), Backend())
    ids = [1, 2, 3, 4, 5, 3, 3, 6]
    documents = np.array([0, 0, 1, 1, 1, 2, 3, 3])
    assert ((model.attention(ids) > 0) == np.tril(documents[:, None] == documents)).all()
    np.testing.assert_allclose(model.logits(ids)[2:], model.logits(ids[2:]), atol=1e-5)


def test_each_layer_knows_its_number():
    config = with_everything(attention="layer + layers / 10", learn=())
    model = api.Model(StoredModel(config, rough_weights(config), None), Backend())
    np.testing.assert_allclose(model.attention([1, 2])[:, 0, 1, 0], [0.2, 1.2], rtol=1e-6)


def test_documents_last_across_feeds_and_when_the_context_slides(monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_ROWS", 2)
    model = exact_model(DOCUMENTS)
    cache, seen, feeds = decoder.Decoder(model, 6), [], []
    feed = cache.feed

    def checked_feed(tokens):
        seen[cache.length :] = tokens
        logits = feed(tokens)
        np.testing.assert_allclose(logits, whole_logits(model, seen)[-1], atol=1e-6)
        feeds.append(len(tokens))
        return logits

    monkeypatch.setattr(cache, "feed", checked_feed)
    sampler = Sampler(vocab=5, seed=0, temperature=100)
    sample = list(sampler.generate(cache, [1, 3, 2, 2, 3], 24))
    assert sample.count(3) > 2 and feeds.count(6) > 2
