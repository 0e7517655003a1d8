"""Five operations and their gradients, on your own CuPy or NumPy arrays. docs/operations.md has the formulas.

Arrays must be C-contiguous and all of one kind. CuPy's run CUDA kernels on the current stream, NumPy's run on the CPU.
A call that raises has written nothing.
"""

import copy
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import embedding, hadamard, plain, relu, rotary
from .device import BF16, Device
from .reference import Array
from .residual import backward as residual_backward
from .residual import forward as residual_forward

__all__ = [
    "causal_relu",
    "causal_relu_backward",
    "cross_hadamard",
    "cross_hadamard_backward",
    "cross_hadamard_summary",
    "cross_hadamard_update",
    "embedding_backward",
    "residual_add",
    "residual_add_backward",
    "rotary_embedding",
    "rotary_embedding_backward",
]

F16, F32, F64 = np.dtype("f2"), np.dtype("f4"), np.dtype("f8")
MAX_COUNT = (
    2**29
)  # of indices, of a table's rows and of a summary's columns: the kernels count them in 32 bits


def causal_relu(scores: Array, *, temperature: float = 4.0, alpha: float = 0.5) -> Array:
    """weights[..., i, j] = max(scores[..., i, j] / temperature, 0) / (i + 1)^alpha where j <= i, and 0 elsewhere."""
    call = relu_call(temperature, alpha, scores=scores)
    call.run(
        relu.forward, plain.relu_forward, weights := call.new(), scores, 1 / temperature, alpha
    )
    return weights


def causal_relu_backward(
    dweights: Array, scores: Array, *, temperature: float = 4.0, alpha: float = 0.5
) -> Array:
    """The gradient of `scores`. It is NaN where a score on or below the diagonal is."""
    call = relu_call(temperature, alpha, scores=scores, dweights=dweights)
    call.run(
        relu.backward,
        plain.relu_backward,
        dscores := call.new(),
        dweights,
        scores,
        1 / temperature,
        alpha,
    )
    return dscores


def rotary_embedding(
    angles: Array, q: Array, q_rot: Array, k: Array, k_rot: Array
) -> tuple[Array, ...]:
    """(q cos + q_rot sin, k cos + k_rot sin), for tensors (B, H, T, D) and fp32 angles (B, T, D) in radians."""
    call = rotary_call(angles, q=q, q_rot=q_rot, k=k, k_rot=k_rot)
    call.run(
        rotary.forward,
        plain.rotary_forward,
        outs := (call.new(), call.new()),
        angles,
        (q, q_rot, k, k_rot),
    )
    return outs


def rotary_embedding_backward(angles: Array, dout_q: Array, dout_k: Array) -> tuple[Array, ...]:
    """The gradients of q, q_rot, k and k_rot."""
    call = rotary_call(angles, dout_q=dout_q, dout_k=dout_k)
    gradients = tuple(call.new() for _ in range(4))
    call.run(rotary.backward, plain.rotary_backward, gradients, angles, (dout_q, dout_k))
    return gradients


def residual_add(
    hidden: Array,
    residual: Array,
    attention: Array,
    attention_bias: Array,
    final_bias: Array,
    *,
    mp_size: int = 1,
    mlp_after_attn: bool = True,
    preln: bool = True,
    add_bias: bool = True,
) -> Array:
    """Adds the mode's share of the other four to `hidden` (..., C), in place, and returns it. The biases are (C)."""
    call = residual_call(mp_size, hidden=hidden, residual=residual, attention=attention)
    call.check(hidden.shape[-1:], attention_bias=attention_bias, final_bias=final_bias)
    inputs = residual, attention, attention_bias, final_bias
    call.check_apart("hidden", hidden, [array for array in inputs if array is not hidden])
    mode = dict(mp_size=mp_size, mlp_after_attn=mlp_after_attn, preln=preln, add_bias=add_bias)
    call.run(residual_forward, plain.residual_forward, hidden, *inputs, **mode)
    return hidden


def residual_add_backward(
    dout: Array,
    *,
    mp_size: int = 1,
    mlp_after_attn: bool = True,
    preln: bool = True,
    add_bias: bool = True,
) -> tuple[Array, ...]:
    """The gradients of hidden, residual, attention, attention_bias and final_bias. Those of the biases are fp32."""
    call = residual_call(mp_size, dout=dout)
    gradients = (
        *(call.new() for _ in range(3)),
        *(call.new(dout.shape[-1:], call.wide) for _ in range(2)),
    )
    mode = dict(mp_size=mp_size, mlp_after_attn=mlp_after_attn, preln=preln, add_bias=add_bias)
    call.run(residual_backward, plain.residual_backward, *gradients, dout=dout, **mode)
    return gradients


