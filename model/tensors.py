"""Tensors of weights: how a part declares one, and how all of them lie in one flat buffer."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llmcupy.kernels.adamw import CHUNK
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend

Weights = dict[str, NDArray[Any]]  # on the host, by name


@dataclass(frozen=True)
class Tensor:
    """Its first values are drawn from N(mean, deviation)."""

    shape: tuple[int, ...]
    mean: float | tuple[float, ...] = 0.0  # or one for each row
    deviation: float = 0.0
    # Muon trains the matrices, and AdamW the rest. Weight decay spares the vectors.
    group: Literal["embedding", "matrix", "vector"] = "vector"
    matrices: int = 1  # how many are stacked in it, as q's, k's and v's are
    padding: int = 0  # rows of zeros that follow it in memory
    exact: bool = False  # whether the kernels read it in fp32, even in a bf16 model
    zero_if_added: bool = True  # to a trained model; or else it starts at its mean there too
    fp8: bool = False  # whether --dtype fp8 multiplies by it in FP8

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.shape[0] + self.padding, *self.shape[1:])

    @property
    def chunks(self) -> int:
        """Each tensor starts a new chunk, so that a chunk's weights are all treated alike."""
        return math.ceil(math.prod(self.padded_shape) / CHUNK)

    def filled(self) -> NDArray[np.float32]:
        """With its mean everywhere. It is filled transposed, so that each row can have its own."""
        return np.full(self.shape[::-1], self.mean, np.float32).T.copy()


Table = dict[str, Tensor]


def flat_size(table: Table) -> int:
    return CHUNK * sum(tensor.chunks for tensor in table.values())


class Group:
    """One number for each weight of a table (its value, gradient or moment), in one flat buffer."""

    def __init__(self, table: Table, ops: Backend, dtype: DTypeLike) -> None:
        self.ops = ops
        self.flat = ops.zeros(flat_size(table), dtype)
        self.offsets: dict[str, int] = {}
        self.padded: dict[str, Array] = {}  # as the operations see them; the padding stays zero
        self.unpadded: dict[str, Array] = {}  # as files hold them
        offset = 0
        for name, tensor in table.items():
            shape = tensor.padded_shape
            self.offsets[name] = offset
            self.padded[name] = self.flat[offset : offset + math.prod(shape)].reshape(shape)
            self.unpadded[name] = self.padded[name][: tensor.shape[0]]
            offset += tensor.chunks * CHUNK

    def read(self) -> Weights:
        return {name: self.ops.read(view) for name, view in self.unpadded.items()}

    def write(self, weights: Weights) -> None:
        for name, view in self.unpadded.items():
            self.ops.write(view, weights[name])
