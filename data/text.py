"""Finding the user's files, and streaming text and JSON Lines out of them as tokens."""

import glob
import io
import json
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from . import Mistake
from .tokenizer import Ids, Tokenizer

TextFile: TypeAlias = "io.TextIOWrapper[io.BufferedReader]"
PIECE = 1 << 17  # characters that one thread encodes at a time
JSON_LINES = (".jsonl", ".ndjson", ".json")
TEXT = (".txt", ".md", ".jsonl", ".ndjson")  # what is taken from a folder
IMPOSTORS = {  # by their first bytes
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed; unpack it first",
    rb"PK\x03\x04": "a zip archive (or a Word or PyTorch file); unpack it, or save it as plain text",
    rb"%PDF-": "a PDF; save it as plain text",
    rb"PAR1\x15": "a Parquet table; save its text column as JSON Lines",
    rb'(?s).{4}\0{4}\{"|\xc6\xd7\x34\x01': "a model, not data; give it to -e",  # safetensors, or llm.c's 20240326
}


def find_files(pattern: str) -> list[Path]:
    """A file, the texts under a folder, or a glob's matches. A name that exists is never a glob."""
    path = Path(os.path.expanduser(pattern))
    if path.is_dir():
        names = glob.glob(
            os.path.join(glob.escape(str(path)), "**"), recursive=True
        )  # leaves hidden ones out
        visible = {Path(name) for name in names if os.path.isfile(name)}
        if not (files := [file for file in visible if file.suffix.lower() in TEXT]):
            raise FileNotFoundError(
                f"{pattern} holds no {', '.join(TEXT)} files; name the files themselves"
            )
        if others := visible.difference(files):
            print(
                f"Leaving out {len(others)} file(s) like {min(others)}; name them to read them",
                file=sys.stderr,
            )
    elif path.exists():
        if not path.is_file():
            raise Mistake(f"{pattern} is a pipe or a device; save it to a file first")
        files = [path]
    else:  # brackets are part of the name if that finds anything, else a set of characters
        names = glob.glob(str(path).replace("[", "[[]"), recursive=True) or glob.glob(
            str(path), recursive=True
        )
        if not (files := [Path(name) for name in names if os.path.isfile(name)]):
            raise FileNotFoundError(f"no file matches {pattern}; check the path")
    return sorted(files)


def first_bytes(path: Path) -> bytes:
    """The start of a data file, refusing those that are something else."""
    with path.open("rb") as file:
        head = file.read(1024)
    for signature, what in IMPOSTORS.items():
        if re.match(signature, head):
            raise Mistake(f"{path} is {what}")
    return head


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends."""
    encoding = json.detect_encoding(first_bytes(path))
    with io.TextIOWrapper(path.open("rb"), encoding) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            offset = file.buffer.tell() - len(error.object) + error.start
            raise Mistake(
                f"{path} is not {encoding.upper().removesuffix('-SIG')} text at byte {offset:,}; save it as UTF-8 "
                "(for Windows-1252 or Latin-1: iconv -f cp1252 -t utf-8)"
            ) from None


def json_records(path: Path, file: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, and where it is."""
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Mistake(
                    f"{path}, line {number} is not a JSON object; JSON Lines has a whole one on each line"
                )
            yield f"{path}, line {number}", record


def documents(path: Path, file: TextFile) -> Iterator[io.TextIOBase]:
    if path.suffix.lower() not in JSON_LINES:
        yield file
        return
    for where, record in json_records(path, file):
        if not isinstance(record.get("text"), str):
            raise Mistake(
                f'{where} needs its document as a string under "text"; its keys are {list(record)}'
            )
        yield io.StringIO(record["text"])


def pieces(document: io.TextIOBase) -> Iterator[str]:
    """Cut where a word ends and a space or line end follows. No token spans that, so cutting changes none."""
    text = document.read(PIECE)
    while more := document.read(PIECE):
        word_end = re.match(r"(?s).*\S(?=[ \n])", text)
        cut = word_end.end() if word_end else len(text)
        yield text[:cut]
        text = text[cut:] + more
    if text:
        yield text


def jobs(paths: list[Path], advance: Callable[[int], object]) -> Iterator[list[str | None]]:
    """Pieces of text, with None before each document, in lists big enough to be worth a thread's time."""
    job: list[str | None] = []
    size = 0
    for path in paths:
        with open_text(path) as file:
            done = 0
            for document in documents(path, file):
                for index, piece in enumerate(pieces(document)):
                    if "\0" in piece and document is file:
                        raise Mistake(
                            f"{path} holds zero bytes, so it is not text; token shards end in .bin or .npy"
                        )
                    job += [piece] if index else [None, piece]
                    if (size := size + len(piece)) >= PIECE // 2:
                        yield job
                        advance(file.buffer.tell() - done)
                        job, size, done = [], 0, file.buffer.tell()
            advance(file.buffer.tell() - done)
    if job:
        yield job


def tokenize(
    paths: list[Path], tokenizer: Tokenizer, advance: Callable[[int], object] = int
) -> Iterator[Ids]:
    """The files' tokens in order, in bounded memory, on all cores. `advance` is told of the bytes read."""
    separator = np.array(
        [] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.uint16
    )

    def encode(job: list[str | None]) -> Ids:
        return np.concatenate(
            [separator if text is None else tokenizer.encode_array(text) for text in job],
            dtype="<u2",
        )

    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    pending: deque[Future[Ids]] = deque()
    with ThreadPoolExecutor(cores) as pool:  # tiktoken releases the GIL
        for job in jobs(paths, advance):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
