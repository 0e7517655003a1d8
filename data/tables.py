"""CSV and TSV. The header is the line that names the column and is wider than all above it, but
for titles that read as a sentence. It also shows the delimiter."""

import csv
import re
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

from llmcupy import Mistake
from llmcupy.data import notice
from llmcupy.data.json_files import CHUNK, Records

LONE = "\x1f"  # a lone column has no delimiter, so its commas are text; this stands in for one


class Line(NamedTuple):
    number: int
    delimiter: str
    names: list[str]  # its cells, read as the names of columns
    is_spaced: bool  # a space follows a delimiter, as in a sentence


def as_names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').lower() for cell in cells]


def width(cells: list[str]) -> int:
    """Without the empty cells that a spreadsheet pads a row with."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def parse_line(number: int, text: str) -> Line:
    splits = {mark: next(csv.reader([text], delimiter=mark)) for mark in LONE + "\t,;|"}
    delimiter = max(splits, key=lambda mark: len(splits[mark]))
    is_spaced = f"{delimiter} " in re.sub('".*?"', "", text)
    return Line(number, delimiter, as_names(splits[delimiter]), is_spaced)


def find_header(path: Path, lines: list[str], field: str) -> Line:
    top = [parse_line(number, text) for number, text in enumerate(lines[:20], 1)]
    top = [line for line in top if width(line.names)]
    headers = []  # the lines that may be one
    widest = (0, False)  # of two that are as wide, the one that is no sentence wins
    for line in top:
        rank = width(line.names), not line.is_spaced
        if rank > widest:
            headers += [line] * line.names.count(field)
            if all(line.names[1 : rank[0]]):  # else it may be a title that spans columns
                widest = rank
    if len(headers) != 1 or may_be_a_title(headers[0], top[top.index(headers[0]) + 1 :], field):
        raise Mistake(
            f'{path} has no header with one column "{field}", but starts {lines[:2]!s:.300}; '
            "use --text-field, delete a title above the header, or name it .txt to read it as text"
        )
    return headers[0]


def may_be_a_title(header: Line, under: list[Line], field: str) -> bool:
    """Whether the next line of its width is as likely the header: that alone names the field too,
    or it is no sentence and this one is."""
    as_wide = [line for line in under if width(line.names) == width(header.names)]
    rivals = [line for line in as_wide if field in line.names and line.names != header.names]
    if not as_wide:
        return False
    return rivals == as_wide[:1] or (header.is_spaced and not as_wide[0].is_spaced)


def quotes_are_text(lines: list[str], columns: int) -> bool:
    """Plain TSV has no quoting. It shows in a quote that is left open or stands alone inside a
    cell, where every line that has a quote is a whole row."""
    quoted = [line for line in lines if '"' in line]
    are_rows = all(line.count("\t") + 1 == columns for line in quoted)
    is_open = columns > 1 and any(line.count('"') % 2 for line in quoted)
    is_indented = any(line.startswith("\t") for line in quoted)  # as code is, in a quoted cell
    is_lone = any(re.search(r'[^\t"]"[^\t"\n]', line) for line in quoted)
    return are_rows and (is_lone or (is_open and not is_indented))


def joins_rows(text: str, columns: int) -> bool:
    tabs = [line.count("\t") for line in text.split("\n")]
    return len(tabs) > 1 and columns > 1 and set(tabs) == {columns - 1} and "\n\t" not in text


def records(path: Path, file: TextIO, field: str) -> Records:
    """Each row's cell under `field`, as it was saved. A row that ends before it gives None."""
    csv.field_size_limit(2**31 - 1)
    top = file.readlines(CHUNK)
    number, delimiter, names, is_spaced = find_header(path, top, field)
    is_tsv = delimiter == "\t" or (delimiter == LONE and ".tsv" in path.name.lower())
    is_plain = is_tsv and quotes_are_text(top, len(names))
    rows = csv.reader(
        chain(top[number:], file),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter == "," and is_spaced,
        strict=True,
    )
    try:
        for row in rows:
            if width(row) > len(names):
                raise csv.Error(f"{len(row)} cells under {len(names)} names")
            if is_tsv and joins_rows("\t".join(row), len(names)):  # past the lines in `top`
                raise csv.Error("a pair of quotes joins lines that are whole rows")
            if sorted(as_names(row)) == sorted(names):  # joined files repeat the header
                names = as_names(row)
            elif "".join(row).strip():
                yield path, dict(zip(names, row, strict=False)).get(field)
    except csv.Error as error:
        where = f"{path}, line {number + rows.line_num}"
        raise Mistake(f"{where}: {error}; put cells in quotes, and double those inside") from None
    if number > 1:
        notice(f"Leaving out the {number - 1} line(s) above the header of {path}")
