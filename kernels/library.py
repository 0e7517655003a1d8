"""Six operations and their gradients, on your own CuPy or NumPy arrays.

docs/operations.md has the formulas. Arrays must be C-contiguous and all of one kind. CuPy's run
CUDA kernels on the current stream, and NumPy's run on the CPU. A call that raises has written
nothing.

Each function checks its arguments through a `Call`, makes its outputs, and hands `Call.run` both
forms of the operation: the kernel's launcher, and the NumPy one in plain.py.
"""

import copy
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import embedding, hadamard, plain, relu, rotary
from .attention import FUSED_HEAD_SIZES
from .base import Mistake, tree
from .base import formula as language
from .cuda import CudaBackend
from .interface import Array, Site
from .residual import backward as residual_backward
from .residual import forward as residual_forward
from .runtime.device import BF16, TILE, Device, ceil_div
from .weights import formula_of

__all__ = [
    "causal_attention",
    "causal_attention_backward",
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

F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
# The kernels count indices, a table's rows and a summary's columns in 32 bits.
MAX_COUNT = 2**29


def causal_attention(
    qkv: Array,
    formula: str = "softmax",
    *,
    temperature: float | None = None,
    _layer: int | None = None,
    _layers: int | None = None,
    _documents: Array | None = None,
    **learned: Array,
) -> tuple[Array, Array]:
    """Attention by a name or a formula, for qkv (B, T, 3, H, D). Each learned scalar is (H).

    No scalar's name starts with an underscore, so those keywords can have the formula's `layer`,
    `layers` and, for `same_doc`, each token's document (B, T) in int32.

    Returns the output (B, T, H, D), and the rows' divisors and live tiles, for the backward.
    """
    call, kind, scalars = attention_call(qkv, formula, temperature, learned)
    site = attention_site(call, kind, _layer, _layers, _documents)
    B, T, _, H, D = qkv.shape
    out = call.new((B, T, H, D))
    saved = call.new(saved_shape(call, kind), call.wide)
    saved.fill(0)  # only the fused kernels use it
    divisors, site = unpack(saved, T, site)
    if site.tiles is not None:
        site.tiles.fill(255)  # every tile counts, unless the forward finds otherwise
    if call.device and qkv.size:
        ops = CudaBackend(call.device, call.dtype)
        ops.attention_forward(out, divisors, call.aligned(qkv), kind, scalars, site)
    elif qkv.size:
        plain.attention_forward(out, qkv, kind, scalars, site)
    return out, saved


def causal_attention_backward(
    dout: Array,
    out: Array,
    divisors: Array,
    qkv: Array,
    formula: str = "softmax",
    *,
    temperature: float | None = None,
    _layer: int | None = None,
    _layers: int | None = None,
    _documents: Array | None = None,
    **learned: Array,
) -> tuple[Array, dict[str, Array]]:
    """The gradient of qkv, and by name those of the learned scalars."""
    call, kind, scalars = attention_call(qkv, formula, temperature, learned)
    site = attention_site(call, kind, _layer, _layers, _documents)
    B, T, _, H, D = qkv.shape
    call.check((B, T, H, D), dout=dout, out=out)
    call.check(saved_shape(call, kind), [call.wide], divisors=divisors)
    divisors, site = unpack(divisors, T, site)
    dqkv = call.new()
    dscalars = call.new((len(learned), H), call.wide)
    dscalars.fill(0)
    if call.device and qkv.size:
        ops = CudaBackend(call.device, call.dtype)
        dbias = call.new((3 * H * D,), F32)  # which only the trainer wants
        given = (call.aligned(dout), call.aligned(out), divisors, call.aligned(qkv))
        dlearned = dscalars if learned else None
        ops.attention_backward(dqkv, dbias, *given, None, kind, False, scalars, dlearned, site)
    elif qkv.size:
        plain.attention_backward(dqkv, dscalars, dout, qkv, kind, scalars, site)
    return dqkv, dict(zip(dict(kind.learn), dscalars, strict=True))


def causal_relu(scores: Array, *, temperature: float = 4.0, alpha: float = 0.5) -> Array:
    """max(scores[..., i, j] / temperature, 0) / (i + 1)^alpha where j <= i, and 0 elsewhere."""
    call = relu_call(temperature, alpha, scores=scores)
    weights = call.new()
    call.run(relu.forward, plain.relu_forward, weights, scores, 1 / float(temperature), alpha)
    return weights


def causal_relu_backward(
    dweights: Array, scores: Array, *, temperature: float = 4.0, alpha: float = 0.5
) -> Array:
    """The gradient of `scores`. It is NaN where a score on or below the diagonal is."""
    call = relu_call(temperature, alpha, scores=scores, dweights=dweights)
    dscores = call.new()
    scale = 1 / float(temperature)
    call.run(relu.backward, plain.relu_backward, dscores, dweights, scores, scale, alpha)
    return dscores


def rotary_embedding(
    angles: Array, q: Array, q_rot: Array, k: Array, k_rot: Array
) -> tuple[Array, ...]:
    """(q cos + q_rot sin, k cos + k_rot sin), for tensors (B, H, T, D).

    The angles are fp32 (B, T, D), in radians.
    """
    call = rotary_call(angles, q=q, q_rot=q_rot, k=k, k_rot=k_rot)
    outs = call.new(), call.new()
    call.run(rotary.forward, plain.rotary_forward, outs, angles, (q, q_rot, k, k_rot))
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
    """Adds the mode's share of the other four to `hidden`, in place, and returns it.

    The first three are (..., C), and the biases are (C).
    """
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
    """The gradients of residual_add's five inputs, in their order. The biases' are fp32."""
    call = residual_call(mp_size, dout=dout)
    activations = [call.new() for _ in range(3)]
    biases = [call.new(dout.shape[-1:], call.wide) for _ in range(2)]
    gradients = *activations, *biases
    mode = dict(mp_size=mp_size, mlp_after_attn=mlp_after_attn, preln=preln, add_bias=add_bias)
    call.run(residual_backward, plain.residual_backward, *gradients, dout=dout, **mode)
    return gradients


def embedding_backward(
    dtable: Array, dout: Array, indices: Array, axis: int = 0, *, check: bool = True
) -> Array:
    """Adds the gradient of take(table, indices, axis) to `dtable`, and returns it.

    `dtable` has dout's dtype, or is fp32. Checking the indices waits for the GPU. With check=False
    nothing waits, and an index out of range is skipped.
    """
    call = Call(dout=dout)
    call.check(None, [call.dtype, call.wide], dtable=dtable)
    call.check(None, [np.dtype("i4"), np.dtype("i8")], indices=indices)
    if not isinstance(axis, int | np.integer) or not -dtable.ndim <= axis < dtable.ndim:
        raise Mistake(f"axis {axis} is not an axis of dtable, whose shape is {dtable.shape}")
    axis = int(axis) % dtable.ndim
    vocab = dtable.shape[axis]
    call.check(dtable.shape[:axis] + indices.shape + dtable.shape[axis + 1 :], dout=dout)
    call.check_apart("dtable", dtable, [dout, indices])
    if max(indices.size, vocab) > MAX_COUNT:
        raise Mistake(
            f"{indices.size:,} indices into {vocab:,} rows: the limit for either is {MAX_COUNT:,}"
        )
    if check:
        values = call.device.read(indices) if call.device else np.asarray(indices)
        wrong = values[(values < -vocab) | (values >= vocab)]
        if wrong.size:
            where = f"axis {axis} of dtable, which has {vocab} entries"
            raise IndexError(f"index {wrong[0]} is out of range for {where}")
    call.run(embedding.backward, plain.embedding_backward, dtable, dout, indices, axis)
    return dtable


def cross_hadamard_summary(x: Array, fields: int) -> Array:
    """A new running summary for inputs like x (N, 2FE).

    Its rows are n = 1e4, S = 0 and Q = 1e4, each F(3E + 1) long.
    """
    call, columns = hadamard_call(x, fields)
    values = np.repeat(np.array([[1e4], [0], [1e4]], x.dtype), columns, axis=1)
    if not call.device:
        return values
    summary = call.new(values.shape)
    call.device.write(summary, values)
    return summary


def cross_hadamard(x: Array, summary: Array, fields: int) -> Array:
    """For each of a row's F pairs (a, b): [a, b, a * b, sum(a * b)], normalised by the summary."""
    call, columns = hadamard_call(x, fields, summary=summary)
    out = call.new((len(x), columns))
    call.run(hadamard.forward, plain.hadamard_forward, out, x, summary, fields)
    return out


def cross_hadamard_backward(dout: Array, x: Array, summary: Array, fields: int) -> Array:
    """The gradient of x, given the summary that the forward used."""
    call, columns = hadamard_call(x, fields, summary=summary)
    call.check((len(x), columns), dout=dout)
    dx = call.new()
    call.run(hadamard.backward, plain.hadamard_backward, dx, dout, x, summary, fields)
    return dx


def cross_hadamard_update(
    summary: Array, x: Array, fields: int, *, decay: float = 0.9999999, eps: float = 1e-4
) -> Array:
    """Takes the batch x into `summary`, in place, and returns it. Call it after the backward."""
    call, _ = hadamard_call(x, fields, summary=summary)
    call.check_apart("summary", summary, [x])
    if not len(x):
        raise Mistake("x has no rows, so there is no mean to take into the summary")
    if not (0 <= decay <= 1 and 0 <= eps < math.inf):
        raise Mistake(
            f"decay must be from 0 to 1 and eps finite and at least 0, not {decay} and {eps}"
        )
    call.run(hadamard.update, plain.hadamard_update, summary, x, fields, decay, eps)
    return summary


# ---- Not public from here on ----


@functools.cache
def open_gpu(number: int) -> Device:
    """`number` is that of CuPy's current device."""
    from .runtime.gpu import Gpu

    return Gpu()


def device_of(array: Array) -> Device | None:
    """None stands for the CPU."""
    cupy = sys.modules.get("cupy")
    if not cupy or not isinstance(array, cupy.ndarray):
        return None
    return with_own_scratch(open_gpu(cupy.cuda.Device().id))


def with_own_scratch(device: Device) -> Device:
    """The same device, with its compiled kernels, but with scratch memory for one call alone.

    So streams and threads share none, and CuPy's pool gets it back when the call is over.
    """
    twin = copy.copy(device)
    vars(twin).update(buffers={}, module=device.module)
    return twin


def ordinary(value: Any) -> Any:
    """The same value with the usual arithmetic: np.matrix has its own `*`, and np.uint8 wraps."""
    if isinstance(value, np.generic):
        return value.item()
    return np.asarray(value) if isinstance(value, np.ndarray) else value


class Call:
    """One call's device and checks. The arrays that it starts with must all be like the first."""

    def __init__(self, dtypes: Sequence[Any] = (), /, **arrays: Array) -> None:
        self.name, first = next(iter(arrays.items()))
        self.device = device_of(first)
        if not dtypes:
            dtypes = [F32, F16, BF16] if self.device else [F32, F16, BF16, F64]
        self.check(None, dtypes, **{self.name: first})
        self.shape = first.shape
        self.dtype = first.dtype
        self.wide = F64 if first.dtype == F64 else F32  # for sums
        self.check(self.shape, **arrays)

    def check(
        self, shape: tuple[int, ...] | None, dtypes: Sequence[Any] = (), /, **arrays: Array
    ) -> None:
        """Each array must have this shape, if one is given, and one of `dtypes` or the call's."""
        allowed = dict.fromkeys(dtypes or [self.dtype])
        array_type: Any = self.device.array_type if self.device else np.ndarray
        for name, array in arrays.items():
            if not isinstance(array, array_type):
                wanted = f"the same kind of array as {self.name}"
                if name == self.name:
                    wanted = "a CuPy or NumPy array"
                found = f"{type(array).__module__}.{type(array).__name__}"
                raise TypeError(f"{name} must be {wanted}, not {found}")
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError(f"{name} has a mask, which no operation heeds: pass its .filled()")
            on_gpu = array_type is not np.ndarray
            if on_gpu and array.device.id != sys.modules["cupy"].cuda.Device().id:
                raise Mistake(f"{name} is on GPU {array.device.id}, not on CuPy's current device")
            if array.dtype not in allowed:
                wanted = " or ".join(map(str, allowed))
                raise TypeError(f"{name} must be {wanted}, not {array.dtype}")
            if shape is not None and array.shape != shape:
                raise Mistake(f"{name} must have the shape {shape}, not {array.shape}")
            if not array.flags.c_contiguous:
                found = f"a view with the strides {array.strides}"
                raise Mistake(f"{name} must be C-contiguous, not {found}")

    def check_apart(self, name: str, written: Array, others: Sequence[Array]) -> None:
        """The array that is written must share no byte with the others."""
        address = self.device.address if self.device else lambda array: array.ctypes.data
        for other in others:
            start = max(address(written), address(other))
            end = min(address(written) + written.nbytes, address(other) + other.nbytes)
            if start < end:
                raise Mistake(f"{name} is written in place, and must not overlap another argument")

    def new(self, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Array:
        """An output, by default like the call's first array."""
        empty = self.device.empty if self.device else np.empty
        return empty(shape or self.shape, self.dtype if dtype is None else dtype)

    def aligned(self, array: Array) -> Array:
        """The array, or a copy, at a multiple of 16 bytes."""
        return array.copy() if self.device and self.device.address(array) % 16 else array

    def run(
        self,
        launcher: Callable[..., None],
        numpy_form: Callable[..., None],
        *args: Any,
        **keywords: Any,
    ) -> None:
        args = tuple(ordinary(arg) for arg in args)
        keywords = {name: ordinary(value) for name, value in keywords.items()}
        if self.device:
            launcher(self.device, *args, **keywords)
        else:
            numpy_form(*args, **keywords)


class AttentionKind(NamedTuple):
    attention: str
    score_scale: float
    learn: language.Learned
    alpha: float = 0.5


def attention_call(
    qkv: Array, formula: str, temperature: float | None, learned: dict[str, Array]
) -> tuple[Call, AttentionKind, Array | None]:
    """The call, its formula, and the learned scalars as one array (names, H)."""
    call = Call([F32, BF16] if device_of(qkv) else [], qkv=qkv)
    if qkv.ndim != 5 or qkv.shape[2] != 3 or not qkv.shape[4]:
        raise Mistake(f"qkv must have a shape (B, T, 3, H, D), not {qkv.shape}")
    H, D = qkv.shape[3:]
    if call.device and call.dtype == BF16 and D not in FUSED_HEAD_SIZES:
        raise Mistake(f"in bf16, D must be a multiple of 16 up to 128, not {D}: use fp32")
    if call.device and call.dtype == BF16 and call.device.arch < 80:
        raise Mistake("in bf16, attention needs compute capability 8.0: use fp32")
    if temperature is None:
        temperature = language.default_temperature(formula)
    if not 0 < temperature < math.inf:
        raise Mistake(f"temperature must be positive and finite, not {temperature}")
    names = language.formula_of(formula, tuple(learned)).learned
    if len(names) > len(learned):
        raise Mistake(f"{formula} learns {' and '.join(names)}: pass each as a keyword")
    call.check((H,), [call.wide], **learned)
    scalars = call.new((len(names), H), call.wide)
    for row, name in zip(scalars, names, strict=True):
        row[...] = learned[name]
    scale = 1 / (math.sqrt(D) * float(temperature))
    kind = AttentionKind(formula, scale, tuple((name, 0.0) for name in names))
    return call, kind, scalars if names else None


def attention_site(
    call: Call, kind: AttentionKind, layer: int | None, layers: int | None, documents: Array | None
) -> Site:
    """What the formula reads must be given."""
    given = {"layer": layer, "layers": layers, "same_doc": documents}
    for name, value in given.items():
        if value is None and formula_of(kind).uses(tree.variable(name)):
            raise Mistake(
                f"the formula reads {name}: pass _{name.replace('same_doc', 'documents')}"
            )
    number = 0 if layer is None else layer
    count = 2**24 if layers is None else layers
    are_whole = all(isinstance(n, int | np.integer) for n in (number, count))
    if not (are_whole and 0 <= number < count <= 2**24):
        raise Mistake(f"need whole numbers 0 <= _layer < _layers <= 2^24, not {layer}, {layers}")
    if documents is not None:
        call.check(call.shape[:2], [np.dtype(np.int32)], _documents=documents)
    return Site(number, count, documents)


def saved_shape(call: Call, kind: AttentionKind) -> tuple[int, int, int]:
    """A number for each query and, where tiles can be left out, a byte for each tile."""
    B, T, _, H, _ = call.shape
    skips = call.device and call.dtype == BF16 and language.can_skip(formula_of(kind))
    return B, H, T + (ceil_div(ceil_div(T, TILE) ** 2, 4) if skips else 0)


def unpack(saved: Array, T: int, site: Site) -> tuple[Array, Site]:
    B, H, _ = saved.shape
    tiles = ceil_div(T, TILE)
    divisors, rest = saved.reshape(-1)[: B * H * T], saved.reshape(-1)[B * H * T :]
    if rest.size:
        states = rest.view(np.uint8)[: B * H * tiles**2]
        site = site._replace(tiles=states.reshape(B, H, tiles, tiles))
    return divisors.reshape(B, H, T), site


def relu_call(temperature: float, alpha: float, **arrays: Array) -> Call:
    call = Call(**arrays)
    if len(call.shape) < 2 or call.shape[-2] != call.shape[-1]:
        raise Mistake(f"scores must have a shape (..., T, T), not {call.shape}")
    if not (0 < temperature < math.inf and math.isfinite(alpha)):
        found = f"{temperature} and {alpha}"
        raise Mistake(f"temperature must be positive, and both it and alpha finite, not {found}")
    return call


def rotary_call(angles: Array, **tensors: Array) -> Call:
    call = Call(**tensors)
    if len(call.shape) != 4:
        raise Mistake(f"{call.name} must have a shape (B, H, T, D), not {call.shape}")
    batch, _, seq, size = call.shape
    call.check((batch, seq, size), [F32, call.wide], angles=angles)
    return call


def residual_call(mp_size: int, **arrays: Array) -> Call:
    call = Call(**arrays)
    if not call.shape:
        raise Mistake(f"{call.name} must have a shape (..., C), not ()")
    if not isinstance(mp_size, int | np.integer) or mp_size < 1:
        raise Mistake(f"mp_size must be a whole number from 1 up, not {mp_size!r}")
    return call


def hadamard_call(x: Array, fields: int, **summary: Array) -> tuple[Call, int]:
    """The call, and the number of columns that it puts out."""
    call = Call([F32, F64], x=x)
    if not isinstance(fields, int | np.integer) or fields < 1:
        raise Mistake(f"fields must be a whole number from 1 up, not {fields!r}")
    fields = int(fields)
    if x.ndim != 2 or not x.shape[1] or x.shape[1] % (2 * fields):
        raise Mistake(f"x must have a shape (N, 2 * {fields} fields * E), not {x.shape}")
    size = x.shape[1] // (2 * fields)
    columns = fields * (3 * size + 1)
    if size > hadamard.MAX_SIZE or columns > MAX_COUNT:
        limits = f"E = {hadamard.MAX_SIZE} and {MAX_COUNT:,} columns"
        raise Mistake(f"F = {fields}, E = {size}: the limits are {limits}")
    call.check((3, columns), **summary)
    return call, columns
