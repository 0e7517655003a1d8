"""Second link of the chain of trust: each CUDA operation against the float64 reference."""

from types import SimpleNamespace

import numpy as np
import pytest

from kernels.interface import Head
from kernels.runtime.device import BF16
from model.activations import rotary_table

from ..helpers.harness import TOLERANCE
from ..helpers.twins import FP32, Twins, dtypes

adding = pytest.mark.parametrize("add", [False, True])


@dtypes
@pytest.mark.parametrize(("C", "positions"), [(72, True), (1037, False)])
def test_encoder(device, dtype, C, positions):
    t = Twins(device, dtype)
    tokens, out = t.given(t.rng.integers(0, 9, (3, 7)), np.int32), t.poisoned(21, C)
    t.run(
        "encoder_forward",
        out,
        tokens,
        t.random(9, C),
        t.random(10, C) if positions else None,
        t.given([2], np.int32),
    )
    t.check(out=out)
    dwte, dwpe = t.gradient(9, C, add=True), t.gradient(10, C, add=True)
    t.run("encoder_backward", dwte, dwpe if positions else None, t.random(21, C), tokens, True)
    t.check(dwte=dwte, dwpe=dwpe)


@dtypes
@pytest.mark.parametrize(
    ("rows", "C", "skip"), [(71, 768, True), (71, 768, False), (5, 37, True), (3, 8192, True)]
)
def test_residual_layernorm(device, dtype, rows, C, skip):
    t = Twins(device, dtype)
    out, stats, x, gain = (
        t.poisoned(rows, C),
        t.poisoned(rows, 2, dtype=FP32),
        t.random(rows, C, mean=1),
        t.random(C),
    )
    branch = (t.random(rows, C), t.random(C)) if skip else (None, None)
    t.run("residual_layernorm_forward", out, stats, x, *branch, gain, t.random(C))
    t.check(x=x, stats=stats)
    t.check(roundings=2, out=out)
    dx = t.random(rows, C) if skip else t.poisoned(rows, C)
    dx_bias, dgain, dbias = (t.gradient(C, add=skip) for _ in range(3))
    inputs = t.random(rows, C), dx if skip else None, x, stats, gain
    t.run("residual_layernorm_backward", dx, dx_bias, dgain, dbias, *inputs, skip)
    t.check(dx=dx, dx_bias=dx_bias, dgain=dgain, dbias=dbias)


@dtypes
@adding
@pytest.mark.parametrize(
    ("rows", "inner", "outer"), [(1, 1, 1), (1, 64, 128), (67, 37, 5), (300, 128, 192)]
)
def test_matmul(device, dtype, add, rows, inner, outer):
    t = Twins(device, dtype)
    out, x, weight = t.poisoned(rows, outer), t.random(rows, inner), t.random(outer, inner)
    dx, dweight = t.poisoned(rows, inner), t.gradient(outer, inner, add=add)
    t.run("matmul_forward", out, x, weight)
    t.run("matmul_backward", dx, dweight, t.random(rows, outer), x, weight, add)
    t.check(out=out, dx=dx, dweight=dweight)


def check_mlp(device, dtype, rows, C, add):
    t = Twins(device, dtype)
    gelu, slope = t.poisoned(rows, 4 * C), t.poisoned(rows, 4 * C)
    t.run(
        "matmul_gelu_forward",
        gelu,
        slope,
        t.random(rows, C),
        t.random(4 * C, C, scale=C**-0.5),
        t.random(4 * C),
    )
    t.check(gelu=gelu, slope=slope)
    dbias, dweight = t.gradient(4 * C, add=add), t.gradient(C, 4 * C, add=add)
    t.run(
        "matmul_gelu_backward",
        slope,
        dbias,
        dweight,
        t.random(rows, C),
        gelu,
        t.random(C, 4 * C),
        add,
    )
    t.check(slope=slope, dweight=dweight)
    t.check(roundings=2, dbias=dbias)


def check_qkv(device, dtype, B, T, H, D, rope):
    t, C = Twins(device, dtype), H * D
    qkv, table = t.poisoned(B, T, 3, H, D), t.given(rotary_table(0, T, D), FP32) if rope else None
    t.run(
        "qkv_forward",
        qkv,
        t.random(B * T, C),
        t.random(3 * C, C, scale=C**-0.5),
        t.random(3 * C),
        table,
    )
    t.check(roundings=2, qkv=qkv)


@pytest.mark.parametrize(("rows", "C", "add"), [(3, 64, True), (531, 64, False), (70, 192, True)])
def test_mlp_in_bf16(tensor_cores, rows, C, add):
    check_mlp(tensor_cores, BF16, rows, C, add)


@pytest.mark.parametrize(
    "shape",
    [(3, 100, 1, 64, True), (2, 35, 3, 64, True), (1, 70, 1, 128, True), (2, 33, 1, 64, False)],
)
def test_qkv_in_bf16(tensor_cores, shape):
    check_qkv(tensor_cores, BF16, *shape)


@adding
def test_mlp_and_qkv_in_fp32(device, add):
    check_mlp(device, FP32, 67, 37, add)
    check_qkv(device, FP32, 2, 9, 3, 6, rope=add)


