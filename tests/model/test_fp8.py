"""FP8: each kernel against NumPy, then whole steps, their scales, and their mishaps."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from llmcupy import Mistake
from llmcupy.kernels import choice, fp8
from llmcupy.kernels.arrays import BF16, FP8_FORMATS, Fp8
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.dropout import NO_DROPOUT, Mask
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.fp8 import LARGEST, dithered
from llmcupy.kernels.head import HeadRows
from llmcupy.kernels.layernorm import Branch, Norm
from llmcupy.kernels.rotary import rotary_table
from llmcupy.kernels.runtime.collective import GradientSum, gradient_sum
from llmcupy.kernels.runtime.device import fp8_arguments
from llmcupy.model import block
from llmcupy.model.config import Config
from llmcupy.model.linear import Linear
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import tensors
from llmcupy.model.step import Trainer, training_bytes

from ..formulas import call_of
from ..helpers.devices import breadth
from ..helpers.harness import Arena, assert_close
from ..helpers.library import LARGE
from ..helpers.models import (
    ONE_RANK,
    check_finite_differences,
    exact_model,
    gelu_and_slope,
    limit_head_rows,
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
REFERENCE = Backend(np.float64)
SMALL = Config(2, 2, 32, vocab=37)
# Half the distance between neighbouring codes, as a share of the lower one.
ROUNDING = {"e4m3": 2**-4, "e5m2": 2**-3}


def with_fp8(device):
    if device.arch < 89:
        pytest.skip("this card has no FP8")
    return device


@pytest.fixture
def ops(device):
    return FastBackend(with_fp8(device))


def empty_fp8(put, name, rows, columns, scale=1.0, amax=0.0):
    """Its codes start as NaN."""
    codes = np.full((rows, columns), 0x7F, np.uint8)
    scales = put(np.full(4, scale, np.float32))
    return Fp8(name, put(codes), put(codes.T.copy()), scales, put(np.array([amax], np.float32)))


def moved(x, move):
    return Fp8(x.format, *map(move, (x.codes, x.transposed, x.scale, x.amax)))


def decode(x):
    return x.decoded()


def on_host(device, x):
    x = moved(x, device.read)
    np.testing.assert_array_equal(x.transposed, x.codes.T)
    return x


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(BF16)


def assert_rounded(actual, exact, slack=0.0):
    """Each value is a nearest code to something within `slack` of the exact one."""
    smallest = (
        np.array(1, np.uint8).view(FP8_FORMATS[actual.format]).astype(float) * actual.scale[0]
    )
    allowed = (abs(exact) + slack) * ROUNDING[actual.format] + smallest / 2 + slack
    assert (abs(decode(actual) - exact) <= allowed).all()


@pytest.mark.parametrize("name", FP8_FORMATS)
@pytest.mark.parametrize("scale", [1, 2**-20])
def test_every_bf16_gets_numpys_code(ops, arena, name, scale):
    x = np.arange(2**16, dtype=np.uint16).view(BF16).reshape(256, 256)
    ours, theirs = (empty_fp8(put, name, 256, 256, scale) for put in (arena.put, np.array))
    ops.cast(ours, arena.put(x))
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
    ops.cast(ours, arena.put(x))
    ours = on_host(ops.device, ours)
    assert ours.amax[0] == max(9, earlier_amax)
    assert_rounded(ours, x.astype(np.float64))


@pytest.mark.parametrize("rows", [48, 2064])
def test_a_cast_can_take_off_a_mean_row(ops, arena, rows):
    x, others = ((normal(n, 80) + 9 * normal(80, seed=1)).astype(BF16) for n in (rows, 2 * rows))
    ours = empty_fp8(arena.put, "e4m3", rows, 80, 2**-4)
    ops.cast(ours, arena.put(x), centre=arena.put(others))
    exact = x.astype(np.float64) - others.astype(np.float64).mean(0)
    ours = on_host(ops.device, ours)
    assert_rounded(ours, exact, slack=1e-4)
    assert ours.amax[0] == pytest.approx(abs(exact).max(), rel=1e-4)


def launch_gelu(ops, mode, out, sums, x, dgelu, mlp="gelu"):
    ops.launch_fp8("to_fp8", out, *fp8_arguments(out), sums, x, dgelu, 0, mode=mode, mlp=mlp)


@pytest.mark.parametrize("add", [False, True])
def test_gelu_both_ways(ops, arena, add):
    """The casts that follow cuBLASLt, on exact inputs: no product blurs their error."""
    x, dgelu, dbias = normal(144, 80), normal(144, 80, seed=1), normal(80, seed=2)
    value, slope = gelu_and_slope(x.astype(np.float64))
    dx = slope * dgelu.astype(np.float64)
    forward = empty_fp8(arena.put, "e4m3", 144, 80, 2**-4)
    backward = empty_fp8(arena.put, "e5m2", 144, 80, 2**-4)
    sums, shares = arena.put(dbias, np.float32), arena.poisoned((3, 80), np.float32)
    launch_gelu(ops, "GELU", forward, None, arena.put(x), None)
    launch_gelu(ops, "GELU_BACKWARD", backward, shares, arena.put(x), arena.put(dgelu))
    ops.column_sums(sums, shares, add)

    # The hardware's tanh is right to 11 bits.
    for ours, exact in [(forward, value), (backward, dx)]:
        ours = on_host(ops.device, ours)
        assert_rounded(ours, exact, slack=2**-11 * abs(exact).max())
        assert ours.amax[0] == pytest.approx(abs(exact).max(), rel=2**-9)
    assert_close(arena.get(sums), dx.sum(0) + add * dbias.astype(np.float64), 2**-9)


def test_an_infinite_slope_at_0_does_not_reach_the_sums_from_rows_that_are_not_there(ops, arena):
    x, dgelu = 1 + abs(normal(16, 16)), normal(16, 16, seed=1)
    out, sums = empty_fp8(arena.put, "e5m2", 16, 16), arena.poisoned((1, 16), np.float32)
    launch_gelu(ops, "GELU_BACKWARD", out, sums, arena.put(x, BF16), arena.put(dgelu), "log(x)")
    assert_close(arena.get(sums)[0], (dgelu.astype(float) / x.astype(float)).sum(0), 2**-9)


@pytest.fixture
def both_paths(tensor_cores):
    """A back end on the portable kernels or on Hopper's, and its arena."""
    arena = Arena(with_fp8(tensor_cores))
    yield FastBackend(tensor_cores), arena
    arena.check_guards()


