"""A checkpoint: one safetensors file in the run's folder, with all that the next step needs."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import Array, Backend, Mistake
from ..config import Config
from ..parameters import shapes
from .files import (
    OPTION_FIELDS,
    PARTIAL,
    Description,
    StoredModel,
    TensorFile,
    refuse_extra_tensors,
    safetensors_header,
    whole_files,
)

FORMAT = 3  # format 2 has no options and a smaller language; 1 no checksums or learned scalars
NEWER_WORDS = {"layer", "layers", "same_doc", "inf", "sink", "sum(", "sum (", "alibi"}
NEWER_WORDS |= {"%", "//", "==", "!=", "and", "or", "not", "if"}
FACTS = ("step", "config", "tokenizer", "state")  # the metadata that has a checksum
TRAINING_STATE = ("m.", "v.", "momentum.", "fp8.")  # how the names of all other tensors begin


class Group(Protocol):
    """Named tensors in a back end's memory, such as the weights or an optimizer's state."""

    @property
    def ops(self) -> Backend: ...
    @property
    def unpadded(self) -> Mapping[str, Array]: ...


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {}
    for path in folder.glob("step_*"):
        match = re.fullmatch(r"step_(\d+)\.safetensors", path.name)
        if match:
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def latest_checkpoint(folder: Path) -> Path | None:
    return next(reversed(checkpoints(folder).values()), None)


def checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def facts_checksum(metadata: dict[str, str]) -> str:
    return checksum("\n".join(metadata.get(key, "") for key in FACTS).encode())


def oldest_format(config: Config) -> int:
    """2 if that can hold the model, so that an older release still opens it."""
    words = set(re.findall(r"sum ?\(|[=!]=|//|%|\w+", config.attention)) - dict(config.learn).keys()
    offset = config.weighting.offset
    is_new = config.options or words & NEWER_WORDS or offset.op not in ("number", "learned")
    return 3 if is_new else 2


def save_checkpoint(
    folder: Path,
    step: int,
    config: Config,
    tokenizer: Description | None,
    state: dict[str, Any],
    **groups: Group,
) -> Path:
    """Save after `step` updates. The group weights= is the model. `state` is any JSON."""
    for leftover in folder.glob(f".step_*.{PARTIAL}"):  # of a killed run
        leftover.unlink()

    version = oldest_format(config)
    left_out = OPTION_FIELDS if version == 2 else ()
    fields = {name: value for name, value in asdict(config).items() if name not in left_out}
    facts = {"step": step, "config": fields, "tokenizer": tokenizer, "state": state}
    metadata = {key: json.dumps(fact) for key, fact in facts.items()}
    metadata["llmcupy_format"] = str(version)
    table = {}
    for prefix, group in groups.items():
        for name, array in group.unpadded.items():
            table[f"{prefix}.{name}"] = array.shape

    # The header comes first, but holds the checksums. So it is written twice, at one length.
    checksums = dict.fromkeys(table, "00000000") | {"metadata": facts_checksum(metadata)}
    path = folder / f"step_{step:06d}.safetensors"
    with whole_files(path) as [file]:
        file.write(safetensors_header(table, metadata | {"checksums": json.dumps(checksums)}))
        for prefix, group in groups.items():
            for name, array in group.unpadded.items():  # one at a time comes to the host
                data = np.ascontiguousarray(group.ops.read(array), "<f4").data
                checksums[f"{prefix}.{name}"] = checksum(data)
                file.write(data)
        file.seek(0)
        file.write(safetensors_header(table, metadata | {"checksums": json.dumps(checksums)}))
    return path


def prune_checkpoints(folder: Path, keep: int, keep_every: int = 0) -> list[int]:
    """Leave the last `keep` (0: all) and those at multiples of `keep_every`. Returns the steps of
    the others. Call it just after a save, so that one that stays is known to be good."""
    found = checkpoints(folder)
    steps = [step for step in list(found)[:-keep] if not keep_every or step % keep_every]
    for step in steps:
        found[step].unlink()
    return steps


class CheckedFile(TensorFile):
    """Refuses whatever fails its checksum, if the file has checksums."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.checksums = dict(json.loads(self.metadata.get("checksums", "{}")))
        except (TypeError, ValueError):
            raise Mistake(f"{path} has damaged checksums; get a good copy") from None
        self.check("metadata", facts_checksum(self.metadata))

    def check(self, name: str, found: str) -> None:
        if self.checksums and self.checksums.get(name) != found:
            raise Mistake(f"{self.path} is damaged ({name} fails its checksum); get a good copy")

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        tensor = super().read(name, shape)
        self.check(name, checksum(tensor.data))
        return tensor


def is_whole(path: Path) -> bool:
    """Reads all of the file."""
    try:
        file = CheckedFile(path)
        for name in file.names:
            file.read(name, file.shape(name))
    except (Mistake, OSError):
        return False
    return True


@contextmanager
def naming_a_good_one(path: Path) -> Iterator[None]:
    """Add to the complaint about a damaged checkpoint which one could take its place."""
    try:
        yield
    except Mistake as error:
        others = reversed(checkpoints(path.parent).values())
        good = None if is_whole(path) else next(filter(is_whole, others), None)
        if good is None:
            raise
        cure = "give that to -e, or move the later ones away and resume"
        raise Mistake(f"{error}. The newest good checkpoint there is {good}: {cure}") from None


class Checkpoint:
    """Opening one reads no tensor."""

    def __init__(self, path: Path) -> None:
        with naming_a_good_one(path):
            self.file = CheckedFile(path)
        metadata = self.file.metadata
        version = metadata.get("llmcupy_format")
        if version is None:
            cure = "for a Hugging Face model, give -e its folder"
            raise Mistake(f"{path} is not an llmcupy checkpoint; {cure}")
        if version not in ("1", "2", "3"):
            problem = f"has checkpoint format {version}, and this llmcupy reads up to {FORMAT}"
            raise Mistake(f"{path} {problem}; upgrade llmcupy")
        try:
            self.step = int(metadata["step"])
            self.config = Config(**json.loads(metadata["config"]))
            self.tokenizer: Description | None = json.loads(metadata["tokenizer"])
            self.state: dict[str, Any] = json.loads(metadata["state"])
        except (KeyError, TypeError, ValueError) as error:
            cure = "use an earlier checkpoint"
            raise Mistake(f"{path} has damaged settings ({error}); {cure}") from None
        if self.config.layers > len(self.file.names):  # before a table of that many is made
            raise Mistake(f"{path} lacks most of its {self.config.layers} layers; get a good copy")

    def model(self) -> StoredModel:
        """The weights alone."""
        weights = {}
        with naming_a_good_one(self.file.path):
            for name, shape in shapes(self.config).items():
                weights[name] = self.file.read(f"weights.{name}", shape)
        stored = [name for name in self.file.names if not name.startswith(TRAINING_STATE)]
        problem = f"{self.file.path} has tensors that this llmcupy does not know"
        refuse_extra_tensors(stored, [f"weights.{name}" for name in weights], problem)
        return StoredModel(self.config, weights, self.tokenizer)

    def restore(self, **groups: Group) -> None:
        """Fill each group's tensors, one at a time, from the group saved under that name."""
        with naming_a_good_one(self.file.path):
            for prefix, group in groups.items():
                for name, array in group.unpadded.items():
                    group.ops.write(array, self.file.read(f"{prefix}.{name}", array.shape))
