"""Token files of llm.c, nanoGPT and NumPy, and any number of them as one long stream."""

import hashlib
import json
import pickle
import re
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NoReturn

import numpy as np

from llmcupy import Mistake
from llmcupy.data.tokenizer import LLAMA3_VOCAB, NAMED, Description, Ids, describe_tokenizer

HEADER_BYTES = 1024
GPT2_SHARD = (20240520, 1)  # llm.c's magic number and version, for ids of two bytes
LLAMA3_SHARD = (20240801, 7)  # and for ids of four
TOKENIZER_FILE = "shards.json"  # where `prepare` records its tokenizer, and each shard's checksum
WINDOW = 1 << 16  # tokens; a fingerprint covers 64 such windows
QUICK = 1 << 26  # tokens that can be read from shards without delaying the start
AGAIN = "download it again (`git lfs pull`, if it came by Git), or prepare it again"
parse_json = lru_cache(maxsize=1)(json.loads)  # a folder's shards share one shards.json


@dataclass
class Shard:
    """Ids in a file, from the byte at `offset` on; or `ids` in memory."""

    name: str
    count: int
    dtype: np.dtype[np.integer]
    offset: int = 0
    tokenizer: Description | None = None  # if the data tells
    ids: Ids | None = None

    def read(self, start: int, count: int) -> Ids:
        if self.ids is not None:
            return self.ids[start : start + count]

        # Read, not mapped: a mapped file that is cut or lost would kill the process.
        first_byte = self.offset + start * self.dtype.itemsize
        ids = np.fromfile(self.name, self.dtype, count, offset=first_byte)
        if len(ids) < count:
            raise Mistake(f"{self.name} was cut short while in use; put it back as it was")
        return ids


def in_memory(name: str, ids: Ids) -> Shard:
    return Shard(name, len(ids), ids.dtype, ids=ids)


def shard_header(count: int, wide: bool = False) -> bytes:
    magic, version = LLAMA3_SHARD if wide else GPT2_SHARD
    return struct.pack("<3i", magic, version, count).ljust(HEADER_BYTES, b"\0")


def looks_like_text(head: bytes) -> bool:
    """Common tokens have small ids, whose high bytes are control characters."""
    readable = head.startswith(b"<!") or "\ufffd" not in head.decode(errors="replace")[:32]
    return len(head) > 8 and readable and not re.search(rb"[\0-\x08\x0e-\x1f]", head)


def bare_dtype(head: bytes, size: int) -> str:
    """With no header, ids have two bytes, as nanoGPT's do. They are wider if, read so, they fit a
    vocabulary and their upper halves are smaller than their lower ones."""
    for width in (8, 4):
        if size >= 32 and size % width == 0:
            largest = np.frombuffer(head, f"<u{width}").max()
            if largest < 1 << 18 and largest >> 16 < np.frombuffer(head, "<u2").max():
                return f"<u{width}"
    return "<u2"


