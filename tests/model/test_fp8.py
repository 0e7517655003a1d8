"""FP8: each kernel against NumPy, then whole steps, their scales, and their mishaps."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import kernels
from errors import Mistake
from kernels.cuda import CudaBackend
from kernels.fp8.reference import FORMATS, LARGEST, decode, dithered
from kernels.interface import Dropout, Fp8, Head
from kernels.reference import NumpyBackend
from kernels.runtime.collective import GradientSum, gradient_sum
from kernels.runtime.device import BF16
from kernels.sums import column_sums
from model import activations, block
from model.config import Config
from model.fp8 import Fp8Matmul
from model.gpt2 import GPT2
from model.optimizer import Recipe
from model.step import Trainer, training_bytes

from ..helpers.harness import Arena, assert_close
from ..helpers.models import (
    ONE_RANK,
    exact_model,
    model_on,
    random_batch,
    ranks_in_threads,
    relative_error,
    rough_weights,
    step,
    tiny,
    wide,
    with_everything,
)

FP8 = Recipe(fp8=True)
REFERENCE = NumpyBackend(np.float64).fp8
SMALL = Config(2, 2, 32, vocab=37)
# Half the distance between neighbouring codes, as a share of the lower one.
ROUNDING = {"e4m3": 2**-4, "e5m2": 2**-3}


def with_fp8(device):
    if device.arch < 89:
        pytest.skip("this card has no FP8")
    return device


@pytest.fixture
def ops(device):
    return CudaBackend(with_fp8(device), BF16)


def empty_fp8(put, name, rows, columns, scale=1.0, amax=0.0):
    """Its codes start as NaN."""
    codes = np.full((rows, columns), 0x7F, np.uint8)
    scales = put(np.full(4, scale, np.float32))
    return Fp8(name, put(codes), put(codes.T.copy()), scales, put(np.array([amax], np.float32)))


def on_host(device, x):
    x = Fp8(x.format, *map(device.read, x[1:]))
    np.testing.assert_array_equal(x.transposed, x.codes.T)
    return x


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(BF16)


def assert_rounded(actual, exact, slack=0.0):
    """Each value is a nearest code to something within `slack` of the exact one."""
    smallest = np.array(1, np.uint8).view(FORMATS[actual.format]).astype(float) * actual.scale[0]
    allowed = (abs(exact) + slack) * ROUNDING[actual.format] + smallest / 2 + slack
    assert (abs(decode(actual) - exact) <= allowed).all()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("scale", [1, 2**-20])
def test_every_bf16_gets_numpys_code(ops, arena, name, scale):
    x = np.arange(2**16, dtype=np.uint16).view(BF16).reshape(256, 256)
    ours, theirs = (empty_fp8(put, name, 256, 256, scale) for put in (arena.put, np.array))
    ops.fp8.cast(ours, arena.put(x))
    with np.errstate(all="ignore"):
        REFERENCE.cast(theirs, x.astype(np.float64))
        values = decode(on_host(ops.device, ours))
        np.testing.assert_array_equal(values, decode(theirs))
        np.testing.assert_array_equal(np.isnan(values), np.isnan(x.astype(np.float32)))
    assert np.nanmax(values) == -np.nanmin(values) == LARGEST[name] * scale


@pytest.mark.parametrize("shape", [(16, 16), (80, 208), (272, 48)])
@pytest.mark.parametrize("earlier_amax", [0, 100])
def test_a_cast_finds_the_amax(ops, arena, shape, earlier_amax):
    x = normal(*shape)
    x[-1, -3] = -9
    ours = empty_fp8(arena.put, "e4m3", *shape, 2**-4, earlier_amax)
    ops.fp8.cast(ours, arena.put(x))
    ours = on_host(ops.device, ours)
    assert ours.amax[0] == max(9, earlier_amax)
    assert_rounded(ours, x.astype(np.float64))


@pytest.mark.parametrize("rows", [48, 2064])
def test_a_cast_can_take_off_a_mean_row(ops, arena, rows):
    x, others = ((normal(n, 80) + 9 * normal(80, seed=1)).astype(BF16) for n in (rows, 2 * rows))
    ours = empty_fp8(arena.put, "e4m3", rows, 80, 2**-4)
    ops.fp8.cast(ours, arena.put(x), centre=arena.put(others))
    exact = x.astype(np.float64) - others.astype(np.float64).mean(0)
    ours = on_host(ops.device, ours)
    assert_rounded(ours, exact, slack=1e-4)
    assert ours.amax[0] == pytest.approx(abs(exact).max(), rel=1e-4)


@pytest.mark.parametrize("add", [False, True])
def test_gelu_both_ways(ops, arena, add):
    """The casts that follow cuBLASLt, on exact inputs: no product blurs their error."""
    x, dgelu, dbias = normal(144, 80), normal(144, 80, seed=1), normal(80, seed=2)
    value, slope = kernels.reference.gelu_and_slope(x.astype(np.float64))
    dx = slope * dgelu.astype(np.float64)
    forward = empty_fp8(arena.put, "e4m3", 144, 80, 2**-4)
    backward = empty_fp8(arena.put, "e5m2", 144, 80, 2**-4)
    sums, shares = arena.put(dbias, np.float32), arena.poisoned((3, 80), np.float32)
    ops.fp8.launch("GELU", forward, arena.put(x))
    ops.fp8.launch("GELU_BACKWARD", backward, arena.put(x), arena.put(dgelu), shares)
    column_sums(ops.device, [sums], shares, add)

    # The hardware's tanh is right to 11 bits.
    for ours, exact in [(forward, value), (backward, dx)]:
        ours = on_host(ops.device, ours)
        assert_rounded(ours, exact, slack=2**-11 * abs(exact).max())
        assert ours.amax[0] == pytest.approx(abs(exact).max(), rel=2**-9)
    assert_close(arena.get(sums), dx.sum(0) + add * dbias.astype(np.float64), 2**-9)


def test_an_infinite_slope_at_0_does_not_reach_the_sums_from_rows_that_are_not_there(ops, arena):
    x, dgelu = 1 + abs(normal(16, 16)), normal(16, 16, seed=1)
    out, sums = empty_fp8(arena.put, "e5m2", 16, 16), arena.poisoned((1, 16), np.float32)
    ops.fp8.launch("GELU_BACKWARD", out, arena.put(x, BF16), arena.put(dgelu), sums, mlp="log(x)")
    assert_close(arena.get(sums)[0], (dgelu.astype(float) / x.astype(float)).sum(0), 2**-9)


@pytest.fixture
def both_paths(tensor_cores):
    """A back end on the portable kernels or on Hopper's, and its arena."""
    arena = Arena(with_fp8(tensor_cores))
    yield CudaBackend(tensor_cores, BF16), arena
    arena.check_guards()


