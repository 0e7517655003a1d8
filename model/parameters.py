"""A model's weights: their table, which the parts declare, and their first values."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from llmcupy.kernels.backend import Backend
from llmcupy.model.config import Config
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.stream import Stream
from llmcupy.model.tensors import Table, Tensor, Weights


@lru_cache
def tensors(config: Config) -> Table:
    """Every tensor of the model, named and ordered as in llm.c. Matrices are (out, in)."""
    return GPT2(Stream(config, Backend(), batch=1, seq=1)).stream.table


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors(config).items()}


def initial_weights(config: Config, seed: int) -> Weights:
    def draw(name: str, tensor: Tensor) -> NDArray[np.float32]:
        if not tensor.deviation:
            return tensor.filled()
        # A generator for each name: the draws run in parallel, and a new tensor changes no other.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = generator.standard_normal(tensor.shape, np.float32)
        values *= tensor.deviation
        return values + tensor.filled() if tensor.mean else values

    table = tensors(config)
    with ThreadPoolExecutor() as pool:
        return dict(zip(table, pool.map(draw, table, table.values()), strict=True))


def carry_weights(weights: Weights, old: Config, new: Config) -> Weights:
    """The weights of `old` for a changed model. A tensor that it lacks starts at 0, as a rule.
    A formula's scalars are matched by name, and new ones start at their first values."""
    carried = {}
    for name, tensor in tensors(new).items():
        if name.endswith(".learned"):
            known = dict(zip(dict(old.learn), weights.get(name, ()), strict=True))
            rows = zip(dict(new.learn), tensor.filled(), strict=True)
            carried[name] = np.stack([known.get(scalar, start) for scalar, start in rows])
        elif name in weights:
            carried[name] = weights[name]
        else:
            carried[name] = tensor.filled() * (not tensor.zero_if_added)
    return carried
