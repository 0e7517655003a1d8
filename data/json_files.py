"""The records of a JSON file, one at a time. `json` reads JSON Lines, and `ijson` the rest."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from llmcupy.data import Damaged

CHUNK = 1 << 20  # characters read at a time
LONGEST = 1 << 25  # characters in a record. Parsing one takes about ten bytes for each.
# An object's first key, or an array's first string. Prose may begin with ["Hello," she said] too.
START = r'\s*((\[\s*)?\{\s*"(\\.|[^"\\])*"\s*:|\[\s*"(\\.|[^"\\])*("\s*,|"\s*\]\s*\Z|\\?\Z))'
Records = Iterator[tuple[object, Any]]  # where each record is, and the record


def records(path: Path, file: TextIO, start: str) -> Records:
    """A file is JSON Lines, unless it is an array or its first line leaves an object open."""
    start = start.lstrip()
    if start.startswith("[") or re.match(r".*[^}\s]\s*\n", start):
        return values(path, file, is_array=start.startswith("["))
    return lines(path, file)


def check_length(path: Path, length: int) -> None:
    if length > LONGEST:
        cure = "cut it up, save it as plain text, or if it holds a list: jq '.KEY' FILE > LIST.json"
        raise Damaged(f"{path} has a record of over {LONGEST:,} characters, the limit; {cure}")


def lines(path: Path, file: TextIO) -> Records:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
        check_length(path, len(line))
        where = f"{path}, line {number}"
        if line := line.lstrip("\ufeff").strip():  # joined files repeat the byte-order mark
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Damaged(f"{where} is not a JSON object; give one a line, or one array")
            yield where, record


def values(path: Path, file: TextIO, is_array: bool) -> Records:
    """An array's items, or objects that span lines. They are built from the parser's events, as
    `ijson.items` needs memory that grows with the square of the nesting."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    builder = ijson.ObjectBuilder()
    depth = -1 if is_array else 0  # a record begins and ends at depth 0
    count = 0
    length = 0  # characters read since the last record
    while True:
        chunk = file.read(CHUNK)
        try:
            if not chunk:
                parser.close()  # which fails inside a value
                return
            parser.send(chunk.encode())
        except (ijson.JSONError, UnicodeError) as error:
            cause = " ".join(str(error).split())
            cure = "mend it; if it has NaN, `jq .` turns that into null"
            raise Damaged(f"{path} is not JSON ({cause}); {cure}") from None
        for event, value in events:
            depth -= event.startswith("end")
            if depth >= 0:
                builder.event(event, value)
            if depth == 0 and not event.startswith("start"):
                count += 1
                length = 0
                yield f"{path}, item {count}", builder.value
            depth += event.startswith("start")
        events.clear()
        check_length(path, length)
        length += len(chunk)
