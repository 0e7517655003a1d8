"""llm.c's model file: 256 int32, then sixteen tensors, each with all its layers."""

import math
import struct
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from .. import Mistake
from ..config import Config
from ..parameters import shapes
from . import files
from .files import StoredModel

MAGIC = 20240326
HEADER_BYTES = 1024
VERSIONS = {"fp32": 3, "bf16": 5}
DTYPES = {3: np.dtype("<f4"), 5: np.dtype(bfloat16)}  # by version
PARTS = ("ln1", "qkv", "attproj", "ln2", "fc", "fcproj")  # of a layer; each has a weight and a bias


def file_order(config: Config, padded_vocab: int) -> files.Shapes:
    """Our tensors in the file's order: ln1w of every layer, then ln1b of every layer, and so on."""
    table = shapes(config) | {"wte": (padded_vocab, config.width)}
    names = [part + kind for part in PARTS for kind in "wb"]
    layers = [f"h.{number}.{name}" for name in names for number in range(config.layers)]
    return {name: table[name] for name in ["wte", "wpe", *layers, "lnfw", "lnfb"]}


def load_llmc(path: Path) -> StoredModel:
    header = struct.unpack_from("<8i", files.first_bytes(path).ljust(32, b"\0"))
    magic, version, context, vocab, layers, heads, width, padded_vocab = header
    if magic != MAGIC:
        cure = "token shards and text go to -i or -j"
        raise Mistake(f"{path} is not a GPT-2 model of llm.c or a checkpoint; {cure}")
    if version not in DTYPES:
        cure = "write it again with a newer llm.c"
        raise Mistake(f"{path} is an llm.c model of version {version}, not 3 or 5; {cure}")

    # The header must agree with the file's size before anything is allocated by it.
    dtype = DTYPES[version]
    count = width * (padded_vocab + context + layers * (12 * width + 13) + 2)
    expected = HEADER_BYTES + count * dtype.itemsize
    size = path.stat().st_size
    if size != expected or min(header) < 1 or padded_vocab < vocab:
        problem = f"is cut short or damaged: {size:,} bytes, not {expected:,}"
        raise Mistake(f"{path} {problem}; download it again")

    config = files.classic_config(path, layers, heads, width, vocab, context)
    weights = {}
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        for name, shape in file_order(config, padded_vocab).items():
            values = np.fromfile(file, dtype, math.prod(shape))
            weights[name] = values.reshape(shape).astype(np.float32, copy=False)
    weights["wte"] = weights["wte"][:vocab]
    tokenizer = files.GPT2_TOKENIZER if vocab in files.GPT2_VOCABS else None
    return StoredModel(config, weights, tokenizer)


def export_llmc(model: StoredModel, path: Path, dtype: str = "fp32") -> None:
    """llm.c's default GPU build reads only bf16; its CPU and fp32 trainers read only fp32."""
    config = model.config
    weights = files.classic_weights(model, "llm.c")
    order = file_order(config, config.padded_vocab)
    files.refuse_extra_tensors(weights, order, "llm.c has no place for")
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} exists; give -o the name of a new .bin file")
    weights["wte"] = np.pad(weights["wte"], [(0, config.padded_vocab - config.vocab), (0, 0)])

    version = VERSIONS[dtype]
    sizes = config.context, config.vocab, config.layers, config.heads, config.width
    header = struct.pack("<8i", MAGIC, version, *sizes, config.padded_vocab)
    with files.whole_files(path) as [file]:
        file.write(header.ljust(HEADER_BYTES, b"\0"))
        for name in order:
            file.write(weights[name].astype(DTYPES[version]).tobytes())
