"""From whatever -e names to a model."""

import re
from pathlib import Path

from .checkpoint import Checkpoint, latest_checkpoint
from .files import StoredModel, first_bytes, refuse_pickles
from .hub import HUB_NAMES, download
from .huggingface import load_huggingface, read_config
from .llmc import load_llmc

SOURCES = "a run, a checkpoint, an llm.c .bin, a Hugging Face folder, or gpt2 or owner/name there"


def load_model(name: str) -> StoredModel:
    """A run's folder gives its last checkpoint. What is on the disk wins over a download."""
    path = Path(name).expanduser()
    if path.is_file():
        # A safetensors file starts with a length of 8 bytes, and then JSON.
        if path.suffix == ".safetensors" or first_bytes(path)[4:10] == b'\0\0\0\0{"':
            return Checkpoint(path).model()
        return load_llmc(path)

    latest = latest_checkpoint(path)
    if latest:
        return Checkpoint(latest).model()
    if (path / "config.json").is_file():
        return load_huggingface(path)
    refuse_pickles(path)

    # "runs/typo" is a wrong path, not a model of the owner "runs", if there is such a folder.
    hub_name = name.removeprefix("openai-community/")
    if hub_name in HUB_NAMES:
        return load_huggingface(download(hub_name))
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists():
        read_config(download(name, ["config.json"]))  # refuses another kind before the weights
        return load_huggingface(download(name))
    problem = "holds no checkpoint and no config.json" if path.is_dir() else "does not exist"
    raise FileNotFoundError(f"-e {name} {problem}; name {SOURCES}")
