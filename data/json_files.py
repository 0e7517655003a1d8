"""The records of a JSON file, one at a time: JSON Lines, an array, or an object with an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from . import Damaged

CHUNK = 1 << 20  # characters read at a time
LONGEST = 1 << 25  # characters in a record. Parsing one takes about ten bytes for each.
START = r'\s*(\[\s*\{?|\{)\s*"'
SPACE = re.compile(r"[\s\ufeff]*")  # joined files repeat the byte-order mark
Records = Iterator[tuple[object, Any]]  # where each record is, and the record


def is_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend the error. The longest word that can be cut is -Infinity."""
    return error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 10


def looks_like_json(start: str) -> bool:
    """By the start of a file. A text may begin with ["Hello," she said] too."""
    if not re.match(START, start):
        return False
    start = start.strip()
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except json.JSONDecodeError as error:
        return is_cut_off(error)
    except RecursionError:
        return True
    return bool(re.match(r"\s*(\Z|[{\ufeff])", start[end:]))


def too_long(where: object, limit: int) -> Damaged:
    cure = "cut it up, or save it as plain text; if it holds a list, name that with --text-field"
    return Damaged(f"{where} has a record of over {limit:,} characters, the limit; {cure}")


def lines(path: Path, file: TextIO, limit: int = LONGEST, first: int = 1, top: str = "") -> Records:
    """Each line's object. `top` was read already; it starts line number `first`."""
    *whole, rest = top.split("\n")
    whole.append(rest + file.readline(limit + 1))
    more = iter(lambda: file.readline(limit + 1), "")
    for number, line in enumerate((line for part in (whole, more) for line in part), first):
        where = f"{path}, line {number}"
        if len(line) > limit:
            raise too_long(where, limit)
        if line := line.lstrip("\ufeff").strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Damaged(f"{where} is not a JSON object; give one a line, or one array")
            yield where, record


class Reader:
    """Gives `json` one value at a time, so that only that value is in memory."""

    def __init__(self, path: Path, file: TextIO, limit: int) -> None:
        self.path = path
        self.file = file
        self.limit = limit
        self.text = ""  # of which all before `at` is done with
        self.at = 0
        self.lines_before = 0  # the line ends that stood before `text`

    def read_more(self) -> bool:
        more = self.file.read(max(CHUNK, len(self.text) - self.at))
        if more:
            self.lines_before = self.line(self.at) - 1
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)

    def line(self, position: int) -> int:
        return self.lines_before + self.text.count("\n", 0, position) + 1

    def error(self, cause: str, position: int) -> Damaged:
        cure = "give one value, or an object a line"
        return Damaged(f"{self.path} is not JSON ({cause}, line {self.line(position)}); {cure}")

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self.text, self.at)
            self.at = space.end() if space else self.at
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self.error(f"Expecting {repr(expected) if expected else 'the end'}", self.at)
        self.at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if is_cut_off(error) and len(self.text) - self.at > self.limit:
                    raise too_long(self.path, self.limit) from None
                if not (is_cut_off(error) and self.read_more()):
                    raise self.error(error.msg.removesuffix(" starting at"), error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error), self.at) from None
            else:
                if end < len(self.text) - 10 or not self.read_more():  # a number may go on
                    self.at = end
                    return value

    def members(self, opening: str, closing: str) -> Iterator[int]:
        """Stops before each member of an array or an object, for the caller to read it."""
        self.take(opening)
        count = 0
        while self.peek() != closing:
            if count:
                self.take(",")
            count += 1
            yield count
        self.take(closing)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def records(path: Path, file: TextIO, field: str, limit: int = LONGEST) -> Records:
    reader = Reader(path, file, limit)
    if reader.peek() == "[":
        for number in reader.members("[", "]"):
            yield f"{path}, item {number}", reader.value()
        reader.take("")
    elif reader.peek():
        yield from first_object(reader, field)
        yield from lines(path, file, limit, reader.line(reader.at), reader.text[reader.at :])


def first_object(reader: Reader, field: str) -> Records:
    """It is a record, unless it holds them under `field`, as {"data": [...]} does."""
    where = f"{reader.path}, line {reader.line(reader.at)}"
    record = {}
    is_record = True
    for _ in reader.members("{", "}"):
        key = str(reader.value())
        reader.take(":")
        if key != field or reader.peek() != "[":
            record[key] = reader.value()
            continue
        is_record = False
        for number in reader.members("[", "]"):
            item = reader.value()
            if is_turn(item):
                item = {field: [item]}
            elif isinstance(item, dict):
                item = {field: item.get("text", item)}
            yield f"{reader.path}, item {number}", item
    if is_record:
        yield where, record
