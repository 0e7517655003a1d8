"""Dropout: its masks, its gradient, and the kernels against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels import dropout
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.dropout import Dropout, Mask
from llmcupy.model.config import Config
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer

from ..helpers.models import VARIANTS, check_steps, exact_model, random_batch, step
from ..helpers.twins import FP32, Twins, check_residual_layernorm, dtypes

RECIPE = Recipe(dropout=0.3, seed=2**40 + 7)


def test_the_generator_gives_the_known_answer_of_random123():
    counter = [np.array([word]) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    words = dropout.philox(counter, 0xA4093822, 0x299F31D0)
    assert words.tolist() == [[0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]]


def factors_of(mask, shape=(512, 256)):
    factors = np.ones(shape)
    Dropout().dropout(factors, factors, None, mask)
    return factors


def test_masks_drop_their_share_and_are_independent():
    mask = Mask(0.25, 3, 64, np.array([1, 2, 0], np.uint32))
    factors = factors_of(mask)
    assert set(np.unique(factors)) == {0, 1 / 0.75}
    assert (factors == 0).mean() == pytest.approx(0.25, abs=0.005)
    others = [np.roll(factors, shift) for shift in (1, 8, 256, 64 * 256)]
    others.append(factors_of(mask._replace(place=4)))
    for counters in ([2, 2, 0], [1, 3, 0], [1, 2, 8]):
        others.append(factors_of(mask._replace(counters=np.array(counters, np.uint32))))
    for other in others:
        assert abs(np.corrcoef(factors.reshape(-1), other.reshape(-1))[0, 1]) < 0.012


def test_it_drops_the_embeddings_and_each_branch_with_its_bias():
    config = VARIANTS[0]
    trainer = Trainer(exact_model(config), 3, 7, RECIPE)
    inputs, targets = random_batch(config, 3, 7)
    step(trainer, inputs, targets)
    network, weights = trainer.network, trainer.model.master.unpadded
    norms = [norm for block in network.blocks for norm in (block.norm1, block.norm2)]
    masks = [norm.branch.mask for norm in [*norms, network.final_norm]]
    assert len({mask.place for mask in masks}) == 5
    kept = (factors_of(mask, (21, config.width)) for mask in masks)
    x = (weights["wte"][inputs] + weights["wpe"][:7]).reshape(21, -1) * next(kept)
    for block in network.blocks:
        np.testing.assert_allclose(block.norm1.norm.x, x, atol=1e-12)
        for part, last in (
            (block.attention, block.attention.projection),
            (block.mlp, block.mlp.down),
        ):
            x += (last.x @ last.weight.value.T + part.bias.value) * next(kept)
    np.testing.assert_allclose(network.final_norm.norm.x, x, atol=1e-12)


def test_finite_differences_for_every_parameter():
    config = VARIANTS[0]
    trainer = Trainer(exact_model(config), 3, 7, RECIPE)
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
        Trainer(exact_model(config), 3, 7, recipe)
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
    t = Twins(device, dtype)
    check_residual_layernorm(t, 35, C, skip, mask_of(t))


def mask_of(t):
    return Mask(0.3, 4, 7, t.given([2**32 - 1, 9, 5], np.uint32))


@dtypes
@pytest.mark.parametrize(("C", "biased"), [(37, True), (1100, False)])
def test_the_kernel_drops_what_numpy_drops(device, dtype, C, biased):
    t = Twins(device, dtype)
    t.ops = CudaBackend(device, dtype)
    out = t.poisoned(35, C)
    t.run("dropout", out, t.random(35, C, mean=9), t.random(C) if biased else None, mask_of(t))
    np.testing.assert_array_equal(t.arena.get(out.device) == 0, out.exact == 0)
    t.check(out=out)


@pytest.mark.parametrize(
    ("dtype", "config", "seq", "tolerance"),
    [(FP32, VARIANTS[0], 7, 1e-5), (BF16, Config(2, 1, 64, vocab=37), 33, 2**-5)],
)
def test_steps_against_the_reference(device, dtype, config, seq, tolerance):
    check_steps(device, dtype, config, seq, tolerance, RECIPE)
