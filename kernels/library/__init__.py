"""Six operations and their gradients, on your own CuPy or NumPy arrays.

docs/operations.md has the formulas. Arrays must be C-contiguous and all of one kind. CuPy's run
CUDA kernels on the current stream, and NumPy's run on the CPU. A call that raises has written
nothing.

Each function checks its arguments through a `Call`, makes its outputs, and runs the operation.
"""

import math
from functools import partial

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.arrays import BF16, Array
from llmcupy.kernels.attention import Attention
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.fast.attention import HEAD_SIZES
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.forget import sums_shape
from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.names import default_temperature, formula_of
from llmcupy.kernels.formula.tiles import can_skip
from llmcupy.kernels.library.call import F32, F64, Call
from llmcupy.kernels.library.general import CudaGeneral, General, Mode
from llmcupy.kernels.library.hadamard import MAX_SIZE, CudaHadamard, Hadamard
from llmcupy.kernels.relu import CudaRelu, Relu
from llmcupy.kernels.runtime.device import TILE, ceil_div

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
    _rates: Array | None = None,
    **learned: Array,
) -> tuple[Array, Array]:
    """Attention by a name or a formula, for qkv (B, T, 3, H, D). Each learned scalar is (H).

    No scalar's name starts with an underscore, so those keywords can have the formula's `layer`,
    `layers` and, for `same_doc`, each token's document (B, T) in int32. For `forget`,
    `_rates` (B, T, H) has each token's rate of forgetting.

    Returns the output (B, T, H, D), and the rows' divisors and live tiles, for the backward.
    """
    call = AttentionCall(qkv, formula, temperature, _layer, _layers, _documents, _rates, learned)
    out = call.new(call.out_shape)
    saved = call.device.zeros(call.saved_shape, call.wide)
    lse, attention = call.unpack(saved)
    if attention.tiles is not None:
        attention.tiles.fill(255)  # every tile counts, unless the forward finds otherwise
    if qkv.size:
        call.run(call.ops.attention_forward, [out], lse, call.aligned(qkv), attention)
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
    _rates: Array | None = None,
    **learned: Array,
) -> tuple[Array, dict[str, Array]]:
    """The gradient of qkv, and by name those of the learned scalars and of `_rates`."""
    call = AttentionCall(qkv, formula, temperature, _layer, _layers, _documents, _rates, learned)
    call.check(call.out_shape, dout=dout, out=out)
    call.check(call.saved_shape, [call.wide], divisors=divisors)
    lse, attention = call.unpack(divisors)
    dqkv = call.new()
    dbias = call.new((math.prod(qkv.shape[2:]),), F32)  # which only the trainer wants
    dlearned = call.device.zeros((len(learned), qkv.shape[3]), call.wide)
    if qkv.size:
        attention = attention._replace(dlearned=dlearned if learned else None)
        given = call.aligned(dout), call.aligned(out), lse, call.aligned(qkv)
        call.run(call.ops.attention_backward, [dqkv, dbias], *given, attention, False)
    gradients = dict(zip(attention.formula.learned, dlearned, strict=True))
    if _rates is not None:
        gradients["_rates"] = call.device.zeros(_rates.shape, call.wide)
        if attention.dsums is not None and qkv.size:
            call.ops.forget_backward(gradients["_rates"], attention.dsums, _rates)
    return dqkv, gradients


def causal_relu(scores: Array, *, temperature: float = 4.0, alpha: float = 0.5) -> Array:
    """max(scores[..., i, j] / temperature, 0) / (i + 1)^alpha where j <= i, and 0 elsewhere."""
    call = relu_call(temperature, alpha, scores=scores)
    weights = call.new()
    call.run(call.choose(Relu, CudaRelu).relu_forward, [weights], scores, temperature, alpha)
    return weights


def causal_relu_backward(
    dweights: Array, scores: Array, *, temperature: float = 4.0, alpha: float = 0.5
) -> Array:
    """The gradient of `scores`. It is NaN where a score on or below the diagonal is."""
    call = relu_call(temperature, alpha, scores=scores, dweights=dweights)
    dscores = call.new()
    backward = call.choose(Relu, CudaRelu).relu_backward
    call.run(backward, [dscores], dweights, scores, temperature, alpha)
    return dscores


