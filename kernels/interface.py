"""What the model may ask of a back end, and what each operation means.

reference.py does it in NumPy, and cuda.py on a GPU. B sequences of T tokens make N rows of width C,
in H heads of size D. `dx` is the loss's gradient with respect to x. Every buffer is the caller's,
and outputs come first, unless an input is changed in place. A weight's gradient is overwritten, or
added to where `add` is true. `table` has the cosines and sines of rotary positions, or is None.
`mlp` is the name or formula of an activation, which stands wherever an operation says GELU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

CHUNK = 128  # AdamW decays this many neighbouring weights, or none of them
MLP_RATIO = 4  # the MLP's width, over the model's
LAYERNORM_EPSILON = 1e-5
QK_NORM_EPSILON = 1e-6
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # a, b and c of Muon's iteration

# Numbers in a back end's memory. CuPy's arrays have the same shapes and views, and go by this type.
Array = np.ndarray[Any, Any]


class Attention(Protocol):
    """The part of a model's config that the attention operations read."""

    @property
    def attention(self) -> str: ...
    @property
    def score_scale(self) -> float: ...
    @property
    def alpha(self) -> float: ...
    @property
    def learn(self) -> tuple[tuple[str, float], ...]: ...


class Site(NamedTuple):
    """Where in a model an attention stands, and what its options need there."""

    layer: int = 0
    layers: int = 1
    documents: Array | None = None  # (B, T) int32: equal for the tokens of one document
    norms: Array | None = None  # what qk_norm_forward left, if q and k came through it
    # With `tiles`, the fused kernels leave out what adds nothing. It has a byte for each 64 queries
    # by 64 keys of a head, from the forward to the backward.
    tiles: Array | None = None
    counts: Array | None = None  # two uint64, which then grow by the tiles computed, and by all


ALONE = Site()


@dataclass
class Dropout:
    """Dropout at one place of the model. dropout.py says which values it drops."""

    rate: float
    place: int
    seq: int  # T
    counters: Array  # the seed, the step, and the number within it of the batch's first sequence
    dx: Array  # (N, C): gets the gradient of the values before they were dropped


class Fp8(NamedTuple):
    """A matrix in FP8: each value is the number that its code stands for, times scale[0]."""

    format: str  # e4m3 or e5m2
    codes: Array  # (rows, columns) of bytes
    transposed: Array  # the same codes, as (columns, rows)
    scale: Array
    amax: Array  # (1,): the largest magnitude that it was asked to hold

    @property
    def T(self) -> "Fp8":
        return self._replace(codes=self.transposed, transposed=self.codes)


class Head(NamedTuple):
    """Some rows at the model's head, with the arguments of cross_entropy."""

    losses: Array
    logits: Array  # x @ weight.T, or whatever the back end keeps in their place
    targets: Array
    vocab: int
    scale: float
    x: Array
    weight: Array

    def score(self, ops: "Matmuls") -> None:
        ops.matmul_forward(self.logits, self.x, self.weight)
        ops.cross_entropy(self.losses, self.logits, self.targets, self.vocab, self.scale)


