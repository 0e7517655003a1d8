"""Layers that join the training late."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.runtime.collective import GradientSum
from llmcupy.model import growth
from llmcupy.model.config import Config
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import initial_weights
from llmcupy.model.step import Trainer
from llmcupy.run.utilisation import peak_tokens_per_s

from ..helpers.devices import backend_on
from ..helpers.models import exact_model, random_batch, ranks_in_threads, relative_error, step

PARTS = {"kv_shift": True, "value_residual": True, "attention_gate": True}
DEEP = Config(6, 2, 8, vocab=11, context=32, attention="fox", **PARTS)
GROWING = Recipe(optimizer="muon", weight_decay=0.1, grow_at=3)
LATE = ("h.1.", "h.2.", "h.4.")


def first_weights(config):
    weights = initial_weights(config, 0)
    growth.silence_late_layers(weights, config.layers)
    return weights


def test_which_layers_wait():
    assert growth.late_layers(12) == (1, 2, 4, 5, 7, 8, 10)
    assert growth.late_layers(2) == ()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_each_step_has_the_whole_models_loss_and_gradient_for_the_layers_that_run(optimizer):
    model = exact_model(DEEP, first_weights(DEEP))
    trainer = Trainer(model, 2, 7, replace(GROWING, optimizer=optimizer))
    for number in range(6):
        batch = random_batch(DEEP, 4, 7, seed=number)
        whole = Trainer(exact_model(DEEP, model.master.read()), 2, 7, Recipe())
        expected, _ = step(whole, *batch)
        assert step(trainer, *batch, number, 1e-2)[0] == pytest.approx(expected, rel=1e-12)
        for name, gradient in trainer.grads.read().items():
            is_late = name.startswith(LATE)
            if (number < 3 and (is_late or name.endswith("fcprojb"))) or (number == 3 and is_late):
                continue
            np.testing.assert_allclose(gradient, whole.grads.unpadded[name], atol=1e-12)
        for layer in LATE:
            assert model.master.unpadded[layer + "fcprojw"].any() == (number >= 3)


def test_ranks_grow_alike():
    def train(comm=None):
        model = exact_model(DEEP, first_weights(DEEP))
        trainer = Trainer(model, 2, 7, GROWING, comm and GradientSum(model.ops, comm))
        rank, ranks = (comm.rank, 2) if comm else (0, 1)
        for number in range(5):
            batch = [np.split(x, ranks)[rank] for x in random_batch(DEEP, 4, 7, seed=number)]
            step(trainer, *batch, number, 1e-2)
        return model.master.flat

    np.testing.assert_allclose(ranks_in_threads(2, train)[0], train(), atol=1e-8)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_the_kernels_grow_as_numpy_does(card, fp8):
    if fp8 and card.arch < 89:
        pytest.skip("this card has no FP8")
    config = replace(DEEP, width=128, attention="relu2-alibi", temperature=4.0, qk_norm=True)
    model = Model(config, backend_on(card, BF16), first_weights(config))
    trainer = Trainer(model, 2, 32, replace(GROWING, fp8=fp8))
    for number in range(6):
        batch = random_batch(config, 4, 32, seed=number)
        exact = Trainer(exact_model(config, model.master.read()), 2, 32, GROWING)
        expected, _ = step(exact, *batch, number)
        assert step(trainer, *batch, number, 1e-3)[0] == pytest.approx(expected, rel=2**-6)
        for name in ["h.0.qkvw", "h.3.fcw"] + ["h.4.fcprojw"] * (number >= 3):
            error = relative_error(trainer.grads.read()[name], exact.grads.unpadded[name])
            assert error < (2**-2 if fp8 else 2**-4), (number, name)


def test_utilisation_counts_neither_skipped_layers_nor_tokens_that_are_not_scored():
    card = "NVIDIA H100 80GB HBM3, bf16, Hopper kernels"
    less = peak_tokens_per_s(card, Config(12, 12, 768), 1024, skipped=7, scored=4096)
    assert less == pytest.approx(peak_tokens_per_s(card, Config(5, 12, 768, vocab=4096), 1024))
