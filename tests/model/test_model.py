"""First link of the chain of trust: float64 finite differences prove the reference and wiring."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from llmcupy.kernels.attention import AttentionWeights, scores_of
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.formula.names import NAMED
from llmcupy.kernels.rotary import rotary_table
from llmcupy.model.config import Config
from llmcupy.model.decoder import Decoder
from llmcupy.model.optimizer import Recipe, learning_rate
from llmcupy.model.parameters import carry_weights, initial_weights, shapes, tensors
from llmcupy.model.step import Trainer

from ..formulas import call_of, randoms
from ..helpers.models import (
    DECAY,
    VARIANTS,
    check_finite_differences,
    exact_model,
    limit_head_rows,
    random_batch,
    rough_weights,
    step,
    tiny,
    variants,
    whole_logits,
    with_everything,
)

FORMULAS = [*list(NAMED)[2:], *randoms(range(2))]
with_formulas = pytest.mark.parametrize(
    "config",
    VARIANTS + [tiny(name, True) for name in FORMULAS] + [with_everything()],
    ids=[f"{c.attention}-rope{c.rope:d}" for c in VARIANTS] + [*FORMULAS, "everything"],
)


@with_formulas
def test_finite_differences_for_every_parameter(config, monkeypatch):
    limit_head_rows(monkeypatch, 8)  # 21 rows: two whole chunks and a short one
    check_finite_differences(
        config, random_batch(config, 3, 7), directions=3 if config in VARIANTS else 1
    )


@variants
def test_attention_follows_its_formula(config):
    T, H, D = 5, config.heads, config.head_size
    ops, rng = Backend(np.float64), np.random.default_rng(0)
    x, qkv, out = rng.normal(size=(T, 3 * H * D)), np.empty((1, T, 3, H, D)), np.empty((T, H * D))
    ops.qkv_forward(qkv, x, np.eye(3 * H * D), 0, rotary_table(0, T, D) if config.rope else None)
    ops.attention_forward(out, None, qkv, call_of(config))

    def turned(x, t):
        angle = config.rope * t * 10000 ** (-2 * (np.arange(D) % (D // 2)) / D)
        return x * np.cos(angle) + np.concatenate([-x[D // 2 :], x[: D // 2]]) * np.sin(angle)

    for i, head in np.ndindex(T, H):
        q, k, v = x.reshape(T, 3, H, D)[:, :, head].swapaxes(0, 1)
        s = np.array(
            [turned(q[i], i) @ turned(k[j], j) / (math.sqrt(D) * 1.7) for j in range(i + 1)]
        )
        w = (
            np.maximum(s, 0) / (i + 1) ** 0.6
            if config.attention == "relu"
            else np.exp(s) / np.exp(s).sum()
        )
        np.testing.assert_allclose(out.reshape(T, H, D)[i, head], w @ v[: i + 1], atol=1e-12)


@with_formulas
def test_a_prefix_and_the_cache_give_the_logits_of_the_whole_sequence(config):
    model, (inputs, _) = exact_model(config), random_batch(config, 1, 9)
    whole, decoder = whole_logits(model, inputs[0]), Decoder(model, 9)
    np.testing.assert_allclose(whole_logits(model, inputs[0, :4]), whole[:4], atol=1e-12)
    for end in (3, 4, 5, 8, 9):
        np.testing.assert_allclose(
            decoder.feed(inputs[0, decoder.length : end].tolist()), whole[end - 1], atol=1e-6
        )
    with pytest.raises(ValueError, match="cache of 9"):
        decoder.feed([1])


@pytest.mark.parametrize(
    ("name", "weigh"),
    [
        ("relu2", lambda s, n, h: np.maximum(s, 0) ** 2 / (1 + (np.maximum(s, 0) ** 2).sum())),
        ("sigmoid", lambda s, n, h: 1 / (1 + n * np.exp(-s))),
        ("softplus", lambda s, n, h: np.log1p(np.exp(s)) / (1 + np.log1p(np.exp(s)).sum())),
        ("consmax", lambda s, n, h: np.exp(s - (2 + h)) / (100 + h)),
        ("(h + 1) / H * j / (i + 2)", lambda s, n, h: (h + 1) / 2 * np.arange(n) / (n + 1)),
    ],
)
def test_each_name_means_its_own_weights(name, weigh):
    config = tiny(name, rope=False)
    q, k = np.random.default_rng(0).normal(size=(2, 2, 5, 6))
    learned = np.array([[2.0, 3.0], [100.0, 101.0]]) if config.learn else None
    weights = AttentionWeights(scores_of(q, k), call_of(config, learned=learned)).w
    for head, i in np.ndindex(2, 5):
        s = k[head, : i + 1] @ q[head, i] / (math.sqrt(6) * 1.7)
        np.testing.assert_allclose(weights[head, i, : i + 1], weigh(s, i + 1, head))
        assert not weights[head, i, i + 1 :].any()


def test_learned_scalars_count_in_the_norm_and_are_not_decayed():
    config = tiny("consmax", rope=True)
    batch = random_batch(config, 2, 7)
    after = []
    for decay in (0.0, 0.5):
        trainer = Trainer(exact_model(config), 2, 7, Recipe(decay))
        _, norm = step(trainer, *batch, 0, 0.01)
        assert norm == pytest.approx(np.linalg.norm(trainer.grads.flat), rel=1e-12)
        after.append(trainer.model.master.read()["h.1.learned"])
    np.testing.assert_array_equal(*after)
    np.testing.assert_allclose(
        abs(after[0] - rough_weights(config)["h.1.learned"]), 0.01, rtol=0.01
    )


def test_a_loaded_model_keeps_scalars_by_name_and_starts_the_new_ones():
    old = tiny("consmax", rope=True)
    new = replace(old, attention="sigmoid(a * s + b)", learn=(("a", 1), ("b", -6)))
    weights = rough_weights(old)
    a, b = carry_weights(weights, old, new)["h.1.learned"]
    assert (a == 1).all() and (b == weights["h.1.learned"][0]).all()
    plain = tiny("softmax", rope=True)
    assert carry_weights(weights, old, plain).keys() == tensors(plain).keys()
    assert (carry_weights(rough_weights(plain), plain, new)["h.0.learned"][1] == -6).all()


def test_micro_batches_add_up_to_the_whole_batch():
    batch = random_batch(VARIANTS[0], 6, 7)
    whole, split = (Trainer(exact_model(VARIANTS[0]), size, 7, DECAY) for size in (6, 2))
    for number in range(2):
        assert step(split, *batch, number, 1e-2) == pytest.approx(
            step(whole, *batch, number, 1e-2), rel=1e-9
        )
    np.testing.assert_allclose(split.model.master.flat, whole.model.master.flat, atol=1e-8)


@pytest.mark.parametrize("settings", [(), (0.8, 0.99, 0.25), (0.0, 0.5, 0)])
def test_adamw_clips_and_decays_only_matrices(settings):
    config = VARIANTS[0]
    beta1, beta2, clip = settings or (0.9, 0.95, 1)
    weights, batch = rough_weights(config), random_batch(config, 2, 7)
    trainer = Trainer(exact_model(config), 2, 7, Recipe(0.3, *settings))
    m, v = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t in (1, 2, 3):
        _, norm = step(trainer, *batch, t - 1, 0.01)
        grads = trainer.grads.read()
        assert 1 < norm == pytest.approx(math.sqrt(sum((g**2).sum() for g in grads.values())))
        for name, w in weights.items():
            g = grads[name] * clip / norm if clip else grads[name]
            m[name] = beta1 * m[name] + (1 - beta1) * g
            v[name] = beta2 * v[name] + (1 - beta2) * g**2
            w -= 0.01 * (
                m[name] / (1 - beta1**t) / (np.sqrt(v[name] / (1 - beta2**t)) + 1e-8)
                + 0.3 * w * (w.ndim == 2)
            )
            np.testing.assert_allclose(trainer.model.master.unpadded[name], w, atol=1e-10)


def test_a_bucket_is_final_when_it_is_announced():
    seen = []
    ranks = mock.Mock(ranks=1, rank=0, start=lambda bucket: seen.append(bucket.copy()))
    trainer = Trainer(exact_model(VARIANTS[0]), 2, 7, DECAY, ranks)
    step(trainer, *random_batch(VARIANTS[0], 2, 7))
    *buckets, _loss = seen
    np.testing.assert_array_equal(np.concatenate(buckets[::-1]), trainer.grads.flat)


def test_the_tensors_have_llmcs_names_order_and_shapes():
    layer = {"ln1w": (12,), "ln1b": (12,), "qkvw": (36, 12), "qkvb": (36,)}
    layer |= {"attprojw": (12, 12), "attprojb": (12,), "ln2w": (12,), "ln2b": (12,)}
    layer |= {"fcw": (48, 12), "fcb": (48,), "fcprojw": (12, 48), "fcprojb": (12,)}
    for name, more in ("softmax", {}), ("consmax", {"learned": (2, 2)}):
        expected = [("wte", (37, 12)), ("wpe", (9, 12))]
        for number in range(2):
            expected += [(f"h.{number}.{key}", shape) for key, shape in (layer | more).items()]
        expected += [("lnfw", (12,)), ("lnfb", (12,))]
        assert list(shapes(tiny(name, rope=False)).items()) == expected
    assert "wpe" not in shapes(tiny("softmax", rope=True))


def test_first_weights():
    config = Config(8, 2, 128, vocab=500, rope=False)
    weights = initial_weights(config, 1)
    assert weights["h.3.fcw"].std() == pytest.approx(0.02, rel=0.02)
    assert weights["h.3.fcprojw"].std() == pytest.approx(0.005, rel=0.02)
    assert (weights["lnfw"] == 1).all() and not weights["h.0.qkvb"].any()
    for name, same in initial_weights(replace(config, attention="relu", rope=True), 1).items():
        np.testing.assert_array_equal(same, weights[name])
    assert not np.array_equal(initial_weights(config, 2)["wte"], weights["wte"])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [0.5, 1, 0.55, 0.1]),
        ("linear", [0.5, 1, 0.55, 0.1]),
        ("constant", [0.5, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 0.1]),
        ("trapezoid", [0.5, 1, 1, 0.1]),
    ],
)
def test_schedules(schedule, expected):
    assert [
        learning_rate(s, 100, 1.0, 10, schedule, 0.1) for s in (4, 10, 55, 100)
    ] == pytest.approx(expected)


def test_schedules_between_their_landmarks():
    schedules = ("cosine", "linear", "wsd", "trapezoid")
    rates = [learning_rate(85, 100, 1.0, 10, schedule, 0.0) for schedule in schedules]
    assert rates == pytest.approx([(1 - math.sqrt(0.75)) / 2, 1 / 6, 0.5, 1 / 3])
