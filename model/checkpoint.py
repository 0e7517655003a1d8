"""A checkpoint is one safetensors file in the run's folder, with all that the next step depends on."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .config import Config
from .files import Description, StoredModel, TensorFile, safetensors_parts, write_whole
from .parameters import Parameters, shapes

FORMAT = 1


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (
        re.fullmatch(r"step_(\d+)\.safetensors", path.name) for path in folder.glob("step_*")
    )
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def latest_checkpoint(folder: Path) -> Path | None:
    return next(reversed(checkpoints(folder).values()), None)


def save_checkpoint(
    folder: Path,
    step: int,
    config: Config,
    tokenizer: Description | None,
    state: dict[str, Any],
    **groups: Parameters,
) -> Path:
    """After `step` updates. The groups are weights=, m= and v=; `state` is the caller's, and any JSON."""
    path = folder / f"step_{step:06d}.safetensors"
    facts = {
        "llmcupy_format": FORMAT,
        "step": step,
        "config": asdict(config),
        "tokenizer": tokenizer,
        "state": state,
    }
    table = {f"{group}.{name}": shape for group in groups for name, shape in shapes(config).items()}
    tensors = (
        group.ops.read(group.unpadded[name]) for group in groups.values() for name in shapes(config)
    )
    for leftover in folder.glob(".step_*.partial"):  # of a killed run
        leftover.unlink()
    write_whole(
        path,
        safetensors_parts(table, tensors, {key: json.dumps(value) for key, value in facts.items()}),
    )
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
        if "llmcupy_format" not in metadata:
            raise ValueError(
                f"{path} is not an llmcupy checkpoint; for a Hugging Face model, give -e its folder"
            )
        if (version := metadata["llmcupy_format"]) != str(FORMAT):
            raise ValueError(
                f"{path} has checkpoint format {version}, and this llmcupy reads {FORMAT}; upgrade llmcupy"
            )
        try:
            self.step = int(metadata["step"])
            self.config = Config(**json.loads(metadata["config"]))
            self.tokenizer: Description | None = json.loads(metadata["tokenizer"])
            self.state: dict[str, Any] = json.loads(metadata["state"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} has damaged settings ({error}); use an earlier checkpoint"
            ) from None

    def model(self) -> StoredModel:
        """The weights alone."""
        weights = {
            name: self.file.read(f"weights.{name}", shape)
            for name, shape in shapes(self.config).items()
        }
        return StoredModel(self.config, weights, self.tokenizer)

    def restore(self, **groups: Parameters) -> None:
        """Fill m= and v=, one tensor at a time."""
        for prefix, group in groups.items():
            for name, shape in shapes(self.config).items():
                group.ops.write(group.unpadded[name], self.file.read(f"{prefix}.{name}", shape))
