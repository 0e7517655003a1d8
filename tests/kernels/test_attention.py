"""Plain, fused and cached attention against the float64 reference, for many formulas."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.attention import AttentionWeights, by_head, scores_of
from llmcupy.kernels.fast.attention import HEAD_SIZES
from llmcupy.kernels.forget import Forget, sums_shape
from llmcupy.kernels.formula import code, tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.names import NAMED, formula_of
from llmcupy.kernels.rotary import Rotary, rotary_table

from ..formulas import GALLERY, SOFTPICK, call_of, kind_of, random_documents, random_rates, randoms
from ..helpers.devices import breadth, hopper_on_the_shim, portable_on_the_shim
from ..helpers.harness import assert_close
from ..helpers.twins import FP32, Twins, dtypes, side_of

attentions = pytest.mark.parametrize("attention", ["softmax", "relu"])
# Infinite or NaN for future keys and for the zeros beyond a sequence's end; -inf for far keys.
AWKWARD = [
    "sigmoid(s + 0.1 * log(s * s)) / sqrt(i - j + 1)",
    "softmax(where(i - j < 5, s, -1e30) + log(i - j < 20))",
]

# Packed on Hopper, as relu2 is, but with no divisor, a negative factor, and a ReLU in that factor.
PACKED = "-relu(s - 0.3)**2 / (1 + relu(n - 9))"


# B, T, H, D, and whether q and k were turned. The first three share their compiled kernels.
RAGGED = [(2, 1, 2, 64, False), (2, 70, 3, 64, True), (1, 261, 2, 64, True)]
OTHERS = [(1, 128, 1, 64, False), (1, 131, 2, 128, True)]


def learned_of(t, kind):
    """Each head's scalars, near their first values."""
    if not kind.learn:
        return None
    starts = np.array([[start] for _, start in kind.learn])
    return t.given(starts * t.rng.uniform(0.8, 1.2, (len(starts), kind.heads)), FP32)


def documents_of(t, B, T):
    return t.given(random_documents(np.random.default_rng(1), B, T), np.int32)


def running_sums(t, rates):
    B, T, H = rates.exact.shape
    sums = t.poisoned(*sums_shape(B, H, T), dtype=FP32)
    t.run("forget_forward", sums, rates, t.given([0], np.int32))
    return sums


def forward_and_backward(t, attention, B, T, H, D, rope, qk_norm=False, rates=None):
    """With `rope`, the gradients of the bias and the scalars are also added to what was there."""
    C = H * D
    case = SimpleNamespace(
        kind=(kind := kind_of(attention, H, D)),
        qkv=t.random(B, T, 3, H, D),
        dout=t.random(B * T, C),
        table=t.given(rotary_table(0, T, D), FP32) if rope else None,
        learned=learned_of(t, kind),
        out=t.poisoned(B * T, C),
        dqkv=t.poisoned(B, T, 3, H, D),
        dbias=t.gradient(3 * C, add=rope),
        dlearned=t.gradient(len(kind.learn), H, add=rope) if kind.learn else None,
    )
    norms = None
    if qk_norm:
        norms = t.poisoned(B, T, 2, H, dtype=FP32)
        t.run("qk_norm_forward", case.qkv, norms)
        t.check(qkv=case.qkv, norms=norms)
    scalars = {"learned": case.learned, "dlearned": case.dlearned}
    documents = documents_of(t, B, T)
    case.call = call_of(kind, **scalars, documents=documents, rotary=case.table, norms=norms)
    if kind.forget:
        if rates is None:
            rates = random_rates(np.random.default_rng(2), B, T, H)
        case.rates, case.drates = t.given(rates, FP32), t.poisoned(B, T, H, dtype=FP32)
        dsums = t.poisoned(B, H, T, dtype=FP32)
        case.call = case.call._replace(sums=running_sums(t, case.rates), dsums=dsums)
    case.lse = t.poisoned(B, H, T, dtype=FP32)
    t.run("attention_forward", case.out, case.lse, case.qkv, case.call)
    given = case.dout, case.out, case.lse, case.qkv, case.call
    t.run("attention_backward", case.dqkv, case.dbias, *given, rope)
    if kind.forget:
        t.run("forget_backward", case.drates, dsums, case.rates)
    return case


