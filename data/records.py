"""The documents in a file: plain text, JSON, CSV or Parquet, compressed or not, as a stream."""

import io
import json
import re
import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, TextIO

from llmcupy import Mistake
from llmcupy.data import Damaged, import_extra, json_files, notice, tables
from llmcupy.data.json_files import CHUNK, Records

STDIN = Path("-")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
NOT_DATA = ("version https://git-lfs", "%PDF-", "{\\rtf")  # how files start that pass for text
AGAIN = "download it again (`git lfs pull`, if it came by Git)"
AS_UTF8 = "save it as plain UTF-8 text; unpack an archive first"
PATIENCE = 100_000  # records between two looks at how many lack the field


@dataclass(frozen=True)
class Reading:
    """How files become tokens: the user's choices, and what a stored run keeps."""

    field: str | None = None  # --text-field: the key or column of a document; None is "text"
    separator: str | None = None  # --separator: the text that stands between documents
    earlier: bool = False  # a run of format 3 or before keeps <|endoftext|>, copies and roles
    held_out: int | None = None  # the tokens at a text's start that are validation, if settled


USUAL = Reading()


def suffix(path: Path) -> str:
    """The suffix that tells the format: .jsonl for A.JSONL.gz."""
    if path.suffix.lower() in COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


class Source(io.BufferedReader):
    """Python's xz and bzip2 readers stop in silence at a damaged stream after the first. Only at
    the true end has their last read come back empty."""

    has_more = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.has_more = bool(data)
        return data

    def close(self) -> None:
        """Standard input stays open."""


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Names the file that fails to unpack or to decode."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.start + 20]
        cure = f"if a character is cut there, drop it with iconv -c; else {AS_UTF8}"
        raise Damaged(f"{name} is not {error.encoding} text at {near!r}; {cure}") from None
    except (Mistake, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own family of errors
        raise Damaged(f"{name} is cut short or damaged ({error}); {AGAIN}") from None


@contextmanager
def open_text(path: Path) -> Iterator[tuple[TextIO, str]]:
    """A file, a pipe or standard input in UTF-8, UTF-16 or UTF-32, and a look at its start."""
    from xopen import xopen

    opened: Any = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    with opened as file, decoding(path):
        source = Source(file)
        unpacked: Any = xopen(source, "rb", threads=0)
        stream = io.BufferedReader(unpacked, 1 << 16)
        encoding = json.detect_encoding(stream.peek())
        start = stream.peek().decode(encoding, errors="ignore")
        if start.startswith(NOT_DATA):
            cure = f"save it as plain text, or {AGAIN}"
            raise Mistake(f"{path} is not the text itself, but starts {start[:23]!r}; {cure}")
        yield io.TextIOWrapper(stream, encoding), start
        if source.has_more:
            raise EOFError("it does not unpack to its end; if it is only padded, use `xz -d`")


def parquet_records(path: Path, field: str) -> Records:
    """Each row, read a megabyte at a time, as one row group may be the whole file."""
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    with decoding(path), parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as table:
        names = table.schema_arrow.names
        if field not in names:
            raise Mistake(f'{path} has no "{field}", only {names!s:.500}; use --text-field')
        rows = min(CHUNK * table.metadata.num_rows // path.stat().st_size + 1, 256)
        for batch in table.iter_batches(rows, columns=[field], use_threads=False):
            yield from zip(repeat(path), batch.to_pylist())


def refuse_conversation(path: Path, record: Any) -> None:
    for key, turns in record.items() if isinstance(record, dict) else []:
        first = turns[0] if turns and isinstance(turns, list) else None
        if isinstance(first, dict) and ("role" in first or "from" in first):
            key = json.dumps(key)
            joined = f'.{key} | map(.content // .value // .text) | join("\\n")'
            raise Mistake(
                f"{path} holds conversations, not documents; join the turns of each into one text, "
                f"as with jq -c '.. | objects | select(has({key})) | {{text: ({joined})}}'"
            )


def unwrapped(path: Path, records: Records, field: str) -> Records:
    """An object with a list under `field`, as {"data": [...]}, holds records and is none."""
    for where, record in records:
        items = record.get(field) if isinstance(record, dict) else None
        if isinstance(items, list):
            refuse_conversation(path, record)
            for item in items:
                yield where, item.get("text", item) if isinstance(item, dict) else item
        else:
            yield where, record


def record_texts(path: Path, records: Records, field: str, is_strict: bool) -> Iterator[TextIO]:
    """Each record's document. A few gaps are left out; many mean that the text is elsewhere."""
    count = 0
    gaps = 0  # records whose text is null, NaN or missing
    missing = 0
    example: dict[str, Any] = {}  # a record without the key

    def check_gaps() -> None:
        is_many = missing > max(count / 100, 1) or gaps > max(count / 2, 9)
        if (is_many and is_strict) or missing == count > 0:
            refuse_conversation(path, example)
            found = f", and have {list(example)!s:.500}" if example else ""
            cure = "use --text-field, give all texts one key, or take those records out"
            raise Mistake(f'{path}: {gaps:,} of {count:,} records lack a "{field}"{found}; {cure}')

    for count, (where, record) in enumerate(records, 1):
        text = record.get(field) if isinstance(record, dict) else record
        if isinstance(text, bytes):  # Parquet's binary type
            with decoding(f"{where}, row {count}"):
                text = text.decode()
        if isinstance(text, str):
            yield io.StringIO(text)
        elif text is None or text != text:  # NaN is how pandas writes a gap
            gaps += 1
            if isinstance(record, dict) and field not in record:
                missing += 1
                example = record
        else:
            refuse_conversation(path, record)
            raise Mistake(f"{where} has {reprlib.repr(text)}, no string; use another --text-field")
        if count % PATIENCE == 0:
            check_gaps()
    check_gaps()
    if gaps:
        notice(f'Leaving out {gaps:,} record(s) of {path}: their "{field}" is null or missing')


def documents(path: Path, reading: Reading) -> Iterator[TextIO]:
    """Each must be read before the next is asked for. Plain text is one: the file itself."""
    field = reading.field or "text"
    kind = suffix(path)
    if kind == ".safetensors":
        raise Mistake(f"{path} is a model, not data; give it to -e")
    if kind == ".parquet":
        yield from record_texts(path, parquet_records(path, field), field, not reading.earlier)
        return
    with open_text(path) as (file, start):
        if kind in JSON or (kind not in TABLES and re.match(json_files.START, start)):
            found = unwrapped(path, json_files.records(path, file), field)
        elif kind in TABLES or (reading.field and not path.is_file()):  # a pipe has no suffix
            found = tables.records(path, file, field.lower())
        else:
            yield file
            return
        yield from record_texts(path, found, field, not reading.earlier)
