"""What the model formats share: a write that is whole or absent, and safetensors one tensor at a time."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .config import Config
from .parameters import Weights

Description = dict[str, Any]  # of a tokenizer: see data/tokenizer.py
GPT2_TOKENIZER: Description = {"name": "gpt2", "vocab": 50257}
GPT2_VOCABS = (50257, 50304)  # nanoGPT counts the padding


class StoredModel(NamedTuple):
    config: Config
    weights: Weights
    tokenizer: Description | None


def write_whole(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """After a kill, a power cut or a full disk, `path` is complete or as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"cannot write {path} ({error.strerror}); make room there, or choose another -o"
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(
        OSError
    ):  # the new name must reach the disk before older checkpoints go; Windows cannot do this
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def safetensors_parts(
    shapes: dict[str, tuple[int, ...]], tensors: Iterable[NDArray[Any]], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """A file's bytes, in fp32. The library's own writer wants every tensor in host memory at once."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for shape, tensor in zip(shapes.values(), tensors, strict=True):
        yield np.ascontiguousarray(tensor, "<f4").reshape(shape).data


def first_bytes(path: Path) -> bytes:
    """The start of a model file, refusing those that are something else."""
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")) or not head:
        raise ValueError(
            f"{path} is {'an HTML page' if head else 'empty'}, not a model; download it again"
        )
    if head.startswith(b"PK\x03\x04"):
        raise ValueError(
            f"{path} is a zip or PyTorch file; save the model with transformers' save_pretrained"
        )
    return head


class TensorFile:
    def __init__(self, path: Path) -> None:
        first_bytes(path)
        try:
            self.file = cast(Any, safe_open(path, "numpy"))  # its methods are untyped
        except SafetensorError as error:
            raise ValueError(
                f"{path} is cut short or damaged ({error}); fetch it again, or remove it"
            ) from None
        self.path = path
        self.names: list[str] = self.file.keys()
        self.metadata: dict[str, str] = self.file.metadata() or {}

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self.names or tuple(self.file.get_slice(name).get_shape()) != shape:
            raise ValueError(
                f"{self.path} has no {name} of shape {shape}, as its settings promise; fetch it again"
            )
        return np.asarray(self.file.get_tensor(name), np.float32)


def classic_config(
    path: Path, layers: int, heads: int, width: int, vocab: int, context: int
) -> Config:
    try:
        return Config(layers, heads, width, vocab, context, rope=False)
    except ValueError as error:
        raise ValueError(f"{path} has sizes that cannot run here: {error}") from None


def classic_weights(model: StoredModel, target: str) -> Weights:
    """The weights for a program that only knows GPT-2, refusing a model that it would silently run wrong."""
    config = model.config
    if config.attention != "softmax":
        raise ValueError(
            f"{target} would run this ReLU model with softmax; only a model trained with -r 0 exports"
        )
    if config.rope:
        raise ValueError(
            f"{target}'s GPT-2 has no rotary positions; only a model trained with --rope 0 exports"
        )
    weights = dict(model.weights)
    for name in weights:
        if (
            name.endswith(("qkvw", "qkvb")) and config.temperature != 1
        ):  # dividing q divides the scores
            with np.errstate(over="ignore"):
                q = (weights[name][: config.width] / np.float64(config.temperature)).astype(
                    np.float32
                )
            if not np.isfinite(q).all():
                raise ValueError(
                    f"temperature {config.temperature:g} overflows when folded into {target}'s weights"
                )
            weights[name] = np.concatenate([q, weights[name][config.width :]])
    return weights
