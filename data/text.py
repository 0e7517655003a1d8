"""Documents to tokens: cut into pieces, and encoded on all cores, in bounded memory."""

import io
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from . import Mistake, notice, records
from .records import SAVE_AS_UTF8, USUAL, Advance, Reading
from .tokenizer import Ids, Tokenizer

PIECE = 1 << 17  # characters that one thread encodes at a time
Piece = str | None  # a stretch of text, or None before each document


def pieces(document: io.TextIOBase, separator: str = "", word_end: str = r"\S") -> Iterator[str]:
    """Cut where a word ends and a space or line end follows. No token spans that, so cutting
    changes none. Each separator comes out as an empty piece."""
    text = ""
    while True:
        more = document.read(PIECE)
        if separator:
            *parts, text = text.split(separator)
            for part in parts:
                yield from [part, ""]
        if not more:
            break
        if len(text) >= PIECE:
            limit = len(text) - len(separator)  # a separator may have begun after this
            found = re.match(rf"(?s).*{word_end}(?=[ \n])", text[:limit])
            cut = found.end() if found else limit
            yield text[:cut]
            text = text[cut:]
        text += more
    if text:
        yield text


def file_pieces(path: Path, advance: Advance, reading: Reading, word_end: str) -> Iterator[Piece]:
    # A shell passes \n as two characters. In a word such as \newpage it is no line end.
    separator = re.sub(r"\\n(?![a-z])", "\n", reading.separator or "")
    count = 0
    with records.open_documents(path, reading, advance) as found:
        for document in found:
            at_start = True
            for piece in pieces(document, separator, word_end):
                if "\0" in piece and not isinstance(document, io.StringIO):
                    raise Mistake(f"{path} has zero bytes, so it is not text; {SAVE_AS_UTF8}")
                if not piece:
                    at_start = True
                elif not at_start:
                    yield piece
                elif not separator or piece.strip():  # else only a line end after a separator
                    yield from [None, piece]
                    at_start = False
                    count += 1
    if count == 0:
        notice(f"Leaving out {path}: it is empty")
    if count == 1 and separator:
        notice(f"{path} is one document: --separator {separator!r} does not cut it")


def jobs(
    paths: list[Path], advance: Advance, reading: Reading = USUAL, word_end: str = r"\S"
) -> Iterator[list[Piece]]:
    """The files' pieces, in lists big enough to be worth a thread's time."""
    job: list[Piece] = []
    size = 0
    for path in paths:
        for piece in file_pieces(path, advance, reading, word_end):
            job.append(piece)
            size += len(piece or "")
            if size >= PIECE // 2:
                yield job
                job = []
                size = 0
    if job:
        yield job


def tokenize(
    paths: list[Path], tokenizer: Tokenizer, advance: Advance = int, reading: Reading = USUAL
) -> Iterator[Ids]:
    """The files' tokens in order, with end-of-text before each document."""
    before_document = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]

    def encode(job: list[Piece]) -> Ids:
        parts: list[Ids] = []
        for index, piece in enumerate(job):
            if piece is None:
                parts.append(np.array(before_document, tokenizer.dtype))
            elif index > 0 and job[index - 1] is None:
                parts.append(tokenizer.encode_array(piece))
            else:
                parts.append(tokenizer.encode_rest(piece))
        return np.concatenate(parts, dtype=tokenizer.dtype)

    # The tokenizers release the GIL, so threads are enough. A few jobs wait for each of them.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pending: deque[Future[Ids]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for job in jobs(paths, advance, reading, tokenizer.word_end):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * (cores or 1):
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
