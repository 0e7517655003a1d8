"""The files of a Hugging Face folder: fetching them, and which hold the weights and tokenizer."""

import json
import zlib
from pathlib import Path
from typing import Any

from llmcupy import Mistake
from llmcupy.data.download import from_hub
from llmcupy.data.tokenizer import describe_tokenizer, vocab_of
from llmcupy.model.formats.files import (
    GPT2_TOKENIZER,
    GPT2_VOCABS,
    PICKLE_CURE,
    Description,
    TensorFile,
)

HUB_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")  # OpenAI's, which need no owner
MODEL_FILES = ["config.json", "model.safetensors", "model-*.safetensors", "model*.index.json"]
TOKENIZER_FILES = ["tokenizer.json", "vocab.*", "*.model", "added_tokens.json"]
ALL_FILES = [*MODEL_FILES, *TOKENIZER_FILES, "tokenizer_config.json"]
GPT2_VOCAB_CRC = 2771903654  # of OpenAI's table of tokens, as JSON with sorted keys


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise Mistake(f"{path} is not a JSON object; download it again") from None


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def download(name: str, wanted: list[str] = ALL_FILES) -> Path:
    """The folder of "owner/name", or of one of HUB_NAMES, in Hugging Face's cache."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RepositoryNotFoundError

    repository = name
    if name in HUB_NAMES:
        repository = f"openai-community/{name}"
        wanted = MODEL_FILES

    cached = None
    try:
        path = hub.try_to_load_from_cache(repository, "config.json")
        if isinstance(path, str) and any(Path(path).parent.glob("model*.safetensors")):
            cached = Path(path).parent
        if cached and name in HUB_NAMES:  # these never change
            return cached
        return from_hub(repository, wanted)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        if cached:
            return cached
        cause = str(error).strip().partition("\n")[0]
        problem = f"{name} is no file or folder here, and cannot download {repository} ({cause})"
        cure = "check the name and connect, or copy it here"
        if isinstance(error, RepositoryNotFoundError):  # a gated model's error is one too
            cure = "check the name; for a gated or private model, get access and run hf auth login"
        raise ConnectionError(f"{problem}; {cure}") from None


def weight_files(folder: Path) -> list[TensorFile]:
    """Those that transformers would read, and not the backups beside them."""
    if (folder / "model.safetensors").exists():
        return [TensorFile(folder / "model.safetensors")]
    index = optional_json(folder / "model.safetensors.index.json")
    if not index.get("weight_map"):
        raise Mistake(f"{folder} has no model.safetensors or index of its parts; {PICKLE_CURE}")
    names = {Path(name).name for name in index["weight_map"].values()}
    return [TensorFile(folder / name) for name in sorted(names)]


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def is_gpt2s(ids: dict[str, int]) -> bool:
    """Size alone does not tell: models for other languages often have just as many tokens."""
    return zlib.crc32(json.dumps(ids, sort_keys=True).encode()) == GPT2_VOCAB_CRC


def keeps_text(tokenizer_json: str) -> bool:
    steps = json.loads(tokenizer_json)
    adds_a_space = (steps.get("pre_tokenizer") or {}).get("add_prefix_space")
    return not steps.get("normalizer") and not adds_a_space


def folder_tokenizer(folder: Path, vocab: int) -> Description | None:
    """None if nothing is known. One named None is the folder's own, which we cannot read."""
    if (folder / "tokenizer.json").exists():
        description = describe_tokenizer(str(folder / "tokenizer.json"))
        is_gpt2 = is_gpt2s(vocab_of(description["json"])) and keeps_text(description["json"])
        return GPT2_TOKENIZER if is_gpt2 else description
    if not has_tokenizer(folder):
        return GPT2_TOKENIZER if vocab in GPT2_VOCABS else None
    ids = optional_json(folder / "vocab.json") | optional_json(folder / "added_tokens.json")
    return GPT2_TOKENIZER if is_gpt2s(ids) else {"name": None, "vocab": vocab}
