"""Second link of the chain of trust: each CUDA operation against the float64 reference."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.head import HeadRows
from llmcupy.kernels.rotary import rotary_table

from ..helpers.harness import TOLERANCE, assert_close
from ..helpers.library import LARGE
from ..helpers.twins import FP32, Twins, check_residual_layernorm, dtypes, transposed

adding = pytest.mark.parametrize("add", [False, True])


def test_every_small_operation_has_a_kernel():
    """What backend.py does not compose of others would otherwise run NumPy's code on a GPU."""
    operations = {name for base in Backend.__bases__ for name in vars(base) if name[0] != "_"}
    assert {"relu_forward", "residual_forward", "embedding_backward", "rotate"} <= operations
    inherited = {
        name for name in operations if getattr(CudaBackend, name) is getattr(Backend, name)
    }
    rotating = {"rotary_forward", "rotary_backward"}  # which only call `rotate`
    assert inherited == rotating | {"elementwise_forward", "elementwise_backward", "copy"}


@dtypes
@pytest.mark.parametrize(("C", "positions"), [(72, True), (1037, False)])
def test_embedding(device, dtype, C, positions):
    t = Twins(device, dtype)
    tokens, out = t.rng.integers(0, 9, (3, 7)), t.poisoned(21, C)
    tables = t.random(9, C), t.random(10, C) if positions else None
    t.run("embedding_forward", out, t.given(tokens, np.int32), *tables, t.given([2], np.int32))
    t.check(out=out)
    for ops in t.ops, CudaBackend(device, dtype):  # in bf16 the sorted kernel, then the simple one
        t.ops = ops
        dwte = t.gradient(11, C, add=True)
        t.run("embedding_backward", dwte, t.random(21, C), t.given(tokens.reshape(-1), np.int32))
        assert_close(t.arena.get(dwte.device), dwte.exact, TOLERANCE[FP32])


@dtypes
@pytest.mark.parametrize(
    ("rows", "C", "skip"), [(71, 768, True), (71, 768, False), (5, 37, True), (3, 8192, True)]
)
def test_residual_layernorm(device, dtype, rows, C, skip):
    check_residual_layernorm(Twins(device, dtype), rows, C, skip)


@dtypes
@adding
@pytest.mark.parametrize(
    ("rows", "inner", "outer"), [(1, 1, 1), (1, 64, 128), (67, 37, 5), (300, 128, 192)]
)
@LARGE  # on the shim, NumPy plays cuBLASLt
def test_matmul(device, dtype, add, rows, inner, outer):
    t = Twins(device, dtype)
    out, x, weight = t.poisoned(rows, outer), t.random(rows, inner), t.random(outer, inner)
    dx, dweight = t.poisoned(rows, inner), t.gradient(outer, inner, add=add)
    dout = t.random(rows, outer)
    t.run("matmul", out, x, transposed(weight))
    t.run("matmul", dx, dout, weight)
    t.run("matmul", dweight, transposed(dout), x, None, add)
    t.check(out=out, dx=dx, dweight=dweight)


def check_mlp(device, dtype, rows, C, add):
    t = Twins(device, dtype)
    gelu, slope = t.poisoned(rows, 4 * C), t.poisoned(rows, 4 * C)
    inputs = t.random(rows, C), t.random(4 * C, C, scale=C**-0.5), t.random(4 * C)
    t.run("matmul_gelu_forward", gelu, slope, *inputs, "gelu")
    t.check(gelu=gelu, slope=slope)
    dbias = t.gradient(4 * C, add=add)
    t.run("matmul_gelu_backward", slope, dbias, t.random(rows, C), t.random(C, 4 * C), "gelu", add)
    t.check(slope=slope)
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
    logits = t.poisoned(rows, len(weight.exact))
    head = HeadRows(losses, logits, x, weight, t.given(targets, np.int32), vocab, scale=0.25)
    t.run("head_forward", head)
    t.run("head_backward", head, dx, dweight, add)
    return losses, dx, dweight


def assert_head(t, losses, dx, dweight):
    """P and the result are each rounded, and so is x on its way to dweight."""
    np.testing.assert_allclose(t.arena.get(losses.device), losses.exact, rtol=1e-5, atol=1e-4)
    for twin in dx, dweight:
        error = np.linalg.norm(t.arena.get(twin.device) - twin.exact)
        assert error < TOLERANCE[t.dtype] * np.linalg.norm(twin.exact)


def check_head(device, rows, C, vocab, add, dtype=BF16):
    t = Twins(device, dtype)
    x, weight = t.random(rows, C), t.random(-(-vocab // 128) * 128, C, scale=C**-0.5)
    targets = t.rng.integers(0, vocab, rows)
    targets[:3] = 0, -1, vocab - 1
    losses, dx, dweight = train_head(t, x, weight, targets, vocab, add)
    assert_head(t, losses, dx, dweight)
    assert not t.arena.get(dx.device)[1].any()
    assert add or not t.arena.get(dweight.device)[vocab:].any()
    total = t.given([5], FP32)
    t.run("column_sums", total, t.given(losses.exact[:, None], FP32), True)
    t.check(total=total)


@pytest.mark.parametrize("vocab", [2, 256, 20001])
def test_head_in_fp32(device, vocab, monkeypatch):
    monkeypatch.setattr("llmcupy.kernels.head.LOGIT_ROWS", 3)
    check_head(device, 4, 37, vocab, add=False, dtype=FP32)


@pytest.mark.parametrize(("rows", "vocab", "add"), [(70, 600, False), (300, 131, True)])
def test_head(tensor_cores, rows, vocab, add):
    check_head(tensor_cores, rows, 64, vocab, add)


@pytest.mark.gpu
def test_head_at_full_size(card):
    check_head(card, 777, 768, 50257, add=False)


@pytest.mark.parametrize("added", [0, 8])
def test_head_with_logits_far_from_0(tensor_cores, added):
    """Each row's lie around a level of its own, down to -250, as OpenAI's do. But those of tokens
    that were added lie near 0, and make the others' losses as large as that level."""
    t = Twins(tensor_cores, BF16)
    x, weight = t.rng.normal(size=(70, 64)), t.rng.normal(0, 0.4, (384, 64))
    x[:, 0] = np.linspace(-100, 500, 70)
    weight[:, 0] = -0.5
    weight[300 - added :] = t.rng.normal(0, 0.02, (84 + added, 64))
    targets = t.rng.integers(0, 300, 70)
    losses, dx, dweight = train_head(t, t.given(x), t.given(weight), targets, 300, add=False)
    assert (losses.exact.max() > 200) == bool(added)
    assert_head(t, losses, dx, dweight)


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
    t.run("round_weights", params, master)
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