def cast_of(ops, arena, name, x, scale):
    out = empty_fp8(arena.put, name, *x.shape, scale)
    ops.fp8.cast(out, x)
    return out


def assert_same_cast(device, ours, theirs):
    ours, theirs = on_host(device, ours), on_host(device, theirs)
    np.testing.assert_array_equal(ours.codes, theirs.codes)
    assert ours.amax[0] == theirs.amax[0] > 0


# Hopper's own product takes widths in 64s: half a tile deep, and one and a half. With 528 rows the
# shim's warpgroups take several patches each.
@pytest.mark.parametrize(("rows", "width"), [(144, 80), (16, 64), (528, 192)])
@pytest.mark.parametrize("add", [False, True])
def test_products_with_gelu_both_ways(both_paths, rows, width, add):
    ops, arena = both_paths

    def operand(name, count, seed, size=1):
        return cast_of(
            ops, arena, name, arena.put(size * normal(count, width, seed=seed), BF16), size / 32
        )

    x, dout = operand("e4m3", rows, 0), operand("e5m2", rows, 1)
    up, down = operand("e4m3", 4 * width, 2, 1 / 8), operand("e4m3", 4 * width, 3, 1 / 8)
    bias, dbias = normal(4 * width, seed=4), normal(4 * width, seed=5)
    forward = empty_fp8(arena.put, "e4m3", rows, 4 * width, 2**-4)
    backward = empty_fp8(arena.put, "e5m2", rows, 4 * width, 2**-6)
    hidden, sums = arena.poisoned((rows, 4 * width), BF16), arena.put(dbias, np.float32)
    ops.fp8.matmul_gelu_forward(forward, hidden, x, up, arena.put(bias))
    spare = arena.poisoned(hidden.shape, BF16)
    ops.fp8.matmul_gelu_backward(backward, spare, sums, hidden, dout, down, add)

    x, dout, up, down = (decode(on_host(ops.device, a)).astype(float) for a in (x, dout, up, down))
    hidden = arena.get(hidden).astype(np.float64)
    assert_close(hidden, x @ up.T + bias.astype(np.float64), 2**-7)
    value, slope = kernels.reference.gelu_and_slope(hidden)
    dhidden = slope * (dout @ down.T)

    # The hardware's tanh is right to 11 bits. A product is rounded to bf16 on the way.
    for ours, exact, error in [(forward, value, 2**-11), (backward, dhidden, 2**-8)]:
        ours = on_host(ops.device, ours)
        assert_rounded(ours, exact, slack=error * abs(exact).max())
        assert ours.amax[0] == pytest.approx(abs(exact).max(), rel=2 * error)
    assert_close(arena.get(sums), dhidden.sum(0) + add * dbias.astype(np.float64), 2**-7)


