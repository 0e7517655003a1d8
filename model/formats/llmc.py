"""llm.c's model file: 256 int32, then sixteen tensors, each with all its layers."""

import math
import struct
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from llmcupy import Mistake
from llmcupy.files import whole_files
from llmcupy.model.config import Config
from llmcupy.model.formats import files
from llmcupy.model.formats.files import StoredModel
from llmcupy.model.parameters import shapes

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
    with path.open("rb") as file:
        header = struct.unpack("<8i", file.read(32).ljust(32, b"\0"))
    magic, version, context, vocab, layers, heads, width, padded_vocab = header
    if magic != MAGIC:
        problem = "is not a model of llm.c or a checkpoint: token shards and text go to -i or -j"
        raise Mistake(f"{path} {problem}; {files.PICKLE_CURE}; else {files.DOWNLOAD_CURE}")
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

    config = Config(layers, heads, width, vocab, context, rope=False)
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
    # llm.c would load any other model, and run it wrong without a word.
    if config.weighting != files.SOFTMAX or config.positions != "learned":
        own = f"{config.weighting.text} with --positions {config.positions}"
        known = "only softmax (no ReLU) and learned positions: train with -r 0 --rope 0"
        raise Mistake(f"the model has {own}, and llm.c knows {known}")
    checked = files.SIZES + files.ATTENTION_FIELDS + files.POSITION_FIELDS
    files.refuse_other_fields(config, checked, "llm.c")
    weights = files.fold_temperature(model, "llm.c")
    order = file_order(config, config.padded_vocab)
    files.refuse_extra_tensors(weights, order, "llm.c has no place for")
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} exists; give -o the name of a new .bin file")
    weights["wte"] = np.pad(weights["wte"], [(0, config.padded_vocab - config.vocab), (0, 0)])

    version = VERSIONS[dtype]
    sizes = config.context, config.vocab, config.layers, config.heads, config.width
    header = struct.pack("<8i", MAGIC, version, *sizes, config.padded_vocab)
    with whole_files(path) as [file]:
        file.write(header.ljust(HEADER_BYTES, b"\0"))
        for name in order:
            file.write(weights[name].astype(DTYPES[version]).tobytes())