def embedding_backward(
    dtable: Array, dout: Array, indices: Array, axis: int = 0, *, check: bool = True
) -> Array:
    """Adds the gradient of take(table, indices, axis) to `dtable`, which has dout's dtype or is fp32, and returns it.

    Checking the indices waits for the GPU. With check=False nothing waits, and an index out of range is skipped.
    """
    call = Call(dout=dout)
    call.check(None, [call.dtype, call.wide], dtable=dtable)
    call.check(None, [np.dtype("i4"), np.dtype("i8")], indices=indices)
    if not isinstance(axis, int | np.integer) or not -dtable.ndim <= axis < dtable.ndim:
        raise ValueError(f"axis {axis} is not an axis of dtable, whose shape is {dtable.shape}")
    axis, vocab = axis % dtable.ndim, dtable.shape[axis]
    call.check(dtable.shape[:axis] + indices.shape + dtable.shape[axis + 1 :], dout=dout)
    call.check_apart("dtable", dtable, [dout, indices])
    if max(indices.size, vocab) > MAX_COUNT:
        raise ValueError(
            f"{indices.size:,} indices into {vocab:,} rows: the limit for either is {MAX_COUNT:,}"
        )
    if check:
        values = call.device.read(indices) if call.device else indices
        if (wrong := values[(values < -vocab) | (values >= vocab)]).size:
            raise IndexError(
                f"index {wrong[0]} is out of range for axis {axis} of dtable, which has {vocab} entries"
            )
    call.run(embedding.backward, plain.embedding_backward, dtable, dout, indices, axis)
    return dtable


def cross_hadamard_summary(x: Array, fields: int) -> Array:
    """A new running summary for inputs like x (N, 2FE): the rows n = 1e4, S = 0 and Q = 1e4, each F(3E + 1) long."""
    call, columns = hadamard_call(x, fields)
    summary = np.repeat(np.array([[1e4], [0], [1e4]], x.dtype), columns, axis=1)
    if call.device:
        values, summary = summary, call.new(summary.shape)
        call.device.write(summary, values)
    return summary


def cross_hadamard(x: Array, summary: Array, fields: int) -> Array:
    """For each of a row's F pairs (a, b): [a, b, a * b, sum(a * b)], normalised by the summary. (N, F(3E + 1))."""
    call, columns = hadamard_call(x, fields, summary=summary)
    call.run(
        hadamard.forward,
        plain.hadamard_forward,
        out := call.new((len(x), columns)),
        x,
        summary,
        int(fields),
    )
    return out


def cross_hadamard_backward(dout: Array, x: Array, summary: Array, fields: int) -> Array:
    """The gradient of x, given the summary that the forward used."""
    call, columns = hadamard_call(x, fields, summary=summary)
    call.check((len(x), columns), dout=dout)
    call.run(
        hadamard.backward, plain.hadamard_backward, dx := call.new(), dout, x, summary, int(fields)
    )
    return dx


def cross_hadamard_update(
    summary: Array, x: Array, fields: int, *, decay: float = 0.9999999, eps: float = 1e-4
) -> Array:
    """Takes the batch x into `summary`, in place, and returns it. Call it after the backward."""
    call, _ = hadamard_call(x, fields, summary=summary)
    call.check_apart("summary", summary, [x])
    if not len(x):
        raise ValueError("x has no rows, so there is no mean to take into the summary")
    if not (0 <= decay <= 1 and 0 <= eps < math.inf):
        raise ValueError(
            f"decay must be from 0 to 1 and eps finite and at least 0, not {decay} and {eps}"
        )
    call.run(hadamard.update, plain.hadamard_update, summary, x, int(fields), decay, eps)
    return summary


# ---- Not public from here on ----


@functools.cache
def open_gpu(number: int) -> Device:
    """`number` is that of CuPy's current device."""
    from .gpu import Gpu

    return Gpu()


def device_of(array: Array) -> Device | None:
    """None stands for the CPU."""
    cupy = sys.modules.get("cupy")
    if not cupy or not isinstance(array, cupy.ndarray):
        return None
    return with_own_scratch(open_gpu(cupy.cuda.Device().id))


def with_own_scratch(device: Device) -> Device:
    """For one call, so that streams and threads share no scratch memory, and CuPy's pool gets it back."""
    twin = copy.copy(device)
    vars(twin).update(buffers={}, module=device.module)
    return twin