def cast_of(ops, arena, name, x, scale):
    out = empty_fp8(arena.put, name, *x.shape, scale)
    ops.cast(out, x)
    return out


def assert_same_cast(device, ours, theirs):
    ours, theirs = on_host(device, ours), on_host(device, theirs)
    np.testing.assert_array_equal(ours.codes, theirs.codes)
    assert ours.amax[0] == theirs.amax[0] > 0


# Hopper's own product takes widths in 64s: half a tile deep, and one and a half. With 528 rows the
# shim's warpgroups take several patches each.
@pytest.mark.parametrize(
    ("rows", "width", "add"),
    [
        (144, 80, False),
        (16, 64, True),
        (528, 192, False),
        *breadth((144, 80, True), (528, 192, True)),
    ],
)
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
    spare = arena.poisoned(hidden.shape, BF16)
    ops.matmul_gelu_forward(spare, hidden, x, up, arena.put(bias), "gelu", forward)
    ops.matmul_gelu_backward(hidden, sums, dout, down.T, "gelu", add, backward)

    x, dout, up, down = (decode(on_host(ops.device, a)).astype(float) for a in (x, dout, up, down))
    hidden = arena.get(hidden).astype(np.float64)
    assert_close(hidden, x @ up.T + bias.astype(np.float64), 2**-7)
    value, slope = gelu_and_slope(hidden)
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

    def run(ops, put, wide, fp8):
        x, skip = (put(normal(rows, width, seed=n)) for n in range(2))
        x_bias, gain, bias = (put(normal(width, seed=n)) for n in range(2, 5))
        branch = Branch(x_bias, mask=Mask(rate, 1, 16, wide(counters)) if rate else NO_DROPOUT)
        out, stats = put(np.zeros((rows, width), BF16)), wide(np.zeros((rows, 2), np.float32))
        norm = Norm(x, stats, gain, bias, None, None)
        ops.residual_layernorm_forward(out, norm, skip, branch, fp8)
        return out, stats, x

    _, stats, x = run(ops, arena.put, arena.put, ours)
    exact, its_stats, its_x = run(REFERENCE, lambda x: x.astype(np.float64), np.array, None)
    REFERENCE.cast(theirs, exact)
    assert_close(arena.get(x), its_x, 2**-8)
    assert_close(arena.get(stats), its_stats, 2**-8)
    ours = on_host(ops.device, ours)
    assert_rounded(ours, exact, slack=2**-8 * abs(exact).max())  # as x is rounded to bf16
    assert ours.amax[0] == pytest.approx(theirs.amax[0], rel=2**-7)