class Fp8Operations(Protocol):
    """What model/fp8.py builds its matmuls from. Only --dtype fp8 needs them."""

    def cast(self, out: Fp8, x: Array, centre: Array | None = None) -> None:
        """out = x, or x less centre's mean row, to the nearest code. Its amax may grow."""

    def layernorm_forward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        """residual_layernorm_forward(spare, ...), cast to out. `spare` may not be filled."""

    def attention_backward(self, out: Fp8, spare: Array, /, *args: Any, **keywords: Any) -> None:
        """The same for the back end's attention_backward."""

    def matmul_gelu_forward(
        self, out: Fp8, hidden: Array, x: Fp8, weight: Fp8, bias: Array, mlp: str = "gelu"
    ) -> None:
        """hidden = x @ weight.T + bias, and out = GELU(hidden)."""

    def matmul_gelu_backward(
        self,
        out: Fp8,
        spare: Array,
        dbias: Array,
        hidden: Array,
        dout: Fp8,
        weight: Fp8,
        add: bool,
        mlp: str = "gelu",
    ) -> None:
        """out = dout @ weight.T times GELU's slope at `hidden`; dbias = its column sums.

        They are summed before the cast. `spare`, of hidden's shape, is for the back end's own use.
        """

    def head(self, head: Head, out: Fp8, x: Fp8, weight: Fp8) -> None:
        """Each row's loss, from x and weight. out's codes become the logits' gradient, in e5m2.

        It is rounded up or down so as to be right on average. Rounded to the nearest, a row would
        sum to less than 0 as a rule, and so push all steps the same wrong way.
        """

    def matmul(
        self, out: Array, a: Fp8, b: Fp8, bias: Array | None = None, add: bool = False
    ) -> None:
        """out = a @ b.T + bias"""

    def qkv_forward(
        self, qkv: Array, x: Fp8, weight: Fp8, bias: Array, table: Array | None
    ) -> None:
        """The back end's own, on operands in FP8."""


