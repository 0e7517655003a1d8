"""Dropout: its masks, its gradient, and the kernels against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from kernels import dropout
from kernels.interface import Dropout
from kernels.runtime.device import BF16
from model.config import Config
from model.optimizer import Recipe
from model.step import Trainer

from ..helpers.models import VARIANTS, exact_model, model_on, random_batch, relative_error, step
from ..helpers.twins import FP32, Twins, dtypes

RECIPE = Recipe(dropout=0.3, seed=2**40 + 7)


def test_the_generator_gives_the_known_answer_of_random123():
    counter = [np.array([word]) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    words = dropout.philox(counter, 0xA4093822, 0x299F31D0)
    assert words.tolist() == [[0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]]


def test_masks_drop_their_share_and_are_independent():
    mask = Dropout(0.25, 3, 64, np.array([1, 2, 0], np.uint32), np.empty((512, 256)))
    factors = dropout.factors(mask)
    assert set(np.unique(factors)) == {0, 1 / 0.75}
    assert (factors == 0).mean() == pytest.approx(0.25, abs=0.005)
    others = [np.roll(factors, shift) for shift in (1, 8, 256, 64 * 256)]
    others.append(dropout.factors(replace(mask, place=4)))
    for counters in ([2, 2, 0], [1, 3, 0], [1, 2, 8]):
        others.append(dropout.factors(replace(mask, counters=np.array(counters, np.uint32))))
    for other in others:
        assert abs(np.corrcoef(factors.reshape(-1), other.reshape(-1))[0, 1]) < 0.012


def test_it_drops_the_embeddings_and_each_branch_with_its_bias():
    config = VARIANTS[0]
    trainer = Trainer(exact_model(config), 3, 7, 0.0, recipe=RECIPE)
    inputs, targets = random_batch(config, 3, 7)
    step(trainer, inputs, targets)
    acts, params = trainer.step_acts, trainer.model.params
    masks = [norm.dropout for a in acts.layers for norm in (a.norm1, a.norm2)]
    masks.append(acts.final_norm.dropout)
    assert len({mask.place for mask in masks}) == 5
    kept = map(dropout.factors, masks)
    x = (params.wte[inputs] + params.wpe[:7]).reshape(21, -1) * next(kept)
    for p, a in zip(params.layers, acts.layers, strict=True):
        np.testing.assert_allclose(a.norm1.x, x, atol=1e-12)
        x += (a.attention.att @ p.attprojw.T + p.attprojb) * next(kept)
        x += (a.mlp.gelu @ p.fcprojw.T + p.fcprojb) * next(kept)
    np.testing.assert_allclose(acts.final_norm.x, x, atol=1e-12)


def test_finite_differences_for_every_parameter():
    config = VARIANTS[0]
    trainer = Trainer(exact_model(config), 3, 7, 0.0, recipe=RECIPE)
    batch, rng, h = random_batch(config, 3, 7), np.random.default_rng(2), 1e-6
    step(trainer, *batch)
    for name, gradient in trainer.grads.read().items():
        weight = trainer.model.master.unpadded[name]
        direction = rng.normal(size=weight.shape)
        weight += h * direction
        above, _ = step(trainer, *batch)
        weight -= 2 * h * direction
        below, _ = step(trainer, *batch)
        weight += h * direction
        slope = (above - below) / (2 * h)
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-8), name


def test_steps_and_seeds_differ_and_validation_drops_nothing():
    config = VARIANTS[0]
    batch = random_batch(config, 3, 7)
    plain, first, second = (
        Trainer(exact_model(config), 3, 7, 0.0, recipe=recipe)
        for recipe in (Recipe(), RECIPE, replace(RECIPE, seed=8))
    )
    losses = [
        step(plain, *batch),
        step(first, *batch),
        step(first, *batch, 1),
        step(second, *batch),
    ]
    assert len(set(losses)) == 4
    assert step(first, *batch) == losses[1]
    np.testing.assert_array_equal(first.losses(*batch), plain.losses(*batch))


@dtypes
@pytest.mark.parametrize(("C", "skip"), [(768, True), (768, False), (37, True)])
def test_layernorm_with_a_mask(device, dtype, C, skip):
    t, rows = Twins(device, dtype), 35
    counters, dropped = t.given([2**32 - 1, 9, 5], np.uint32), t.poisoned(rows, C)
    mask = SimpleNamespace(
        device=Dropout(0.3, 4, 7, counters.device, dropped.device),
        exact=Dropout(0.3, 4, 7, counters.exact, dropped.exact),
    )
    out, stats = t.poisoned(rows, C), t.poisoned(rows, 2, dtype=FP32)
    x, gain = t.random(rows, C, mean=1), t.random(C)
    branch = (t.random(rows, C), t.random(C)) if skip else (None, None)
    t.run("residual_layernorm_forward", out, stats, x, *branch, gain, t.random(C), mask)
    t.check(x=x, stats=stats)
    t.check(roundings=2, out=out)
    dx = t.random(rows, C)
    dx_bias, dgain, dbias = (t.gradient(C, add=skip) for _ in range(3))
    inputs = t.random(rows, C), dx, x, stats, gain
    t.run("residual_layernorm_backward", dx, dx_bias, dgain, dbias, *inputs, skip, mask)
    np.testing.assert_array_equal(t.arena.get(dropped.device) == 0, dropped.exact == 0)
    t.check(dx=dx, dropped=dropped, dx_bias=dx_bias, dgain=dgain, dbias=dbias)


@pytest.mark.parametrize(
    ("dtype", "config", "seq", "tolerance"),
    [(FP32, VARIANTS[0], 7, 1e-5), (BF16, Config(2, 1, 64, vocab=37), 33, 2**-5)],
)
def test_steps_against_the_reference(device, dtype, config, seq, tolerance):
    models = model_on(device, dtype, config)
    ours, exact = (Trainer(model, 2, seq, 0.1, recipe=RECIPE) for model in models)
    for number in range(2):  # on a card the second is a graph's replay
        batch = random_batch(config, 4, seq, seed=number)
        expected = step(exact, *batch, number)
        assert step(ours, *batch, number) == pytest.approx(expected, rel=tolerance / 4)
        for name, gradient in ours.grads.read().items():
            assert relative_error(gradient, exact.grads.unpadded[name]) < tolerance, name
