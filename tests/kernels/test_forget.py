"""The formula's `forget`: its running sums, and every attention kernel that reads them."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.forget import sums_shape
from llmcupy.kernels.library import causal_attention, causal_attention_backward

from ..formulas import FORGETTING, FORMS, random_documents, random_formula, random_rates, randoms
from ..helpers.devices import breadth, hopper_on_the_shim, portable_on_the_shim
from ..helpers.harness import Arena
from ..helpers.library import normal, on_device
from ..helpers.models import relative_error
from ..helpers.twins import FP32, Twins
from .test_attention import check_cached, check_fused, check_plain, running_sums
from .test_skipping import share_with_the_same_bits

NAMES = ["fox", "relu2-fox"]
LONG = 65536


def extreme_rates(T):
    """One head hardly forgets. In the other, one token wipes out all that came before it."""
    rates = random_rates(np.random.default_rng(0), 1, T, 2)
    rates[..., 0] *= 1e-9
    rates[:, T // 3, 1] = 1e30
    return rates


def test_neighbours_differ_by_their_rate_at_the_end_of_a_long_sequence(device):
    t = Twins(device, FP32)
    rates = t.given(t.rng.uniform(0, 1, (1, LONG, 1)), FP32)
    sums = t.arena.get(running_sums(t, rates).device)[0, 0].sum(-1)
    assert sums[-1] > 30000
    np.testing.assert_allclose(np.diff(sums), rates.exact[0, 1:, 0], rtol=0, atol=1e-9)


def test_the_sums_go_on_from_the_cache(device):
    t = Twins(device, FP32)
    rates = random_rates(t.rng, 1, 140, 3).astype(FP32)
    sums = t.poisoned(*sums_shape(1, 3, 140), dtype=FP32)
    for start, end in (0, 63), (63, 64), (64, 65), (65, 140):
        t.run("forget_forward", sums, t.given(rates[:, start:end]), t.given([start], np.int32))
    for each in t.arena.get(sums.device), sums.exact:
        np.testing.assert_allclose(each.sum(-1)[..., :140], rates.cumsum(1, float).mT, rtol=1e-12)


@pytest.mark.parametrize("seed", range(FORGETTING, FORGETTING + 6))
@pytest.mark.parametrize("form", FORMS)
def test_random_formulas_by_finite_differences(form, seed):
    text, learn = random_formula(form, seed)
    rng = np.random.default_rng(seed)
    qkv, dout = normal((2, 12, 3, 2, 4), (2, 12, 2, 4))
    point = {name: np.full(2, first) for name, first in learn}
    point |= {"qkv": qkv, "_rates": random_rates(rng, 2, 12, 2) + 1e-3}
    documents = random_documents(rng, 2, 12, 5).astype(np.int32)
    fixed = {"formula": text, "_layer": 1, "_layers": 3, "_documents": documents}
    saved = causal_attention(**point | fixed)
    dqkv, gradients = causal_attention_backward(dout, *saved, **point | fixed)
    assert gradients["_rates"].any()
    for name, gradient in (gradients | {"qkv": dqkv}).items():
        (direction,) = normal(gradient.shape, seed=1)
        above, below = (
            np.vdot(dout, causal_attention(**point | fixed | {name: moved})[0])
            for moved in (point[name] + 1e-6 * direction, point[name] - 1e-6 * direction)
        )
        slope = (above - below) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-5, abs=1e-8), name


@pytest.mark.parametrize("attention", NAMES)
def test_fused(tensor_cores, attention):
    check_fused(tensor_cores, attention, 2, 131, 2, 64, True)
    check_fused(tensor_cores, attention, 1, 200, 2, 64, True, rates=extreme_rates(200))


@pytest.mark.parametrize(
    "attention",
    [f"sum-{FORGETTING + 1}", *breadth(*randoms([FORGETTING, FORGETTING + 4, FORGETTING + 7]))],
)
@hopper_on_the_shim
def test_fused_random_formulas(tensor_cores, attention):
    check_fused(tensor_cores, attention, 2, 131, 2, 64, True)


@pytest.mark.gpu
@pytest.mark.parametrize("D", [16, 96, 128])
@pytest.mark.parametrize("attention", NAMES)
def test_fused_head_sizes(card, attention, D):
    check_fused(card, attention, 2, 300, 3, D, True, qk_norm=True)


@pytest.mark.parametrize(
    "attention", ["relu2-fox", "softmax(s - sqrt(forget))", *randoms([FORGETTING + 1])]
)
def test_plain_and_cached(device, attention):
    check_plain(device, attention, 2, 37, 3, 6, True)
    check_plain(device, attention, 1, 70, 2, 6, False, rates=extreme_rates(70))
    check_cached(device, attention, FP32, 3, 40)


@pytest.mark.parametrize("attention", NAMES)
@hopper_on_the_shim
def test_skipping_changes_no_bit(tensor_cores, attention):
    assert share_with_the_same_bits(tensor_cores, attention, (1, 275, 2, 64)) < 1
    rates = extreme_rates(384)[..., ::-1]  # which hides 2 x 4 of one head's 21 tiles
    rates[:, :, 0] = np.where(rates[:, :, 0] > 1e9, 1e30, 0)
    share = share_with_the_same_bits(tensor_cores, attention, (1, 384, 2, 64), rates=rates)
    assert share == (42 - 8) / 42


@pytest.mark.parametrize(
    ("form", "seed"),
    [("softmax", FORGETTING), *breadth(*((f, FORGETTING + n) for f in FORMS for n in (2, 6)))],
)
@portable_on_the_shim
def test_skipping_changes_no_bit_of_a_random_formula(tensor_cores, form, seed):
    text, _ = random_formula(form, seed)
    if form == "softmax":
        text = text.replace("softmax(", "softmax(-3 * forget + ")
    else:
        text = "relu(s + 1 - forget / 2) * " + text
    assert share_with_the_same_bits(tensor_cores, text, (1, 256, 1, 16)) < 1


@pytest.mark.parametrize("attention", NAMES)
def test_the_end_of_a_long_sequence_against_float64(tensor_cores, attention, monkeypatch):
    """Each token reaches back less than 300 others, so NumPy need only take the last 600. On the
    shim the sequence is short, and a few huge rates make its sums as large."""
    on_card = type(tensor_cores).__name__ == "Gpu"
    T = LONG if on_card else 640
    qkv, dout = normal((1, T, 3, 1, 64), (1, T, 1, 64), dtype=BF16)
    rates = np.random.default_rng(0).uniform(0, 1, (1, T, 1)).astype(FP32)
    rates[:, :3] = 0 if on_card else 10000.1
    arena = Arena(tensor_cores)
    given, keywords = (arena.put(qkv), attention), {"_rates": arena.put(rates)}

    def results(skip):
        monkeypatch.setenv("LLMCUPY_SKIP_TILES", skip)
        saved = on_device(arena, causal_attention, *given, **keywords)
        backward = causal_attention_backward, arena.put(dout), *saved, *given
        dqkv, gradients = on_device(arena, *backward, **keywords)
        return [arena.get(x) for x in (saved[0], dqkv, gradients["_rates"])]

    qkv64, dout64, rates64 = (x[:, -600:].astype(float) for x in (qkv, dout, rates))
    saved = causal_attention(qkv64, attention, _rates=rates64)
    dqkv, gradients = causal_attention_backward(dout64, *saved, qkv64, attention, _rates=rates64)
    expected = saved[0], dqkv, gradients["_rates"]
    for ours, dense, exact in zip(results("1"), results("0"), expected, strict=True):
        assert np.array_equal(ours, dense)
        assert relative_error(ours[:, -300:], exact[:, -300:]) < 2**-7


def test_the_rates_must_be_given_and_a_negative_one_gives_nan(arena):
    (qkv,) = normal((1, 5, 3, 2, 16), dtype=FP32)
    with pytest.raises(ValueError, match="pass _rates"):
        causal_attention(qkv, "fox")
    rates = np.ones((1, 5, 2), FP32)
    rates[0, 3, 1] = -1
    ours, _ = on_device(arena, causal_attention, arena.put(qkv), "fox", _rates=arena.put(rates))
    for out in arena.get(ours), causal_attention(qkv, "fox", _rates=rates)[0]:
        assert np.isnan(out).any(-1)[0].tolist() == [[False, False]] * 3 + [[False, True]] * 2
