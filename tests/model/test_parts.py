"""The parts of model/parts: their definitions, and all that they meet."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.model.config import Config
from llmcupy.model.decoder import Decoder
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import carry_weights, initial_weights
from llmcupy.model.parts import kv_shift
from llmcupy.model.step import Trainer

from ..helpers.devices import breadth
from ..helpers.models import (
    check_finite_differences,
    exact_model,
    model_on,
    random_batch,
    relative_error,
    rough_weights,
    step,
)

PARTS = ["kv_shift", "value_residual", "attention_gate"]
FOX = {"attention": "relu2-fox"}
ALL = dict.fromkeys(PARTS, True)
PLAIN = Config(3, 2, 12, vocab=11, context=40, end_of_text=3)
BY_DOCUMENT = {"attention": "softmax(where(same_doc, s - forget, -inf))", "end_of_text": 3}
each_and_all = pytest.mark.parametrize("parts", [*({name: True} for name in PARTS), ALL], ids=str)


def forward(model, ids, keep_layers=False):
    stream = model.stream(1, len(ids), gradients={} if keep_layers else None)
    stream.write_tokens(np.array([ids]), np.array([ids]))
    network = GPT2(stream)
    network.forward()
    return network


def logits_of(model, ids):
    return forward(model, ids).x @ model.master.unpadded["wte"].T


def test_the_parts_are_their_definitions():
    config = replace(PLAIN, rope=False, **ALL)
    weights = rough_weights(config)
    network = forward(exact_model(config, weights), [5, 1, 3, 7, 2], keep_layers=True)
    for layer, block in enumerate(network.blocks):
        own = {name.split(".")[-1]: x for name, x in weights.items() if f"h.{layer}." in name}
        x = block.attention.to_qkv.x
        q, k, v = np.split(x @ own["qkvw"].T + own["qkvb"], 3, axis=1)
        if layer == 0:
            first = v
        k = k + own["shift"][0] * (np.vstack([0 * k[:1], k[:-1]]) - k)
        v = v + own["shift"][1] * (np.vstack([0 * v[:1], v[:-1]]) - v)
        v = v + own["vmix"].repeat(6) * (first - v)
        np.testing.assert_allclose(block.attention.qkv.reshape(5, -1), np.hstack([q, k, v]))
        gate = 2 / (1 + np.exp(-x @ own["gatew"].T / 12**0.5))
        q, k, v = (each.reshape(5, 2, 6).swapaxes(0, 1) for each in (q, k, v))
        shares = np.tril(np.exp(q @ k.mT / 6**0.5))
        y = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        np.testing.assert_allclose(block.attention.y, (y * gate[..., None]).reshape(5, -1))


def test_their_first_values_and_groups():
    config = replace(PLAIN, **ALL)
    weights = initial_weights(config, 0)
    table = exact_model(config).table
    for name, shape, first in ("shift", (2, 12), 0.25), ("vmix", (2,), 0.5), ("gatew", (2, 12), 0):
        np.testing.assert_array_equal(weights[f"h.1.{name}"], np.full(shape, first), name)
        assert table[f"h.1.{name}"].group == "vector"  # so AdamW trains it, and never decays it


@each_and_all
@pytest.mark.parametrize(
    "others", [{}, FOX, BY_DOCUMENT | {"qk_norm": True}], ids=["plain", "fox", "documents"]
)
def test_gradients_by_finite_differences(parts, others):
    config = replace(PLAIN, **parts | others)
    check_finite_differences(config, random_batch(config, 2, 7), directions=1)


@each_and_all
def test_a_prefix_and_the_cache_give_the_whole_sequences_logits(parts):
    model = exact_model(replace(PLAIN, **parts | BY_DOCUMENT))
    ids = [5, 1, 4, 3, 7, 2, 3, 9, 8]
    whole = logits_of(model, ids)
    np.testing.assert_allclose(logits_of(model, ids[:5]), whole[:5], atol=1e-12)
    decoder = Decoder(model, 9)
    for _ in range(2):  # the second text must not see the end of the first
        decoder.reset()
        for end in 2, 3, 4, 6, 8, 9:
            np.testing.assert_allclose(
                decoder.feed(ids[decoder.length : end]), whole[end - 1], atol=1e-5
            )


def test_a_packed_document_equals_itself_alone():
    model = exact_model(replace(PLAIN, **ALL | BY_DOCUMENT))
    document = [3, 7, 2, 9]
    packed = logits_of(model, [5, 1, 4, *document])
    np.testing.assert_allclose(packed[3:], logits_of(model, document), atol=1e-10)


@each_and_all
def test_added_to_a_trained_model_they_change_nothing(parts):
    weights, config = rough_weights(PLAIN), replace(PLAIN, **parts)
    changed = exact_model(config, carry_weights(weights, PLAIN, config))
    ids = [5, 1, 4, 3, 7]
    np.testing.assert_allclose(
        logits_of(changed, ids), logits_of(exact_model(PLAIN, weights), ids), atol=1e-12
    )


def test_forget_is_its_definition():
    config = replace(PLAIN, attention="fox")
    weights = rough_weights(config)
    attention = forward(exact_model(config, weights), [5, 1, 3, 7, 2], True).blocks[1].attention
    logits = attention.to_qkv.x @ weights["h.1.forgetw"].T / 12**0.5 + weights["h.1.forgetb"]
    rates = np.log1p(np.exp(logits))
    q, k, v = attention.qkv[0].swapaxes(0, 1)
    for i, h in np.ndindex(5, 2):
        faded = [q[i, h] @ k[j, h] / 6**0.5 - rates[j + 1 : i + 1, h].sum() for j in range(i + 1)]
        expected = np.exp(faded) / np.exp(faded).sum() @ v[: i + 1, h]
        np.testing.assert_allclose(attention.y.reshape(5, 2, 6)[i, h], expected)


@pytest.mark.parametrize(("fixed", "gated"), [("alibi", "fox"), ("relu2-alibi", "relu2-fox")])
def test_forget_starts_as_alibi_also_in_a_trained_model(fixed, gated):
    old, new = replace(PLAIN, attention=fixed), replace(PLAIN, attention=gated)
    old, new = (replace(config, temperature=2.0) for config in (old, new))
    trained, ids = rough_weights(old), [5, 1, 4, 3, 7]
    carried = carry_weights(trained, old, new)
    expected = logits_of(exact_model(old, trained), ids)
    np.testing.assert_allclose(logits_of(exact_model(new, carried), ids), expected, atol=1e-6)
    for name in "h.2.forgetw", "h.2.forgetb":
        np.testing.assert_array_equal(initial_weights(new, 0)[name], carried[name])


def test_a_learned_scalar_hides_the_name_forget():
    config = replace(PLAIN, attention="softmax(s * forget)", learn=[("forget", 1.0)])
    assert not any("forget" in name for name in initial_weights(config, 0))


def gradients(model, recipe, batch=2, seq=48):
    """Of a second step. The first finds FP8's scales, and records the graphs."""
    trainer = Trainer(model, batch, seq, recipe)
    for _ in range(2):
        step(trainer, *random_batch(model.config, 4, seq))
    return trainer.grads.read()


