"""The weights: one table of their shapes, first values and groups, and their place in memory."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import CHUNK, Array, Backend
from .config import Config

Weights = dict[str, NDArray[Any]]  # on the host, by name


@dataclass(frozen=True)
class Tensor:
    """A row of the table. Its first values are drawn from N(mean, deviation)."""

    shape: tuple[int, ...]
    group: Literal["embedding", "matrix", "vector"]  # which says how the optimizer treats it
    mean: float | tuple[float, ...] = 0.0  # or one for each row
    deviation: float = 0.0
    padding: int = 0  # rows of zeros that follow it in memory
    parts: int = 1  # how many matrices are stacked in it

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.shape[0] + self.padding, *self.shape[1:])

    @property
    def chunks(self) -> int:
        return math.ceil(math.prod(self.padded_shape) / CHUNK)

    def filled(self) -> NDArray[np.float32]:
        """With its mean everywhere. It is filled transposed, so that each row can have its own."""
        return np.full(self.shape[::-1], self.mean, np.float32).T.copy()


def tensors(config: Config) -> dict[str, Tensor]:
    """Every tensor of the model, named and ordered as in llm.c. Matrices are (out, in)."""
    C = config.width
    gain = Tensor((C,), "vector", mean=1.0)
    bias = Tensor((C,), "vector")
    # Each layer adds two branches to the residual stream, so deeper models start theirs smaller.
    small = 0.02 / math.sqrt(2 * config.layers)
    layer = {
        "ln1w": gain,
        "ln1b": bias,
        "qkvw": Tensor((3 * C, C), "matrix", deviation=0.02, parts=3),
        "qkvb": Tensor((3 * C,), "vector"),
        "attprojw": Tensor((C, C), "matrix", deviation=small),
        "attprojb": bias,
        "ln2w": gain,
        "ln2b": bias,
        "fcw": Tensor((config.mlp_width, C), "matrix", deviation=0.02),
        "fcb": Tensor((config.mlp_width,), "vector"),
        "fcprojw": Tensor((C, config.mlp_width), "matrix", deviation=small),
        "fcprojb": bias,
    }
    if config.learn:
        starts = tuple(start for _, start in config.learn)
        layer["learned"] = Tensor((len(starts), config.heads), "vector", mean=starts)
    padding = config.padded_vocab - config.vocab
    table = {"wte": Tensor((config.vocab, C), "embedding", deviation=0.02, padding=padding)}
    if not config.rope:
        table["wpe"] = Tensor((config.context, C), "embedding", deviation=0.02)
    for number in range(config.layers):
        table |= {f"h.{number}.{name}": tensor for name, tensor in layer.items()}
    return table | {"lnfw": gain, "lnfb": bias}


class Norm(NamedTuple):
    """The tensors of an AddNorm."""

    gain: Array
    bias: Array
    branch_bias: Array | None  # of the branch that it adds to the stream


@dataclass
class Layer:
    """One layer's tensors. A name ends in w for a gain or a matrix, and in b for a bias."""

    number: int  # from 0
    bias_below: Array | None  # the fcprojb of the layer before, which this one's norm1 adds
    ln1w: Array  # the LayerNorm before attention
    ln1b: Array
    qkvw: Array  # to queries, keys and values
    qkvb: Array
    attprojw: Array  # from attention back to the residual stream
    attprojb: Array
    ln2w: Array  # the LayerNorm before the MLP
    ln2b: Array
    fcw: Array  # up to the MLP's width
    fcb: Array
    fcprojw: Array  # from the MLP back to the residual stream
    fcprojb: Array
    learned: Array | None = None  # the scalars of attention's formula, for each head

    @property
    def norm1(self) -> Norm:
        return Norm(self.ln1w, self.ln1b, self.bias_below)

    @property
    def norm2(self) -> Norm:
        return Norm(self.ln2w, self.ln2b, self.attprojb)


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors(config).items()}


def initial_weights(config: Config, seed: int) -> Weights:
    def draw(name: str, tensor: Tensor) -> NDArray[np.float32]:
        if not tensor.deviation:
            return tensor.filled()
        # A stream per name: the draws run in parallel, and --rope changes no other tensor.
        stream = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = stream.standard_normal(tensor.shape, np.float32)
        values *= tensor.deviation
        return values

    table = tensors(config)
    with ThreadPoolExecutor() as pool:
        return dict(zip(table, pool.map(draw, table, table.values()), strict=True))


