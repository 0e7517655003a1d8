"""Muon: the reference against its formulas and PyTorch, and the kernels against the reference."""

import math
from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.muon import Muon, MuonSettings, orthogonalize
from llmcupy.model.config import Config
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import tensors
from llmcupy.model.step import Trainer

from ..helpers.models import (
    VARIANTS,
    exact_model,
    model_on,
    random_batch,
    relative_error,
    rough_weights,
    step,
)
from ..helpers.twins import FP32, Twins, dtypes

MUON = Recipe(weight_decay=0.3, optimizer="muon")
MATRICES = ("qkvw", "attprojw", "fcw", "fcprojw")
both_updates = pytest.mark.parametrize("even", [False, True], ids=["usual", "even"])

# Of a stack of matrices: GPT-2's proportions, and others.
SHAPES = [(4, 64, 64), (2, 256, 64), (1, 64, 256), (3, 37, 37), (2, 148, 37), (2, 37, 148)]
SHAPES += [(3, 12, 64), (3, 7, 5), (2, 96, 32), (2, 1, 16)]


def matrices(weights):
    """Views of the matrices that Muon takes, with q, k and v apart."""
    return {
        (name, index): part
        for name, weight in weights.items()
        if name.endswith(MATRICES)
        for index, part in enumerate(np.split(weight, 3 if name.endswith("qkvw") else 1))
    }


def by_singular_values(x):
    """What the five iterations do, worked out in another way."""
    left, values, right = np.linalg.svd(x / (np.linalg.norm(x) + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(("recipe", "beta"), [(MUON, 0.95), (replace(MUON, muon_beta=0.7), 0.7)])
def test_matrices_follow_the_formulas_and_the_rest_follows_adamw(recipe, beta):
    config = VARIANTS[0]
    batch = random_batch(config, 4, 7)
    trainer = Trainer(exact_model(config), 2, 7, recipe)
    weights = rough_weights(config)
    momentum, m, v = {}, {}, {}
    for t in (1, 2, 3):
        trainer.start_step(*batch, t - 1, 0.01, muon_lr=0.03)
        _, norm = trainer.finish_step()
        assert 1 < norm == pytest.approx(np.linalg.norm(trainer.grads.flat) / 2)
        grads = {name: g / 2 / norm for name, g in trainer.grads.read().items()}
        for key, w in matrices(weights).items():
            g = matrices(grads)[key]
            momentum[key] = beta * momentum.get(key, 0) + (1 - beta) * g
            x = by_singular_values((1 - beta) * g + beta * momentum[key])
            w[...] = (1 - 0.03 * 0.3) * w - 0.03 * math.sqrt(max(1, len(w) / len(w.T))) * x
        for name, w in weights.items():
            if not name.endswith(MATRICES):
                m[name] = 0.9 * m.get(name, 0) + 0.1 * grads[name]
                v[name] = 0.95 * v.get(name, 0) + 0.05 * grads[name] ** 2
                move = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.95**t)) + 1e-8)
                w -= 0.01 * (move + 0.3 * w * (w.ndim == 2))
            np.testing.assert_allclose(trainer.model.master.unpadded[name], w, atol=1e-9)


@pytest.mark.parametrize("shape", [(12, 64), (7, 5), (96, 32), (1, 16)], ids=str)
def test_a_matrix_of_any_shape_follows_the_formulas(shape):
    rows, columns = shape
    first, gradient = np.random.default_rng(0).normal(size=(2, rows * columns))
    master, momentum = first.copy(), np.zeros_like(first)
    settings = MuonSettings(lr=0.05, decay=0.3, beta=0.95, max_norm=1, scale=1)
    Muon().muon(master, master, momentum, shape, [(0, 0)], gradient, np.ones(1), settings)
    x = by_singular_values((1 - 0.95**2) * gradient.reshape(shape)).reshape(-1)
    expected = (1 - 0.05 * 0.3) * first - 0.05 * math.sqrt(max(1, rows / columns)) * x
    np.testing.assert_allclose(master, expected, atol=1e-9)


