"""The documents in a file: plain text, JSON, CSV or Parquet, compressed or not, as a stream."""

import bz2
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
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from . import Mistake, import_extra, notice

TextFile: TypeAlias = "io.TextIOWrapper[Any]"
Records: TypeAlias = Iterator[tuple[str, Any]]  # where each record is, and the record
Advance: TypeAlias = Callable[[int], object]  # is told of the bytes read, for a progress bar

STDIN = Path("-")
CHUNK = 1 << 20  # bytes or characters read at a time
JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
JSON_START = r'\s*(\[\s*\{?|\{)\s*"'
# What UTF-16 becomes in a wrong encoding: control codes by turns, or a swapped line end or comma.
GARBLED = r"(?s)([\x01-\x08\x0e-\x1f].){4}|[\u0a00\u0cff]"
SAVE_AS_UTF8 = (
    "save it as UTF-8 (for Windows-1252 or Latin-1: iconv -f cp1252 -t utf-8; "
    "for UTF-16 with no byte-order mark: iconv -f utf-16le -t utf-8)"
)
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
    if re.match(rb"BZh\d1AY", head):
        return bz2.open(stream)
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
        try:
            record, position = decoder.raw_decode(window, position)
        except (ValueError, RecursionError):
            # The item is broken, or goes on beyond the window: look at twice as much.
            more = file.read(max(CHUNK, len(window) - position))
            if not more or len(window) > 128 * CHUNK:
                raise Mistake(
                    f"{path}, item {number} is cut short, not JSON or over 128 MB"
                ) from None
            window = window[position:] + more
            position = 0
        else:
            yield f"{path}, item {number}", record
            number += 1
    if (window[position + 1 :] + file.read(CHUNK)).strip():
        raise Mistake(f"{path} goes on after its JSON array; give one array, or an object a line")


def table_records(path: Path, file: TextFile, field: str) -> Records:
    """Each row's cell in the column `field`. The line that names it also shows the delimiter."""
    csv.field_size_limit(2**31 - 1)
    name = re.escape(field)
    above = []  # spreadsheets often have a title above the header
    for line in islice(file, 20):
        above.append(line)
        if found := re.search(rf'(?i)(^|[,;\t|]) *"? *{name} *"? *([,;\t|]|$)', line):
            break
    else:
        raise Mistake(
            f'{path} has no column "{field}", and starts {"".join(above)[:100]!r}; '
            "name the column with --text-field, or the file .txt to read all of it as text"
        )

    # A lone column has no delimiter, so a comma in it is text. U+001F stands in for one.
    delimiter = found[1] or found[2] or "\x1f"
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip().lower() for cell in header]
    padded = all(cell.startswith(" ") for cell in line.split(delimiter)[1:]) and len(names) > 1
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=padded, strict=True)
    try:
        if names.count(field.lower()) != 1:
            raise csv.Error(f'not exactly one column is named "{field}"')
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} names")
            if row != header:  # joined files repeat it
                cells = dict(zip(names, row, strict=False))
                yield f"{path}", cells.get(field.lower(), "")
    except csv.Error as error:
        raise Mistake(
            f"{path}, line {len(above) + rows.line_num} is not a row of the table ({error}); "
            "a cell with a delimiter or a quote goes in quotes, with its own quotes doubled"
        ) from None


def parquet_records(path: Path, field: str, advance: Advance) -> Records:
    """Each row's cell in the column `field`, read page by page, as a row group may be gigabytes."""
    arrow = import_extra("pyarrow", "parquet", path)
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as table:
            if field not in table.schema_arrow.names:
                raise Mistake(no_field(path, field, table.schema_arrow.names))
            row_bytes = path.stat().st_size / max(table.metadata.num_rows, 1)
            rows = min(int(CHUNK / row_bytes) + 1, 256)
            for batch in table.iter_batches(rows, columns=[field], use_threads=False):
                advance(int(len(batch) * row_bytes))
                for cell in batch[field].to_pylist():
                    yield f"{path}", cell.decode() if isinstance(cell, bytes) else cell
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        with path.open("rb") as file:  # it may be a Git LFS pointer, say
            refuse_impostor(path, file.read(1024).removeprefix(b"PAR1"))
        raise Mistake(f"{path} is cut short or not Parquet ({error}); download it again") from None


def parquet_documents(path: Path, reading: Reading, advance: Advance) -> Iterator[io.TextIOBase]:
    field = reading.field or "text"
    return texts(path, parquet_records(path, field, advance), field)


def no_field(where: object, field: str, names: list[str]) -> str:
    return f'{where} has no "{field}", only {names[:20]}; choose one with --text-field'


def texts(path: Path, records: Records, field: str) -> Iterator[io.TextIOBase]:
    """The document of each record: the record itself if it is a string, else its `field`."""
    nulls = 0
    for where, record in records:
        if isinstance(record, dict) and field not in record:
            raise Mistake(no_field(where, field, list(record)))
        text = record[field] if isinstance(record, dict) else record
        if isinstance(text, str):
            yield io.StringIO(text)
        elif text is None:
            nulls += 1
        else:
            raise Mistake(f"{where} gives {text!r:.40}, not a string; use another --text-field")
    if nulls:
        notice(f'Leaving out {nulls:,} record(s) of {path}: their "{field}" is null')


def documents(path: Path, file: TextFile, reading: Reading = USUAL) -> Iterator[io.TextIOBase]:
    """The documents of an open file. Plain text is one document: the file itself."""
    field = reading.field or "text"
    start = file.buffer.peek().decode(file.encoding, errors="ignore")
    kind = suffix(path)
    is_pipe = path == STDIN or not path.is_file()

    # A name tells the format. Without one, or against it with --text-field, the content does.
    if kind not in JSON_LINES + TABLES and (is_pipe or reading.field):
        if re.match(JSON_START, start):
            kind = ".json"
        elif reading.field and is_pipe:
            kind = ".csv"

    if kind in JSON_LINES:
        read = array_records if start.lstrip().startswith("[") else json_records
        yield from texts(path, read(path, file), field)
    elif reading.old_run:
        yield file
    elif kind in TABLES:
        yield from texts(path, table_records(path, file, field), field)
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
