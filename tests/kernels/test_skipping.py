"""Leaving out dead tiles changes no bit, and leaves out those that it should."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.fast.skipping import USED
from llmcupy.kernels.forget import sums_shape
from llmcupy.kernels.library import causal_attention, causal_attention_backward
from llmcupy.kernels.rotary import rotary_table
from llmcupy.kernels.runtime.device import ceil_div

from ..formulas import FORMS, call_of, kind_of, random_documents, random_formula, random_rates
from ..helpers.devices import breadth, hopper_on_the_shim, portable_on_the_shim
from ..helpers.harness import Arena
from ..helpers.library import on_device

FP32 = np.dtype(np.float32)
WINDOW = "softmax(where(i - j < 64, s, -inf))"
FADING = "relu(s - (i - j) / 16)**2 / (1 + sum)"


def results(device, kind, qkv, skip, learned=None, documents=None, rates=None):
    """Every output and gradient, and the share of the tiles that were computed."""
    B, T, _, H, D = qkv.shape
    arena = Arena(device)
    ops = FastBackend(device)
    rng = np.random.default_rng(1)
    dout = arena.put(rng.normal(size=(B * T, H * D)), BF16)
    if documents is None:
        documents = random_documents(rng, B, T, T // 6)
    if learned is None:
        learned = [[start] * H for _, start in kind.learn]
    learned = arena.put(learned, FP32) if kind.learn else None
    tiles = arena.put(np.full((B, H, ceil_div(T, 64), ceil_div(T, 64)), 255), np.uint8)
    counts = arena.put([0, 0], np.uint64)

    qkv = arena.put(qkv, BF16)
    out, dqkv = arena.poisoned(dout.shape, BF16), arena.poisoned(qkv.shape, BF16)
    lse, dbias = arena.put(np.zeros((B, H, T)), FP32), arena.poisoned(3 * H * D, FP32)
    dlearned = arena.poisoned(learned.shape, FP32) if kind.learn else None
    table = arena.put(rotary_table(0, T, D), FP32)
    call = call_of(kind, learned=learned, dlearned=dlearned, rotary=table)
    call = call._replace(documents=arena.put(documents, np.int32))
    if kind.forget:
        rates = arena.put(4 * random_rates(rng, B, T, H) if rates is None else rates, FP32)
        sums, dsums = arena.poisoned(sums_shape(B, H, T), FP32), arena.poisoned((B, H, T), FP32)
        ops.forget_forward(sums, rates, arena.put([0], np.int32))
        call = call._replace(sums=sums, dsums=dsums)
    if skip:
        call = call._replace(tiles=tiles, counts=counts)
    ops.attention_forward(out, lse, qkv, call)
    ops.attention_backward(dqkv, dbias, dout, out, lse, qkv, call, False)
    arena.check_guards()
    computed, whole = arena.get(counts)
    arrays = [arena.get(x) for x in (out, dqkv, lse, dbias, dlearned, call.dsums) if x is not None]
    return arrays, computed / whole if skip else 1


def share_with_the_same_bits(device, attention, shape, change=None, **given):
    B, T, H, D = shape
    kind = kind_of(attention, H, D)
    qkv = np.random.default_rng(0).normal(size=(B, T, 3, H, D))
    if change:
        change(qkv)
    dense, _ = results(device, kind, qkv, False, **given)
    sparse, share = results(device, kind, qkv, True, **given)
    for ours, expected in zip(sparse, dense, strict=True):
        assert np.isfinite(expected).all()
        assert np.array_equal(ours, expected)
    return share


def fading(form, seed):
    """A random formula, with something that kills far tiles."""
    text, _ = random_formula(form, 2 * seed)
    if form == "softmax":
        return text.replace(
            "softmax(", ["softmax(-(i - j) + ", "softmax(log(same_doc) + "][seed % 2], 1
        )
    return ["relu(s + 1 - (i - j) / 9) * ", "(j < 3 or i - j < 40 + 9 * h) * "][
        seed % 2
    ] + text.replace("sum(", "sum((i - j < 50) * ")


@pytest.mark.parametrize(
    "attention",
    [
        FADING,
        "softmax(s - (i - j) * (h + 1), sink=b)",
        "softmax(where(j < 4 or i - j < 30, s, -inf))",
        "softmax(where(same_doc and i - j > 3, a * s, -inf))",  # some rows have no key
    ],
)
@hopper_on_the_shim
def test_the_same_bits(tensor_cores, attention):
    assert share_with_the_same_bits(tensor_cores, attention, (1, 275, 1, 16)) < 1


@pytest.mark.parametrize("form", ["softmax", *breadth("bare", "sum")])
@portable_on_the_shim
def test_the_same_bits_with_a_random_formula(tensor_cores, form):
    assert share_with_the_same_bits(tensor_cores, fading(form, 0), (1, 256, 1, 16)) < 1


def test_a_window_computes_just_its_tiles(tensor_cores):
    share = share_with_the_same_bits(tensor_cores, WINDOW, (1, 300, 1, 16))
    assert share == (5 + 4) / 15


def test_one_far_key_with_a_huge_norm_is_seen(tensor_cores):
    def enlarge(qkv):
        qkv[:, 70, 1] *= 100

    usual = share_with_the_same_bits(tensor_cores, FADING, (1, 275, 1, 16))
    assert share_with_the_same_bits(tensor_cores, FADING, (1, 275, 1, 16), enlarge) > usual


def test_the_backward_leaves_out_what_the_forward_found_dead(tensor_cores):
    def hide_far_keys(qkv):
        """Queries and keys are long, so the bounds show nothing, but point away from each other."""
        qkv[:, :, 0, :, 0] = 20
        qkv[:, :192, 1, :, 0] = -20

    share = share_with_the_same_bits(tensor_cores, FADING, (1, 300, 1, 16), hide_far_keys)
    assert 15 / 45 + 2 * 6 / 45 <= share < 1


@pytest.mark.parametrize(
    ("attention", "learned"),
    [
        ("a * sigmoid(s - (i - j) / 99)", [[0]]),  # every weight is 0, and no slope in a
        ("relu(exp(s - (i - j)) - 1) / (1e-6 + sum(abs(exp(s) - 1)))", None),  # softpick, faded
        ("softmax(where(i - j >= 300, s, -1e30))", None),  # a masked row weighs all keys the same
    ],
)
def test_zero_weights_that_still_matter_are_computed(device, attention, learned):
    assert share_with_the_same_bits(device, attention, (1, 200, 1, 16), learned=learned) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3), ids="qkv".__getitem__)
def test_a_nan_or_infinity_still_reaches_the_gradient(device, part, value):
    qkv = np.random.default_rng(0).normal(size=(1, 192, 3, 1, 16))
    qkv[0, 5, part, 0, 3] = value
    kind = kind_of("softmax(where(i - j == 150, s, -inf))", 1, 16)  # which hardly reads that token
    (_, dqkv, *_), _ = results(device, kind, qkv, skip=True)
    assert not np.isfinite(dqkv).all()


def test_documents_need_not_be_in_order(device):
    documents = np.repeat([[7, -(2**31), 2**31 - 1, 7]], 64, axis=1)
    attention = "softmax(where(same_doc, s, -inf))"
    assert share_with_the_same_bits(device, attention, (1, 256, 1, 16), documents=documents) == 0.5


def test_long_jobs_are_handed_out_first(tensor_cores, monkeypatch):
    monkeypatch.setattr("llmcupy.kernels.fast.skipping.SHORT", 1)
    attention = "softmax(where(h == 1 or i - j < 64, s, -inf))"
    assert share_with_the_same_bits(tensor_cores, attention, (1, 256, 2, 16)) == (10 + 7) / 20
    plan = tensor_cores.read(tensor_cores.buffers["plan"][-1]).view(np.int32)
    count = 4 if tensor_cores.hopper else 8  # of attention_dkv's jobs
    order, lengths = plan[2 : 2 + 2 * count].reshape(2, count)
    classes = [int(length - 1).bit_length() for length in lengths[order]]
    assert sorted(order) == list(range(count)) and classes == sorted(classes, reverse=True)
    assert len(set(classes)) > 1


def test_the_plan_counts_as_memory_that_grows_with_the_square(device):
    ops = FastBackend(device)
    sizes = [ops.working_bytes(1, 320 * n, 1, 16, 0) for n in range(3)]
    assert np.diff(sizes, 2) == 2 * 4 * 5**2  # a word for each of 5 x 5 tiles


def test_the_library_skips_unless_it_is_switched_off(arena, monkeypatch):
    rng = np.random.default_rng(0)
    qkv, dout = (arena.put(rng.normal(size=(1, 200, *n, 1, 16)), BF16) for n in ([3], []))
    outcomes = []
    for forward, backward in "11", "00", "01":
        monkeypatch.setenv("LLMCUPY_SKIP_TILES", forward)
        out, saved = on_device(arena, causal_attention, qkv, WINDOW)
        monkeypatch.setenv("LLMCUPY_SKIP_TILES", backward)
        dqkv, _ = on_device(arena, causal_attention_backward, dout, out, saved, qkv, WINDOW)
        states = arena.device.read(saved)[..., 200:].view(np.uint8)
        assert np.count_nonzero(states & USED == 0) == (3 if forward == "1" else 0)
        outcomes.append(np.append(arena.get(out), arena.get(dqkv)))
    assert np.array_equal(outcomes[0], outcomes[1]) and np.array_equal(outcomes[0], outcomes[2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "shape"),
    [
        *(
            (name, (2, 4100, 12, 64))
            for name in ["alibi", "relu-alibi", "relu2-alibi", "fox", "relu2-fox"]
        ),
        ("relu2-alibi", (16, 1024, 12, 64)),
        ("relu2-alibi", (1, 20000, 12, 64)),
        ("relu(a * s - (i - j) * softplus(b) / 30)", (2, 2048, 6, 128)),
        ("softmax(where(same_doc, s, -inf))", (4, 4096, 12, 64)),
        ("softmax(where(i - j < 512, s, -1e30))", (4, 3000, 8, 96)),
        ("softmax(where(layer % 2 == 0 or i - j < 2**(h + 3), s, -inf))", (4, 2048, 12, 32)),
        ("softmax(where(i // 300 == j // 300, s, -1e30))", (4, 2048, 12, 64)),
        *((fading(form, seed), (2, 1000, 4, 64)) for form in FORMS for seed in (1, 2, 3)),
    ],
    ids=str,
)
def test_the_same_bits_with_the_card_full(card, attention, shape):
    assert share_with_the_same_bits(card, attention, shape) < 0.95
