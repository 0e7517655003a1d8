"""A checkpoint: one safetensors file in the run's folder, with all that the next step needs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from . import Mistake
from .config import Config
from .files import Description, StoredModel, TensorFile, safetensors_parts, write_whole
from .parameters import shapes

if TYPE_CHECKING:
    from kernels import Array, Backend

FORMAT = 1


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


def save_checkpoint(
    folder: Path,
    step: int,
    config: Config,
    tokenizer: Description | None,
    state: dict[str, Any],
    **groups: Group,
) -> Path:
    """Save after `step` updates. The group weights= is the model. `state` is any JSON."""
    for leftover in folder.glob(".step_*.partial"):  # of a killed run
        leftover.unlink()

    metadata = {
        "llmcupy_format": str(FORMAT),
        "step": str(step),
        "config": json.dumps(asdict(config)),
        "tokenizer": json.dumps(tokenizer),
        "state": json.dumps(state),
    }
    table = {}
    for prefix, group in groups.items():
        for name, array in group.unpadded.items():
            table[f"{prefix}.{name}"] = array.shape

    # The tensors come to the host one at a time, as they are written.
    tensors = (
        group.ops.read(array) for group in groups.values() for array in group.unpadded.values()
    )
    path = folder / f"step_{step:06d}.safetensors"
    write_whole(path, safetensors_parts(table, tensors, metadata))
    return path


def prune_checkpoints(folder: Path, keep: int, keep_every: int = 0) -> None:
    """Leave the last `keep` (0: all), and those at multiples of `keep_every`."""
    for step, path in list(checkpoints(folder).items())[:-keep]:
        if not keep_every or step % keep_every:
            path.unlink()


class Checkpoint:
    """Opening one reads no tensor."""

    def __init__(self, path: Path) -> None:
        self.file = TensorFile(path)
        metadata = self.file.metadata
        version = metadata.get("llmcupy_format")
        if version is None:
            cure = "for a Hugging Face model, give -e its folder"
            raise Mistake(f"{path} is not an llmcupy checkpoint; {cure}")
        if version != str(FORMAT):
            problem = f"has checkpoint format {version}, and this llmcupy reads {FORMAT}"
            raise Mistake(f"{path} {problem}; upgrade llmcupy")
        try:
            self.step = int(metadata["step"])
            self.config = Config(**json.loads(metadata["config"]))
            self.tokenizer: Description | None = json.loads(metadata["tokenizer"])
            self.state: dict[str, Any] = json.loads(metadata["state"])
        except (KeyError, TypeError, ValueError) as error:
            cure = "use an earlier checkpoint"
            raise Mistake(f"{path} has damaged settings ({error}); {cure}") from None

    def model(self) -> StoredModel:
        """The weights alone."""
        weights = {}
        for name, shape in shapes(self.config).items():
            weights[name] = self.file.read(f"weights.{name}", shape)
        return StoredModel(self.config, weights, self.tokenizer)

    def restore(self, **groups: Group) -> None:
        """Fill each group's tensors, one at a time, from the group saved under that name."""
        for prefix, group in groups.items():
            for name, array in group.unpadded.items():
                group.ops.write(array, self.file.read(f"{prefix}.{name}", array.shape))