def in_plain_bf16(case):
    """Exact arithmetic, with each tensor between the steps in bf16: the error that bf16 brings.

    Also, for each learned scalar, the root of the sum of its gradient's squared terms.
    """

    def rounded(x):
        return x.astype(BF16).astype(float)

    kind = case.kind
    q, k, v = by_head(case.qkv.exact)
    dy = case.dout.exact.reshape(case.qkv.exact[:, :, 0].shape).swapaxes(1, 2)
    call = side_of(case.call, "exact")
    exact = AttentionWeights(scores_of(q, k), call)
    weights = rounded(exact.w)
    y = rounded(weights @ v)
    dw = dbody = rounded(dy @ v.mT)
    expected = (dy * y).sum(-1, keepdims=True)
    parsed = exact.formula
    if parsed.form == "softmax":
        dbody = (dw - expected) * weights

    def slope(leaf, part=parsed.body):
        values = exact.of_the_past(exact.value(derivative(part, leaf)))
        return np.where(exact.w == 0, 0, values) if parsed.form == "softmax" else values

    def along(leaf):
        if parsed.form == "sum":
            return (dw * slope(leaf) - expected * slope(leaf, parsed.term)) / exact.divisor
        return dbody * slope(leaf)

    ds = rounded(along(tree.SCORE)) / (np.sqrt(kind.head_size) * kind.temperature)
    dqkv = np.stack([ds @ k, ds.mT @ q, weights.mT @ dy]).transpose(1, 3, 0, 2, 4)
    if call.norms is not None:
        qk, dqk = case.qkv.exact[:, :, :2], dqkv[:, :, :2]
        dqk[...] = (dqk - qk * (dqk * qk).mean(-1, keepdims=True)) * call.norms[..., None]
    if case.table:
        Rotary().rotary_backward(dqkv, case.table.exact)

    if kind.forget:
        dforget = np.tril(along(tree.FORGET), -1)
        case.plain_drates = np.empty_like(case.drates.exact)
        dsums = dforget.sum(-1) - dforget.sum(-2)
        Forget().forget_backward(case.plain_drates, dsums, case.rates.exact)

    # The kernels take E from the rounded y, so each row's terms share an error of that size.
    sizes = []
    for leaf in map(tree.learned, range(len(kind.learn))):
        squares = (along(leaf) ** 2).sum(-1, keepdims=True)
        if parsed.form != "bare":
            chain = exact.w if parsed.form == "softmax" else 1 / exact.divisor
            by_expected = (chain * slope(leaf, parsed.term)).sum(-1, keepdims=True)
            by_expected += exact.chain(exact.offset_share / exact.divisor, parsed.offset, leaf)
            squares += by_expected**2 * ((dy * y) ** 2).sum(-1, keepdims=True)
        sizes.append(np.sqrt(squares.sum((0, 2, 3))))
    return y.swapaxes(1, 2).reshape(case.dout.exact.shape), rounded(dqkv), np.array(sizes)


def check_fused(device, attention, B, T, H, D, rope, qk_norm=False, rates=None):
    t = Twins(device, BF16)
    case = forward_and_backward(t, attention, B, T, H, D, rope, qk_norm, rates)
    plain_out, plain_dqkv, sizes = in_plain_bf16(case)
    dqkv = t.arena.get(case.dqkv.device)
    tensors = {"out": (t.arena.get(case.out.device), plain_out, case.out.exact)}
    for part, name in enumerate(["dq", "dk", "dv"]):
        tensors[name] = [x[:, :, part] for x in (dqkv, plain_dqkv, case.dqkv.exact)]
    if case.kind.forget:
        tensors["drates"] = t.arena.get(case.drates.device), case.plain_drates, case.drates.exact
    for name, (ours, plain, exact) in tensors.items():
        if T > 1:  # a wrong yardstick would pass anything
            assert np.mean(abs(plain - exact)) < 2**-6 * np.mean(abs(exact)), "the yardstick"
        for measure in (np.max, np.mean):
            assert measure(abs(ours - exact)) <= 2 * measure(abs(plain - exact)) + 1e-5, name

    summed = case.dbias.exact + (dqkv - case.dqkv.exact).sum((0, 1)).reshape(-1)  # as rounded
    np.testing.assert_allclose(
        t.arena.get(case.dbias.device), summed, atol=1e-5 * abs(summed).max()
    )
    if case.dlearned:
        error = abs(t.arena.get(case.dlearned.device) - case.dlearned.exact)
        assert (error <= 2**-6 * sizes + 1e-5).all(), "dlearned"
    return t, case