@pytest.mark.parametrize("width", [48, 768, 2064])
@pytest.mark.parametrize("rate", [0, 0.2])
def test_layernorm_writes_fp8(ops, arena, width, rate):
    rows = 80  # with dropout, a block takes three
    counters = np.array([1, 2, 3], np.uint32)
    ours, theirs = (empty_fp8(put, "e4m3", rows, width, 2**-4) for put in (arena.put, np.array))

    def run(call, put, wide):
        x, skip = (put(normal(rows, width, seed=n)) for n in range(2))
        vectors = [put(normal(width, seed=n)) for n in range(2, 5)]
        dropout = Dropout(rate, 1, 16, wide(counters), x) if rate else None
        out, stats = put(np.zeros((rows, width), BF16)), wide(np.zeros((rows, 2), np.float32))
        call(out, stats, x, skip, *vectors, dropout)
        return out, stats, x

    _, stats, x = run(partial(ops.fp8.layernorm_forward, ours), arena.put, arena.put)
    exact, its_stats, its_x = run(
        partial(REFERENCE.layernorm_forward, theirs), lambda x: x.astype(np.float64), np.array
    )
    assert_close(arena.get(x), its_x, 2**-8)
    assert_close(arena.get(stats), its_stats, 2**-8)
    ours = on_host(ops.device, ours)
    assert_rounded(ours, exact, slack=2**-8 * abs(exact).max())  # as x is rounded to bf16
    assert ours.amax[0] == pytest.approx(theirs.amax[0], rel=2**-7)


# 16 does not divide the last length, which takes a cast of its own.
@pytest.mark.parametrize(("seq", "size"), [(128, 64), (80, 32), (144, 96), (72, 64)])
@pytest.mark.parametrize("name", ["softmax", "relu2"])
def test_attentions_backward_writes_the_cast_of_its_bf16_result(both_paths, name, seq, size):
    ops, arena = both_paths
    config = Config(1, 2, 2 * size, vocab=37, attention=name)
    qkv, dout = arena.put(normal(2, seq, 3, 2, size)), arena.put(normal(2 * seq, 2 * size, seed=1))
    table = arena.put(activations.rotary_table(0, seq, size), np.float32)
    out, lse = arena.poisoned(dout.shape, BF16), arena.poisoned((2, 2, seq), np.float32)
    dqkv, spare = (arena.poisoned(qkv.shape, BF16) for _ in range(2))
    dbias, its_dbias = (arena.poisoned(6 * size, np.float32) for _ in range(2))
    ours = empty_fp8(arena.put, "e5m2", 2 * seq, 6 * size, 2**-4)
    ops.attention_forward(out, lse, qkv, config)
    rest = dout, out, lse, qkv, table, config, False
    ops.attention_backward(dqkv, its_dbias, *rest)
    ops.fp8.attention_backward(ours, spare, dbias, *rest)
    assert_same_cast(
        ops.device, ours, cast_of(ops, arena, "e5m2", dqkv.reshape(2 * seq, -1), 2**-4)
    )
    np.testing.assert_array_equal(arena.get(dbias), arena.get(its_dbias))


