"""Small public files, fetched once into the user's cache and known by their checksum."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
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
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    path = hub.try_to_load_from_cache(HUB_REPOSITORY, name)
    if not isinstance(path, str):
        # Offline, a download retries for a long time. This request fails at once.
        with suppress(HfHubHTTPError):  # any answer will do
            hub.get_hf_file_metadata(hub.hf_hub_url(HUB_REPOSITORY, name), timeout=TIMEOUT)
        path = hub.hf_hub_download(HUB_REPOSITORY, name)
    return Path(path).read_bytes()


def fetch(name: str, sha256: str, url: str, hub: bool = False) -> bytes:
    """From the cache, else from `url`, else (with `hub`) from GPT-2's Hugging Face repository."""
    path = cache_folder() / name
    sources: list[Callable[[], bytes]] = [path.read_bytes, lambda: from_url(url)]
    if hub:
        sources.append(lambda: from_hub(name))
    cure = "connect once"
    for source in sources:
        try:
            content = source()
        except Exception as error:  # each HTTP client has its own family of errors
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cure = "its certificate is not trusted: point SSL_CERT_FILE at your authorities"
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            if source is not sources[0]:
                with suppress(OSError):  # a read-only home only costs another download
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)  # a torn copy fails the checksum next time
            return content
    raise ConnectionError(f"cannot download {url}; {cure}, or save it as {path}")
