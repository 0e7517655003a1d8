"""Tiny models on each back end, their batches, and their steps."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.model import gpt2, stream
from llmcupy.model.config import Config
from llmcupy.model.model import Model, Scorer
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import tensors
from llmcupy.model.step import Trainer
from llmcupy.run.check import rise

from ..formulas import attention_of
from .devices import backend_on

DECAY = Recipe(weight_decay=0.1)


def tiny(name, rope):
    sizes = {"vocab": 37, "context": 9, "temperature": 1.7, "alpha": 0.6, "end_of_text": 3}
    return Config(2, 2, 12, rope=rope, **sizes, **attention_of(name))


def with_everything(**changes):
    """Every option at once. A vocabulary this small makes many documents."""
    attention = "softmax(where(same_doc and (layer % 2 == 1 or i - j < 5), a * s, -inf), sink=b)"
    options = {"rope_fraction": 0.5, "rope_base": 50.0, "qk_norm": True, "mlp": "relu2"}
    sizes = {"layers": 2, "heads": 2, "width": 16, "vocab": 11, "context": 9, "end_of_text": 3}
    return Config(**sizes | options | attention_of(attention) | changes)


VARIANTS = [tiny(name, rope) for name in ("softmax", "relu") for rope in (False, True)]
variants = pytest.mark.parametrize(
    "config", VARIANTS, ids=lambda c: f"{c.attention}-rope{c.rope:d}"
)


def rough_weights(config, seed=0):
    """Far from the first values, whose zero biases and unit gains would hide mistakes."""
    rng = np.random.default_rng(seed)
    weights = {}
    for name, tensor in tensors(config).items():
        deviation = 0.2 if tensor.group == "vector" else tensor.shape[-1] ** -0.5
        weights[name] = rng.normal(tensor.filled(), deviation)
    return weights


def random_batch(config, batch, seq, seed=1):
    tokens = np.random.default_rng(seed).integers(0, config.vocab, (batch, seq + 1), np.int32)
    return tokens[:, :-1], tokens[:, 1:]


def exact_model(config, weights=None):
    return Model(config, Backend(np.float64), weights or rough_weights(config))


def step(trainer, inputs, targets, number=0, lr=0.0):
    trainer.start_step(inputs, targets, number, lr)
    return trainer.finish_step()


def gelu_and_slope(x, mlp="gelu"):
    value, slope = x.astype(np.float64), np.empty(x.shape)
    Backend(np.float64).gelu_forward(value, slope, mlp)
    return value, slope


def limit_head_rows(monkeypatch, rows):
    """So that a small batch goes through the head in several pieces."""
    for module in gpt2, stream:
        monkeypatch.setattr(module, "HEAD_ROWS", rows)


def scorer_of(model, batch, seq):
    return Scorer(model, model.stream(batch, seq))


def whole_logits(model, tokens):
    """Of each position of one sequence, computed with no cache."""
    scorer = scorer_of(model, 1, len(tokens))
    scorer.losses(np.array([tokens]), np.array([tokens]))
    return scorer.network.x @ model.master.unpadded["wte"].T


def check_steps(device, dtype, config, seq, tolerance, recipe=DECAY):
    """The loss, the norm and every gradient, on a device and on the reference."""
    ours, exact = (Trainer(model, 2, seq, recipe) for model in model_on(device, dtype, config))
    for number in range(2):  # on a card the second is a graph's replay
        batch = random_batch(config, 4, seq, seed=number)
        expected = step(exact, *batch, number)
        assert step(ours, *batch, number) == pytest.approx(expected, rel=tolerance / 4)
        for name, gradient in ours.grads.read().items():
            assert relative_error(gradient, exact.grads.unpadded[name]) < tolerance, name


def check_finite_differences(config, batch, directions):
    """Of the loss, along some random directions for each tensor of weights."""
    model = exact_model(config)
    trainer, rng, h = Trainer(model, *batch[0].shape, Recipe()), np.random.default_rng(2), 1e-6
    step(trainer, *batch)
    for name, gradient in trainer.grads.read().items():
        for direction in rng.normal(size=(directions, *gradient.shape)):
            slope = rise(trainer, batch, name, h * direction) / (2 * h)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-8), name


ONE_RANK = SimpleNamespace(
    size=1, rank=0, bcast=lambda value: value, allgather=lambda value: [value]
)


def relative_error(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def model_on(device, dtype, config):
    """With weights that bf16 holds exactly, and the same model on the reference."""
    weights = {
        name: weight.astype(BF16).astype(np.float32)
        for name, weight in rough_weights(config).items()
    }
    return Model(config, backend_on(device, dtype), weights), exact_model(config, weights)


def wide(config, **changes):
    return replace(config, **{"width": 64, "heads": 1, "context": 70} | changes)


def ranks_in_threads(size, work):
    """The results of work(comm) on `size` ranks, with a stand-in for MPI."""
    barrier = threading.Barrier(size, timeout=20)
    offers = [None] * size

    def run(rank):
        def allgather(mine):
            offers[rank] = mine
            barrier.wait()
            everyones = list(offers)
            barrier.wait()
            return everyones

        def allreduce(mine, total):
            total[...] = sum(allgather(mine))

        return work(SimpleNamespace(size=size, rank=rank, allgather=allgather, Allreduce=allreduce))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