# A length that 16 does not divide takes a cast of its own.
@pytest.mark.parametrize(
    ("name", "seq", "size"),
    [
        ("softmax", 80, 64),
        ("softmax", 72, 64),
        ("relu2", 80, 96),
        *breadth(*product(["softmax", "relu2"], [128, 144], [32, 64, 96]), ("relu2", 72, 64)),
    ],
)
def test_attentions_backward_writes_the_cast_of_its_bf16_result(both_paths, name, seq, size):
    ops, arena = both_paths
    config = Config(1, 2, 2 * size, vocab=37, attention=name)
    qkv, dout = arena.put(normal(2, seq, 3, 2, size)), arena.put(normal(2 * seq, 2 * size, seed=1))
    table = arena.put(rotary_table(0, seq, size), np.float32)
    out, lse = arena.poisoned(dout.shape, BF16), arena.poisoned((2, 2, seq), np.float32)
    dqkv, spare = (arena.poisoned(qkv.shape, BF16) for _ in range(2))
    dbias, its_dbias = (arena.poisoned(6 * size, np.float32) for _ in range(2))
    ours = empty_fp8(arena.put, "e5m2", 2 * seq, 6 * size, 2**-4)
    call = call_of(config, rotary=table)
    ops.attention_forward(out, lse, qkv, call)
    rest = dout, out, lse, qkv, call, False
    ops.attention_backward(dqkv, its_dbias, *rest)
    result = ops.attention_backward(spare, dbias, *rest, ours)
    assert (result is ours) == (seq % 16 == 0)
    if result is not ours:
        ops.cast(ours, result)
    assert_same_cast(
        ops.device, ours, cast_of(ops, arena, "e5m2", dqkv.reshape(2 * seq, -1), 2**-4)
    )
    np.testing.assert_array_equal(arena.get(dbias), arena.get(its_dbias))


def operands_in_fp8(arena, *matrices):
    """Each in e4m3, on the device and on the host."""
    on_both = []
    for values in matrices:
        scale = 2 ** np.ceil(np.log2(abs(values).max() / 112))
        REFERENCE.cast(cast := empty_fp8(np.array, "e4m3", *values.shape, scale), values)
        on_both.append((moved(cast, arena.put), cast))
    return zip(*on_both, strict=True)