def falling(side, power, longer=4):
    """A wide matrix whose singular values fall as a power, like a real gradient's."""
    noise = np.random.default_rng(0).normal(size=(side, longer * side))
    left, _, right = np.linalg.svd(noise, full_matrices=False)
    return left * np.arange(1.0, side + 1) ** -power @ right


def test_an_even_update_lifts_smaller_singular_values():
    gradient = falling(64, 1.4, longer=1)
    usual, even = (np.linalg.svd(orthogonalize(gradient, even))[1] for even in (False, True))
    assert usual.min() < 0.7
    assert even.min() > 0.85 and even.max() < 1.15


@pytest.mark.parametrize("tall", [False, True])
def test_an_even_update_moves_every_living_neuron_as_far(tall):
    gradient = falling(16, 1) * np.logspace(0, -2, 64)
    gradient[:, 5] = 0
    update = orthogonalize(gradient.T, True).T if tall else orthogonalize(gradient, True)
    np.testing.assert_allclose(np.linalg.norm(update, axis=0), 0.5 * gradient.any(0), rtol=1e-6)


def test_against_pytorch():
    torch = pytest.importorskip("torch", minversion="2.9")
    config = Config(1, 2, 32, vocab=37)
    trainer = Trainer(exact_model(config), 8, 32, MUON)
    first = matrices(rough_weights(config))
    theirs = {key: torch.tensor(w, requires_grad=True) for key, w in first.items()}
    peer = torch.optim.Muon(theirs.values(), lr=0.02, weight_decay=0.3)
    for number in range(4):
        _, norm = step(trainer, *random_batch(config, 8, 32, number), number, 0.02)
        for key, g in matrices(trainer.grads.read()).items():
            theirs[key].grad = torch.tensor(g / max(norm, 1))
        peer.step()
    for key, w in matrices(trainer.model.master.read()).items():
        # PyTorch iterates in bf16.
        assert relative_error(theirs[key].detach().numpy() - first[key], w - first[key]) < 2**-4


def test_muon_even_reaches_a_trainers_update():
    config = VARIANTS[0]
    trainer = Trainer(exact_model(config), 2, 7, Recipe(optimizer="muon", muon_even=True))
    step(trainer, *random_batch(config, 2, 7), 0, 0.02)
    move = trainer.model.master.read()["h.0.fcw"] - rough_weights(config)["h.0.fcw"]
    np.testing.assert_allclose(np.linalg.norm(move, axis=1), 0.02, rtol=1e-4)


def test_it_keeps_one_number_for_each_weight_of_a_matrix():
    state = Trainer(exact_model(VARIANTS[0]), 2, 7, MUON).optimizer.state()
    names = set(tensors(VARIANTS[0]))
    assert set(state["momentum"].unpadded) == {name for name in names if name.endswith(MATRICES)}
    assert (
        set(state["m"].unpadded)
        == set(state["v"].unpadded)
        == names - set(state["momentum"].unpadded)
    )


def run_muon(device, dtype, gradients, norm=2.0, even=False):
    """One update of matrices with gaps between them: the device's move, and the reference's."""
    t = Twins(device, dtype)
    count, rows, columns = gradients.shape
    size = rows * columns
    flat = np.concatenate([gradients.reshape(count, size), np.ones((count, 128))], 1).reshape(-1)
    starts = [[n * (size + 128), (count - 1 - n) * size] for n in range(count)]
    master = t.given(t.rng.normal(0, 0.02, flat.size).astype(dtype), FP32)
    params = t.given(master.exact)
    momentum = t.given(gradients[::-1].reshape(-1) * 0.1, FP32)
    before = master.exact.copy()
    inputs = t.given(starts, np.int64), t.given(flat, FP32), t.given([norm], FP32)
    settings = t.given([0.05, 0.3, 0.95, 1, 0.5], FP32)
    t.run("muon", params, master, momentum, (rows, columns), *inputs, settings, even)
    actual = t.arena.get(master.device)
    np.testing.assert_allclose(t.arena.get(momentum.device), momentum.exact, rtol=1e-5)
    np.testing.assert_array_equal(device.read(params.device), actual.astype(dtype))
    return actual - before, master.exact - before