def test_cross_entropy_writes_its_gradient_in_fp8(ops, arena):
    logits, targets = 3 * normal(32, 384), np.arange(32, dtype=np.int32) * 9 - 1
    ours, losses = empty_fp8(arena.put, "e5m2", 32, 384), arena.poisoned(32, np.float32)
    ops.fp8.cross_entropy(losses, ours, arena.put(logits, BF16), arena.put(targets), 300, 2**15)
    exact, exact_losses = logits.astype(BF16).astype(np.float64), np.zeros(32)
    REFERENCE.ops.cross_entropy(exact_losses, exact, targets, 300, 2**15)
    assert_close(arena.get(losses), exact_losses, 1e-5)

    # Each code is the reference's, for a gradient within 1e-5 of the exact one.
    keys = np.arange(32) + targets
    low, high = (abs(dithered(exact * factor, keys)) for factor in (1 - 1e-5, 1 + 1e-5))
    values = decode(on_host(ops.device, ours)) * np.sign(exact)
    assert ((low - 2**-17 <= values) & (values <= high + 2**-17)).all()  # 2**-16 is the least code
    assert not decode(on_host(ops.device, ours))[exact == 0].any()


def operands_in_fp8(arena, *matrices):
    """Each in e4m3, on the device and on the host."""
    on_both = []
    for values in matrices:
        scale = 2 ** np.ceil(np.log2(abs(values).max() / 112))
        REFERENCE.cast(cast := empty_fp8(np.array, "e4m3", *values.shape, scale), values)
        on_both.append((Fp8("e4m3", *map(arena.put, cast[1:])), cast))
    return zip(*on_both, strict=True)


@pytest.mark.parametrize("C", [64, 1024])
def test_the_head_gives_its_losses_and_a_gradient_that_is_right_on_average(tensor_cores, C):
    arena, rng = Arena(with_fp8(tensor_cores)), np.random.default_rng(0)
    rows, vocab, padded = 144, 300, 384
    x = np.tile(rng.normal(size=C), (rows, 1))  # so that the rows differ only by their dither
    ours, (x, weight) = operands_in_fp8(arena, x, rng.normal(0, C**-0.5, (padded, C)))
    targets = np.array([-1] + [299] * (rows - 1), np.int32)
    exact, exact_losses = decode(x) @ decode(weight).T.astype(np.float64), np.zeros(rows)
    REFERENCE.ops.cross_entropy(exact_losses, exact, targets, vocab, 2**15)

    out, losses = empty_fp8(arena.put, "e5m2", rows, padded), arena.poisoned(rows, np.float32)
    logits = arena.poisoned((rows, padded), BF16)
    head = Head(losses, logits, arena.put(targets), vocab, 2**15, x.codes, weight.codes)
    CudaBackend(tensor_cores, BF16).fp8.head(head, out, *ours)
    arena.check_guards()
    assert_close(arena.get(losses), exact_losses, 2**-7)
    values = decode(on_host(tensor_cores, out))
    assert not values[0].any() and not values[:, vocab:].any()
    assert (abs(values - exact) <= abs(exact) / 3).all()  # a neighbouring code
    np.testing.assert_allclose(values[1:].mean(0), exact[1], rtol=2**-5)


