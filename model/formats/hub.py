"""The files of a Hugging Face folder: fetching them, and which hold the weights and tokenizer."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import Mistake
from .files import GPT2_TOKENIZER, GPT2_VOCABS, Description, TensorFile, refuse_pickles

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
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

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
        # Ask with a time limit first: offline, a download retries for long.
        with suppress(HfHubHTTPError):  # any answer will do
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"), timeout=10)
        # Given a commit, a snapshot makes only requests that the library retries.
        commit = Path(hub.hf_hub_download(repository, "config.json")).parent.name
        return Path(str(hub.snapshot_download(repository, revision=commit, allow_patterns=wanted)))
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
    index = optional_json(folder / "model.safetensors.index.json")
    if (folder / "model.safetensors").exists():
        names = {"model.safetensors"}
    elif index.get("weight_map"):
        names = {Path(name).name for name in index["weight_map"].values()}
    else:
        names = {path.name for path in folder.glob("model*.safetensors")}
    if not names:
        refuse_pickles(folder)
        cure = "save the model with transformers' save_pretrained"
        raise Mistake(f"{folder} has no model.safetensors; {cure}")

    files = [TensorFile(folder / name) for name in sorted(names)]
    tensors = [tensor for file in files for tensor in file.names]
    if len(set(tensors)) < len(tensors):
        cure = "name the one that you mean model.safetensors"
        raise Mistake(f"{folder} holds several models ({', '.join(sorted(names))}); {cure}")
    return files


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def is_gpt2s(ids: dict[str, int]) -> bool:
    """Size alone does not tell: models for other languages often have just as many tokens."""
    return zlib.crc32(json.dumps(ids, sort_keys=True).encode()) == GPT2_VOCAB_CRC


def folder_tokenizer(folder: Path, vocab: int) -> Description | None:
    """None if nothing is known. One named None is the folder's own, which we cannot read."""
    if (folder / "tokenizer.json").exists():
        try:
            return describe_tokenizer_json(folder)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Mistake(f"{folder / 'tokenizer.json'} is damaged; download it again") from None
    if not has_tokenizer(folder):
        return GPT2_TOKENIZER if vocab in GPT2_VOCABS else None
    ids = optional_json(folder / "vocab.json") | optional_json(folder / "added_tokens.json")
    return GPT2_TOKENIZER if is_gpt2s(ids) else {"name": None, "vocab": vocab}


def describe_tokenizer_json(folder: Path) -> Description:
    text = (folder / "tokenizer.json").read_text("utf-8-sig")
    content = json.loads(text)
    ids = content["model"]["vocab"]
    if isinstance(ids, list):  # Unigram's pieces with their scores
        ids = {piece: token for token, (piece, _) in enumerate(ids)}
    ids |= {added["content"]: added["id"] for added in content.get("added_tokens", [])}

    splitter = content.get("pre_tokenizer") or {}
    if is_gpt2s(ids) and not content.get("normalizer") and not splitter.get("add_prefix_space"):
        return GPT2_TOKENIZER

    eos = optional_json(folder / "tokenizer_config.json").get("eos_token")
    eos = eos["content"] if isinstance(eos, dict) else eos
    ends = [ids[word] for word in (eos, "<|endoftext|>", "<|end_of_text|>", "</s>") if word in ids]
    end = ends[0] if ends else None
    return dict(name="tokenizer.json", vocab=max(ids.values()) + 1, json=text, end_of_text=end)
