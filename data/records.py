"""The documents in a file: plain text, JSON, CSV or Parquet, compressed or not, as a stream."""

import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any, TypeAlias

from . import Mistake, import_extra, notice

TextFile: TypeAlias = "io.TextIOWrapper[Any]"
Records: TypeAlias = Iterator[tuple[object, Any]]  # where each record is, and the record
Documents: TypeAlias = Iterator[io.TextIOBase]
Advance: TypeAlias = Callable[[int], object]  # is told of the bytes read, for a progress bar

STDIN = Path("-")
CHUNK = 1 << 20  # bytes or characters read at a time
JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COMPRESSED = (".gz", ".zst", ".zstd", ".xz")
JSON_START = r'\s*(\[\s*\{?|\{)\s*"'
# What UTF-16 becomes in a wrong encoding: control codes by turns, or a swapped line end or comma.
GARBLED = r"(?s)([\x01-\x08\x0e-\x1f].){4}|[\u0a00\u0cff]"
SAVE_AS_UTF8 = "save it as UTF-8 (iconv -f cp1252, or -f utf-16le for UTF-16 that lacks its mark)"
IMPOSTORS = {  # by their first bytes
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed; unpack it first",
    rb"(?s).{257}ustar[\0 ][\0 0]": "a tar archive; unpack it first",
    rb"PK\x03\x04": "a zip archive (or a Word, Excel or PyTorch file); unpack it, or save as text",
    rb"%PDF-": "a PDF; save it as plain text",
    rb"PAR1\x15": "a Parquet table; give it as a file of its own, named .parquet",
    rb"(?s)ARROW1\0|\xff{4}.{4}\x10\0\0\0": "an Arrow table; save it as Parquet (`to_parquet`)",
    # A safetensors file, or llm.c's magic number 20240326.
    rb'(?s).{4}\0{4}\{"|\xc6\xd7\x34\x01': "a model, not data; give it to -e",
}


@dataclass(frozen=True)
class Reading:
    """The user's choices of how files are read."""

    field: str | None = None  # --text-field: the key or column of a document; None is "text"
    separator: str | None = None  # --separator: the text that stands between documents
    old_run: str | None = None  # the folder of a run begun by release 05678d2, to read as it did


USUAL = Reading()


def suffix(path: Path) -> str:
    """The suffix that tells the format: .jsonl for A.JSONL.gz."""
    if path.suffix.lower() in COMPRESSED:
        path = Path(path.stem)
    return path.suffix.lower()


def refuse_impostor(path: Path, head: bytes) -> bytes:
    for signature, what in IMPOSTORS.items():
        if re.match(signature, head):
            raise Mistake(f"{path} is {what}")
    return head


def first_bytes(path: Path) -> bytes:
    """The start of a data file, refusing those that are something else."""
    with path.open("rb") as file:
        return refuse_impostor(path, file.read(1024))


class Counted(io.RawIOBase):
    """Another stream's bytes, counted as they pass. Unlike a pipe, it fills every read."""

    def __init__(self, source: Any, advance: Advance = int) -> None:
        self.source = source
        self.advance = advance
        self.position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        count: int = self.source.readinto(buffer)
        self.position += count
        self.advance(count)
        return count


def unpacked(path: Path, stream: Any) -> Any:
    """Compression is known by the first bytes, so that standard input may have it too."""
    head = stream.peek()
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open(stream)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(stream)
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # the second is from pzstd
        return import_extra("pyarrow", "parquet", path).CompressedInputStream(stream, "zstd")
    return stream


@contextmanager
def open_text(path: Path, advance: Advance = int) -> Iterator[TextFile]:
    """UTF-8, UTF-16 or UTF-32 with any line ends, from a file, a pipe or standard input."""
    with ExitStack() as stack:
        source = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        try:
            packed = io.BufferedReader(Counted(source, advance), 1 << 16)
            stream = io.BufferedReader(Counted(unpacked(path, packed)), 1 << 16)
            encoding = json.detect_encoding(refuse_impostor(path, stream.peek()))
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeDecodeError as error:
            offset = stream.tell() - len(error.object) + error.start
            name = encoding.upper().removesuffix("-SIG")
            raise Mistake(f"{path} is not {name} text at byte {offset:,}; {SAVE_AS_UTF8}") from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise Mistake(f"{path} is cut short or damaged ({error}); download it again") from None


