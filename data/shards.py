"""Token files of llm.c, nanoGPT and NumPy, and any number of them as one long stream."""

import hashlib
import json
import mmap
import pickle
import re
import struct
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

import numpy as np

from . import Mistake
from .text import first_bytes
from .tokenizer import NAMED, Description, Ids

SHARDS = (".bin", ".npy")
HEADER_BYTES = 1024
GPT2_SHARD, LLAMA3_SHARD = (20240520, 1), (20240801, 7)  # llm.c's magic number and version
TOKENIZER_FILE = "shards.json"  # where `prepare` records its tokenizer


@dataclass
class Shard:
    name: str
    count: int
    load: Callable[[], Ids]
    tokenizer: Description | None = (
        None  # if the data tells; its "name" is None if it only tells the size
    )


def shard_header(count: int) -> bytes:
    return struct.pack("<3i", *GPT2_SHARD, count).ljust(HEADER_BYTES, b"\0")


def map_file(path: Path, dtype: np.dtype[np.integer], offset: int) -> Ids:
    with path.open("rb") as file:
        return np.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype, offset=offset
        )


def looks_like_text(head: bytes) -> bool:
    """Common tokens have small ids, whose high bytes are control characters."""
    readable = head.startswith(b"<!") or "\ufffd" not in head.decode(errors="replace")[:32]
    return len(head) > 8 and readable and not re.search(rb"[\0-\x08\x0e-\x1f]", head)


def open_shard(path: Path) -> Shard:
    head, size = first_bytes(path), path.stat().st_size
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    dtype: np.dtype[np.integer]
    tokenizer: Description | None = None
    if not head:
        raise Mistake(f"{path} is empty; download or prepare it again")
    elif head.startswith(b"\x93NUMPY"):
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise Mistake(
                f"{path} is cut short or holds no plain array ({error}); write it again"
            ) from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise Mistake(
                f"{path} holds {array.dtype} of shape {array.shape}; save the ids as one row of integers"
            )
        dtype, offset, count = array.dtype, array.offset, array.size
    elif (magic, version) == GPT2_SHARD:
        dtype, offset, tokenizer = (
            np.dtype("<u2"),
            HEADER_BYTES,
            recorded_tokenizer(path.parent / TOKENIZER_FILE),
        )
    elif (magic, version) == LLAMA3_SHARD:
        dtype, offset, tokenizer = np.dtype("<u4"), HEADER_BYTES, {"name": None, "vocab": 128256}
    elif 20240000 < magic < 20250000 or (
        size == HEADER_BYTES + 2 * count and count and not any(head[12:])
    ):
        # llm.c's magic numbers are dates, and no pair of GPT-2 ids looks like one.
        cure = (
            "give it to eval --hellaswag" if magic == 20240522 else "download or prepare it again"
        )
        raise Mistake(
            f"{path} has an llm.c header, but no token shard's (magic {magic}, version {version}); {cure}"
        )
    elif looks_like_text(head):
        raise Mistake(
            f"{path} holds text, not tokens: it starts {head[:30]!r}. "
            "Download it again if that is an HTML error page; to train on it as text, name it .txt"
        )
    else:  # nanoGPT's has no header
        dtype, offset, count = np.dtype("<u2"), 0, (size + 1) // 2
        tokenizer = nanogpt_tokenizer(path.parent / "meta.pkl")
    if size != (expected := offset + count * dtype.itemsize):
        raise Mistake(
            f"{path} is cut short or damaged: {size:,} bytes, not {expected:,}; download or prepare it again"
        )
    return Shard(str(path), count, partial(map_file, path, dtype, offset), tokenizer)


def recorded_tokenizer(path: Path) -> Description | None:
    try:
        return NAMED[json.loads(path.read_bytes())["tokenizer"]] if path.exists() else None
    except (ValueError, LookupError, TypeError):
        raise Mistake(
            f'{path} is damaged; it should read {{"tokenizer": "gpt2"}}, or "bytes"'
        ) from None


class PlainUnpickler(pickle.Unpickler):
    """A pickle can only run code that it first looks up by name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def nanogpt_tokenizer(path: Path) -> Description | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            meta = PlainUnpickler(file).load()
        if not 0 < (vocab := int(meta["vocab_size"])) <= 1 << 16:
            raise Mistake(f"vocab_size is {vocab}")
        symbols = [meta["itos"][token] for token in range(vocab)] if "itos" in meta else []
        if len(set(symbols)) == vocab and all(
            isinstance(symbol, str) and len(symbol) == 1 for symbol in symbols
        ):
            return {"name": "characters", "vocab": vocab, "characters": "".join(symbols)}
        return (
            None if vocab in (50257, 50304) else {"name": None, "vocab": vocab}
        )  # GPT-2's, bare or padded
    except Exception as error:  # a damaged pickle can raise anything
        raise Mistake(
            f"{path} is not nanoGPT's plain dict of vocab_size and itos ({error}); write it again"
        ) from None


class Tokens:
    """Shards end to end. Every id that leaves here is below `vocab`, so no kernel reads outside the embedding."""

    def __init__(self, name: str, shards: list[Shard], vocab: int) -> None:
        self.name, self.shards, self.vocab = name, shards, vocab
        self.starts = [0, *accumulate(shard.count for shard in shards)]
        self.load = lru_cache(maxsize=100)(
            lambda index: shards[index].load()
        )  # each map holds a file descriptor
        # 64 evenly spaced windows cover a set of four million tokens whole, and take no longer for a trillion.
        digest, stride = hashlib.sha256(str(len(self)).encode()), len(self) // 64 + 1
        for start in range(0, len(self), stride):
            digest.update(
                self.read(start, min(stride, 1 << 16, len(self) - start)).astype("<u4").tobytes()
            )
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, count: int) -> Ids:
        parts = []
        while count:
            index = bisect_right(self.starts, start) - 1
            offset = start - self.starts[index]
            part = self.load(index)[offset : offset + count]
            if part.max() >= self.vocab or (part.dtype.kind == "i" and part.min() < 0):
                bad = int(np.argmax((part < 0) | (part >= self.vocab)))
                raise Mistake(
                    f"{self.shards[index].name}: token {offset + bad:,} has id {part[bad]}, outside the vocabulary "
                    f"of {self.vocab:,}; use data from the model's own tokenizer"
                )
            parts.append(part)
            start, count = start + len(part), count - len(part)
        return np.concatenate(parts, dtype=np.int32)
