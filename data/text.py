"""Documents to tokens: cut into pieces, and encoded on all cores, in bounded memory."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, takewhile
from pathlib import Path
from typing import TextIO

import numpy as np

from llmcupy import Mistake
from llmcupy.data import notice, records
from llmcupy.data.copies import Document, Sieve
from llmcupy.data.records import AS_UTF8, Reading
from llmcupy.data.tokenizer import END_OF_TEXT, Ids, JsonTokenizer, Tokenizer

PIECE = 1 << 17  # characters that one thread encodes at a time
Job = list[tuple[str, bool]]  # pieces of text, each with whether it begins a document


def pieces(source: TextIO, separators: list[str], word_end: str) -> Iterator[str]:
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


def cut_documents(
    name: object, sources: Iterable[TextIO], reading: Reading, tokenizer: Tokenizer
) -> Iterator[Document]:
    """The sources, cut at each separator. Read a document to its end before taking the next."""
    # A shell passes \n as two characters. In a word such as \newpage it is no line end.
    separator = re.sub(r"\\n(?![a-z])", "\n", reading.separator or "")
    count = 0
    for source in sources:
        is_plain = not isinstance(source, io.StringIO)  # as opposed to a record's text
        separators = [separator] if separator else []
        if is_plain and tokenizer.end_of_text is not None and not reading.earlier:
            separators.append(END_OF_TEXT)
        stream = pieces(source, separators, tokenizer.word_end)
        if is_plain:
            stream = only_text(name, stream)
        for first in stream:
            # White space alone, such as the line end after a separator, is no document.
            is_blank = first.isspace() and separators and len(first) < PIECE // 2
            if first and not is_blank:
                count += 1
                yield chain([first], takewhile(bool, stream))
    if count == 0:
        notice(f"Leaving out {name}: it is empty")
    if count == 1 and separator:
        notice(f"{name} is one document: --separator {separator!r} does not cut it")


def only_text(name: object, stream: Iterator[str]) -> Iterator[str]:
    with records.decoding(name):
        for piece in stream:
            if "\0" in piece:
                raise Mistake(f"{name} has zero bytes, so it is not text; {AS_UTF8}")
            yield piece


def file_documents(
    paths: list[Path], tokenizer: Tokenizer, reading: Reading, sieve: Sieve | None
) -> Iterator[Document]:
    for path in paths:
        found = cut_documents(path, records.documents(path, reading), reading, tokenizer)
        yield from sieve(path, found) if sieve and not reading.earlier else found


def jobs(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Job]:
    """The pieces, in lists big enough to be worth a thread's time."""
    job: Job = []
    size = 0
    for count, document in enumerate(documents):
        if count and tokenizer.end_of_text is None:
            if isinstance(tokenizer, JsonTokenizer):
                raise Mistake(
                    "the tokenizer has no clear token to put between documents; name one in a "
                    'tokenizer_config.json beside it: {"eos_token": "TOKEN"}'
                )
            job.append(("\n", False))  # as a table of characters has no special tokens
        for index, piece in enumerate(document):
            job.append((piece, index == 0))
            size += len(piece)
            if size >= PIECE // 2:
                yield job
                job = []
                size = 0
    if job:
        yield job


def tokenize(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Ids]:
    """The documents' tokens in order, with end-of-text before each."""
    before = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]

    def encode(job: Job) -> Ids:
        parts: list[Ids] = []
        for piece, is_first in job:
            if is_first:
                parts += [np.array(before, tokenizer.dtype), tokenizer.encode_array(piece)]
            else:
                parts.append(tokenizer.encode_rest(piece))
        return np.concatenate(parts, dtype=tokenizer.dtype)

    # The tokenizers release the GIL, so threads are enough. A few jobs wait for each of them.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pending: deque[Future[Ids]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for job in jobs(documents, tokenizer):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * (cores or 1):
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