@pytest.mark.parametrize(
    ("attention", "shape"),
    [
        *product(["softmax", "relu"], RAGGED),
        *product(["softmax"], OTHERS),
        *breadth(*product(["relu"], OTHERS)),
    ],
    ids=str,
)
def test_fused(tensor_cores, attention, shape):
    check_fused(tensor_cores, attention, *shape)


@pytest.mark.parametrize("attention", ["relu2", PACKED, *AWKWARD])
@hopper_on_the_shim
def test_fused_formulas(tensor_cores, attention):
    check_fused(tensor_cores, attention, 2, 131, 2, 64, True)


@hopper_on_the_shim
@pytest.mark.parametrize("attention", [*randoms([1]), *breadth(*randoms([0]))])
def test_fused_random_formulas(tensor_cores, attention):
    check_fused(tensor_cores, attention, 2, 131, 2, 64, True)


@hopper_on_the_shim
@pytest.mark.parametrize(
    ("attention", "D"), [("relu", 64), *breadth(("softmax", 128), ("relu2", 64), ("alibi", 48))]
)
def test_fused_with_a_gain_for_each_row(tensor_cores, attention, D):
    B, T, H = 2, 197, 2
    t = Twins(tensor_cores, BF16)
    qkv, dout = t.random(B, T, 3, H, D), t.random(B * T, H * D)
    out, dqkv = t.poisoned(B * T, H * D), t.poisoned(B, T, 3, H, D)
    lse, dlog_gains = t.poisoned(B, H, T, dtype=FP32), t.poisoned(B * T, H, dtype=FP32)
    gains = {"log_gains": t.random(B * T, H, dtype=FP32), "dlog_gains": dlog_gains}
    call = call_of(kind_of(attention, H, D), **gains)
    t.run("attention_forward", out, lse, qkv, call)
    t.run("attention_backward", dqkv, None, dout, out, lse, qkv, call, False)
    t.check(dout=dout)
    for name, twin in {"out": out, "dqkv": dqkv, "dlog_gains": dlog_gains}.items():
        error = t.arena.get(twin.device) - twin.exact
        assert np.linalg.norm(error) < 2**-6 * np.linalg.norm(twin.exact), name


# Rows whose keys are all masked: in a gap, in a hidden head, or with no key at all.
EMPTY_ROWS = [
    "softmax(where(i - j >= 8, s, -1e30))",
    "softmax(where((h < 1) * (j >= 70), s, -3e38))",
    "softmax((2 + tanh(s)) * (s + log(j < i)))",
    "softmax(-inf if i - j < 3 else where(same_doc, s, -inf))",
]


@pytest.mark.parametrize("attention", EMPTY_ROWS)
@portable_on_the_shim
def test_fused_with_whole_rows_masked(tensor_cores, attention):
    check_fused(tensor_cores, attention, 1, 131, 2, 64, False)


@pytest.mark.parametrize("attention", EMPTY_ROWS)
def test_plain_and_cached_with_whole_rows_masked(device, attention):
    check_plain(device, attention, 2, 37, 2, 6, False)
    check_cached(device, attention, FP32, 2, 40)


@pytest.mark.parametrize(
    "attention",
    [
        "softmax(where(j < i, a * s / i, -inf))",
        "softmax(s * a / h if h > 0 else -inf)",
        "softmax(where(j % (inf if h else 7) > 2, s, -inf))",
    ],
)
def test_an_infinity_that_the_formula_hides_stays_hidden(device, attention):
    check_fused(device, attention, 1, 70, 2, 16, False)
    check_plain(device, attention, 1, 20, 2, 6, False)


