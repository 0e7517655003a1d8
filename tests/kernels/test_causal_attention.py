"""Attention as a stand-alone operation, and its use from PyTorch as the manual shows it."""

import re

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.library import causal_attention, causal_attention_backward

from ..helpers import ROOT
from ..helpers.library import normal, on_device

FORMULA = "softplus(a * s) / (c + sum)"
SCALARS = {"c": np.array([1.5, 0.5]), "a": np.array([0.7, -1.2])}


def test_the_gradients_by_finite_differences():
    qkv, dout = normal((2, 5, 3, 2, 4), (2, 5, 2, 4))
    dqkv, dlearned = causal_attention_backward(
        dout, *causal_attention(qkv, FORMULA, **SCALARS), qkv, FORMULA, **SCALARS
    )
    point = SCALARS | {"qkv": qkv}
    for name, gradient in (dlearned | {"qkv": dqkv}).items():
        (direction,) = normal(gradient.shape, seed=1)
        above, below = (
            np.vdot(dout, causal_attention(formula=FORMULA, **point | {name: moved})[0])
            for moved in (point[name] + 1e-6 * direction, point[name] - 1e-6 * direction)
        )
        assert np.vdot(gradient, direction) == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (BF16, 2**-7)])
def test_the_kernels_match_numpy(arena, dtype, tolerance):
    qkv, dout = normal((2, 70, 3, 2, 32), (2, 70, 2, 32), dtype=dtype)
    scalars = {name: values.astype(np.float32) for name, values in SCALARS.items()}
    out, divisors = causal_attention(qkv, FORMULA, temperature=2, **scalars)
    dqkv, dlearned = causal_attention_backward(
        dout, out, divisors, qkv, FORMULA, temperature=2, **scalars
    )

    keywords = {name: arena.put(values) for name, values in scalars.items()} | {"temperature": 2}
    given = arena.put(qkv), FORMULA
    saved = on_device(arena, causal_attention, *given, **keywords)
    ours = on_device(arena, causal_attention_backward, arena.put(dout), *saved, *given, **keywords)
    pairs = [(saved[0], out), (ours[0], dqkv), *((ours[1][name], dlearned[name]) for name in "ac")]
    for actual, expected in pairs:
        exact = expected.astype(float)
        assert np.linalg.norm(arena.get(actual) - exact) < tolerance * np.linalg.norm(exact)


def test_the_layer_and_the_documents_stand_beside_scalars_of_those_names(arena):
    (qkv,) = normal((2, 9, 3, 2, 16), dtype=np.float32)
    documents = np.array([[5] * 4 + [2] * 5, [0] * 9], np.int32)
    text = "softmax(where(same_doc, s * (layer + 1) / layers, -inf))"
    given = {"_layer": 1, "_layers": 4, "_documents": documents}
    out, _ = causal_attention(qkv, text, **given)
    alone, _ = causal_attention(qkv[:1, 4:].copy(), temperature=2)
    np.testing.assert_allclose(out[:1, 4:], alone, atol=1e-6)

    given["_documents"] = arena.put(documents)
    ours, _ = on_device(arena, causal_attention, arena.put(qkv), text, **given)
    np.testing.assert_allclose(arena.get(ours), out, atol=1e-5)

    scalars = dict.fromkeys(["layer", "inf"], np.full(2, 0.5, np.float32))
    out, _ = causal_attention(qkv[:1, 4:].copy(), "softmax(s * layer + inf)", _layer=3, **scalars)
    np.testing.assert_allclose(out, alone, atol=1e-6)


def test_a_name_brings_its_temperature():
    (qkv,) = normal((1, 5, 3, 2, 4))
    written, _ = causal_attention(qkv, "relu(s) / sqrt(n)", temperature=4)
    np.testing.assert_allclose(causal_attention(qkv, "relu")[0], written)
    assert causal_attention(qkv[:, :0])[0].shape == (1, 0, 2, 4)


@pytest.mark.parametrize(
    ("shape", "keywords", "problem"),
    [
        ((5, 3, 2, 4), {}, "shape"),
        ((1, 5, 3, 2, 4), {"temperature": 0}, "temperature"),
        ((1, 5, 3, 2, 4), {"formula": "consmax"}, "learns b and g"),
        ((1, 5, 3, 2, 4), {"formula": "a * s"}, "a is unknown"),
        ((1, 5, 3, 2, 4), {"formula": "s * layer"}, "pass _layer"),
        ((1, 5, 3, 2, 4), {"formula": "s * same_doc"}, "pass _documents"),
        ((1, 5, 3, 2, 4), {"_layer": 2, "_layers": 2}, "_layer < _layers"),
        ((1, 5, 3, 2, 4), {"_layer": 0.0, "_layers": 2}, "whole numbers"),
        ((1, 5, 3, 2, 4), {"_layer": 0, "_layers": 2**40}, "not 0, 1099511627776"),
        ((1, 5, 3, 2, 4), {"_documents": np.zeros(5, np.int32)}, "_documents must have the shape"),
        ((1, 5, 3, 2, 4), {"formula": "a * s", "a": np.ones(3)}, "a must have the shape"),
    ],
)
def test_mistakes(shape, keywords, problem):
    with pytest.raises(ValueError, match=problem):
        causal_attention(np.zeros(shape), **keywords)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_manual_calls_it_from_a_pytorch_model(where):
    pytest.importorskip("cupy")
    torch = pytest.importorskip("torch")
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    manual = (ROOT / "docs/operations.md").read_text()
    (code,) = re.findall(r"```python\n(import cupy\n.*?Function.*?)```", manual, re.DOTALL)[:1]
    names = {}
    exec(code, names)

    torch.manual_seed(0)
    layer = torch.nn.Linear(32, 3 * 2 * 32).to(where, torch.bfloat16)
    qkv = layer(torch.randn(2, 70, 32).to(where, torch.bfloat16)).view(2, 70, 3, 2, 32)
    ours = names["Attention"].apply(qkv, "relu(s)**2 / (1 + sum)")
    q, k, v = qkv.double().permute(2, 0, 3, 1, 4)
    f = (q @ k.mT / 32**0.5).relu().square().tril()
    exact = (f / (1 + f.sum(-1, keepdim=True)) @ v).transpose(1, 2)
    dout = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad(y, layer.weight, dout.to(y.dtype), retain_graph=True)[0]
        for y in (ours, exact)
    ]
    for actual, expected in [(ours, exact), gradients]:
        assert (actual.double() - expected).norm() < 2**-6 * expected.double().norm()