@pytest.mark.parametrize("C", [64, 1024])
def test_qkv_with_its_bias_and_rotation(tensor_cores, C):
    arena, rng = Arena(with_fp8(tensor_cores)), np.random.default_rng(0)
    ours, theirs = operands_in_fp8(arena, rng.normal(size=(32, C)), rng.normal(size=(3 * C, C)))
    bias, table = 8 * normal(3 * C), activations.rotary_table(0, 16, 64).astype(np.float32)
    exact = np.zeros((2, 16, 3, C // 64, 64))
    REFERENCE.qkv_forward(exact, *theirs, bias.astype(np.float64), table)
    qkv = arena.poisoned(exact.shape, BF16)
    given = *ours, arena.put(bias, BF16), arena.put(table)
    CudaBackend(tensor_cores, BF16).fp8.qkv_forward(qkv, *given)
    arena.check_guards()
    assert_close(arena.get(qkv), exact, 2**-6)  # two roundings, where the rotation is a pass


@pytest.mark.parametrize("on", ["reference", "device"])
def test_the_logits_gradient_is_right_on_average(ops, arena, on):
    """Rounded to the nearest, the target's 0.03 - 1 would be -1 in every row."""
    rows = 256
    probabilities = np.array([0.03, 0.56, 0.17, 0.14] + [0.1 / 124] * 124)
    logits = np.tile(np.log(probabilities), (rows, 1)).astype(BF16)
    targets = np.zeros(rows, np.int32)
    exact = logits.astype(np.float64)
    REFERENCE.ops.cross_entropy(np.zeros(rows), exact, targets, 128, 2**15)

    fp8, put = (ops.fp8, arena.put) if on == "device" else (REFERENCE, np.array)
    ours = empty_fp8(put, "e5m2", rows, 128)
    given = put(logits if on == "device" else logits.astype(np.float64)), put(targets)
    fp8.cross_entropy(put(np.zeros(rows, np.float32)), ours, *given, 128, 2**15)
    values = decode(on_host(ops.device, ours) if on == "device" else ours)
    assert (abs(values - exact) < abs(exact) / 4).all()  # one of the two neighbouring codes
    np.testing.assert_allclose(values.mean(0), exact[0], rtol=2**-9)


def test_a_nan_logit_stays_nan_in_its_gradient(ops, arena):
    logits = normal(16, 128)
    logits[5, 9] = np.nan
    ours, losses = empty_fp8(arena.put, "e5m2", 16, 128), arena.poisoned(16, np.float32)
    ops.fp8.cross_entropy(losses, ours, arena.put(logits), arena.put(np.ones(16, np.int32)), 128, 1)
    nans = np.isnan(decode(on_host(ops.device, ours)))
    assert nans[5].all() and nans.sum() == 128


@pytest.mark.parametrize("depth", [48, 8192])  # with the quick sums, and without
@pytest.mark.parametrize(
    ("name", "dtype", "biased", "add"),
    [
        ("e4m3", BF16, True, False),
        ("e5m2", BF16, False, False),
        ("e5m2", np.float32, False, False),
        ("e5m2", np.float32, False, True),
    ],
)
def test_products(ops, arena, depth, name, dtype, biased, add):
    a = empty_fp8(arena.put, name, 32, depth, 2**-3)
    b = empty_fp8(arena.put, "e4m3", depth, 80, 2**-5)
    ops.fp8.cast(a, arena.put(normal(32, depth)))
    ops.fp8.cast(b, arena.put(normal(depth, 80, seed=1)))
    bias, exact = normal(80) if biased else None, normal(32, 80).astype(np.float64)
    out = arena.put(exact, dtype)
    ops.fp8.matmul(out, a, b.T, arena.put(bias) if biased else None, add)
    REFERENCE.matmul(exact, on_host(ops.device, a), on_host(ops.device, b).T, bias, add)
    assert_close(arena.get(out), exact, 2**-7)


def errors(trainer, other):
    theirs = other.grads.read()
    return {name: relative_error(ours, theirs[name]) for name, ours in trainer.grads.read().items()}


@pytest.mark.parametrize("config", [replace(SMALL, rope=False), SMALL, with_everything()])
@pytest.mark.parametrize("recipe", [FP8, Recipe(fp8=True, dropout=0.2)])
def test_without_rounding_the_products_are_the_exact_ones(monkeypatch, config, recipe):
    """So every operand reaches its product, in the right layout and scale."""
    monkeypatch.setattr(activations, "HEAD_ROWS", 32)  # 48 rows: a whole piece and a short one

    def encode(out, values):
        out.codes[...] = values
        out.transposed[...] = values.T

    monkeypatch.setattr(kernels.fp8.reference, "encode", encode)
    monkeypatch.setattr(kernels.fp8.reference, "dithered", lambda values, keys: values)
    monkeypatch.setattr(kernels.fp8.reference, "decode", lambda x: x.codes * x.scale[0])
    model = exact_model(config)
    model.ops.zeros = lambda shape, dtype: np.zeros(shape, float if dtype == np.uint8 else dtype)
    ours = Trainer(model, 3, 16, 0.1, recipe=recipe)
    exact = Trainer(exact_model(config), 3, 16, 0.1, recipe=replace(recipe, fp8=False))
    for number in range(2):
        batch = random_batch(config, 6, 16, number)
        assert step(ours, *batch, number, 0.01) == pytest.approx(step(exact, *batch, number, 0.01))
        assert max(errors(ours, exact).values()) < 1e-7


@pytest.mark.parametrize("name", ["softmax", "consmax", "everything"])
def test_steps_are_as_near_the_exact_ones_as_the_references(tensor_cores, monkeypatch, name):
    monkeypatch.setattr(activations, "HEAD_ROWS", 64)
    config = wide(with_everything() if name == "everything" else tiny(name, name == "softmax"))
    model, exact = model_on(with_fp8(tensor_cores), BF16, config)
    ours = Trainer(model, 2, 48, 0.1, recipe=FP8)
    rounding = Trainer(exact_model(config, exact.master.read()), 2, 48, 0.1, recipe=FP8)
    exact = Trainer(exact, 2, 48, 0.1)
    for number in range(2):
        batch = random_batch(config, 4, 48, number)
        losses = [step(trainer, *batch, number)[0] for trainer in (ours, rounding, exact)]
        assert losses[0] == pytest.approx(losses[2], rel=2**-6)

        # A small difference changes some codes, so the two cannot agree element by element.
        our_errors, its_errors = (list(errors(t, exact).values()) for t in (ours, rounding))
        assert np.median(our_errors) < 1.25 * np.median(its_errors) < 2**-2
        assert max(our_errors) < 2 * max(its_errors)
    assert_close(ours.ops.read(ours.fp8.amax), rounding.fp8.amax, 2**-3)


def two_steps():
    trainer = Trainer(exact_model(SMALL), 2, 16, 0.1, recipe=FP8)
    return [step(trainer, *random_batch(SMALL, 2, 16, n), n, 0.01) for n in range(2)]


def test_a_view_of_a_weight_is_as_good_as_the_weight(monkeypatch):
    expected = two_steps()
    forward = block.MLP.forward

    def with_views(self, stream, out, x, p):
        forward(self, stream, out[:], x[:], replace(p, fcw=p.fcw[:], fcprojw=p.fcprojw[:]))

    monkeypatch.setattr(block.MLP, "forward", with_views)
    assert two_steps() == expected


def test_an_operand_that_no_kernel_wrote_is_cast_by_its_matmul(monkeypatch):
    """As when a new step comes between the two, and the kernel is called through `ops`."""
    expected = two_steps()
    for name in "residual_layernorm_forward", "attention_backward":
        monkeypatch.setattr(Fp8Matmul, name, getattr(NumpyBackend(np.float64), name))
    assert two_steps() == expected


def test_outliers_like_those_of_openais_weights():
    """A few columns of the last LayerNorm are huge, and all embeddings agree in them."""
    config = replace(SMALL, vocab=256)
    weights = rough_weights(config)
    weights["lnfb"][:2] = 200
    weights["wte"][:, :2] = 1.5 + weights["wte"][:, :2] / 100
    ours, exact = (
        Trainer(exact_model(config, weights), 4, 16, 0, recipe=r) for r in (FP8, Recipe())
    )
    batch = random_batch(config, 4, 16)
    for _ in range(2):
        assert step(ours, *batch)[0] == pytest.approx(step(exact, *batch)[0], rel=2**-6)
        assert errors(ours, exact)["lnfb"] < 0.15


def test_rare_tokens_far_from_the_others_do_not_spoil_the_gradient():
    """As training leaves them: most of the vocabulary has drifted to where it is never chosen."""
    config = replace(SMALL, vocab=256)
    weights = rough_weights(config)
    weights["lnfw"][:2] = 0
    weights["lnfb"][:2] = 1
    weights["wte"][32:, :2] = -30
    ours, exact = (
        Trainer(exact_model(config, weights), 4, 16, 0, recipe=r) for r in (FP8, Recipe())
    )
    batch = [tokens % 32 for tokens in random_batch(config, 4, 16)]
    for trainer in ours, ours, exact:
        step(trainer, *batch)
    assert errors(ours, exact)["lnfb"] < 0.15


def test_validation_is_not_in_fp8():
    ours, exact = (Trainer(exact_model(SMALL), 2, 16, 0, recipe=r) for r in (FP8, Recipe()))
    batch = random_batch(SMALL, 2, 16)
    assert step(ours, *batch) != step(exact, *batch)
    np.testing.assert_array_equal(ours.losses(*batch), exact.losses(*batch))


@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12])
def test_a_sudden_jump_costs_one_step(factor):
    """LayerNorm's output grows or shrinks, and the weights after it make up for that."""
    ours, exact = (Trainer(exact_model(SMALL), 4, 16, 0, recipe=r) for r in (FP8, Recipe()))
    batch = random_batch(SMALL, 4, 16)
    step(ours, *batch)
    for trainer in ours, exact:
        p = trainer.model.params.layers[0]
        p.ln2w[...] *= factor
        p.ln2b[...] *= factor
        p.fcw[...] /= factor
    step(exact, *batch)
    assert np.isfinite(step(ours, *batch)).all() and errors(ours, exact)["h.0.fcw"] > 0.5
    for _ in range(2):  # what follows the saturated product then needs its own amax
        step(ours, *batch)
    assert errors(ours, exact)["h.0.fcw"] < 0.25