@pytest.mark.parametrize(
    "attention", ["softmax(s + tanh(1 / (i - j)))", "sigmoid(s - 1 / (j - i))"]
)
@portable_on_the_shim
def test_the_diagonals_distance_is_plus_0(tensor_cores, attention):
    check_fused(tensor_cores, attention, 1, 70, 1, 64, False)


@pytest.mark.parametrize(
    "attention", ["softmax(s + a * j)", "softmax(s + a * (j - 5), sink=b)", "exp(s + 30 * a) / sum"]
)
@hopper_on_the_shim
def test_a_slope_that_a_row_shares_does_not_magnify_rounding(tensor_cores, attention):
    t = Twins(tensor_cores, BF16)
    case = forward_and_backward(t, attention, 1, 200, 2, 64, False)
    # The size of the gradient's terms, once what a row shares has cancelled.
    size = np.linalg.norm(case.dqkv.exact[:, :, 0])
    assert abs(t.arena.get(case.dlearned.device) - case.dlearned.exact).max() < 2**-10 * size


# An outer derivative of 0, or nearly 0, meets an inner one that overflows fp32.
SATURATING = [
    "1 / (1 + exp(-s + (i - j) * 2.9))",
    "relu(s) / (20 * a)**(i - j)",
    "sigmoid(s + a * log(same_doc))",
    "softmax(s, sink=-a / h)",
    "softmax(log(sigmoid(s - 2 * (i - j))))",
    "sigmoid(a * where(i - j < 9, s, -inf))",
    "softmax(s - a * softplus(s) / h)",
]