def rotary_embedding(
    angles: Array, q: Array, q_rot: Array, k: Array, k_rot: Array
) -> tuple[Array, ...]:
    """(q cos + q_rot sin, k cos + k_rot sin), for tensors (B, H, T, D).

    The angles are fp32 (B, T, D), in radians.
    """
    call = rotary_call(angles, q=q, q_rot=q_rot, k=k, k_rot=k_rot)
    outs = call.new(), call.new()
    call.run(call.choose(General, CudaGeneral).rotary_forward, outs, angles, q, q_rot, k, k_rot)
    return outs


def rotary_embedding_backward(angles: Array, dout_q: Array, dout_k: Array) -> tuple[Array, ...]:
    """The gradients of q, q_rot, k and k_rot."""
    call = rotary_call(angles, dout_q=dout_q, dout_k=dout_k)
    gradients = tuple(call.new() for _ in range(4))
    call.run(call.choose(General, CudaGeneral).rotary_backward, gradients, angles, dout_q, dout_k)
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
    call = residual_call(hidden=hidden, residual=residual, attention=attention)
    call.check(hidden.shape[-1:], attention_bias=attention_bias, final_bias=final_bias)
    inputs = residual, attention, attention_bias, final_bias
    call.check_apart("hidden", hidden, [array for array in inputs if array is not hidden])
    mode = residual_mode(mp_size, mlp_after_attn, preln, add_bias)
    call.run(call.choose(General, CudaGeneral).residual_forward, [hidden], mode, *inputs)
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
    call = residual_call(dout=dout)
    activations = [call.new() for _ in range(3)]
    biases = [call.new(dout.shape[-1:], call.wide) for _ in range(2)]
    gradients = *activations, *biases
    mode = residual_mode(mp_size, mlp_after_attn, preln, add_bias)
    call.run(
        partial(call.choose(General, CudaGeneral).residual_backward, mode=mode), gradients, dout
    )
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
        values = call.device.read(indices)
        wrong = values[(values < -vocab) | (values >= vocab)]
        if wrong.size:
            where = f"axis {axis} of dtable, which has {vocab} entries"
            raise IndexError(f"index {wrong[0]} is out of range for {where}")
    call.run(call.choose(General, CudaGeneral).embedding_backward, [dtable], dout, indices, axis)
    return dtable


def cross_hadamard_summary(x: Array, fields: int) -> Array:
    """A new running summary for inputs like x (N, 2FE).

    Its rows are n = 1e4, S = 0 and Q = 1e4, each F(3E + 1) long.
    """
    call, columns = hadamard_call(x, fields)
    values = np.repeat(np.array([[1e4], [0], [1e4]], x.dtype), columns, axis=1)
    summary = call.new(values.shape)
    call.device.write(summary, values)
    return summary


def cross_hadamard(x: Array, summary: Array, fields: int) -> Array:
    """For each of a row's F pairs (a, b): [a, b, a * b, sum(a * b)], normalised by the summary."""
    call, columns = hadamard_call(x, fields, summary=summary)
    out = call.new((len(x), columns))
    call.run(call.choose(Hadamard, CudaHadamard).forward, [out], x, summary, fields)
    return out


def cross_hadamard_backward(dout: Array, x: Array, summary: Array, fields: int) -> Array:
    """The gradient of x, given the summary that the forward used."""
    call, columns = hadamard_call(x, fields, summary=summary)
    call.check((len(x), columns), dout=dout)
    dx = call.new()
    call.run(call.choose(Hadamard, CudaHadamard).backward, [dx], dout, x, summary, fields)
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
    call.run(call.choose(Hadamard, CudaHadamard).update, [summary], x, fields, decay, eps)
    return summary


# ---- Not public from here on ----


