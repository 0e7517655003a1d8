"""The weights: their names, shapes, first values and place in one flat buffer."""

from __future__ import annotations

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .config import Config

if TYPE_CHECKING:
    from kernels import Backend

Weights = dict[str, NDArray[Any]]
CHUNK = 128  # tensors start at multiples of this, so that a chunk is either decayed or not


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Named as in llm.c. Matrices are (out, in)."""
    C = config.width
    weights = {
        "ln1": (C,),
        "qkv": (3 * C, C),
        "attproj": (C, C),
        "ln2": (C,),
        "fc": (4 * C, C),
        "fcproj": (C, 4 * C),
    }
    table: dict[str, tuple[int, ...]] = {"wte": (config.vocab, C)}
    if not config.rope:
        table["wpe"] = (config.context, C)
    for layer in range(config.layers):
        for name, shape in weights.items():
            table |= {f"h.{layer}.{name}w": shape, f"h.{layer}.{name}b": shape[:1]}
    return table | {"lnfw": (C,), "lnfb": (C,)}


def initial_weights(config: Config, seed: int) -> Weights:
    def draw(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if len(shape) == 1:
            return np.full(shape, name.endswith("w"), np.float32)  # gains 1, biases 0
        # A stream per name: the draws run in parallel, and --rope changes no other tensor.
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(
            shape, np.float32
        )
        values *= 0.02 / math.sqrt(2 * config.layers if name.endswith("projw") else 1)
        return values

    table = shapes(config)
    with ThreadPoolExecutor() as pool:
        return dict(zip(table, pool.map(draw, table, table.values()), strict=True))


def layout(config: Config) -> tuple[dict[str, tuple[int, tuple[int, ...]]], int]:
    """Each tensor's offset and padded shape in the flat buffer, and the buffer's size."""
    places, size = {}, 0
    for name, shape in (shapes(config) | {"wte": (config.padded_vocab, config.width)}).items():
        places[name] = size, shape
        size += -(-math.prod(shape) // CHUNK) * CHUNK
    return places, size


def decayed_chunks(config: Config) -> NDArray[np.uint8]:
    """1 for each chunk of an embedding or a matrix."""
    places, size = layout(config)
    flags = np.zeros(size // CHUNK, np.uint8)
    for offset, shape in places.values():
        flags[offset // CHUNK :] = len(shape) == 2
    return flags


class Parameters:
    """One number for each weight (its value, gradient or moment), in the back end's memory. Padding is zero."""

    def __init__(self, config: Config, ops: Backend, dtype: np.dtype[Any]) -> None:
        places, size = layout(config)
        self.ops, self.flat = ops, ops.zeros(size, dtype)
        views = {
            name: self.flat[at : at + math.prod(shape)].reshape(shape)
            for name, (at, shape) in places.items()
        }
        self.wte, self.wpe, self.lnfw, self.lnfb = (
            views["wte"],
            views.get("wpe"),
            views["lnfw"],
            views["lnfb"],
        )
        self.layers = [SimpleNamespace() for _ in range(config.layers)]
        for name, view in views.items():
            if name.startswith("h."):
                _, layer, short_name = name.split(".")
                setattr(self.layers[int(layer)], short_name, view)
        self.unpadded = views | {"wte": self.wte[: config.vocab]}
        # Layer l's bucket runs from its first matrix to the next layer's, which is what one turn of the backward's
        # loop completes. The rest, bucket 0, waits for the embeddings.
        cuts = [0, *(places[f"h.{layer}.qkvw"][0] for layer in range(config.layers)), size]
        self.buckets = [self.flat[start:end] for start, end in pairwise(cuts)]

    def read(self) -> Weights:
        return {name: self.ops.read(view) for name, view in self.unpadded.items()}

    def write(self, weights: Weights) -> None:
        for name, view in self.unpadded.items():
            self.ops.write(view, weights[name])
