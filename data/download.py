"""All downloads: repositories on Hugging Face, and small files that are known by their checksum."""

import hashlib
from contextlib import suppress
from pathlib import Path

from llmcupy.files import cache_folder, write_whole

TIMEOUT = 10  # seconds of silence before a host counts as unreachable


def from_url(url: str) -> bytes:
    from urllib.request import urlopen

    with urlopen(url, timeout=TIMEOUT) as response:
        return bytes(response.read())


def from_hub(repository: str, patterns: list[str]) -> Path:
    """The folder in Hugging Face's cache that has these files of a model's repository."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    # Offline, a download retries for a long time. This request fails at once.
    with suppress(HfHubHTTPError):  # any answer will do
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"), timeout=TIMEOUT)

    # Given a commit, a snapshot makes only requests that the library retries.
    commit = Path(hub.hf_hub_download(repository, "config.json")).parent.name
    return Path(str(hub.snapshot_download(repository, revision=commit, allow_patterns=patterns)))


def fetch(name: str, sha256: str, source: str) -> bytes:
    """A file from our cache, else from `source`: its URL, or the repository that has it."""
    path = cache_folder() / name
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() == sha256:
        return content
    try:
        is_url = "://" in source
        content = from_url(source) if is_url else (from_hub(source, [name]) / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ValueError("another file came")
    except Exception as error:  # each HTTP client has its own family of errors
        cause = str(error).partition("\n")[0]
        cure = f"connect once (a proxy may need SSL_CERT_FILE), or save it as {path}"
        raise ConnectionError(f"cannot download {name} from {source} ({cause}); {cure}") from None
    with suppress(OSError):  # a read-only home only costs another download
        write_whole(path, [content])
    return content