class AttentionCall(Call):
    def __init__(
        self,
        qkv: Array,
        text: str,
        temperature: float | None,
        layer: int | None,
        layers: int | None,
        documents: Array | None,
        rates: Array | None,
        learned: dict[str, Array],
    ) -> None:
        super().__init__(qkv=qkv)
        if qkv.ndim != 5 or qkv.shape[2] != 3 or not qkv.shape[4]:
            raise Mistake(f"qkv must have a shape (B, T, 3, H, D), not {qkv.shape}")
        B, T, _, H, D = qkv.shape
        self.ops = Backend(F64)
        if self.gpu:
            self.check(None, [F32, BF16], qkv=qkv)
            self.ops = FastBackend(self.gpu) if self.dtype == BF16 else CudaBackend(self.gpu)
        is_fast = isinstance(self.ops, FastBackend)
        if is_fast and D not in HEAD_SIZES:
            raise Mistake(f"in bf16, D must be a multiple of 16 up to 128, not {D}: use fp32")
        if is_fast and self.gpu and self.gpu.arch < 80:
            raise Mistake("in bf16, attention needs compute capability 8.0: use fp32")
        if temperature is None:
            temperature = default_temperature(text)
        if not 0 < temperature < math.inf:
            raise Mistake(f"temperature must be positive and finite, not {temperature}")

        formula = formula_of(text, tuple(learned))
        if len(formula.learned) > len(learned):
            raise Mistake(f"{text} learns {' and '.join(formula.learned)}: pass each as a keyword")
        self.check((H,), [self.wide], **learned)
        scalars = self.new((len(learned), H), self.wide)
        for row, name in zip(scalars, formula.learned, strict=True):
            row[...] = learned[name]

        # What the formula reads must be given.
        given = {"layer": layer, "layers": layers, "same_doc": documents, "forget": rates}
        for name, value in given.items():
            if value is None and formula.uses(tree.variable(name)):
                keyword = {"same_doc": "documents", "forget": "rates"}.get(name, name)
                raise Mistake(f"the formula reads {name}: pass _{keyword}")
        number = 0 if layer is None else layer
        count = 2**24 if layers is None else layers
        are_whole = all(isinstance(n, int | np.integer) for n in (number, count))
        if not (are_whole and 0 <= number < count <= 2**24):
            raise Mistake(
                f"need whole numbers 0 <= _layer < _layers <= 2^24, not {layer}, {layers}"
            )
        if documents is not None:
            self.check((B, T), [np.dtype(np.int32)], _documents=documents)
        self.attention = Attention(
            formula,
            float(temperature),
            layer=number,
            layers=count,
            learned=scalars,
            documents=documents,
        )
        if rates is not None:
            self.check((B, T, H), [self.wide], _rates=rates)
        if rates is not None and formula.uses(tree.FORGET):
            sums = self.new(sums_shape(B, H, T), self.wide)
            self.ops.forget_forward(sums, rates, self.device.zeros(1, np.int32))
            self.attention = self.attention._replace(
                sums=sums, dsums=self.new((B, H, T), self.wide)
            )

        # The forward saves a number for each query and, if it can skip tiles, a byte for each tile.
        self.tiles = ceil_div(T, TILE) if is_fast and can_skip(formula) else 0
        self.saved_shape = B, H, T + ceil_div(self.tiles**2, 4)
        self.out_shape = B, T, H, D

    def unpack(self, saved: Array) -> tuple[Array, Attention]:
        B, T, H, _ = self.out_shape
        lse = saved.reshape(-1)[: B * H * T].reshape(B, H, T)
        if not self.tiles:
            return lse, self.attention
        states = saved.reshape(-1)[lse.size :].view(np.uint8)[: B * H * self.tiles**2]
        return lse, self.attention._replace(tiles=states.reshape(B, H, self.tiles, self.tiles))

    def aligned(self, array: Array) -> Array:
        """The array, or a copy, at a multiple of 16 bytes."""
        return array.copy() if self.device.address(array) % 16 else array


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


def residual_call(**arrays: Array) -> Call:
    call = Call(**arrays)
    if not call.shape:
        raise Mistake(f"{call.name} must have a shape (..., C), not ()")
    return call


def residual_mode(mp_size: int, mlp_after_attn: bool, preln: bool, add_bias: bool) -> Mode:
    if not isinstance(mp_size, int | np.integer) or mp_size < 1:
        raise Mistake(f"mp_size must be a whole number from 1 up, not {mp_size!r}")
    share = 1 / int(mp_size)
    if not mlp_after_attn:
        return share, 1, add_bias
    return (share, share, True) if preln else (1, 0, False)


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
    if size > MAX_SIZE or columns > MAX_COUNT:
        limits = f"E = {MAX_SIZE} and {MAX_COUNT:,} columns"
        raise Mistake(f"F = {fields}, E = {size}: the limits are {limits}")
    call.check((3, columns), **summary)
    return call, columns