@pytest.mark.parametrize("attention", SATURATING)
def test_a_saturated_formula_keeps_its_gradient(device, attention):
    check_fused(device, attention, 1, 70, 2, 16, False)
    check_plain(device, attention, 1, 70, 2, 6, False)

    kind = kind_of(attention, 2, 6)
    q, k, dw = np.random.default_rng(0).normal(size=(3, 1, 2, 70, 70))
    learned = np.full((len(kind.learn), 2), 0.8)
    call = call_of(kind, learned=learned, documents=np.arange(70)[None] // 30)
    narrow, wide = (
        AttentionWeights(scores_of(q, k).astype(dtype), call).backward(dw)
        for dtype in (np.float32, np.float64)
    )
    for ours, exact in zip(narrow, wide, strict=True):
        assert_close(ours, exact, 1e-4)


@pytest.mark.parametrize(("attention", "D"), [(SOFTPICK, 64), ("softmax(s, sink=b)", 80)])
def test_fused_with_qk_norm(tensor_cores, attention, D):
    check_fused(tensor_cores, attention, 2, 70, 2, D, True, qk_norm=True)


@pytest.mark.parametrize("D", [6, 40, 150])
def test_plain_with_qk_norm(device, D):
    check_plain(device, "softmax", 2, 9, 3, D, True, True)


@pytest.mark.parametrize("attention", ["softmax(s, sink=b)", "softmax(1.001 * s, sink=1000 + b)"])
@portable_on_the_shim
def test_a_sink_survives_scores_of_1000(tensor_cores, attention):
    for dtype in BF16, FP32:
        t = Twins(tensor_cores, dtype)
        kind = kind_of(attention, 2, 80)
        values = t.rng.normal(size=(1, 70, 3, 2, 80))
        values[:, :, 0, :, 0] = 80
        values[:, :, 1, :, 0] = [78, -78]  # one head's scores are near 1000, and the other's -1000
        qkv, learned = t.given(values), learned_of(t, kind)
        out, lse = t.poisoned(70, 160), t.poisoned(1, 2, 70, dtype=FP32)
        dqkv, dlearned = t.poisoned(*values.shape), t.gradient(1, 2, add=False)
        call = call_of(kind, learned=learned, dlearned=dlearned)
        t.run("attention_forward", out, lse, qkv, call)
        given = t.random(70, 160), out, lse, qkv, call, False
        t.run("attention_backward", dqkv, t.gradient(480, add=False), *given)
        assert not out.exact[:, 80:].any() and out.exact[:, :80].any()
        for twin in out, dqkv:
            error = np.linalg.norm(t.arena.get(twin.device) - twin.exact)
            assert error < 2**-5 * np.linalg.norm(twin.exact)
        assert np.isfinite(t.arena.get(dlearned.device)).all()


def test_a_row_with_no_key_gives_0_and_one_that_is_masked_gives_the_mean():
    scores = np.random.default_rng(0).normal(size=(1, 1, 3, 3))
    hidden = AttentionWeights(scores, call_of(kind_of("softmax(s + log(j < i - 1))", 1, 4)))
    assert hidden.w[0, 0].tolist() == [[0, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert not hidden.backward(np.arange(9.0).reshape(1, 1, 3, 3))[0].any()
    masked = AttentionWeights(scores, call_of(kind_of("softmax(where(j < i - 1, s, -1e30))", 1, 4)))
    assert masked.w[0, 0].tolist() == [[1, 0, 0], [0.5, 0.5, 0], [1, 0, 0]]


def test_every_back_end_picks_the_same_keys(tensor_cores):
    """Each comparison has ties, which a fast function or a fused multiply-add would break."""
    ties = ["i - j < sqrt(n)", "j / n <= 1 / 3", "0.1 * j - 0.3 * h > 0.1 * i - 2", "j >= 3**h"]
    ties += ["(i - 2 * j) % 7 == 3", "(i * 65521 + j) // 3 % 2", "j % 0.3 < 0.15"]
    text = " + ".join(f"{2**k} * ({tie})" for k, tie in enumerate(ties))
    for dtype in BF16, FP32:
        t = Twins(tensor_cores, dtype)
        qkv = np.zeros((1, 64, 3, 4, 64))
        qkv[0, :, 2] = np.eye(64)[:, None]  # so that the output is the weights
        out = t.poisoned(64, 4 * 64)
        lse = t.poisoned(1, 4, 64, dtype=FP32)
        t.run("attention_forward", out, lse, t.given(qkv), call_of(kind_of(text, 4, 64)))
        assert len(np.unique(out.exact)) > 8
        assert np.array_equal(t.arena.get(out.device), out.exact)


@hopper_on_the_shim
def test_a_pole_does_not_magnify_the_rounding_of_a_row_with_one_key(tensor_cores):
    """There dw - E is 0 but for rounding, and the slope is 2 / s**3."""
    t = Twins(tensor_cores, BF16)
    case = forward_and_backward(t, "softmax(((max(3 * i, s**2))**-2)**0.5)", 4, 1, 4, 64, False)
    assert not t.arena.get(case.dqkv.device)[:, :, :2].any()


@pytest.mark.parametrize(
    ("text", "packed"),
    [("relu2", True), (PACKED, True), ("relu", False), ("softmax(relu(s)**2)", False)],
)
def test_which_formulas_are_packed(text, packed):
    assert code.defines(formula_of(text))["PACKED"] == packed


@pytest.mark.parametrize(
    ("attention", "D"), [("softmax", 16), ("relu2", 96), *breadth(("consmax", 48))]
)
def test_fused_head_sizes(tensor_cores, attention, D):
    check_fused(tensor_cores, attention, 1, 70, 3, D, True)


@pytest.mark.gpu
@pytest.mark.parametrize("D", HEAD_SIZES)
@pytest.mark.parametrize("form", ["bare", "sum", "softmax"])
def test_fused_with_a_random_formula_at_each_head_size(card, form, D):
    check_fused(card, f"{form}-{D // 16}", 2, 256 + D % 32, 3, D, D % 3 > 0)


@pytest.mark.parametrize("attention", ["sum-0", *breadth("bare-0", "softmax-0")])
def test_the_check_sees_halved_slopes(device, attention, monkeypatch):
    def halved(parsed):
        defines = right(parsed)
        return defines | {"GRAD_FACTOR": defines["GRAD_FACTOR"] + " / 2"}

    right = code.defines
    monkeypatch.setattr(code, "defines", halved)
    with pytest.raises(AssertionError, match="dq"):
        check_fused(device, attention, 1, 70, 1, 64, False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("attention", "shape"),
    [
        *((name, (8, 448, 12, 64, True)) for name in [*NAMED, *GALLERY]),
        *((name, (1, 2049, 1, 64, False)) for name in ["softmax", "relu", "relu2"]),
        *((name, (6, 300, 12, 128, True)) for name in ["softmax", "relu", "relu2"]),
        *(("softmax", (4, 448, 12, D, True)) for D in (32, 96)),
        ("relu2", (4, 300, 12, 32, True)),
    ],
    ids=str,
)
def test_fused_with_the_card_full(card, attention, shape):
    t, case = check_fused(card, attention, *shape)
    first = t.arena.get(case.dqkv.device)
    dout, out, lse, qkv = (twin.device for twin in (case.dout, case.out, case.lse, case.qkv))
    call = side_of(case.call, "device")
    first_dsums = card.read(call.dsums).copy() if case.kind.forget else None
    for _ in range(20):  # a race shows as other bits
        dqkv = card.zeros(qkv.shape, BF16)
        t.ops.attention_forward(out, lse, qkv, call)
        t.ops.attention_backward(dqkv, case.dbias.device, dout, out, lse, qkv, call, False)
        assert np.array_equal(t.arena.get(dqkv), first)
        assert first_dsums is None or np.array_equal(card.read(call.dsums), first_dsums)


def check_plain(device, attention, *shape, rates=None):
    t = Twins(device, FP32)
    case = forward_and_backward(t, attention, *shape, rates=rates)
    t.check(out=case.out, dqkv=case.dqkv, dbias=case.dbias)
    if case.dlearned:
        t.check(dlearned=case.dlearned)
    if case.kind.forget:
        t.check(drates=case.drates)


@attentions
@pytest.mark.parametrize(
    "shape", [(2, 1, 2, 1, False), (2, 37, 3, 6, True), (1, 70, 1, 64, False)], ids=str
)
def test_plain(device, attention, shape):
    check_plain(device, attention, *shape)


@pytest.mark.parametrize("attention", ["relu2", "consmax", AWKWARD[1], *randoms(range(3))])
def test_plain_formulas(device, attention):
    check_plain(device, attention, 2, 37, 3, 6, True)


@pytest.mark.parametrize("attention", ["softmax", "relu", "relu2"])
def test_a_nan_score_stays_nan_and_the_past_is_spared(tensor_cores, attention):
    t = Twins(tensor_cores, BF16)
    qkv = t.rng.normal(size=(1, 70, 3, 1, 64))
    qkv[0, 40, 1, 0, 5] = np.nan
    out = t.poisoned(70, 64).device
    lse = t.poisoned(1, 1, 70, dtype=FP32).device
    t.ops.attention_forward(out, lse, t.given(qkv).device, call_of(kind_of(attention, 1, 64)))
    assert np.isfinite(t.arena.get(out)[:40]).all() and np.isnan(t.arena.get(out)[40:]).all()


def check_cached(device, attention, dtype, H, D):
    t = Twins(device, dtype)
    kind = kind_of(attention, H, D)
    cache = t.random(140, 2, H, D)
    call = call_of(kind, learned=learned_of(t, kind), documents=documents_of(t, 1, 140))
    if kind.forget:
        call = call._replace(sums=running_sums(t, t.given(random_rates(t.rng, 1, 140, H), FP32)))
    for start, T in [(0, 3), (3, 1), (135, 2)]:
        out = t.poisoned(T, H * D)
        qkv = t.random(1, T, 3, H, D)
        t.run("attention_cached", out, cache, qkv, t.given([start], np.int32), call)
        t.check(out=out, cache=cache)


@attentions
@dtypes
def test_cached(device, attention, dtype):
    H, D = (2, 64) if dtype == BF16 else (3, 6 if attention == "relu" else 130)
    check_cached(device, attention, dtype, H, D)


@pytest.mark.parametrize("attention", ["relu2", AWKWARD[1], *randoms([0, 1])])
def test_cached_formulas(device, attention):
    check_cached(device, attention, FP32, 3, 40)
