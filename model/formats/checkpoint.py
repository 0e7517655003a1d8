"""A checkpoint: one safetensors file in the run's folder, with all that the next step needs."""

import json
import re
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.files import PARTIAL, whole_files
from llmcupy.model.config import Config
from llmcupy.model.formats import files
from llmcupy.model.formats.files import Description, StoredModel, TensorFile, safetensors_header
from llmcupy.model.parameters import shapes
from llmcupy.model.tensors import Group

FORMAT = 3  # format 2 has fewer fields in its config, and format 1 no checksums either
FACTS = ("step", "config", "tokenizer", "state")  # the metadata that has a checksum
TRAINING_STATE = ("m.", "v.", "momentum.", "fp8.")  # how the names of all other tensors begin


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

    facts = {"step": step, "config": asdict(config), "tokenizer": tokenizer, "state": state}
    metadata = {key: json.dumps(fact) for key, fact in facts.items()}
    metadata["llmcupy_format"] = str(FORMAT)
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

    cure = "get a good copy, or use an earlier checkpoint: -y 1 does once this one is moved away"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.checksums = dict(json.loads(self.metadata.get("checksums", "{}")))
        except (TypeError, ValueError):
            raise self.damaged("its checksums cannot be read") from None
        self.check("metadata", facts_checksum(self.metadata))

    def check(self, name: str, found: str) -> None:
        if self.checksums and self.checksums.get(name) != found:
            raise self.damaged(f"{name} fails its checksum")

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        tensor = super().read(name, shape)
        self.check(name, checksum(tensor.data))
        return tensor


class Checkpoint:
    """Opening one reads no tensor."""

    def __init__(self, path: Path) -> None:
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
            raise self.file.damaged(f"its settings: {error}") from None

    def model(self) -> StoredModel:
        """The weights alone."""
        weights = {}
        for name, shape in shapes(self.config).items():
            weights[name] = self.file.read(f"weights.{name}", shape)
        stored = [name for name in self.file.names if not name.startswith(TRAINING_STATE)]
        problem = f"{self.file.path} has tensors that this llmcupy does not know"
        files.refuse_extra_tensors(stored, [f"weights.{name}" for name in weights], problem)
        return StoredModel(self.config, weights, self.tokenizer)

    def restore(self, **groups: Group) -> None:
        """Fill each group's tensors, one at a time, from the group saved under that name."""
        for prefix, group in groups.items():
            for name, array in group.unpadded.items():
                group.ops.write(array, self.file.read(f"{prefix}.{name}", array.shape))
