"""The documents in a file: plain text, JSON, CSV or Parquet, compressed or not, as a stream."""

import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeAlias

from . import Mistake, import_extra, notice, tables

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
SAVE_AS_UTF8 = "save it as UTF-8 (iconv -f cp1252, or -f utf-16le for UTF-16 that lacks its mark)"
PARQUET_TEXT = "(large_|dictionary<values=)*(string|binary|null)"  # as Arrow names the types
PATIENCE = 100_000  # records to look through for a first one that has the field
CONVERSATIONS = (
    'holds conversations, not documents; join the turns of each into one "text", as with '
    """jq -c '{text: (.messages | map(.content) | join("\\n"))}'"""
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


class XzStreams(io.RawIOBase):
    """Every stream of an .xz file. `lzma.open` ends in silence at padding, or at a damaged one."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.stream = lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            packed = b""
            if self.stream.eof:
                chunks = chain([self.stream.unused_data], iter(self.source.read1, b""))
                packed = next((chunk.lstrip(b"\0") for chunk in chunks if any(chunk)), b"")
                if not packed:
                    return 0
                self.stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self.stream.needs_input and not (packed := self.source.read1()):
                raise EOFError("it ends inside a stream")
            text = self.stream.decompress(packed, len(buffer))
        buffer[: len(text)] = text
        return len(text)


def unpacked(path: Path, stream: Any) -> Any:
    """Compression is known by the first bytes, so that standard input may have it too."""
    head = stream.peek()
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open(stream)
    if head.startswith(b"\xfd7zXZ"):
        return io.BufferedReader(XzStreams(stream))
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
            if "too much memory" in str(error):  # zstd's words for a window over 128 MiB
                raise Mistake(f"{path} has a long window; unpack it: zstd -d --long=31") from None
            raise Mistake(f"{path} is cut short or damaged ({error}); download it again") from None


def json_records(path: Path, file: Iterable[str]) -> Records:
    """Each line's object."""
    for number, line in enumerate(file, 1):
        if line := line.lstrip("\ufeff").strip():  # joined files repeat the byte-order mark
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Mistake(f"{where} is not a JSON object; give one a line, or one array")
            yield where, record


def json_items(path: Path, file: TextFile, field: str) -> Records:
    """The records of JSON Lines, as a stream; or of one value, which is read whole."""
    top = file.readline()
    while top.isspace() and (line := file.readline()):
        top += line
    more = file.readlines(CHUNK)
    is_object = top.strip().startswith("{") and top.rstrip().endswith("}")
    if not top.strip() or (is_object and "".join(more).strip()):
        return json_records(path, chain(io.StringIO(top), more, file))
    try:
        value = json.loads("".join([top, *more, file.read()]))
    except (ValueError, RecursionError) as error:
        cure = "give one value, or an object a line"
        raise Mistake(f"{path} is not JSON ({error}); {cure}") from None
    listed = value.get(field) if isinstance(value, dict) else None
    if isinstance(listed, list) and not is_conversation(listed):  # as in {"data": [...]}
        value = [{field: one.get("text", one)} if isinstance(one, dict) else one for one in listed]
    items = value if isinstance(value, list) else [value]
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))


def table_records(path: Path, file: TextFile, field: str) -> Records:
    csv.field_size_limit(2**31 - 1)
    top = file.readlines(CHUNK)
    header = tables.find_header(path, [line.replace("\0", "") for line in top], field.lower())
    plain = False
    if header.delimiter == "\t" or (header.delimiter == tables.LONE and suffix(path) == ".tsv"):
        # A quote on the last line may tell, so a file is read twice. A pipe is judged by its top.
        with open_text(path) if path.is_file() else nullcontext(top) as lines:
            plain = '"' not in top[header.line - 1] and tables.quotes_are_text(header, lines)
    return zip(repeat(path), tables.column(path, header, chain(top, file), field.lower(), plain))


def parquet_records(path: Path, field: str, advance: Advance) -> Records:
    """Each row, read a megabyte at a time, as one row group may be the whole file."""
    with path.open("rb") as file:  # it may be a Git LFS pointer, say
        refuse_impostor(path, file.read(1024).removeprefix(b"PAR1"))
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    try:
        with parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as table:
            types = {column.name: str(column.type) for column in table.schema_arrow}
            if not re.match(PARQUET_TEXT, types.get(field, "")):
                is_chat = re.search(r"\b(role|from): ", str(types))
                found = f'no column "{field}" of strings, only {types!s:.500}; use --text-field'
                raise Mistake(f"{path} {CONVERSATIONS}" if is_chat else f"{path} has {found}")
            row_bytes = path.stat().st_size / max(table.metadata.num_rows, 1)
            rows = min(int(CHUNK / row_bytes) + 1, 256)
            for batch in table.iter_batches(rows, columns=[field], use_threads=False):
                advance(int(len(batch) * row_bytes))
                yield from zip(repeat(path), batch.to_pylist())
    except Mistake:
        raise
    except (ValueError, OSError) as error:
        raise Mistake(f"{path} is cut short or not Parquet ({error}); download it again") from None


def is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return any(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def record_texts(path: Path, records: Records, field: str) -> Documents:
    """The document of each record: the record itself if it is a string, else its `field`."""
    gaps = 0
    keyless = None  # the first record without the field, while no record has had it
    for count, (where, record) in enumerate(records):
        text = record.get(field) if isinstance(record, dict) else record
        if not isinstance(record, dict) or field in record:
            keyless = None
        elif count == 0:
            keyless = record
        if keyless is not None and count == PATIENCE:
            break
        if isinstance(text, bytes):  # Parquet's binary type
            try:
                text = text.decode()
            except UnicodeDecodeError:
                raise Mistake(f"{where}, row {count + 1} is not UTF-8 text; decode it") from None
        if isinstance(text, str):
            yield io.StringIO(text)
        elif text is None or text != text:  # NaN is how pandas writes a gap
            gaps += 1
        elif is_conversation(text):
            raise Mistake(f"{path} {CONVERSATIONS}")
        else:
            raise Mistake(f"{where} gives {text!r:.40}, not a string; use another --text-field")
    if keyless is not None and any(map(is_conversation, keyless.values())):
        raise Mistake(f"{path} {CONVERSATIONS}")
    if keyless is not None:
        raise Mistake(f'{path} has no "{field}", only {list(keyless)!s:.500}; use --text-field')
    if gaps:
        notice(f'Leaving out {gaps:,} record(s) of {path}: their "{field}" is null or missing')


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
        yield from record_texts(path, json_items(path, file, field), field)
    elif reading.old_run:
        yield file
    elif kind in TABLES:
        yield from record_texts(path, table_records(path, file, field), field)
    else:
        check_plain_text(path, start, reading)
        yield file


def check_plain_text(path: Path, start: str, reading: Reading) -> None:
    """Speak up if the start of a file looks like more than the one document that it is read as."""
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
