"""What the operations work on, and the words that all of them use.

B sequences of T tokens make N rows of width C, in H heads of size D. `dx` is the loss's gradient
with respect to x. Every buffer is the caller's, and outputs come first. A weight's gradient is
overwritten, or added to where `add` is true.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

# Numbers in a back end's memory. CuPy's arrays have the same shapes and views, and go by this type.
Array = np.ndarray[Any, Any]

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8_FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@dataclass(frozen=True)
class Fp8:
    """A matrix in FP8: each value is the number that its code stands for, times scale[0]."""

    format: str  # e4m3 or e5m2
    codes: Array  # (rows, columns) of bytes
    transposed: Array  # the same as (columns, rows), since a matmul wants the summed axis last
    scale: Array
    amax: Array  # (1,): the largest magnitude that it was asked to hold

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def T(self) -> Fp8:
        return replace(self, codes=self.transposed, transposed=self.codes)

    def __getitem__(self, rows: slice) -> Fp8:
        return replace(self, codes=self.codes[rows], transposed=self.transposed[:, rows])

    def decoded(self) -> Array:
        """On the host."""
        numbers = self.codes.view(FP8_FORMATS[self.format])
        return np.asarray(numbers.astype(self.scale.dtype) * self.scale[0])


Operand = Array | Fp8  # of a matmul


class Gradient(NamedTuple):
    """Where a kernel leaves the gradient of a matmul's output, and with it that of the bias."""

    values: Operand  # (N, outputs)
    dbias: Array
    add: bool

    def third(self, index: int, heads: int) -> Gradient:
        """Of qkv's: the columns of q, k or v, by head."""
        dbias = self.dbias.reshape(3, heads, -1)[index]
        if isinstance(self.values, Fp8):
            columns = slice(index * dbias.size, (index + 1) * dbias.size)
            return Gradient(self.values.T[columns].T, dbias, self.add)
        return Gradient(self.values.reshape(-1, 3, *dbias.shape)[:, index], dbias, self.add)


def store(gradient: Array, value: Array, add: bool) -> None:
    gradient[...] = gradient + value if add else value
