"""Plain, fused and cached attention against the float64 reference."""

import numpy as np
import pytest

from kernels.device import BF16
from kernels.reference import attention_weights, by_head, rotate
from model.activations import rotary_table
from model.config import DEFAULT_TEMPERATURE, Config

from .test_operations import FP32, Twins, dtypes

attentions = pytest.mark.parametrize("attention", ["softmax", "relu"])


def kind_of(attention, H, D):
    return Config(1, H, H * D, attention=attention, temperature=0.7, alpha=0.6, rope=False)


def forward_and_backward(t, attention, B, T, H, D, rope):
    kind, C = kind_of(attention, H, D), H * D
    qkv, dout, table = (
        t.random(B, T, 3, H, D),
        t.random(B * T, C),
        t.given(rotary_table(0, T, D), FP32) if rope else None,
    )
    out, lse = t.poisoned(B * T, C), t.poisoned(B, H, T, dtype=FP32)
    dqkv, dbias = t.poisoned(B, T, 3, H, D), t.gradient(3 * C, add=rope)
    t.run("attention_forward", out, lse, qkv, kind)
    t.run("attention_backward", dqkv, dbias, dout, out, lse, qkv, table, kind, rope)
    return (out, dqkv, dbias), (qkv.exact, dout.exact, table, kind)


def in_plain_bf16(qkv, dout, table, kind):
    """Exact arithmetic, with each tensor between the steps kept in bf16: the error that bf16 itself brings."""

    def rounded(x):
        return x.astype(BF16).astype(float)

    (q, k, v), dy = by_head(qkv), dout.reshape(qkv[:, :, 0].shape).swapaxes(1, 2)
    weights, factor = attention_weights(q, k, kind)
    weights, dweights = rounded(weights), rounded(dy @ v.mT)
    y = rounded(weights @ v)
    relu = kind.attention == "relu"
    ds = rounded(
        dweights * factor * (weights > 0)
        if relu
        else weights * (dweights - (dy * y).sum(-1, keepdims=True))
    )
    dqkv = np.stack(
        [ds @ k * kind.score_scale, ds.mT @ q * kind.score_scale, weights.mT @ dy]
    ).transpose(1, 3, 0, 2, 4)
    if table:
        rotate(dqkv, table.exact, -1)
    return y.swapaxes(1, 2).reshape(dout.shape), rounded(dqkv)


def check_fused(device, attention, B, T, H, D, rope):
    t = Twins(device, BF16)
    (out, dqkv, dbias), inputs = forward_and_backward(t, attention, B, T, H, D, rope)
    (plain_out, plain_dqkv), actual = in_plain_bf16(*inputs), t.arena.get(dqkv.device)
    cases = {"out": (t.arena.get(out.device), plain_out, out.exact)}
    cases |= {
        name: [x[:, :, i] for x in (actual, plain_dqkv, dqkv.exact)]
        for i, name in enumerate(["dq", "dk", "dv"])
    }
    for name, (ours, plain, exact) in cases.items():
        for measure in (np.max, np.mean):
            assert measure(abs(ours - exact)) <= 2 * measure(abs(plain - exact)) + 1e-5, name
    summed = dbias.exact + (actual - dqkv.exact).sum((0, 1)).reshape(-1)  # of the rounded gradient
    np.testing.assert_allclose(t.arena.get(dbias.device), summed, atol=1e-5 * abs(summed).max())
    return actual


@attentions
@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 2, 64, False),
        (2, 70, 3, 64, True),
        (1, 128, 1, 64, False),
        (1, 261, 2, 64, True),
        (2, 131, 2, 128, True),
    ],
    ids=str,
)
def test_fused(tensor_cores, attention, shape):
    check_fused(tensor_cores, attention, *shape)


@pytest.mark.gpu
@attentions
@pytest.mark.parametrize(
    "shape", [(8, 450, 12, 64, True), (1, 2049, 1, 64, False), (6, 300, 12, 128, True)], ids=str
)
def test_fused_with_the_card_full(card, attention, shape):
    first = check_fused(card, attention, *shape)
    t, (B, T, H, D, rope) = Twins(card, BF16), shape
    qkv, dout, kind = (
        t.random(B, T, 3, H, D).device,
        t.random(B * T, H * D).device,
        kind_of(attention, H, D),
    )
    table = t.given(rotary_table(0, T, D), FP32).device if rope else None
    out, lse, dbias = (
        t.poisoned(B * T, H * D).device,
        card.empty((B, H, T), FP32),
        card.empty(3 * H * D, FP32),
    )
    for _ in range(20):  # a race shows as other bits
        dqkv = card.zeros(qkv.shape, BF16)
        t.ops.attention_forward(out, lse, qkv, kind)
        t.ops.attention_backward(dqkv, dbias, dout, out, lse, qkv, table, kind, False)
        assert np.array_equal(t.arena.get(dqkv), first)


@pytest.mark.parametrize("attention", DEFAULT_TEMPERATURE)
@pytest.mark.parametrize(
    "shape", [(2, 1, 2, 1, False), (2, 37, 3, 6, True), (1, 70, 1, 64, False)], ids=str
)
def test_plain(device, attention, shape):
    t = Twins(device, FP32)
    (out, dqkv, dbias), _ = forward_and_backward(t, attention, *shape)
    t.check(out=out, dqkv=dqkv, dbias=dbias)


@attentions
def test_a_nan_score_stays_nan_and_the_past_is_spared(tensor_cores, attention):
    t = Twins(tensor_cores, BF16)
    qkv = t.rng.normal(size=(1, 70, 3, 1, 64))
    qkv[0, 40, 1, 0, 5] = np.nan
    out, lse = t.poisoned(70, 64).device, t.poisoned(1, 1, 70, dtype=FP32).device
    t.ops.attention_forward(out, lse, t.given(qkv).device, kind_of(attention, 1, 64))
    assert np.isfinite(t.arena.get(out)[:40]).all() and np.isnan(t.arena.get(out)[40:]).all()


@attentions
@dtypes
def test_cached(device, attention, dtype):
    H, D = (2, 64) if dtype == BF16 else (3, 6 if attention == "relu" else 130)
    t = Twins(device, dtype)
    cache = t.random(140, 2, H, D)
    for start, T in [(0, 3), (3, 1), (135, 2)]:
        out = t.poisoned(T, H * D)
        t.run(
            "attention_cached",
            out,
            cache,
            t.random(1, T, 3, H, D),
            t.given([start], np.int32),
            kind_of(attention, H, D),
        )
        t.check(out=out, cache=cache)
