"""Small public files, fetched once into the user's cache and known by their checksum."""

import hashlib
import os
from pathlib import Path

HUB_REPOSITORY = "openai-community/gpt2"
TIMEOUT = 5  # seconds of silence before a host counts as unreachable


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmcupy"
    return Path(os.environ.get("LLMCUPY_CACHE") or default)


def from_url(url: str) -> bytes:
    from urllib.request import urlopen

    with urlopen(url, timeout=TIMEOUT) as response:
        return bytes(response.read())


def from_hub(name: str) -> bytes:
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    if not isinstance(path := try_to_load_from_cache(HUB_REPOSITORY, name), str):
        get_hf_file_metadata(
            hf_hub_url(HUB_REPOSITORY, name), timeout=TIMEOUT
        )  # offline, a download retries for long
        path = hf_hub_download(HUB_REPOSITORY, name)
    return Path(path).read_bytes()


def fetch(name: str, sha256: str, url: str, hub: bool = False) -> bytes:
    """The file from the cache, else from `url`, else (with `hub`) from GPT-2's Hugging Face repository."""
    path = cache_folder() / name
    if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == sha256:
        return content
    for source, address in [(from_url, url), (from_hub, name)][: 1 + hub]:
        try:
            content = source(address)
        except Exception:  # each HTTP client has its own family of errors
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)  # a torn copy fails the checksum, and is fetched again
            except OSError:
                pass  # a read-only home only costs another download
            return content
    raise ConnectionError(f"cannot download {url}; connect once, or save it as {path}")