@pytest.mark.parametrize("C", [64, 1024])
def test_the_head_gives_its_losses_and_a_gradient_that_is_right_on_average(tensor_cores, C):
    arena, rng = Arena(with_fp8(tensor_cores)), np.random.default_rng(0)
    rows, vocab, padded = 144, 300, 384
    x = np.tile(rng.normal(size=C), (rows, 1))  # so that the rows differ only by their dither
    ours, (x, weight) = operands_in_fp8(arena, x, rng.normal(0, C**-0.5, (padded, C)))
    targets = np.array([-1] + [299] * (rows - 1), np.int32)
    exact, exact_losses = np.zeros((rows, padded)), np.zeros(rows)
    operands = (decode(operand).astype(np.float64) for operand in (x, weight))
    REFERENCE.head_forward(HeadRows(exact_losses, exact, *operands, targets, vocab, 2**15))

    out, losses = empty_fp8(arena.put, "e5m2", rows, padded), arena.poisoned(rows, np.float32)
    logits = arena.poisoned((rows, padded), BF16)
    head = HeadRows(losses, logits, *ours, arena.put(targets), vocab, 2**15)
    ops = FastBackend(tensor_cores)
    ops.head_forward(head)
    ops.cast_logits_gradient(out, head)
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
    bias, table = 8 * normal(3 * C), rotary_table(0, 16, 64).astype(np.float32)
    exact = np.zeros((2, 16, 3, C // 64, 64))
    REFERENCE.qkv_forward(exact, *theirs, bias.astype(np.float64), table)
    qkv = arena.poisoned(exact.shape, BF16)
    given = *ours, arena.put(bias, BF16), arena.put(table)
    FastBackend(tensor_cores).qkv_forward(qkv, *given)
    arena.check_guards()
    assert_close(arena.get(qkv), exact, 2**-6)  # two roundings, where the rotation is a pass


def test_the_references_gradient_of_the_logits_is_right_on_average():
    """Rounded to the nearest, the target's 0.03 - 1 would be -1 in every row."""
    exact = np.array([0.03 - 1, 0.56, 0.17, 0.14])
    values = dithered(np.tile(exact, (256, 1)), np.arange(256))
    assert (abs(values - exact) < abs(exact) / 4).all()  # one of the two neighbouring codes
    np.testing.assert_allclose(values.mean(0), exact, rtol=2**-9)


def test_a_nan_logit_stays_nan_in_its_gradient(both_paths):
    ops, arena = both_paths
    (x, weight), _ = operands_in_fp8(arena, normal(16, 64).astype(float), np.ones((128, 64)))
    x.codes[5, 9] = 0x7F
    ours, losses = empty_fp8(arena.put, "e5m2", 16, 128), arena.poisoned(16, np.float32)
    room, targets = arena.poisoned((16, 128), BF16), arena.put(np.ones(16, np.int32))
    head = HeadRows(losses, room, x, weight, targets, 128, 1)
    ops.head_forward(head)
    ops.cast_logits_gradient(ours, head)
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
@LARGE  # on the shim, NumPy plays cuBLASLt
def test_products(ops, arena, depth, name, dtype, biased, add):
    a = empty_fp8(arena.put, name, 32, depth, 2**-3)
    b = empty_fp8(arena.put, "e4m3", depth, 80, 2**-5)
    ops.cast(a, arena.put(normal(32, depth)))
    ops.cast(b, arena.put(normal(depth, 80, seed=1)))
    bias, exact = normal(80) if biased else None, normal(32, 80).astype(np.float64)
    out = arena.put(exact, dtype)
    ops.matmul(out, a, b, arena.put(bias) if biased else None, add)
    REFERENCE.matmul(exact, on_host(ops.device, a), on_host(ops.device, b), bias, add)
    assert_close(arena.get(out), exact, 2**-7)


def errors(trainer, other):
    theirs = other.grads.read()
    return {name: relative_error(ours, theirs[name]) for name, ours in trainer.grads.read().items()}


def check_without_rounding(monkeypatch, config, recipe):
    """With codes that hold any number, the steps must be the exact ones."""
    limit_head_rows(monkeypatch, 32)  # 48 rows: a whole piece and a short one

    def encode(out, values):
        out.codes[...] = values
        out.transposed[...] = values.T

    monkeypatch.setattr(fp8, "encode", encode)
    monkeypatch.setattr(fp8, "dithered", lambda values, keys: values)
    monkeypatch.setattr(Fp8, "decoded", lambda x: x.codes * x.scale[0])
    model = exact_model(config)
    model.ops.zeros = lambda shape, dtype: np.zeros(shape, float if dtype == np.uint8 else dtype)
    ours = Trainer(model, 3, 16, recipe)
    exact = Trainer(exact_model(config), 3, 16, replace(recipe, fp8=False))
    for number in range(2):
        batch = random_batch(config, 6, 16, number)
        assert step(ours, *batch, number, 0.01) == pytest.approx(step(exact, *batch, number, 0.01))
        assert max(errors(ours, exact).values()) < 1e-7
    return ours


@pytest.mark.parametrize("config", [replace(SMALL, rope=False), SMALL, with_everything()])
@pytest.mark.parametrize("recipe", [FP8, Recipe(fp8=True, dropout=0.2)])
def test_every_operand_reaches_its_matmul_in_its_layout_and_scale(monkeypatch, config, recipe):
    check_without_rounding(monkeypatch, config, recipe)


@pytest.mark.parametrize("outputs", [32, 2])  # the second is too narrow for FP8
def test_a_new_linear_may_read_the_input_of_another(monkeypatch, request, outputs):
    class WithBypass(block.Attention):
        def __init__(self, stream, layer):
            super().__init__(stream, layer)
            self.bypass = Linear(stream, "bypassw", SMALL.width, outputs)
            self.bypassed = stream.new(stream.rows, outputs)
            self.bypass_dx = stream.new(stream.rows, SMALL.width)

        def forward(self, x):
            self.bypass.forward(self.bypassed, x)
            out = super().forward(x)
            out[:, :outputs] += self.bypassed
            return out

        def backward(self, dout):
            self.bypass.backward(self.bypass_dx, dout[:, :outputs])
            dx = super().backward(dout)
            dx += self.bypass_dx
            return dx

    monkeypatch.setattr(block, "Attention", WithBypass)
    tensors.cache_clear()
    request.addfinalizer(tensors.cache_clear)
    if outputs == 32:
        trainer = check_without_rounding(monkeypatch, SMALL, FP8)
        assert isinstance(trainer.network.blocks[0].attention.bypass.x, Fp8)
    else:  # it would need x itself, which is gone by the backward
        with pytest.raises(ValueError, match="bypassw reads another Linear's input"):
            check_without_rounding(monkeypatch, SMALL, FP8)
    check_finite_differences(SMALL, random_batch(SMALL, 1, 5), directions=1)


@pytest.mark.parametrize("name", ["softmax", "everything", *breadth("consmax")])
def test_steps_are_as_near_the_exact_ones_as_the_references(tensor_cores, monkeypatch, name):
    limit_head_rows(monkeypatch, 64)
    config = wide(with_everything() if name == "everything" else tiny(name, name == "softmax"))
    model, exact = model_on(with_fp8(tensor_cores), BF16, config)
    ours = Trainer(model, 2, 48, FP8)
    rounding = Trainer(exact_model(config, exact.master.read()), 2, 48, FP8)
    exact = Trainer(exact, 2, 48, Recipe())
    for number in range(2):
        batch = random_batch(config, 4, 48, number)
        losses = [step(trainer, *batch, number)[0] for trainer in (ours, rounding, exact)]
        assert losses[0] == pytest.approx(losses[2], rel=2**-6)

        # A small difference changes some codes, so the two cannot agree element by element.
        our_errors, its_errors = (list(errors(t, exact).values()) for t in (ours, rounding))
        assert np.median(our_errors) < 1.25 * np.median(its_errors) < 2**-2
        assert max(our_errors) < 2 * max(its_errors)
    assert_close(ours.ops.read(ours.stream.fp8.amax), rounding.stream.fp8.amax, 2**-3)


def test_a_linear_casts_an_operand_that_no_kernel_wrote_in_fp8(device):
    """As when a new step comes between the two."""
    config = wide(tiny("softmax", True))
    models = [model_on(with_fp8(device), BF16, config)[0] for _ in range(2)]
    backward = models[1].ops.attention_backward
    models[1].ops.attention_backward = lambda *arguments: backward(*arguments[:-1])  # no fp8
    fused, apart = (Trainer(model, 1, 48, FP8) for model in models)
    batch = random_batch(config, 1, 48)
    assert step(fused, *batch) == step(apart, *batch)
    np.testing.assert_equal(fused.grads.read(), apart.grads.read())


def test_outliers_like_those_of_openais_weights():
    """A few columns of the last LayerNorm are huge, and all embeddings agree in them."""
    config = replace(SMALL, vocab=256)
    weights = rough_weights(config)
    weights["lnfb"][:2] = 200
    weights["wte"][:, :2] = 1.5 + weights["wte"][:, :2] / 100
    ours, exact = (Trainer(exact_model(config, weights), 4, 16, r) for r in (FP8, Recipe()))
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
    ours, exact = (Trainer(exact_model(config, weights), 4, 16, r) for r in (FP8, Recipe()))
    batch = [tokens % 32 for tokens in random_batch(config, 4, 16)]
    for trainer in ours, ours, exact:
        step(trainer, *batch)
    assert errors(ours, exact)["lnfb"] < 0.15


def test_validation_is_not_in_fp8():
    ours, exact = (Trainer(exact_model(SMALL), 2, 16, r) for r in (FP8, Recipe()))
    batch = random_batch(SMALL, 2, 16)
    assert step(ours, *batch) != step(exact, *batch)
    np.testing.assert_array_equal(ours.losses(*batch), exact.losses(*batch))


@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12])
def test_a_sudden_jump_costs_one_step(factor):
    """LayerNorm's output grows or shrinks, and the weights after it make up for that."""
    ours, exact = (Trainer(exact_model(SMALL), 4, 16, r) for r in (FP8, Recipe()))
    batch = random_batch(SMALL, 4, 16)
    step(ours, *batch)
    for trainer in ours, exact:
        weights = trainer.model.master.unpadded
        weights["h.0.ln2w"] *= factor
        weights["h.0.ln2b"] *= factor
        weights["h.0.fcw"] /= factor
    step(exact, *batch)
    assert np.isfinite(step(ours, *batch)).all() and errors(ours, exact)["h.0.fcw"] > 0.5
    for _ in range(2):  # what follows the saturated product then needs its own amax
        step(ours, *batch)
    assert errors(ours, exact)["h.0.fcw"] < 0.25