class Matmuls(Protocol):
    """The matmuls, and the kernels that write their operands. FP8 training replaces just these."""

    def residual_layernorm_forward(
        self,
        out: Array,
        stats: Array,
        x: Array,
        skip: Array | None,
        x_bias: Array | None,
        gain: Array,
        bias: Array,
        dropout: Dropout | None = None,
    ) -> None:
        """x = dropout(x + x_bias) + skip, each where given; then out = LayerNorm(x) * gain + bias.

        x_bias comes only along with skip. `stats` (N, 2) gets each row's mean and 1 / deviation.
        """

    def matmul_forward(self, out: Array, x: Array, weight: Array) -> None:
        """out = x @ weight.T"""

    def matmul_backward(
        self, dx: Array, dweight: Array, dout: Array, x: Array, weight: Array, add: bool
    ) -> None:
        """dx = dout @ weight, and dweight = dout.T @ x"""

    def matmul_gelu_forward(
        self, out: Array, slope: Array, x: Array, weight: Array, bias: Array, mlp: str = "gelu"
    ) -> None:
        """out = GELU(x @ weight.T + bias), and slope = GELU's derivative there."""

    def matmul_gelu_backward(
        self,
        slope: Array,
        dbias: Array,
        dweight: Array,
        dout: Array,
        gelu: Array,
        weight: Array,
        add: bool,
    ) -> None:
        """Back through the matmul that follows GELU, then through GELU.

        `slope` becomes the gradient of GELU's input, and dbias that of the bias before it.
        """

    def qkv_forward(
        self, qkv: Array, x: Array, weight: Array, bias: Array, table: Array | None
    ) -> None:
        """qkv (B, T, 3, H, D) = x @ weight.T + bias, with q and k turned by the rotary table."""

    def cross_entropy(
        self, losses: Array, logits: Array, targets: Array, vocab: int, scale: float
    ) -> None:
        """Each row's loss. The logits become the gradient of scale * sum(losses).

        Columns from `vocab` on, and rows whose target is -1, take no part.
        """

    def head_backward(self, head: Head, dx: Array, dweight: Array, add: bool) -> None:
        """head.score, and then matmul_backward from the logits' gradient."""

    def attention_backward(
        self,
        dqkv: Array,
        dbias: Array,
        dout: Array,
        out: Array,
        lse: Array,
        qkv: Array,
        table: Array | None,
        kind: Attention,
        add: bool,
        learned: Array | None = None,
        dlearned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        """Back through attention, QK-norm, the rotation and qkv's bias."""


class Backend(Matmuls, Protocol):
    is_gpu: bool
    dtype: np.dtype[Any]  # of activations, and of the weights that the operations read
    wide: np.dtype[Any]  # of sums, statistics, the weights' gradients and the optimizer
    description: str  # for the banner
    notice: str  # why this back end was chosen, if the user should know
    fp8: Fp8Operations

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """A new buffer."""

    def write(self, out: Array, values: NDArray[Any]) -> None:
        """Copy from the host."""

    def read(self, array: Array) -> NDArray[Any]:
        """A copy on the host, once the work so far is done."""

    def cast(self, out: Array, values: Array) -> None:
        """Round the flat weights from `wide` to `dtype`."""

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work`, made cheap to repeat. It must always make the same calls on the same arrays."""

    def profile(self, work: Callable[[], None]) -> str:
        """A table of where `work` spends its time."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    def close(self) -> None:
        """Give back the scratch memory, and that of all arrays and graphs that are gone."""

    def working_bytes(self, batch: int, seq: int, heads: int, width: int) -> int:
        """What the operations take for themselves at their peak."""

    def encoder_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        """out = each token's row of wte + its position's row of wpe, counting from start[0]."""

    def encoder_backward(
        self, dwte: Array, dwpe: Array | None, dout: Array, tokens: Array, add: bool
    ) -> None:
        """dwte is always added to: the head shares wte, and has left its gradient there."""

    def residual_layernorm_backward(
        self,
        dx: Array,
        dx_bias: Array | None,
        dgain: Array,
        dbias: Array,
        dout: Array,
        dskip: Array | None,
        x: Array,
        stats: Array,
        gain: Array,
        add: bool,
        dropout: Dropout | None = None,
    ) -> None:
        """dx = the gradient through LayerNorm + dskip, which reached x by the next skip.

        That is the gradient of `skip`. It is also that of the forward's first x, unless there is
        dropout: then that one goes to dropout.dx.
        """

    def qk_norm_forward(self, qkv: Array, norms: Array) -> None:
        """Divide each head of q and k by the root of its mean square, in place.

        `norms` (B, T, 2, H), in `wide`, gets 1 over that root.
        """

    def attention_forward(
        self,
        out: Array,
        lse: Array,
        qkv: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        """out = causal attention, with the weights that the formula of `kind` gives.

        `lse` (B, H, T) is for the back end's own backward: fused kernels keep each row's divisor
        there. `learned` has the formula's scalars, (names, H) in `wide`.
        """

    def attention_cached(
        self,
        out: Array,
        cache: Array,
        qkv: Array,
        start: Array,
        kind: Attention,
        learned: Array | None = None,
        site: Site = ALONE,
    ) -> None:
        """Put one sequence's k and v in cache (positions, 2, H, D) from start[0], and attend.

        site.documents has an entry for each of the cache's positions.
        """

    def total(self, out: Array, values: Array, add: bool) -> None:
        """out[0] = sum(values)"""

    def adamw(
        self,
        params: Array,
        master: Array,
        m: Array,
        v: Array,
        norm: Array,
        grads: Array,
        decayed: Array,
        settings: Array,
        chunks: Array | None = None,
    ) -> None:
        """Clip the gradient, update m, v and master, and round master into params.

        norm[0] gets the gradient's norm before clipping. If that is not finite, nothing else
        changes. `decayed` has a flag for each CHUNK of m. `settings` is an AdamWSettings of
        model/optimizer.py. If m and v are for only some of the weights, `chunks` has the number of
        each of their chunks within master; the norm is still that of the whole gradient.
        """

    def muon(
        self,
        params: Array,
        master: Array,
        momentum: Array,
        work: Array,
        starts: Array,
        grads: Array,
        norm: Array,
        settings: Array,
    ) -> None:
        """Update some matrices of one shape, given the gradient's norm, if that is finite.

        `work` (3, matrices, rows, columns) is for the back end's own use. `starts` (matrices, 2)
        has each one's offset in master, and in momentum. `settings` is a MuonSettings of
        model/muon.py. With g the clipped gradient:

            momentum = beta momentum + (1 - beta) g
            X = beta momentum + (1 - beta) g, divided by its Frobenius norm + 1e-7
            five times, with A = X X':  X = a X + (b A + c A A) X
            W = (1 - lr decay) W - lr sqrt(max(1, rows / columns)) X

        The iterations leave X's singular vectors alone, and bring its singular values near to 1.
        """
