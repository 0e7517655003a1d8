"""What the model formats share: safetensors one tensor at a time, and the refusal of a model that
a format cannot hold. Each format names what it carries, so a new part of the block is refused."""

import json
import math
import shlex
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, cast

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from llmcupy import Mistake
from llmcupy.kernels.formula.parser import parse
from llmcupy.model.config import Config
from llmcupy.model.tensors import Weights

Shapes = dict[str, tuple[int, ...]]
Description = dict[str, Any]  # of a tokenizer: see data/tokenizer.py
GPT2_TOKENIZER: Description = {"name": "gpt2", "vocab": 50257}
GPT2_VOCABS = (50257, 50304)  # nanoGPT counts the padding

SIZES = ("layers", "heads", "width", "vocab", "context")
# The fields of Config behind its `weighting` and its `positions`.
ATTENTION_FIELDS = ("attention", "temperature", "alpha", "learn", "end_of_text")
POSITION_FIELDS = ("rope", "rope_fraction", "rope_base")
SOFTMAX = parse("softmax(s)")

DOWNLOAD_CURE = "get a good copy (a download may leave a web page, or need `git lfs pull`)"
PICKLE_CURE = "docs/formats.md shows how to convert PyTorch's pickles, which could run code"


class StoredModel(NamedTuple):
    config: Config
    weights: Weights
    tokenizer: Description | None


def safetensors_header(shapes: Shapes, metadata: dict[str, str]) -> bytes:
    """The header's length, then JSON that says where each fp32 tensor lies in the rest.

    The library's own writer needs all the tensors in the host's memory at once.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, shape in shapes.items():
        end = start + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # the tensors start at a multiple of 8
    return len(text).to_bytes(8, "little") + text


class TensorFile:
    """A safetensors file. Opening one reads no tensor."""

    cure = DOWNLOAD_CURE

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = cast(Any, safe_open(path, "numpy"))  # its methods are untyped
        except SafetensorError as error:
            raise self.damaged(error) from None
        self.names: list[str] = self.file.keys()
        self.metadata: dict[str, str] = self.file.metadata() or {}

    def damaged(self, cause: object) -> Mistake:
        return Mistake(f"{self.path} is cut short or damaged ({cause}); {self.cure}")

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self.names or tuple(self.file.get_slice(name).get_shape()) != shape:
            raise self.damaged(f"it has no {name} of shape {shape}, as its settings promise")
        return np.asarray(self.file.get_tensor(name), np.float32)


def refuse_extra_tensors(names: Iterable[str], known: Iterable[str], problem: str) -> None:
    """Leaving a tensor out would give another model without a word."""
    extra = sorted(set(names) - set(known))
    if extra:
        more = f" and {len(extra) - 4} more" if len(extra) > 4 else ""
        raise Mistake(f"{problem}: {', '.join(extra[:4])}{more}")


def refuse_other_fields(config: Config, carried: Collection[str], target: str) -> None:
    """Every field that the format does not carry must have its default."""
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name not in carried and value != field.default:
            flag = "--" + field.name.replace("_", "-")
            typed = shlex.quote(str(int(value) if isinstance(value, bool) else value))
            raise Mistake(f"the model has {flag} {typed}, for which {target} has no place")


def fold_temperature(model: StoredModel, target: str) -> Weights:
    """The weights that give the same scores at temperature 1: dividing q divides the scores."""
    temperature = model.config.temperature
    weights = dict(model.weights)
    for name in weights:
        if temperature != 1 and name.endswith(("qkvw", "qkvb")):
            q, k, v = np.split(weights[name], 3)
            with np.errstate(over="ignore"):
                q = (q / np.float64(temperature)).astype(np.float32)
            if not np.isfinite(q).all():
                raise Mistake(f"temperature {temperature:g} overflows {target}'s weights")
            weights[name] = np.concatenate([q, k, v])
    return weights
