"""The documents in a file: plain text, JSON, CSV or Parquet, compressed or not, as a stream."""

import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeAlias

from . import Damaged, Mistake, import_extra, json_files, notice, tables
from .json_files import Records, is_turn

TextFile: TypeAlias = "io.TextIOWrapper[Any]"
Documents: TypeAlias = Iterator[io.TextIOBase]
Advance: TypeAlias = Callable[[int], object]  # is told of the bytes read, for a progress bar

STDIN = Path("-")
CHUNK = 1 << 20  # bytes or characters read at a time
JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COMPRESSED = (".gz", ".zst", ".zstd", ".xz")
SAVE_AS_UTF8 = "save it as UTF-8 (iconv -f cp1252, or -f utf-16le for UTF-16 that lacks its mark)"
PARQUET_TEXT = "(large_|dictionary<values=)*(string|binary|null)"  # as Arrow names the types
PATIENCE = 100_000  # records between two looks at how many lack the field
CONVERSATIONS = 'holds conversations, not documents; join the turns of each into one "text"'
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
    """How files become tokens: the user's choices, and what a stored run keeps."""

    field: str | None = None  # --text-field: the key or column of a document; None is "text"
    separator: str | None = None  # --separator: the text that stands between documents
    # Runs begun by releases up to 0.3.0 go on reading as they did: <|endoftext|> is text, a name
    # alone tells JSON, copies count twice, and a file's role is as roles.py says.
    earlier: bool = False
    held_out: int | None = None  # the tokens at a text's start that are validation, if settled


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
            cure = encoding_cure(error)
            raise Damaged(f"{path} is not {name} text at byte {offset:,}; {cure}") from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            if "too much memory" in str(error):  # zstd's words for a window over 128 MiB
                raise Mistake(f"{path} has a long window; unpack it: zstd -d --long=31") from None
            raise Damaged(f"{path} is cut short or damaged ({error}); download it again") from None


def encoding_cure(error: UnicodeDecodeError) -> str:
    """In another encoding, bad bytes outnumber the good characters of several bytes."""
    text = error.object.decode(errors="replace")
    bad = text.count("\ufffd")
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    drop = "drop what is left of it with iconv -c -f utf-8 -t utf-8"
    if error.encoding != "utf-8":
        return SAVE_AS_UTF8
    if good > bad or error.reason == "unexpected end of data":
        return f"a character is cut there, as when a file is split by bytes: {drop}"
    return f"{SAVE_AS_UTF8}, or if a character was cut there, {drop}"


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


def refuse_conversation(path: Path, record: Any) -> None:
    """With a jq line for the keys of this record, at whatever depth the file has them."""
    for key, turns in record.items() if isinstance(record, dict) else [(None, record)]:
        if isinstance(turns, list) and any(map(is_turn, turns)):
            turn = next(filter(is_turn, turns))
            said = [
                name for name in ("content", "value", "text") if isinstance(turn.get(name), str)
            ]
            line = ""
            if key and said:
                key = json.dumps(key)
                joined = f'.{key} | map(.{said[0]}) | join("\\n")'
                line = f", as with jq -c '.. | objects | select(has({key})) | {{text: ({joined})}}'"
            raise Mistake(f"{path} {CONVERSATIONS}{line}")


class Gaps:
    """Counts the records without a text. A few are left out; many mean that it is elsewhere."""

    def __init__(self, path: Path, field: str) -> None:
        self.path = path
        self.field = field
        self.records = 0
        self.count = 0
        self.first: Any = None  # record without a text
        self.keys: Counter[str] = Counter()  # of the records without a text
        self.strings: Counter[str] = Counter()  # those of the keys that hold a string there
        self.usual: set[str] | None = None  # the keys that do in the first record with a text

    def add(self, record: Any, has_text: bool) -> None:
        self.records += 1
        self.count += not has_text
        if isinstance(record, dict) and not (has_text and self.usual is not None):
            strings = {key for key, value in record.items() if isinstance(value, str)}
            if has_text:
                self.usual = strings
            else:
                self.first = self.first or record
                self.keys.update(record.keys())
                self.strings.update(strings)

    def check(self, earlier: bool) -> None:
        keys = f"{list(self.keys)!s:.500}"
        if self.keys and self.field not in self.keys and self.count == self.records:
            refuse_conversation(self.path, self.first)
            raise Mistake(f'{self.path} has no "{self.field}", only {keys}; use --text-field')
        others = [count for key, count in self.strings.items() if key not in (self.usual or ())]
        is_elsewhere = max(others, default=0) > max(1, self.records / 100)
        is_rare = self.count > max(9, self.records / 2)
        if (is_elsewhere or is_rare) and not earlier:
            found = f", and have {keys}" if self.keys else ""
            raise Mistake(
                f'{self.path}: {self.count:,} of {self.records:,} records lack a "{self.field}"'
                f"{found}; use --text-field, give all their texts one key, or take those out"
            )


def record_texts(path: Path, records: Records, reading: Reading) -> Documents:
    """The document of each record: the record itself if it is a string, else its field."""
    field = reading.field or "text"
    gaps = Gaps(path, field)
    for count, (where, record) in enumerate(records, 1):
        text = record.get(field) if isinstance(record, dict) else record
        if isinstance(text, bytes):  # Parquet's binary type
            try:
                text = text.decode()
            except UnicodeDecodeError:
                raise Mistake(f"{where}, row {count} is not UTF-8 text; decode it") from None
        gaps.add(record, has_text=isinstance(text, str))
        if isinstance(text, str):
            yield io.StringIO(text)
        elif text is not None and text == text:  # NaN is how pandas writes a gap
            refuse_conversation(path, record)
            raise Mistake(f"{where} gives {text!r:.40}, not a string; use another --text-field")
        if count % PATIENCE == 0:
            gaps.check(reading.earlier)
    gaps.check(reading.earlier)
    if gaps.count:
        cause = f'their "{field}" is null or missing'
        notice(f"Leaving out {gaps.count:,} record(s) of {path}: {cause}")


def documents(path: Path, file: TextFile, reading: Reading = USUAL) -> Documents:
    """The documents of an open file. Plain text is one document: the file itself."""
    field = reading.field or "text"
    start = file.buffer.peek().decode(file.encoding, errors="ignore")
    kind = suffix(path)
    is_pipe = not path.is_file()

    # A name tells the format. Without one, the content does.
    if kind not in JSON_LINES + TABLES and (is_pipe or reading.field or not reading.earlier):
        if json_files.looks_like_json(start):
            kind = ".json"
        elif reading.field and is_pipe:
            kind = ".csv"

    if kind in JSON_LINES:
        limit = 1 << 40 if reading.earlier else json_files.LONGEST
        yield from record_texts(path, json_files.records(path, file, field, limit), reading)
    elif kind in TABLES:
        yield from record_texts(path, table_records(path, file, field), reading)
    elif start.startswith("{\\rtf") and not reading.earlier:
        raise Mistake(f"{path} is RTF, which is mostly markup; save it as plain text")
    else:
        yield file


@contextmanager
def open_documents(path: Path, reading: Reading, advance: Advance = int) -> Iterator[Documents]:
    """The documents of a file in any format, to be read one after the other."""
    if path.suffix.lower() == ".parquet":
        field = reading.field or "text"
        yield record_texts(path, parquet_records(path, field, advance), reading)
    else:
        with open_text(path, advance) as file:
            yield documents(path, file, reading)