class Call:
    """One call's device and checks. The arrays that it starts with must all be like the first."""

    def __init__(self, dtypes: Sequence[Any] = (), /, **arrays: Array) -> None:
        (self.name, first), *_ = arrays.items()
        self.device = device_of(first)
        self.check(
            None, dtypes or [F32, F16, BF16] + [F64] * (not self.device), **{self.name: first}
        )
        self.shape, self.dtype, self.wide = (
            first.shape,
            first.dtype,
            F64 if first.dtype == F64 else F32,
        )
        self.check(self.shape, **arrays)

    def check(
        self, shape: tuple[int, ...] | None, dtypes: Sequence[Any] = (), /, **arrays: Array
    ) -> None:
        allowed = dict.fromkeys(dtypes or [self.dtype])
        array_type: Any = self.device.array_type if self.device else np.ndarray
        for name, array in arrays.items():
            if not isinstance(array, array_type):
                kind = (
                    "a CuPy or NumPy array"
                    if name == self.name
                    else f"the same kind of array as {self.name}"
                )
                raise TypeError(
                    f"{name} must be {kind}, not {type(array).__module__}.{type(array).__name__}"
                )
            if (
                array_type is not np.ndarray
                and array.device.id != sys.modules["cupy"].cuda.Device().id
            ):
                raise ValueError(
                    f"{name} is on GPU {array.device.id}, which is not CuPy's current device"
                )
            if array.dtype not in allowed:
                raise TypeError(
                    f"{name} must be {' or '.join(map(str, allowed))}, not {array.dtype}"
                )
            if shape is not None and array.shape != shape:
                raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
            if not array.flags.c_contiguous:
                raise ValueError(
                    f"{name} must be C-contiguous, not a view with the strides {array.strides}"
                )

    def check_apart(self, name: str, written: Array, others: Sequence[Array]) -> None:
        start, *starts = (
            self.device.address(x) if self.device else x.ctypes.data for x in (written, *others)
        )
        for other, other_start in zip(others, starts, strict=True):
            if max(start, other_start) < min(start + written.nbytes, other_start + other.nbytes):
                raise ValueError(
                    f"{name} is written in place, and must not overlap another argument"
                )

    def new(self, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Array:
        return (self.device or np).empty(
            shape or self.shape, self.dtype if dtype is None else dtype
        )

    def run(
        self,
        launcher: Callable[..., None],
        numpy_form: Callable[..., None],
        *args: Any,
        **keywords: Any,
    ) -> None:
        (functools.partial(launcher, self.device) if self.device else numpy_form)(*args, **keywords)


def relu_call(temperature: float, alpha: float, **arrays: Array) -> Call:
    call = Call(**arrays)
    if len(call.shape) < 2 or call.shape[-2] != call.shape[-1]:
        raise ValueError(f"scores must have a shape (..., T, T), not {call.shape}")
    if not (0 < temperature < math.inf and math.isfinite(alpha)):
        raise ValueError(
            f"temperature must be positive, and both it and alpha finite, not {temperature} and {alpha}"
        )
    return call


def rotary_call(angles: Array, **tensors: Array) -> Call:
    call = Call(**tensors)
    if len(call.shape) != 4:
        raise ValueError(f"{call.name} must have a shape (B, H, T, D), not {call.shape}")
    call.check(call.shape[:1] + call.shape[2:], [F32, call.wide], angles=angles)
    return call


def residual_call(mp_size: int, **arrays: Array) -> Call:
    call = Call(**arrays)
    if not call.shape:
        raise ValueError(f"{call.name} must have a shape (..., C), not ()")
    if not isinstance(mp_size, int | np.integer) or mp_size < 1:
        raise ValueError(f"mp_size must be a whole number from 1 up, not {mp_size!r}")
    return call


def hadamard_call(x: Array, fields: int, **summary: Array) -> tuple[Call, int]:
    """The call, and the number of columns that it puts out."""
    call = Call([F32, F64], x=x)
    if not isinstance(fields, int | np.integer) or fields < 1:
        raise ValueError(f"fields must be a whole number from 1 up, not {fields!r}")
    if x.ndim != 2 or not x.shape[1] or x.shape[1] % (2 * fields):
        raise ValueError(f"x must have a shape (N, 2 * {fields} fields * E), not {x.shape}")
    size = x.shape[1] // (2 * fields)
    if size > hadamard.MAX_SIZE or (columns := fields * (3 * size + 1)) > MAX_COUNT:
        raise ValueError(
            f"F = {fields}, E = {size}: the limits are E = {hadamard.MAX_SIZE} and {MAX_COUNT:,} columns"
        )
    call.check((3, columns), **summary)
    return call, columns