def json_records(path: Path, file: TextFile) -> Records:
    """Each line's object."""
    for number, line in enumerate(file, 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Mistake(f"{where} is not a JSON object; give one a line, or one array")
            yield where, record


def array_records(path: Path, file: TextFile) -> Records:
    """Each item of one JSON array. `json` parses the items, from a window that moves along."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"[\s,]*")
    window = file.read(CHUNK)
    position = window.index("[") + 1
    number = 1
    while True:
        position = next(gap.finditer(window, position)).end()
        if window.startswith("]", position):
            break
        where = f"{path}, item {number}"
        try:
            record, position = decoder.raw_decode(window, position)
        except (ValueError, RecursionError):
            # The item is broken, or goes on beyond the window: look at twice as much.
            more = file.read(max(CHUNK, len(window) - position))
            if not more or len(window) > 128 * CHUNK:
                raise Mistake(f"{where} is cut short, not JSON, or over 128 MB; mend it") from None
            window = window[position:] + more
            position = 0
        else:
            yield where, record
            number += 1
    if (window[position + 1 :] + file.read(CHUNK)).strip():
        raise Mistake(f"{path} goes on after its JSON array; give one array, or an object a line")


def table_records(path: Path, file: TextFile, field: str) -> Records:
    """Each row's cell in the column `field`. The line that names it also shows the delimiter."""
    top = []  # spreadsheets often have a title above the header
    for line in islice(file, 20):
        top.append(line)
        if found := re.search(rf'(?i)(^|[,;\t|]) *"?{re.escape(field)}"? *([,;\t|]|$)', line):
            break
    else:
        cure = "name the column with --text-field, or the file .txt to read it all as text"
        raise Mistake(f'{path} has no column "{field}", and starts {"".join(top)!r:.100}; {cure}')

    # A lone column has no delimiter, so a comma in it is text. U+001F stands in for one.
    delimiter = found[1] or found[2] or "\x1f"
    csv.field_size_limit(2**31 - 1)
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip().lower() for cell in header]
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=", " in line, strict=True)
    try:
        if names.count(field.lower()) != 1:
            raise csv.Error(f'not exactly one column is named "{field}"')
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} names")
            if "".join(row).strip() and row != header:  # joined files repeat the header
                yield path, dict(zip(names, row, strict=False)).get(field.lower())
    except csv.Error as error:
        where = f"{path}, line {len(top) + rows.line_num}"
        raise Mistake(f"{where}: {error}; put cells in quotes, and double those inside") from None
    if len(top) > 1:
        notice(f"Leaving out the {len(top) - 1} line(s) above the header of {path}")


def parquet_records(path: Path, field: str, advance: Advance) -> Records:
    """Each row, read a megabyte at a time, as one row group may be the whole file."""
    with path.open("rb") as file:  # it may be a Git LFS pointer, say
        refuse_impostor(path, file.read(1024).removeprefix(b"PAR1"))
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as table:
            columns = [field] if field in table.schema_arrow.names else None  # all, to list them
            row_bytes = path.stat().st_size / max(table.metadata.num_rows, 1)
            rows = min(int(CHUNK / row_bytes) + 1, 256)
            for batch in table.iter_batches(rows, columns=columns, use_threads=False):
                advance(int(len(batch) * row_bytes))
                yield from zip(repeat(path), batch.to_pylist())
    except (ValueError, OSError) as error:
        raise Mistake(f"{path} is cut short or not Parquet ({error}); download it again") from None


def record_texts(path: Path, records: Records, field: str) -> Documents:
    """The document of each record: the record itself if it is a string, else its `field`."""
    nulls = 0
    for where, record in records:
        if isinstance(record, dict) and field not in record:
            raise Mistake(f'{where} has no "{field}", only {list(record)}; use --text-field')
        text = record[field] if isinstance(record, dict) else record
        if isinstance(text, str):
            yield io.StringIO(text)
        elif text is None:
            nulls += 1
        else:
            raise Mistake(f"{where} gives {text!r:.40}, not a string; use another --text-field")
    if nulls:
        notice(f'Leaving out {nulls:,} record(s) of {path}: their "{field}" is null')


def documents(path: Path, file: TextFile, reading: Reading = USUAL) -> Documents:
    """The documents of an open file. Plain text is one document: the file itself."""
    field = reading.field or "text"
    start = file.buffer.peek().decode(file.encoding, errors="ignore")
    kind = suffix(path)
    is_pipe = not path.is_file()

    # A name tells the format. Without one, or against it with --text-field, the content does.
    if kind not in JSON_LINES + TABLES and (is_pipe or reading.field):
        if re.match(JSON_START, start):
            kind = ".json"
        elif reading.field and is_pipe:
            kind = ".csv"

    if kind in JSON_LINES:
        read = array_records if start.lstrip().startswith("[") else json_records
        yield from record_texts(path, read(path, file), field)
    elif reading.old_run:
        yield file
    elif kind in TABLES:
        yield from record_texts(path, table_records(path, file, field), field)
    else:
        check_plain_text(path, start, reading)
        yield file


def check_plain_text(path: Path, start: str, reading: Reading) -> None:
    """Speak up if the start of a file looks like more than the one document that it is read as."""
    if re.search(GARBLED, start[:1024]):
        raise Mistake(f"{path} is not text, or is garbled; {SAVE_AS_UTF8}")
    if re.match(JSON_START, start):
        notice(f"{path} looks like JSON but is read as text; for its records add --text-field text")
    elif start.startswith("{\\rtf"):
        notice(f"{path} is RTF, and its markup is read as text; save it as plain text")
    elif "<|endoftext|>" in start and not reading.separator:
        notice(f"{path} has <|endoftext|> as text; to cut there, add --separator '<|endoftext|>'")


@contextmanager
def open_documents(path: Path, reading: Reading, advance: Advance = int) -> Iterator[Documents]:
    """The documents of a file in any format, to be read one after the other."""
    if path.suffix.lower() == ".parquet":
        field = reading.field or "text"
        yield record_texts(path, parquet_records(path, field, advance), field)
    else:
        with open_text(path, advance) as file:
            yield documents(path, file, reading)