@pytest.mark.parametrize("name", ["h.0.fcw", "h.1.ln1w", "h.1.fcb"])
def test_a_nan_shows_and_changes_no_weight(ops, name):
    weights = rough_weights(SMALL)
    weights[name].flat[5] = np.nan
    model = Model(SMALL, ops, weights)
    before = ops.read(model.master.flat)
    loss, norm = step(Trainer(model, 1, 16, FP8), *random_batch(SMALL, 1, 16), 0, 0.1)
    assert np.isnan(loss) and np.isnan(norm)
    np.testing.assert_array_equal(ops.read(model.master.flat), before)


def test_ranks_keep_the_same_amax_and_weights():
    def train(comm):
        model = exact_model(SMALL)
        trainer = Trainer(model, 1, 16, FP8, GradientSum(model.ops, comm))
        for number in range(3):
            step(trainer, *random_batch(SMALL, 2, 16, 2 * number + comm.rank), number, 1e-2)
        return model.master.flat, trainer.stream.fp8.amax

    first, second = ranks_in_threads(2, train)
    np.testing.assert_equal(first, second)


def test_the_stored_amax_does_not_depend_on_the_number_of_ranks():
    def train(comm):
        model = exact_model(SMALL)
        trainer = Trainer(model, 1, 16, FP8, GradientSum(model.ops, comm))
        step(trainer, *random_batch(SMALL, 1, 16))
        return trainer.state()["fp8"].read()["peaks"]

    np.testing.assert_allclose(ranks_in_threads(3, train)[0], ranks_in_threads(1, train)[0])


