"""Any elementwise formula: NumPy against finite differences, and the kernel against NumPy."""

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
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
        EXACT.elementwise_forward(out, Expression(FORMULA, operands | changed, follows), {}, {})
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
        (BF16, (97, 3, 48)),
        (np.float32, (64, 2, 37)),
        pytest.param(BF16, (8200, 12, 64), marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_in_place_on_rows_that_lie_apart(device, dtype, shape):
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
    kept, expected = arena.poisoned(shape, dtype), np.empty(shape)
    ops.elementwise_forward(ours["x"], expression, {"x": kept}, {})
    EXACT.elementwise_forward(expected, Expression(FORMULA, exact, follows), {}, {})
    assert_close(arena.get(ours["x"]), expected, tolerance)
    np.testing.assert_array_equal(arena.get(kept), exact["x"])

    types = {"y": dtype, "z": dtype, "a": np.float32, "m": np.float32}
    gradients = {name: arena.put(operands[name], kind) for name, kind in types.items()}
    gradients["x"] = apart(dout)
    theirs = {name: arena.get(array) for name, array in gradients.items()}
    ops.elementwise_backward(
        gradients, gradients["x"], expression._replace(operands=ours | {"x": kept}), "yza"
    )
    EXACT.elementwise_backward(theirs, theirs["x"], Expression(FORMULA, exact, follows), "yza")
    for name, gradient in gradients.items():
        assert_close(arena.get(gradient), theirs[name], tolerance, name)
    arena.check_guards()
