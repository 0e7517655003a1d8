"""The head on a sample of the vocabulary."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.runtime.collective import GradientSum
from llmcupy.model import sampled_softmax
from llmcupy.model.config import Config
from llmcupy.model.optimizer import Recipe
from llmcupy.model.sampled_softmax import draw
from llmcupy.model.step import Trainer
from llmcupy.run.check import rise

from ..helpers.models import (
    check_steps,
    exact_model,
    limit_head_rows,
    model_on,
    random_batch,
    ranks_in_threads,
    relative_error,
    step,
)

SMALL = Config(1, 2, 16, vocab=700, context=8)
SAMPLED = Recipe(sampled_softmax=256, steps=100)


def counts_of(sample, vocab):
    """For each token, how many it stands for."""
    return np.bincount(sample.tokens, np.exp(np.repeat(sample.log_counts, 128)), vocab)


def test_a_sample_has_each_target_once_and_is_right_on_average():
    targets = np.random.default_rng(0).integers(-1, 200, 400) * 7
    targets[targets < 0] = -1
    scored = targets >= 0
    assert not scored.all()
    samples = [draw(targets, 5000, 512, number) for number in range(2000)]
    for sample in samples[:50]:
        assert len(set(sample.tokens)) == 512
        np.testing.assert_array_equal(sample.tokens[sample.targets[scored]], targets[scored])
        assert (sample.targets[~scored] == -1).all()
        assert (counts_of(sample, 5000)[targets[scored]] == 1).all()
        assert counts_of(sample, 5000).sum() == pytest.approx(5000)
    mean = np.mean([counts_of(sample, 5000) for sample in samples], axis=0)
    np.testing.assert_allclose(mean, 1, atol=0.03)


def test_the_loss_is_the_weighted_softmax_and_the_gradient_is_its_own():
    trainer = Trainer(exact_model(SMALL), 2, 8, SAMPLED)
    inputs, targets = random_batch(SMALL, 2, 8)
    counts = counts_of(draw(targets.ravel(), 700, 256, number=0), 700)

    def sampled_losses(inputs, targets):
        Trainer.losses(trainer, inputs, targets)
        logits = trainer.network.x @ trainer.model.master.unpadded["wte"].T
        return np.log(np.exp(logits) @ counts) - logits[range(16), targets.ravel()]

    loss, _ = step(trainer, inputs, targets)
    assert loss == pytest.approx(sampled_losses(inputs, targets).mean(), rel=1e-12)
    assert loss != pytest.approx(trainer.losses(inputs, targets).mean(), rel=1e-4)
    trainer.losses = sampled_losses
    for name, gradient in trainer.grads.read().items():
        direction = np.random.default_rng(2).normal(size=gradient.shape)
        slope = rise(trainer, (inputs, targets), name, 1e-6 * direction) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-8), name


def test_the_counts_bring_the_mean_gradient_near_that_of_the_whole_vocabulary(monkeypatch):
    batch = random_batch(SMALL, 2, 8)
    whole = Trainer(exact_model(SMALL), 2, 8, Recipe())
    step(whole, *batch)

    def error_of_the_mean():
        trainer = Trainer(exact_model(SMALL), 2, 8, SAMPLED)
        total = 0
        for number in range(90):
            step(trainer, *batch, number)
            total += trainer.grads.flat
        return relative_error(total / 90, whole.grads.flat)

    def without_counts(*arguments):
        return draw(*arguments)._replace(log_counts=np.zeros(2))

    corrected = error_of_the_mean()
    monkeypatch.setattr(sampled_softmax, "draw", without_counts)
    assert corrected < error_of_the_mean() / 5


@pytest.mark.parametrize(
    ("config", "rows", "number"),
    [(SMALL, 2, 92), (SMALL, 40, 0), (replace(SMALL, vocab=256), 2, 0)],
    ids=["the last steps", "too many targets", "a small vocabulary"],
)
def test_where_the_whole_vocabulary_is_scored(config, rows, number):
    whole, sampled = (Trainer(exact_model(config), rows, 8, r) for r in (Recipe(), SAMPLED))
    step(sampled, *random_batch(config, rows, 8, seed=5), 1)  # which must leave nothing behind
    batch = random_batch(config, rows, 8)
    assert step(sampled, *batch, number) == step(whole, *batch, number)
    np.testing.assert_array_equal(sampled.grads.flat, whole.grads.flat)


def test_ranks_draw_what_micro_batches_draw():
    def train(comm=None):
        model = exact_model(SMALL)
        trainer = Trainer(model, 2, 8, SAMPLED, comm and GradientSum(model.ops, comm))
        mine = slice(4 * comm.rank, 4 * comm.rank + 4) if comm else slice(8)
        for number in range(3):
            inputs, targets = random_batch(SMALL, 8, 8, seed=number)
            step(trainer, inputs[mine], targets[mine], number, 1e-2)
        return model.master.flat

    np.testing.assert_allclose(ranks_in_threads(2, train)[0], train(), atol=1e-8)


def test_the_plain_kernels_agree_with_numpy(device, monkeypatch):
    limit_head_rows(monkeypatch, 12)
    check_steps(device, np.float32, SMALL, 8, 1e-5, SAMPLED)


def test_the_fused_kernels_agree_with_numpy(tensor_cores, monkeypatch):
    limit_head_rows(monkeypatch, 48)
    check_steps(tensor_cores, BF16, Config(1, 1, 64, vocab=700), 32, 2**-5, SAMPLED)


def test_fp8_agrees_with_numpy_and_changes_over_to_the_whole_vocabulary(tensor_cores, monkeypatch):
    limit_head_rows(monkeypatch, 48)
    config = Config(1, 2, 128, vocab=700)
    ours, exact = model_on(tensor_cores, BF16, config)
    ours, exact = Trainer(ours, 2, 32, replace(SAMPLED, fp8=True)), Trainer(exact, 2, 32, SAMPLED)
    for number in 0, 1, 99:
        batch = random_batch(config, 4, 32, seed=number)
        assert step(ours, *batch, number) == pytest.approx(step(exact, *batch, number), rel=0.02)
        assert relative_error(ours.grads.read()["wte"], exact.grads.unpadded["wte"]) < 0.15
