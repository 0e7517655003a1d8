"""CSV and TSV. The header is the line that names the column and is wider than all above it.
It also shows the delimiter."""

import csv
import re
from itertools import chain
from pathlib import Path
from typing import TextIO

from llmcupy import Mistake
from llmcupy.data import notice
from llmcupy.data.json_files import CHUNK, Records

LONE = "\x1f"  # a lone column has no delimiter, so its commas are text; this stands in for one


def as_names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').lower() for cell in cells]


def width(cells: list[str]) -> int:
    """Without the empty cells that a spreadsheet pads a row with."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def find_header(path: Path, lines: list[str], field: str) -> tuple[int, str, list[str]]:
    """Its line's number, its delimiter and its names."""
    headers = []  # the lines that may be one
    widest = 0
    for number, line in enumerate(lines[:20], 1):
        splits = {mark: next(csv.reader([line], delimiter=mark)) for mark in LONE + "\t,;|"}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        names = as_names(splits[delimiter])
        if width(names) > widest:
            headers.append((number, delimiter, names))
            if all(names[1 : width(names)]):  # else it may be a title that spans columns
                widest = width(names)
    found = [header for header in headers if field in header[2]]
    if len(found) != 1 or found[0][2].count(field) != 1:
        raise Mistake(
            f'{path} has no header with one column "{field}", but starts {lines[:2]!s:.300}; '
            "use --text-field, delete a title above the header, or name it .txt to read it as text"
        )
    return found[0]


def quotes_are_text(lines: list[str], columns: int) -> bool:
    """Plain TSV has no quoting. It shows in a lone quote inside a cell, which no CSV writer puts,
    where every line that has a quote is a whole row."""
    quoted = [line for line in lines if '"' in line]
    are_rows = all(line.count("\t") + 1 == columns for line in quoted)
    return are_rows and any(re.search(r'[^\t"]"[^\t"\n]', line) for line in quoted)


def records(path: Path, file: TextIO, field: str) -> Records:
    """Each row's cell under `field`, as it was saved. A row that ends before it gives None."""
    csv.field_size_limit(2**31 - 1)
    top = file.readlines(CHUNK)
    number, delimiter, names = find_header(path, top, field)
    is_tsv = delimiter == "\t" or (delimiter == LONE and ".tsv" in path.name.lower())
    is_plain = is_tsv and quotes_are_text(top, len(names))
    rows = csv.reader(
        chain(top[number:], file),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter == "," and ", " in re.sub('".*?"', "", top[number - 1]),
        strict=True,
    )
    try:
        for row in rows:
            if width(row) > len(names):
                raise csv.Error(f"{len(row)} cells under {len(names)} names")
            if sorted(as_names(row)) == sorted(names):  # joined files repeat the header
                names = as_names(row)
            elif "".join(row).strip():
                yield path, dict(zip(names, row, strict=False)).get(field)
    except csv.Error as error:
        where = f"{path}, line {number + rows.line_num}"
        raise Mistake(f"{where}: {error}; put cells in quotes, and double those inside") from None
    if number > 1:
        notice(f"Leaving out the {number - 1} line(s) above the header of {path}")