def errors_of(ours, expected):
    """Where nothing is expected, as of the first layer's vmix without a shift, nothing may come."""
    assert not any(ours[name].any() for name in ours if not expected[name].any())
    return {name: relative_error(ours[name], x) for name, x in expected.items() if x.any()}


def test_micro_batches_add_up():
    config = replace(PLAIN, **ALL | FOX)
    whole, halves = (gradients(exact_model(config), Recipe(dropout=0.1), b, 9) for b in (4, 2))
    for name, gradient in whole.items():
        np.testing.assert_allclose(halves[name] / 2, gradient, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    "place", ["attention_input", "q", "k", "v", "attention_output", "mlp_input"]
)
def test_parts_can_follow_each_other_at_every_place(place, monkeypatch):
    def add_two(stream, block):
        for row in 0, 1:
            block.insert(place, kv_shift.Shift(stream, kv_shift.shares(stream).row(row)))

    monkeypatch.setattr(kv_shift, "add", add_two)
    config = replace(PLAIN, kv_shift=True, attention_gate=True, qk_norm=True)
    check_finite_differences(config, random_batch(config, 2, 7), directions=1)


WIDE = replace(PLAIN, layers=2, heads=1, width=64, context=48, qk_norm=True, **ALL)
FORGETTING = replace(WIDE, attention="fox")
# With one head, vmix's gradient is a single sum of terms that may all but cancel.
HEADS = replace(WIDE, heads=4, width=256)
OTHERS = [
    WIDE,
    replace(HEADS, **FOX),
    replace(HEADS, attention="relu", temperature=4.0, kv_shift=False, qk_norm=False),
    replace(HEADS, heads=2, rope=False, value_residual=False, **BY_DOCUMENT),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (BF16, 2**-4)])
@pytest.mark.parametrize("config", [FORGETTING, *breadth(*OTHERS)])
def test_steps_and_the_cache_on_the_kernels(tensor_cores, config, dtype, tolerance):
    if dtype != BF16 and tensor_cores.hopper:
        pytest.skip("fp32 has no Hopper kernels")
    model, exact = model_on(tensor_cores, dtype, config)
    expected = gradients(exact, Recipe())
    for name, error in errors_of(gradients(model, Recipe()), expected).items():
        assert error < tolerance, name

    ids = random_batch(WIDE, 1, 40)[0][0].tolist()
    whole, decoder = logits_of(exact, ids), Decoder(model, 40)
    for end in 35, 36, 37, 40:
        assert (
            relative_error(decoder.feed(ids[decoder.length : end]), whole[end - 1]) < tolerance / 2
        )


@pytest.mark.parametrize("config", [FORGETTING, *breadth(*OTHERS)])
def test_fp8_is_as_near_the_exact_gradient_as_without_them(tensor_cores, config):
    if tensor_cores.arch < 89:
        pytest.skip("this card has no FP8")
    model, exact = model_on(tensor_cores, BF16, config)
    expected = gradients(exact, Recipe())
    in_numpy = Model(config, Backend(np.float64), exact.master.read())
    for each in model, in_numpy:
        ours = gradients(each, Recipe(fp8=True))
        errors = {name: x for name, x in errors_of(ours, expected).items() if ours[name].size > 1}
        # forgetb's terms may all but cancel, so FP8's noise in them is held against their own size.
        # That is the norm of forgetw's gradient, which sums the same terms with other signs.
        for name in [name for name in ours if name.endswith("forgetb")]:
            size = np.linalg.norm(expected[name.replace("forgetb", "forgetw")])
            errors[name] = np.linalg.norm(ours[name] - expected[name]) / size
        assert np.median(list(errors.values())) < 2**-2 and max(errors.values()) < 0.4, errors
