"""The head on a sample of the vocabulary."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.runtime.collective import GradientSum
from llmcupy.model.config import Config
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer
from llmcupy.run.check import rise

from ..helpers.models import (
    exact_model,
    limit_head_rows,
    model_on,
    random_batch,
    ranks_in_threads,
    relative_error,
    step,
)

SMALL = Config(1, 2, 16, vocab=700, context=8)
SAMPLED = Recipe(sampled_softmax=256)
STEPS = 1000
MIDDLE = 500


def sampled_step(trainer, inputs, targets, number=MIDDLE, lr=0.0, rank=0, ranks=1):
    trainer.softmax.prepare(targets, number, STEPS, rank, ranks)
    return step(trainer, inputs, targets, number, lr)


def counts_of(softmax, tokens):
    """For each token of the vocabulary, how many it stands for."""
    return np.bincount(tokens, np.exp(softmax.log_counts).repeat(128), len(softmax.by_frequency))


def test_targets_and_common_tokens_are_certain_and_the_rest_right_on_average():
    softmax = Trainer(
        exact_model(replace(SMALL, vocab=5000)), 2, 8, Recipe(sampled_softmax=1024)
    ).softmax
    common = np.arange(4000, 4400)
    softmax.count(np.concatenate([common, common, [-1, -1, -1, 5]]))
    targets = np.append(np.random.default_rng(0).integers(0, 200, 400) * 7, -1)
    counts = np.array([counts_of(softmax, softmax.draw(targets, number)) for number in range(2000)])
    assert (np.count_nonzero(counts, axis=1) == 1024).all()
    assert (counts[:, [*targets[:-1], *common]] == 1).all()
    np.testing.assert_allclose(counts.sum(1), 5000)
    np.testing.assert_allclose(counts.mean(0), 1, atol=0.03)


def test_the_loss_is_the_weighted_softmax_and_the_gradient_is_its_own():
    trainer = Trainer(exact_model(SMALL), 2, 8, SAMPLED)
    inputs, targets = map(np.copy, random_batch(SMALL, 2, 8))
    targets[0, 3] = -1
    counts = counts_of(trainer.softmax, trainer.softmax.draw(targets, MIDDLE))

    def sampled_losses(inputs, targets):
        Trainer.losses(trainer, inputs, targets)
        logits = trainer.network.x @ trainer.model.master.unpadded["wte"].T
        losses = np.log(np.exp(logits) @ counts) - logits[range(16), targets.ravel()]
        return losses * (targets.ravel() >= 0)

    loss, _ = sampled_step(trainer, inputs, targets)
    assert loss == pytest.approx(sampled_losses(inputs, targets).mean(), rel=1e-12)
    assert loss != pytest.approx(trainer.losses(inputs, targets).mean(), rel=1e-4)
    trainer.losses = sampled_losses
    for name, gradient in trainer.grads.read().items():
        direction = np.random.default_rng(2).normal(size=gradient.shape)
        slope = rise(trainer, (inputs, targets), name, 1e-6 * direction) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-8), name


def test_the_counts_bring_the_mean_gradient_near_that_of_the_whole_vocabulary():
    batch = random_batch(SMALL, 2, 8)
    whole, trainer = (Trainer(exact_model(SMALL), 2, 8, recipe) for recipe in (Recipe(), SAMPLED))
    step(whole, *batch)

    def error_of_the_mean():
        total = 0
        for number in range(MIDDLE, MIDDLE + 90):
            sampled_step(trainer, *batch, number)
            total += trainer.grads.flat
        return relative_error(total / 90, whole.grads.flat)

    corrected = error_of_the_mean()
    trainer.softmax.log_counts[:] = 0
    assert corrected < error_of_the_mean() / 5


@pytest.mark.parametrize(
    ("rows", "number"),
    [(2, 0), (2, STEPS - 1), (40, MIDDLE)],
    ids=["the first steps", "the last steps", "too many targets"],
)
def test_where_the_whole_vocabulary_is_scored(rows, number):
    whole, sampled = (Trainer(exact_model(SMALL), rows, 8, r) for r in (Recipe(), SAMPLED))
    inputs, targets = random_batch(SMALL, rows, 8)
    sampled_step(sampled, inputs, targets % 50)  # which must leave nothing behind
    assert sampled_step(sampled, inputs, targets, number) == step(whole, inputs, targets, number)
    np.testing.assert_array_equal(sampled.grads.flat, whole.grads.flat)


def test_a_small_vocabulary_is_not_sampled():
    assert Trainer(exact_model(replace(SMALL, vocab=256)), 2, 8, SAMPLED).softmax is None


def test_ranks_draw_what_micro_batches_draw():
    def train(comm=None):
        model = exact_model(SMALL)
        trainer = Trainer(model, 2, 8, SAMPLED, comm and GradientSum(model.ops, comm))
        rank, ranks = (comm.rank, 2) if comm else (0, 1)
        for number in range(MIDDLE, MIDDLE + 3):
            batch = [np.split(x, ranks)[rank] for x in random_batch(SMALL, 8, 8, seed=number)]
            sampled_step(trainer, *batch, number, 1e-2, rank, ranks)
        return model.master.flat

    np.testing.assert_allclose(ranks_in_threads(2, train)[0], train(), atol=1e-8)


def test_no_rank_samples_where_one_has_too_many_targets():
    def is_sampled(comm):
        model = exact_model(SMALL)
        trainer = Trainer(model, 40, 8, SAMPLED, GradientSum(model.ops, comm))
        inputs, targets = random_batch(SMALL, 40, 8)
        answers = []
        for own in targets % 50, targets if comm.rank else targets % 50:
            sampled_step(trainer, inputs, own, rank=comm.rank, ranks=2)
            answers.append(trainer.sampled is not None)
        return answers

    assert ranks_in_threads(2, is_sampled) == [[True, False]] * 2


def wte_errors(device, dtype, config, seq, recipe):
    """Of the loss and of wte's gradient, in two sampled steps and a whole one."""
    ours, exact = model_on(device, dtype, config)
    ours, exact = Trainer(ours, 2, seq, recipe), Trainer(exact, 2, seq, SAMPLED)
    for number in MIDDLE, MIDDLE + 1, STEPS - 1:
        batch = random_batch(config, 4, seq, seed=number)
        loss, expected = (sampled_step(trainer, *batch, number)[0] for trainer in (ours, exact))
        yield abs(loss / expected - 1)
        yield relative_error(ours.grads.read()["wte"], exact.grads.unpadded["wte"])


def test_the_plain_kernels_agree_with_numpy(device, monkeypatch):
    limit_head_rows(monkeypatch, 12)
    assert all(error < 1e-5 for error in wte_errors(device, np.float32, SMALL, 8, SAMPLED))


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 2**-5), (True, 0.15)])
def test_the_fused_kernels_agree_with_numpy(tensor_cores, fp8, tolerance, monkeypatch):
    if fp8 and tensor_cores.arch < 89:
        pytest.skip("this card has no FP8")
    limit_head_rows(monkeypatch, 48)
    config, recipe = Config(1, 2, 128, vocab=700), replace(SAMPLED, fp8=fp8)
    errors = list(wte_errors(tensor_cores, BF16, config, 32, recipe))
    assert max(errors[::2]) < 2**-7 and max(errors[1::2]) < tolerance
