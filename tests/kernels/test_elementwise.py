"""Any elementwise formula: NumPy against finite differences, and the kernel against NumPy."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16, Fp8, Gradient
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.elementwise import Expression

from ..helpers.devices import backend_on
from ..helpers.harness import TOLERANCE, Arena, assert_close

# It has an operand of each kind, and the previous token's of two.
FORMULA = "(x + a * (previous(x) - x)) * sigmoid(z + m * previous(z)) + x * y"
EXACT = Backend(np.float64)


def operands_for(N, H, D, dtype=np.float64):
    rng = np.random.default_rng(0)
    shapes = {"x": (N, H, D), "y": (N, H, D), "z": (N, H, 1), "a": (H, D), "m": (H, 1)}
    operands = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    follows = (rng.random(N) < 0.9).astype(np.int32)
    follows[0] = 0
    return operands, follows, rng.normal(size=(N, H, D)).astype(dtype)


def test_numpy_gives_the_formula_and_its_gradients():
    operands, follows, dout = operands_for(7, 2, 3)
    follows[4] = 0

    def value(**changed):
        out = np.empty(dout.shape)
        EXACT.elementwise_forward(out, Expression(FORMULA, operands | changed, follows), {})
        return out

    x, y, z, a, m = operands.values()
    last_x, last_z = (np.roll(v, 1, 0) * follows[:, None, None] for v in (x, z))
    assert_close(value(), (x + a * (last_x - x)) / (1 + np.exp(-z - m * last_z)) + x * y, 1e-12)

    gradients = {name: np.ones_like(array) for name, array in operands.items()}
    EXACT.elementwise_backward(gradients, dout, Expression(FORMULA, operands, follows), operands)
    for name, array in operands.items():
        nudge = 1e-6 * np.random.default_rng(1).normal(size=array.shape)
        rise = np.vdot(dout, value(**{name: array + nudge}) - value(**{name: array - nudge}))
        assert np.vdot(gradients[name] - 1, nudge) == pytest.approx(rise / 2, rel=1e-6), name


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (BF16, (297, 3, 48)),
        (BF16, (35, 12, 1)),
        (np.float32, (64, 2, 37)),
        pytest.param(BF16, (8200, 12, 64), marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_on_rows_that_lie_apart(device, dtype, shape):
    if shape[0] > 1000 and device.array_type is np.ndarray:
        pytest.skip("too large for the shim")
    ops, arena, tolerance = backend_on(device, dtype), Arena(device), TOLERANCE[np.dtype(dtype)]
    operands, follows, dout = operands_for(*shape, dtype)

    def apart(values):
        return arena.put(np.stack([np.full_like(values, np.nan), values], 1))[:, 1]

    ours = {name: arena.put(array) for name, array in operands.items()} | {
        "x": apart(operands["x"])
    }
    exact = {name: array.astype(float) for name, array in operands.items()}
    expression = Expression(FORMULA, ours, arena.put(follows))
    out, expected = apart(np.full_like(dout, np.nan)), np.empty(shape)
    ops.elementwise_forward(out, expression, {})
    EXACT.elementwise_forward(expected, Expression(FORMULA, exact, follows), {})
    assert_close(arena.get(out), expected, tolerance)

    types = {"y": dtype, "z": dtype, "a": np.float32, "m": np.float32}
    gradients = {name: arena.put(operands[name], kind) for name, kind in types.items()}
    gradients["x"] = out
    theirs = {name: arena.get(array) for name, array in gradients.items()}
    ops.elementwise_backward(gradients, apart(dout), expression, "yza")
    EXACT.elementwise_backward(
        theirs, dout.astype(float), Expression(FORMULA, exact, follows), "yza"
    )
    for name, gradient in gradients.items():
        assert_close(arena.get(gradient), theirs[name], tolerance, name)
    arena.check_guards()


def test_a_gradient_goes_to_its_columns_in_fp8_and_to_the_bias(tensor_cores):
    if tensor_cores.arch < 89:
        pytest.skip("this card has no FP8")
    arena = Arena(tensor_cores)
    N, H, D = 272, 2, 48
    operands, follows, dout = operands_for(N, H, D, BF16)
    exact = {name: array.astype(float) for name, array in operands.items()}
    expected = np.empty((N, H, D))
    EXACT.elementwise_backward(
        {"x": expected}, dout.astype(float), Expression(FORMULA, exact, follows), ()
    )

    codes, transposed = (arena.put(np.zeros(s), np.uint8) for s in ((N, 3 * H * D), (3 * H * D, N)))
    numbers = (arena.put(x, np.float32) for x in ([2**-6] * 4, [0], np.ones(3 * H * D)))
    scale, amax, dbias = numbers
    target = Gradient(Fp8("e5m2", codes, transposed, scale, amax), dbias, add=True).third(1, H)
    ours = {name: arena.put(array) for name, array in operands.items()}
    expression = Expression(FORMULA, ours, arena.put(follows))
    backend_on(tensor_cores, BF16).elementwise_backward(
        {"x": target}, arena.put(dout), expression, ()
    )

    on_host = Fp8("e5m2", *map(tensor_cores.read, (codes, transposed, scale, amax)))
    q, k, v = on_host.decoded().reshape(N, 3, H, D).swapaxes(0, 1)
    assert not q.any() and not v.any()
    np.testing.assert_allclose(k, expected, rtol=2**-3, atol=2**-8)  # e5m2 has three digits
    np.testing.assert_array_equal(on_host.transposed, on_host.codes.T)
    assert on_host.amax[0] == pytest.approx(abs(expected).max(), rel=2**-8)
    sums = np.stack([np.zeros((H, D)), expected.sum(0), np.zeros((H, D))])
    assert_close(arena.get(dbias), 1 + sums.ravel(), TOLERANCE[BF16])
    arena.check_guards()