def carry_learned(weights: Weights, old: Config, new: Config) -> Weights:
    """The weights of `old` for the formula of `new`. Scalars are matched by name."""
    carried = dict(weights)
    table = tensors(new)
    for number in range(new.layers):
        name = f"h.{number}.learned"
        known = dict(zip(dict(old.learn), carried.pop(name, ()), strict=True))
        if new.learn:
            rows = zip(dict(new.learn), table[name].filled(), strict=True)
            carried[name] = np.stack([known.get(scalar, start) for scalar, start in rows])
    return carried


def layout(config: Config) -> tuple[dict[str, tuple[int, tuple[int, ...]]], int]:
    """Each tensor's offset and padded shape in the flat buffer, and the buffer's size."""
    return lay_out(tensors(config))


def lay_out(table: dict[str, Tensor]) -> tuple[dict[str, tuple[int, tuple[int, ...]]], int]:
    """Tensors start at multiples of CHUNK, so that a chunk lies within one tensor."""
    places = {}
    size = 0
    for name, tensor in table.items():
        places[name] = (size, tensor.padded_shape)
        size += tensor.chunks * CHUNK
    return places, size


def chunks_in(config: Config, groups: tuple[str, ...]) -> NDArray[np.bool_]:
    """For each chunk of the flat buffer, whether its tensor is in one of the groups."""
    table = tensors(config).values()
    return np.repeat([row.group in groups for row in table], [row.chunks for row in table])


def decayed_chunks(config: Config) -> NDArray[np.uint8]:
    """1 for each chunk that weight decay applies to: it spares gains and biases."""
    return chunks_in(config, ("embedding", "matrix")).astype(np.uint8)


class Group:
    """One number for each weight of a table (its value, gradient or moment), in one flat buffer."""

    def __init__(self, table: dict[str, Tensor], ops: Backend, dtype: np.dtype[Any]) -> None:
        places, size = lay_out(table)
        self.ops = ops
        self.flat = ops.zeros(size, dtype)
        self.offsets: dict[str, int] = {}
        self.padded: dict[str, Array] = {}  # as the operations see them; the padding stays zero
        self.unpadded: dict[str, Array] = {}  # as files hold them
        for name, (offset, shape) in places.items():
            self.offsets[name] = offset
            self.padded[name] = self.flat[offset : offset + math.prod(shape)].reshape(shape)
            self.unpadded[name] = self.padded[name][: table[name].shape[0]]

    def read(self) -> Weights:
        return {name: self.ops.read(view) for name, view in self.unpadded.items()}

    def write(self, weights: Weights) -> None:
        for name, view in self.unpadded.items():
            self.ops.write(view, weights[name])


class Parameters(Group):
    """A group of all the model's tensors, with each as an attribute."""

    def __init__(self, config: Config, ops: Backend, dtype: np.dtype[Any]) -> None:
        super().__init__(tensors(config), ops, dtype)
        self.wte = self.padded["wte"]  # the tokens' embeddings, and also the head
        self.wpe = self.padded.get("wpe")  # the positions' embeddings, unless they are rotary
        self.lnfw = self.padded["lnfw"]  # the final LayerNorm
        self.lnfb = self.padded["lnfb"]
        self.layers: list[Layer] = []
        bias_below = None
        for number in range(config.layers):
            prefix = f"h.{number}."
            names = [name for name in self.padded if name.startswith(prefix)]
            own = {name.removeprefix(prefix): self.padded[name] for name in names}
            self.layers.append(Layer(number, bias_below, **own))
            bias_below = own["fcprojb"]
        self.final_norm = Norm(self.lnfw, self.lnfb, bias_below)
        # Ranks sum their gradients a bucket at a time. Bucket l + 1 runs from layer l's first
        # matrix to the next layer's, which is what one turn of the backward's loop completes.
        # Bucket 0, with the embeddings, is finished last.
        cuts = [self.offsets[f"h.{number}.qkvw"] for number in range(config.layers)]
        self.buckets = [self.flat[start:end] for start, end in pairwise([0, *cuts, self.flat.size])]
