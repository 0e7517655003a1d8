"""The length at which a model was trained. It may have positions beyond that, which never were."""

import json
from contextlib import suppress
from pathlib import Path

from . import Config, checkpoint
from .settings import checked

EXPORTED = "training.json"  # in an export for transformers, whose config has only the context


def trained_length(name: str, config: Config) -> int:
    """The -t of the run that saved the model `name`. Where that is not known, its context."""
    path = Path(name).expanduser().resolve()
    path = checkpoint.latest_checkpoint(path) or path
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.is_dir():
            record = json.loads((path / EXPORTED).read_bytes())
        else:
            record = checkpoint.Checkpoint(path).state
        if "seq" not in record and path.parent.name == "best":  # as releases up to 0.3.0 wrote it
            record = json.loads((path.parent.parent / "settings.json").read_bytes())
        seq: int = checked("seq", record.get("flags", record)["seq"])
        return min(seq, config.context)
    return config.context
