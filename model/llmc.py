"""llm.c's model file: 256 int32, then sixteen tensors, each with all its layers."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from .config import Config
from .files import (
    GPT2_TOKENIZER,
    GPT2_VOCABS,
    StoredModel,
    classic_config,
    classic_weights,
    first_bytes,
    write_whole,
)
from .parameters import shapes

MAGIC, HEADER_BYTES = 20240326, 1024
VERSIONS = {"fp32": 3, "bf16": 5}
DTYPES = {3: np.dtype("<f4"), 5: np.dtype(bfloat16)}


def file_order(config: Config, padded_vocab: int) -> dict[str, tuple[int, ...]]:
    table = shapes(config) | {"wte": (padded_vocab, config.width)}
    kinds = list(dict.fromkeys(name.split(".")[-1] for name in table))
    return dict(sorted(table.items(), key=lambda item: kinds.index(item[0].split(".")[-1])))


def load_llmc(path: Path) -> StoredModel:
    header = struct.unpack_from("<8i", first_bytes(path).ljust(32, b"\0"))
    magic, version, context, vocab, layers, heads, width, padded_vocab = header
    if magic != MAGIC:
        raise ValueError(
            f"{path} is not a GPT-2 model of llm.c or a checkpoint; token shards and text go to -i or -j"
        )
    if version not in DTYPES:
        raise ValueError(
            f"{path} is an llm.c model of version {version}, not 3 or 5; write it again with a newer llm.c"
        )
    dtype, size = DTYPES[version], path.stat().st_size
    count = width * (padded_vocab + context + layers * (12 * width + 13) + 2)
    if (
        size != (expected := HEADER_BYTES + count * dtype.itemsize)
        or min(header) < 1
        or padded_vocab < vocab
    ):
        raise ValueError(
            f"{path} is cut short or damaged: {size:,} bytes, not {expected:,}; download it again"
        )
    config = classic_config(path, layers, heads, width, vocab, context)
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        weights = {
            name: np.fromfile(file, dtype, math.prod(shape))
            .reshape(shape)
            .astype(np.float32, copy=False)
            for name, shape in file_order(config, padded_vocab).items()
        }
    weights["wte"] = weights["wte"][:vocab]
    return StoredModel(config, weights, GPT2_TOKENIZER if vocab in GPT2_VOCABS else None)


def export_llmc(model: StoredModel, path: Path, dtype: str = "fp32") -> None:
    """llm.c's default GPU build reads only bf16; its CPU and fp32 trainers read only fp32."""
    config, weights, version = model.config, classic_weights(model, "llm.c"), VERSIONS[dtype]
    if path.exists():
        raise FileExistsError(f"{path} exists; give -o the name of a new .bin file")
    weights["wte"] = np.pad(weights["wte"], [(0, config.padded_vocab - config.vocab), (0, 0)])

    def parts() -> Iterator[bytes]:
        sizes = (
            config.context,
            config.vocab,
            config.layers,
            config.heads,
            config.width,
            config.padded_vocab,
        )
        yield struct.pack("<8i", MAGIC, version, *sizes).ljust(HEADER_BYTES, b"\0")
        for name in file_order(config, config.padded_vocab):
            yield weights[name].astype(DTYPES[version]).tobytes()

    write_whole(path, parts())