@pytest.mark.gpu
def test_the_same_bits_on_every_run_and_through_nccl(card):
    config, results = Config(2, 4, 256, vocab=1000), []
    for with_nccl in (False, False, True):
        model = model_on(with_fp8(card), BF16, config)[0]
        across_ranks = gradient_sum(model.ops, ONE_RANK) if with_nccl else None
        trainer = Trainer(model, 24, 300, replace(FP8, optimizer="muon"), across_ranks)
        losses = [step(trainer, *random_batch(config, 48, 300), n, 1e-3) for n in range(5)]
        results.append((losses, card.read(model.master.flat).tobytes()))
    assert results[0] == results[1] == results[2]
    assert losses[-1][0] < losses[0][0]


@pytest.mark.parametrize("batch", [16, 32])
def test_gpt2_takes_less_memory_than_in_bf16(ops, batch):
    config = Config(12, 12, 768)
    ours, bf16 = (training_bytes(config, ops, batch, 1024, recipe) for recipe in (FP8, Recipe()))
    assert ours < bf16


def test_sizes_that_the_products_cannot_take_are_refused():
    with pytest.raises(Mistake, match="multiples of 16"):
        training_bytes(SMALL, Backend(), 3, 7, FP8)


@pytest.mark.parametrize(("arch", "cure"), [(80, "use --dtype bf16"), (75, "no bf16 either")])
def test_a_card_without_fp8_is_refused(device, monkeypatch, arch, cure):
    monkeypatch.setattr(choice, "gpu_count", lambda: 1)
    monkeypatch.setattr(choice, "open_gpu", lambda *_: device)
    monkeypatch.setattr(device, "arch", arch)
    with pytest.raises(Mistake, match=cure):
        choice.open_backend(dtype="fp8")