def check_muon(device, dtype, even, count, rows, columns):
    # Sizes far apart show a norm that is taken from another matrix.
    sizes = 10.0 ** -(np.arange(count)[:, None, None] % 4)
    gradients = np.random.default_rng(1).normal(size=(count, rows, columns)) * sizes
    moves = (move.reshape(count, -1) for move in run_muon(device, dtype, gradients, even=even))
    for actual, exact in zip(*moves, strict=True):
        assert relative_error(actual, exact) < (2**-4 if dtype == BF16 else 1e-4)
        assert not actual[-128:].any()


@dtypes
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels(device, dtype, shape):
    check_muon(device, dtype, False, *shape)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_of_the_even_update(device, shape):
    check_muon(device, FP32, True, *shape)
    # No model in bf16 is narrower. There, the steep first iteration magnifies the rounding more.
    if min(shape[1:]) >= 16:
        check_muon(device, BF16, True, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 768, 768), (3, 3072, 768), (3, 768, 3072)])
@both_updates
def test_kernels_at_full_size(card, even, shape):
    check_muon(card, BF16, even, *shape)


@pytest.mark.parametrize("fall", [0.5, 1, 2])
def test_two_iterations_at_a_time_are_as_accurate_as_one(device, fall):
    gradient = falling(128, fall)

    def rounded(x):
        return x.astype(BF16).astype(np.float64)

    x = rounded(rounded(gradient * 0.3) / np.linalg.norm(gradient * 0.3))
    for _ in range(5):
        gram = rounded(x @ x.T)
        x = rounded(3.4445 * x + rounded(-4.7750 * gram + 2.0315 * gram @ gram) @ x)
    one_at_a_time = relative_error(x, orthogonalize(gradient))
    assert relative_error(*run_muon(device, BF16, gradient[None])) < 1.5 * one_at_a_time


@both_updates
def test_gradients_of_low_rank_do_not_make_bf16_diverge(device, even):
    """Iterations that diverge would turn the neurons all one way, or leave them not finite."""
    rng, count, side = np.random.default_rng(0), 400, 16
    left = rng.normal(size=(count, side, 3)) * np.exp(2 * rng.normal(size=(count, side, 1)))
    gradients = left @ rng.normal(size=(count, 3, 4 * side))
    gradients += 0.01 * rng.normal(size=gradients.shape)
    moves = np.array(run_muon(device, BF16, gradients, even=even)).reshape(2, count, -1)
    actual, exact = np.linalg.norm(moves[..., :-128].reshape(2, count, side, -1), 2, axis=(2, 3))
    assert (actual < 1.5 * exact).all()


@dtypes
@pytest.mark.parametrize("norm", [np.inf, np.nan])
def test_nothing_changes_when_the_norm_is_not_finite(device, dtype, norm):
    with np.errstate(all="ignore"):
        actual, exact = run_muon(device, dtype, np.ones((2, 16, 64)), norm)
    assert not actual.any() and not exact.any()


@dtypes
@both_updates
def test_a_gradient_of_zero_only_decays(device, dtype, even):
    moves = run_muon(device, dtype, np.zeros((2, 64, 16)), even=even)
    np.testing.assert_allclose(*moves, atol=1e-8)


@pytest.mark.parametrize(
    ("dtype", "config", "tolerance"),
    [(FP32, VARIANTS[0], 1e-3), (BF16, Config(2, 1, 64, vocab=37), 2**-4)],
)
def test_whole_updates_against_the_reference(device, dtype, config, tolerance):
    """Both get the same gradients, since Muon magnifies the rounding errors in small ones."""
    trainers = [Trainer(model, 1, 7, MUON) for model in model_on(device, dtype, config)]
    first = trainers[1].model.master.read()
    for number in range(2):
        for trainer in trainers:
            trainer.grads.write(rough_weights(config, seed=number + 1))
            trainer.optimizer.prepare(number, 0.01, 0.03, 0.5)
            trainer.optimizer.update(trainer.grads, trainer.norm)
    actual, exact = (trainer.model.master.read() for trainer in trainers)
    for name, rounded in trainers[0].model.params.read().items():
        assert relative_error(actual[name] - first[name], exact[name] - first[name]) < tolerance
        np.testing.assert_array_equal(rounded, actual[name].astype(dtype))
