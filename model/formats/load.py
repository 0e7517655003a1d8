"""From whatever -e names to a model."""

import re
from pathlib import Path

from llmcupy.model.formats.checkpoint import Checkpoint, latest_checkpoint
from llmcupy.model.formats.files import PICKLE_CURE, StoredModel
from llmcupy.model.formats.hub import HUB_NAMES, download
from llmcupy.model.formats.huggingface import load_huggingface, read_config
from llmcupy.model.formats.llmc import load_llmc

SOURCES = "a run, a checkpoint, an llm.c .bin, a Hugging Face folder, or gpt2 or owner/name there"


def load_model(name: str) -> StoredModel:
    """A run's folder gives its last checkpoint. What is on the disk wins over a download."""
    path = Path(name).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(10)  # of a safetensors file: a length of 8 bytes, and then JSON
        if path.suffix == ".safetensors" or start[4:] == b'\0\0\0\0{"':
            return Checkpoint(path).model()
        return load_llmc(path)

    latest = latest_checkpoint(path)
    if latest:
        return Checkpoint(latest).model()
    if (path / "config.json").is_file():
        return load_huggingface(path)

    # "runs/typo" is a wrong path, not a model of the owner "runs", if there is such a folder.
    hub_name = name.removeprefix("openai-community/")
    if hub_name in HUB_NAMES:
        return load_huggingface(download(hub_name))
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists():
        read_config(download(name, ["config.json"]))  # refuses another kind before the weights
        return load_huggingface(download(name))
    if path.is_dir():
        problem = f"holds no checkpoint and no config.json ({PICKLE_CURE})"
    else:
        problem = "does not exist"
    raise FileNotFoundError(f"-e {name} {problem}; name {SOURCES}")
