"""What the model formats share: a write that is whole or absent, safetensors one tensor at a time,
and the check that a format can hold a model."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .. import Mistake, formula
from ..config import Config
from ..parameters import Weights

Shapes = dict[str, tuple[int, ...]]
Description = dict[str, Any]  # of a tokenizer: see data/tokenizer.py
GPT2_TOKENIZER: Description = {"name": "gpt2", "vocab": 50257}
GPT2_VOCABS = (50257, 50304)  # nanoGPT counts the padding

# The fields of Config, each of which an export writes or checks. A test keeps the lists whole.
SIZES = ("layers", "heads", "width", "vocab", "context")
ATTENTION_FIELDS = ("attention", "temperature", "alpha", "rope", "learn")
OPTION_FIELDS = ("rope_fraction", "rope_base", "qk_norm", "mlp", "end_of_text")
SOFTMAX = formula.parse("softmax(s)")
PARTIAL = "llmcupy.partial"  # ends the name of a file being written, so it is never a user's file


class StoredModel(NamedTuple):
    config: Config
    weights: Weights
    tokenizer: Description | None


@contextmanager
def whole_files(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Open files of one folder for writing. They get their names, in order, only once all of them
    are on the disk. So after a kill, a power cut or a full disk, each is complete or as it was."""
    folder = paths[0].parent
    partials = [path.with_name(f".{path.name}.{PARTIAL}") for path in paths]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    except OSError as error:
        cure = "make room there, or choose another -o"
        raise OSError(f"cannot write {paths[0]} ({error.strerror}); {cure}") from None
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()

    # The new names must reach the disk before older checkpoints go. Windows cannot do this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    with whole_files(path) as [file]:
        file.writelines(parts)


def safetensors_header(shapes: Shapes, metadata: dict[str, str]) -> bytes:
    """The header's length, then JSON that says where each fp32 tensor lies in the rest."""
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, shape in shapes.items():
        end = start + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # the tensors start at a multiple of 8
    return len(text).to_bytes(8, "little") + text


def safetensors_parts(
    shapes: Shapes, tensors: Iterable[NDArray[Any]], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """A file's bytes, in fp32. The library's own writer wants all tensors in memory at once."""
    yield safetensors_header(shapes, metadata)
    for shape, tensor in zip(shapes.values(), tensors, strict=True):
        yield np.ascontiguousarray(tensor, "<f4").reshape(shape).data


def refuse_pickles(folder: Path) -> None:
    """For a folder that has no weights that we read: say why, if it has some that we do not."""
    for path in [*folder.glob("pytorch_model*.bin"), *folder.glob("*.pt")]:
        first_bytes(path)


def first_bytes(path: Path) -> bytes:
    """The start of a model file, refusing those that are something else."""
    with path.open("rb") as file:
        head = file.read(1024)
    if not head:
        raise Mistake(f"{path} is empty, not a model; download it again")
    if head.startswith(b"version https://git-lfs"):
        raise Mistake(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise Mistake(f"{path} is an HTML page, not a model; download it again")
    if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):  # torch.save's two formats
        cure = "docs/formats.md shows how to convert nanoGPT's checkpoint"
        if path.name.startswith("pytorch_model"):
            cure = (
                "run transformers' AutoModelForCausalLM.from_pretrained(DIR).save_pretrained(DIR)"
            )
        raise Mistake(f"{path} is a zip, or a PyTorch pickle, which could run code; {cure}")
    return head


class TensorFile:
    """A safetensors file. Opening one reads no tensor."""

    def __init__(self, path: Path) -> None:
        first_bytes(path)
        try:
            self.file = cast(Any, safe_open(path, "numpy"))  # its methods are untyped
        except SafetensorError as error:
            raise Mistake(f"{path} is cut short or damaged ({error}); get a good copy") from None
        self.path = path
        self.names: list[str] = self.file.keys()
        self.metadata: dict[str, str] = self.file.metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.file.get_slice(name).get_shape())

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if name not in self.names or self.shape(name) != shape:
            problem = f"has no {name} of shape {shape}, as its settings promise"
            raise Mistake(f"{self.path} {problem}; get a good copy")
        return np.asarray(self.file.get_tensor(name), np.float32)


def refuse_extra_tensors(names: Iterable[str], known: Iterable[str], problem: str) -> None:
    """Leaving a tensor out would give another model without a word."""
    extra = sorted(set(names) - set(known))
    if extra:
        more = f" and {len(extra) - 4} more" if len(extra) > 4 else ""
        raise Mistake(f"{problem}: {', '.join(extra[:4])}{more}")


def classic_config(
    path: Path, layers: int, heads: int, width: int, vocab: int, context: int
) -> Config:
    """The config of OpenAI's GPT-2, softmax with learned positions, at a file's sizes."""
    try:
        return Config(layers, heads, width, vocab, context, rope=False)
    except ValueError as error:
        raise Mistake(f"{path} has sizes that cannot run here: {error}") from None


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


def classic_weights(model: StoredModel, target: str) -> Weights:
    """The weights for a program that knows only OpenAI's GPT-2, and would run any other model
    wrong without a word."""
    config = model.config
    if config.weighting != SOFTMAX or config.options or config.rope:
        rotary = " and rotary positions" if config.positions == "rotary" else ""
        own = f"{config.weighting.text} {config.option_flags}".strip() + rotary
        known = "only softmax (no ReLU), learned positions and GELU, with no QK-norm"
        raise Mistake(f"the model has {own}, and {target} knows {known}: train with -r 0 --rope 0")
    return fold_temperature(model, target)
