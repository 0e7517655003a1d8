"""The published attentions that PyTorch's FlexAttention can express, against it."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.library import causal_attention, causal_attention_backward

from ..formulas import random_documents, scalars_in
from ..helpers.library import normal, on_device
from ..helpers.models import relative_error

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

B, T, H, D = 2, 384, 4, 64
LAYER = 2
DOCUMENTS = random_documents(np.random.default_rng(0), B, T, 90).astype(np.int32)
SCALAR = np.linspace(0.2, 1.5, H, dtype=np.float32)

# FlexAttention's score_mod for a formula, where `a` has each head's learned scalar.
SCORES = {
    "softmax(s)": lambda s, a, h, i, j: s,
    "softmax(50 * tanh(s / 50))": lambda s, a, h, i, j: 50 * torch.tanh(s / 50),
    "softmax(a * log(n) * s)": lambda s, a, h, i, j: a[h] * torch.log(i + 1.0) * s,
    "alibi": lambda s, a, h, i, j: s - (i - j) * torch.exp2(-8 * (h + 1) / H),
}
# Its mask_mod for a condition. The last leaves the first row no key.
MASKS = {
    "i - j < 100": lambda same, i, j: i - j < 100,
    "j < 4 or i - j < 100": lambda same, i, j: (j < 4) | (i - j < 100),
    "layer % 2 == 1 or i - j < 128": lambda same, i, j: (i - j < 128) | (LAYER % 2 == 1),
    "i // 256 == j // 256": lambda same, i, j: i // 256 == j // 256,
    "(i - j) % 2 == 0 and i - j < 200": lambda same, i, j: ((i - j) % 2 == 0) & (i - j < 200),
    "same_doc": lambda same, i, j: same,
    "j < i": lambda same, i, j: j < i,
}
MASKS = {f"softmax(where({condition}, s, -inf))": mask for condition, mask in MASKS.items()}
SINKS = {"softmax(s, sink=b)": lambda b: b[:, None], "softmax(s, sink=0)": lambda b: 0}
formulas = pytest.mark.parametrize("text", [*SCORES, *MASKS, *SINKS])


def by_flex(text, qkv, scalar):
    documents = torch.tensor(DOCUMENTS, device=qkv.device)

    def score_mod(s, b, h, i, j):
        return SCORES.get(text, SCORES["softmax(s)"])(s, scalar, h, i, j)

    def mask_mod(b, h, i, j):
        same = documents[b, i] == documents[b, j]
        return (j <= i) & MASKS[text](same, i, j) if text in MASKS else j <= i

    torch.compiler.reset()  # it traces the two functions even uncompiled, and only so many times
    mask = flex.create_block_mask(mask_mod, B, None, T, T, qkv.device)
    q, k, v = qkv.permute(2, 0, 3, 1, 4).contiguous()
    y, aux = flex.flex_attention(q, k, v, score_mod, mask, return_aux=flex.AuxRequest(lse=True))
    if text in SINKS:  # the keys' share of a divisor that has the sink too
        y = y * torch.sigmoid(aux.lse - SINKS[text](scalar))[..., None]
    return y.transpose(1, 2)


def keywords(text, put):
    learned = {name: put(SCALAR) for name, _ in scalars_in(text)}
    return learned | {"_layer": LAYER, "_layers": 4, "_documents": put(DOCUMENTS)}


@formulas
def test_numpy_agrees_with_flex_attention(text):
    (qkv,) = normal((B, T, 3, H, D), dtype=np.float32)
    ours, _ = causal_attention(qkv, text, **keywords(text, np.asarray))
    theirs = by_flex(text, torch.tensor(qkv), torch.tensor(SCALAR))
    assert relative_error(ours, theirs.numpy()) < 1e-5


def with_gradients_by_flex(text, qkv, dout, where="cuda"):
    """It has no backward on the CPU."""
    qkv, scalar, dout = (torch.tensor(x.astype("f4"), device=where) for x in (qkv, SCALAR, dout))
    inputs = [qkv, scalar] if scalars_in(text) else [qkv]
    for tensor in inputs:
        tensor.requires_grad_()
    y = by_flex(text, qkv, scalar)
    return [x.detach().cpu().numpy() for x in (y, *torch.autograd.grad(y, inputs, dout))]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu", "gpu-hopper"], indirect=True)
@formulas
def test_the_kernels_and_their_gradients_agree_with_flex_attention(arena, text):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    qkv, dout = normal((B, T, 3, H, D), (B, T, H, D), dtype=BF16)
    given, options = (arena.put(qkv), text), keywords(text, arena.put)
    out, divisors = on_device(arena, causal_attention, *given, **options)
    saved = arena.put(dout), out, divisors
    dqkv, dlearned = on_device(arena, causal_attention_backward, *saved, *given, **options)
    ours = [out, dqkv, *dlearned.values()]
    for actual, expected in zip(ours, with_gradients_by_flex(text, qkv, dout), strict=True):
        assert relative_error(arena.get(actual), expected) < 2**-6