def open_npy(path: Path) -> np.memmap:
    try:
        array: np.memmap = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise Mistake(f"{path} is cut short or holds no plain array ({error}); {AGAIN}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise Mistake(f"{path} holds {array.dtype} {array.shape}; save one row of integer ids")
    return array


def open_shard(path: Path) -> Shard:
    """Tell the format by the first bytes, and check the size against it."""
    with path.open("rb") as file:
        head = file.read(HEADER_BYTES)
    size = path.stat().st_size
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    fits_header = count and size == HEADER_BYTES + 2 * count and not any(head[12:])
    offset = HEADER_BYTES
    tokenizer = None
    if not head:
        raise Mistake(f"{path} is empty; {AGAIN}")
    if head.startswith(b"\x93NUMPY"):
        array = open_npy(path)
        dtype = array.dtype
        offset = array.offset
        count = array.size
    elif (magic, version) == GPT2_SHARD:
        dtype = np.dtype("<u2")
        tokenizer = recorded_tokenizer(path.parent / TOKENIZER_FILE)
    elif (magic, version) == LLAMA3_SHARD:
        dtype = np.dtype("<u4")
        tokenizer = recorded_tokenizer(path.parent / TOKENIZER_FILE)
        if not tokenizer or "json" not in tokenizer:
            tokenizer = {"name": None, "vocab": LLAMA3_VOCAB}
    elif 20240000 < magic < 20250000 or fits_header:
        # llm.c's magic numbers are dates, and no pair of GPT-2 ids looks like one.
        cure = "give it to --hellaswag" if magic == 20240522 else AGAIN
        raise Mistake(f"{path} is no llm.c token shard (magic {magic}, version {version}); {cure}")
    elif looks_like_text(head):
        found = f"holds text, as an HTML page or a Git LFS pointer does: {head[:30]!r}"
        raise Mistake(f"{path} {found}; {AGAIN}. To train on it as text, name it .txt")
    else:
        dtype = np.dtype(bare_dtype(head, size))
        offset = 0
        count = (size + 1) // dtype.itemsize
        tokenizer = nanogpt_tokenizer(path.parent / "meta.pkl")

    expected = offset + count * dtype.itemsize
    if size != expected:
        raise Mistake(f"{path} is cut short or damaged: {size:,} bytes, not {expected:,}; {AGAIN}")
    return Shard(str(path), count, dtype, offset, tokenizer)


def recorded_tokenizer(path: Path) -> Description | None:
    """shards.json holds a description, a name, or the path from there to a tokenizer.json."""
    if not path.exists():
        return None
    try:
        recorded = parse_json(path.read_bytes())["tokenizer"]
        if isinstance(recorded, dict):
            return {key: recorded[key] for key in ("name", "vocab", "json", "end_of_text")}
        return NAMED.get(recorded) or describe_tokenizer(str(path.parent / recorded))
    except (ValueError, LookupError, TypeError, FileNotFoundError) as error:
        example = '{"tokenizer": "gpt2"}'
        raise Mistake(f"{path} is damaged ({error}); it reads like {example}") from None


def recorded_checksum(shard: Path) -> int | None:
    path = shard.with_name(TOKENIZER_FILE)
    try:
        return int(parse_json(path.read_bytes())["checksums"][shard.name])
    except (OSError, ValueError, LookupError, TypeError):  # `prepare` did not write this shard
        return None


class PlainUnpickler(pickle.Unpickler):
    """A pickle can only run code that it first looks up by name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def nanogpt_tokenizer(path: Path) -> Description | None:
    """From meta.pkl: a table of characters, or only a size. None is GPT-2's, bare or padded."""
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            meta = PlainUnpickler(file).load()
        vocab = int(meta["vocab_size"])
        if not 0 < vocab <= 1 << 18:
            raise Mistake(f"vocab_size is {vocab}")
        symbols = [meta["itos"][token] for token in range(vocab)] if "itos" in meta else []
        characters = {symbol for symbol in symbols if isinstance(symbol, str) and len(symbol) == 1}
    except Exception as error:  # a damaged pickle can raise anything
        raise Mistake(f"{path} is not a dict of vocab_size and itos ({error}); {AGAIN}") from None
    if len(characters) == vocab:
        return {"name": "characters", "vocab": vocab, "characters": "".join(symbols)}
    return None if vocab in (50257, 50304) else {"name": None, "vocab": vocab}


class Tokens:
    """Shards end to end. Every id is checked, so that no kernel reads outside the embedding."""

    def __init__(self, name: str, shards: list[Shard], vocab: int) -> None:
        self.name = name
        self.shards = shards
        self.vocab = vocab
        self.starts = [0, *accumulate(shard.count for shard in shards)]

        # 64 evenly spaced windows cover four million tokens whole, and a trillion as quickly.
        digest = hashlib.sha256(str(len(self)).encode())
        stride = len(self) // 64 + 1
        for start in range(0, len(self), stride):
            window = self.read(start, min(stride, WINDOW, len(self) - start))
            digest.update(window.astype("<u4").tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    @cached_property
    def checksum(self) -> str:
        """Of the tokens that the fingerprint passes over; "" if there are none, or no quick way."""
        if len(self) < 64 * WINDOW:
            return ""
        total = 0
        if len(self) <= QUICK or self.shards[0].ids is not None:
            for part in self.parts(len(self)):
                total = zlib.crc32(part.astype("<u4").data, total)
            return f"+{total:08x}"
        recorded = [recorded_checksum(Path(shard.name)) for shard in self.shards]
        return f"+{zlib.crc32(repr(recorded).encode()):08x}" if any(recorded) else ""

    def parts(self, end: int) -> Iterator[Ids]:
        """The tokens before `end`, a few at a time."""
        for start in range(0, min(end, len(self)), 16 * WINDOW):
            yield self.read(start, min(16 * WINDOW, end - start, len(self) - start))

    def has(self, token: int) -> bool:
        """Whether it stands anywhere but at the very start, as far as can be seen quickly."""
        count = -int(self.read(0, 1)[0] == token)
        for part in self.parts(QUICK):
            count += int(np.count_nonzero(part == token))
            if count > 0:
                return True
        return False

    def __len__(self) -> int:
        return self.starts[-1]

    def pairs(self, start: int, count: int) -> tuple[Ids, Ids]:
        """Inputs and targets. The target at each position is the token that comes next."""
        ids = self.read(start, count + 1)
        return ids[:-1], ids[1:]

    def read(self, start: int, count: int) -> Ids:
        parts = []
        while count:
            index = bisect_right(self.starts, start) - 1
            shard = self.shards[index]
            offset = start - self.starts[index]
            part = shard.read(offset, min(count, shard.count - offset))
            if part.max() >= self.vocab or part.min() < 0:
                bad = int(np.argmax((part < 0) | (part >= self.vocab)))
                raise Mistake(
                    f"{shard.name}: token {offset + bad:,} has id {part[bad]}, outside the "
                    f"vocabulary of {self.vocab:,}; the model and the data need one --tokenizer"
                )
            parts.append(part)
            start += len(part)
            count -= len(part)
        return np.concatenate(parts, dtype=np.int32)