@pytest.mark.parametrize("name", ["h.0.fcw", "h.1.ln1w", "h.1.fcb"])
def test_a_nan_shows_and_changes_no_weight(ops, name):
    weights = rough_weights(SMALL)
    weights[name].flat[5] = np.nan
    model = GPT2(SMALL, ops, weights)
    before = ops.read(model.master.flat)
    loss, norm = step(Trainer(model, 1, 16, 0.1, recipe=FP8), *random_batch(SMALL, 1, 16), 0, 0.1)
    assert np.isnan(loss) and np.isnan(norm)
    np.testing.assert_array_equal(ops.read(model.master.flat), before)


def test_ranks_keep_the_same_amax_and_weights():
    def train(comm):
        model = exact_model(SMALL)
        trainer = Trainer(model, 1, 16, 0.1, GradientSum(model.ops, comm), FP8)
        for number in range(3):
            step(trainer, *random_batch(SMALL, 2, 16, 2 * number + comm.rank), number, 1e-2)
        return model.master.flat, trainer.fp8.amax

    first, second = ranks_in_threads(2, train)
    np.testing.assert_equal(first, second)


@pytest.mark.gpu
def test_the_same_bits_on_every_run_and_through_nccl(card):
    config, results = Config(2, 4, 256, vocab=1000), []
    for with_nccl in (False, False, True):
        model = model_on(with_fp8(card), BF16, config)[0]
        across_ranks = gradient_sum(model.ops, ONE_RANK) if with_nccl else None
        trainer = Trainer(model, 24, 300, 0.1, across_ranks, replace(FP8, optimizer="muon"))
        losses = [step(trainer, *random_batch(config, 48, 300), n, 1e-3) for n in range(5)]
        results.append((losses, card.read(model.master.flat).tobytes()))
    assert results[0] == results[1] == results[2]
    assert losses[-1][0] < losses[0][0]


@pytest.mark.parametrize("batch", [16, 32])
def test_gpt2_takes_less_memory_than_in_bf16(ops, batch):
    config = Config(12, 12, 768)
    assert training_bytes(config, ops, batch, 1024, FP8) < training_bytes(config, ops, batch, 1024)


def test_a_model_that_no_machine_holds_is_counted_without_being_built():
    assert training_bytes(Config(10**6, 64, 8192), NumpyBackend(), 1000, 10**7, FP8) > 10**20


def test_sizes_that_the_products_cannot_take_are_refused():
    with pytest.raises(Mistake, match="multiples of 16"):
        training_bytes(SMALL, NumpyBackend(), 3, 7, FP8)


@pytest.mark.parametrize(("arch", "cure"), [(80, "use --dtype bf16"), (75, "no bf16 either")])
def test_a_card_without_fp8_is_refused(device, monkeypatch, arch, cure):
    monkeypatch.setattr(kernels, "gpu_count", lambda: 1)
    monkeypatch.setattr(kernels, "open_gpu", lambda *_: device)
    monkeypatch.setattr(device, "arch", arch)
    with pytest.raises(Mistake, match=cure):
        kernels.open_backend(dtype="fp8")