@pytest.mark.gpu
def test_products_at_full_size(card):
    check_mlp(card, BF16, 4099, 768, add=False)
    check_qkv(card, BF16, 5, 1000, 12, 64, rope=True)


def train_head(t, x, weight, targets, vocab, add):
    rows, C = x.exact.shape
    losses, dx = t.poisoned(rows, dtype=FP32), t.poisoned(rows, C)
    dweight = t.gradient(len(weight.exact), C, add=add)
    parts = losses, t.poisoned(rows, len(weight.exact)), t.given(targets, np.int32), x, weight
    sides = {side: [getattr(part, side) for part in parts] for side in ("device", "exact")}
    head = SimpleNamespace(**{k: Head(*v[:3], vocab, 0.25, *v[3:]) for k, v in sides.items()})
    t.run("head_backward", head, dx, dweight, add)
    return losses, dx, dweight


def check_head(device, rows, C, vocab, add):
    t = Twins(device, BF16)
    x, weight = t.random(rows, C), t.random(-(-vocab // 128) * 128, C, scale=C**-0.5)
    targets = t.rng.integers(0, vocab, rows)
    targets[:3] = 0, -1, vocab - 1
    losses, dx, dweight = train_head(t, x, weight, targets, vocab, add)
    t.check(losses=losses)
    # The logits, their gradient and the result are each rounded.
    for twin in dx, dweight:
        error = np.linalg.norm(t.arena.get(twin.device) - twin.exact)
        assert error < TOLERANCE[BF16] * np.linalg.norm(twin.exact)
    assert not t.arena.get(dx.device)[1].any()
    assert add or not t.arena.get(dweight.device)[vocab:].any()


@pytest.mark.parametrize(("rows", "vocab", "add"), [(70, 600, False), (300, 131, True)])
def test_head(tensor_cores, rows, vocab, add):
    check_head(tensor_cores, rows, 64, vocab, add)


@pytest.mark.gpu
def test_head_at_full_size(card):
    check_head(card, 777, 768, 50257, add=False)


def test_head_with_extreme_logits(tensor_cores):
    """All are near -200, as OpenAI's are. The targets are certain, or have a loss of 96 or 224."""
    t = Twins(tensor_cores, BF16)
    x, weight = np.zeros((3, 64)), np.zeros((128, 64))
    x[:, :2] = [[16, 32], [16, -96], [16, -224]]
    weight[:, 0] = -12.5
    weight[5, 1] = 1
    losses, dx, _ = train_head(t, t.given(x), t.given(weight), [5, 5, 5], 128, add=False)
    ours = t.arena.get(losses.device)
    np.testing.assert_allclose(ours[:2], losses.exact[:2], atol=2**-7)
    assert 130 < ours[2] < losses.exact[2] + 2**-7
    np.testing.assert_allclose(t.arena.get(dx.device), dx.exact, atol=12.5 * 0.25 * 2**-7)


@dtypes
@pytest.mark.parametrize("vocab", [1, 131, 256, 50257, 70001])
def test_cross_entropy(device, dtype, vocab):
    t = Twins(device, dtype)
    losses, logits = (
        t.poisoned(4, dtype=FP32),
        t.random(4, -(-vocab // 128) * 128, scale=3, mean=10),
    )
    t.run(
        "cross_entropy",
        losses,
        logits,
        t.given([0, -1, vocab - 1, vocab // 2], np.int32),
        vocab,
        0.25,
    )
    np.testing.assert_allclose(t.arena.get(losses.device), losses.exact, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(
        t.arena.get(logits.device), logits.exact, rtol=TOLERANCE[dtype], atol=1e-6 / vocab
    )
    total = t.given([5], FP32)
    t.run("total", total, losses, True)
    t.check(total=total)


@dtypes
@pytest.mark.parametrize("size_of_gradient", [1e-4, 1, np.inf, np.nan])
def test_adamw(device, dtype, size_of_gradient):
    t, size = Twins(device, dtype), 128 * 601
    master, m = t.random(size, scale=0.02, dtype=FP32), t.random(size, scale=1e-3, dtype=FP32)
    v, norm, params = (
        t.given(t.rng.uniform(1e-7, 1e-6, size), FP32),
        t.given([0], FP32),
        t.poisoned(size),
    )
    t.run("cast", params, master)
    t.check(params=params)
    grads, decayed = (
        t.given(t.rng.normal(size=size) * size_of_gradient, FP32),
        t.rng.integers(0, 2, 601),
    )
    settings = t.given([0.01, 0.3, 0.9, 0.95, 0.19, 0.0975, 1e-8, 1, 0.5], FP32)
    before = master.exact.copy()
    t.run("adamw", params, master, m, v, norm, grads, t.given(decayed, np.uint8), settings)
    assert np.array_equal(before, t.arena.get(master.device)) == (not np.isfinite(size_of_gradient))
    np.testing.assert_allclose(t.arena.get(norm.device), norm.exact, rtol=1e-5)
    t.check(params=params)
    t.dtype = FP32
    t.check(master=master, m=m, v=v)
