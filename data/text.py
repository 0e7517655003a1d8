"""Documents to tokens: cut into pieces, and encoded on all cores, in bounded memory."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, takewhile
from pathlib import Path

import numpy as np

from . import Mistake, notice, records
from .copies import Document, Sieve
from .records import SAVE_AS_UTF8, USUAL, Advance, Reading
from .tokenizer import END_OF_TEXT, Ids, JsonTokenizer, Tokenizer

PIECE = 1 << 17  # characters that one thread encodes at a time
Piece = str | None  # a stretch of text, or None before each document


def pieces(source: io.TextIOBase, separators: list[str], word_end: str) -> Iterator[str]:
    """Cut where a word ends and a space or line end follows. No token spans that, so cutting
    changes none. Each separator comes out as an empty piece."""
    text = ""
    while True:
        more = source.read(PIECE)
        if separators:
            *parts, text = re.split("|".join(map(re.escape, separators)), text)
            for part in parts:
                yield from [part, ""] if part else [""]
        if not more:
            break
        limit = len(text) - max(map(len, separators), default=0)  # one may have begun after this
        if len(text) >= PIECE and limit > 0:
            found = re.match(rf"(?s).*{word_end}(?=[ \n])", text[:limit])
            cut = found.end() if found else limit
            yield text[:cut]
            text = text[cut:]
        text += more
    if text:
        yield text


def without_zeros(path: Path, stream: Iterator[str]) -> Iterator[str]:
    for piece in stream:
        if "\0" in piece:
            raise Mistake(f"{path} has zero bytes, so it is not text; {SAVE_AS_UTF8}")
        yield piece


def separator_of(reading: Reading) -> str:
    # A shell passes \n as two characters. In a word such as \newpage it is no line end.
    return re.sub(r"\\n(?![a-z])", "\n", reading.separator or "")


def file_documents(
    path: Path, advance: Advance, reading: Reading, tokenizer: Tokenizer
) -> Iterator[Document]:
    """Each must be read to its end before the next is asked for."""
    separator = separator_of(reading)
    count = 0
    with records.open_documents(path, reading, advance) as found:
        for source in found:
            is_plain = not isinstance(source, io.StringIO)
            separators = [separator] if separator else []
            if is_plain and tokenizer.end_of_text is not None and not reading.earlier:
                separators.append(END_OF_TEXT)
            stream = pieces(source, separators, tokenizer.word_end)
            if is_plain:
                stream = without_zeros(path, stream)
            for first in stream:
                # White space alone, such as the line end after a separator, is no document.
                is_blank = first.isspace() and separators and len(first) < PIECE // 2
                if first and not is_blank:
                    count += 1
                    yield chain([first], takewhile(bool, stream))
    if count == 0:
        notice(f"Leaving out {path}: it is empty")
    if count == 1 and separator:
        notice(f"{path} is one document: --separator {separator!r} does not cut it")


def all_pieces(documents: Iterable[Document], tokenizer: Tokenizer, glue: bool) -> Iterator[Piece]:
    """With `glue`, documents run into each other if the tokenizer has no token to part them."""
    for count, document in enumerate(documents):
        if count and tokenizer.end_of_text is None and not glue:
            if isinstance(tokenizer, JsonTokenizer):
                raise Mistake(
                    "the tokenizer has no clear token to put between documents; name one in a "
                    'tokenizer_config.json beside it: {"eos_token": "TOKEN"}'
                )
            yield "\n"  # as a table of characters has no special tokens
        yield None
        yield from document


def jobs(stream: Iterator[Piece]) -> Iterator[list[Piece]]:
    """The pieces, in lists big enough to be worth a thread's time."""
    job: list[Piece] = []
    size = 0
    for piece in stream:
        job.append(piece)
        size += len(piece or "")
        if size >= PIECE // 2:
            yield job
            job = []
            size = 0
    if job:
        yield job


def tokenize(
    paths: list[Path],
    tokenizer: Tokenizer,
    advance: Advance = int,
    reading: Reading = USUAL,
    sieve: Sieve | None = None,
) -> Iterator[Ids]:
    """The files' tokens in order, with end-of-text before each document that passes the sieve."""

    def documents() -> Iterator[Document]:
        for path in paths:
            found = file_documents(path, advance, reading, tokenizer)
            yield from sieve(path, found) if sieve and not reading.earlier else found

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
        for job in jobs(all_pieces(documents(), tokenizer, glue=reading.earlier)):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * (cores or 1):
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
