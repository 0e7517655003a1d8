"""How the program keeps files: a write that is whole or absent, and the cache folder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = "llmcupy.partial"  # ends the name of a file being written, so it is never a user's file


def cache_folder() -> Path:
    """Where downloads and compiled kernels are kept. It may not exist yet."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LLMCUPY_CACHE") or caches / "llmcupy")


@contextmanager
def whole_files(*paths: Path) -> Iterator[list[BinaryIO]]:
    """Open files of one folder for writing. They get their names, in order, only once all of them
    are on the disk. So after a kill, a power cut or a full disk, each is complete or as it was."""
    folder = paths[0].parent
    partials = [path.with_name(f".{path.name}.{PARTIAL}") for path in paths]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in partials]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    except OSError as error:
        cure = "make room there, or choose another -o"
        raise OSError(f"cannot write {paths[0]} ({error.strerror}); {cure}") from None
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()

    # The new names must reach the disk before older checkpoints go. Windows cannot do this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    with whole_files(path) as [file]:
        file.writelines(parts)
