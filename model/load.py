"""From whatever -e names to a model."""

from pathlib import Path

from .checkpoint import Checkpoint, latest_checkpoint
from .files import StoredModel, first_bytes
from .huggingface import HUB_NAMES, download, load_huggingface
from .llmc import load_llmc


def load_model(name: str) -> StoredModel:
    """A run's folder (its last checkpoint), a checkpoint, an llm.c .bin, a Hugging Face folder or an OpenAI model."""
    path = Path(name).expanduser()
    if path.is_file():
        is_safetensors = path.suffix == ".safetensors" or first_bytes(path)[4:10] == b'\0\0\0\0{"'
        return Checkpoint(path).model() if is_safetensors else load_llmc(path)
    if latest := latest_checkpoint(path):
        return Checkpoint(latest).model()
    if (path / "config.json").is_file():
        return load_huggingface(path)
    if (short_name := name.removeprefix("openai-community/")) in HUB_NAMES:
        return load_huggingface(download(short_name))
    problem = "holds no checkpoint and no config.json" if path.is_dir() else "does not exist"
    raise FileNotFoundError(
        f"-e {name} {problem}; name a run, a checkpoint, an llm.c .bin, a Hugging Face folder or {', '.join(HUB_NAMES)}"
    )
