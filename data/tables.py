"""CSV and TSV. `csv` parses them; this finds the header, and whether quotes are text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from . import Mistake, notice

LONE = "\x1f"  # a lone column has no delimiter, so its commas are text; this stands in for one


class Row(NamedTuple):
    names: list[str]  # its cells, read as the names of columns
    width: int  # without the empty cells that a spreadsheet pads it with
    line: int
    delimiter: str
    spaced: bool  # a space follows a delimiter, as in a sentence
    gaps: bool  # an empty cell inside, as in a title that spans columns


def as_names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').lower() for cell in cells]


def first_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in islice(reader, 100):
        line = re.sub('"[^"]*"', '""', lines[reader.line_num - 1])
        filled = [number for number, cell in enumerate(cells, 1) if cell.strip()]
        if filled and not line.startswith("sep="):  # Excel's hint
            spaced = f"{delimiter} ".removeprefix(LONE) in line
            gaps = not all(cells[1 : filled[-1]])
            yield Row(as_names(cells), filled[-1], reader.line_num, delimiter, spaced, gaps)


def headers(lines: list[str], delimiter: str) -> Iterator[tuple[tuple[bool, ...], Row]]:
    """A header is as wide as most rows under it, and no such row stands above it. These are the
    rows that may be one, each after its doubts."""
    rows = list(first_rows(lines, delimiter))
    for index, row in enumerate(rows[:20]):
        under = rows[index + 1 :]
        fitting = sum(one.width <= row.width <= len(one.names) for one in under)
        fits = 2 * fitting >= max(len(under), 1)
        above = [one for one in rows[:index] if not one.gaps and (row.spaced or not one.spaced)]
        is_first = not any(row.width <= one.width <= len(row.names) for one in above)
        is_top = index == 0 and not row.spaced  # the rows under it may be cut short, or absent
        if is_first and (fits or is_top) and (len(row.names) > 1 or delimiter == LONE):
            yield (not fits, row.spaced and delimiter != LONE, delimiter == LONE, row.gaps), row


def find_header(path: Path, lines: list[str], field: str) -> Row:
    """The least doubtful header that names `field`. It also shows the delimiter."""
    found = [header for delimiter in "\t,;|" + LONE for header in headers(lines, delimiter)]
    found.sort(key=lambda header: (header[0], header[1].line))
    end = min((row.line for doubts, row in found if not any(doubts)), default=len(lines))
    rows = [row for _, row in found if row.line <= end]  # under a sure header, all is data
    for row in rows:
        # A number names a column only among numbers, as pandas writes them.
        is_name = not field.isdigit() or "".join(row.names).isdigit()
        if field in row.names and is_name:
            return row
    names = rows[0].names if rows else []
    cure = "put a line of names above its rows, or name the file .txt to read it all as text"
    if not names or any(re.fullmatch(r"-?[\d.,]+", name) for name in names):
        raise Mistake(f'{path} has no header with "{field}", but starts {names!s:.200}; {cure}')
    raise Mistake(
        f'{path} has no column "{field}", only {names!s:.500}; use --text-field. If that is a '
        f"title, delete it. If the file has no header, {cure}"
    )


def quotes_are_text(header: Row, lines: Iterable[str]) -> bool:
    """Plain TSV has no quoting. It shows in a quote that no CSV writer would put, where every
    line with quotes is a whole row: no cell needs them for a tab or a line end."""
    is_plain = False
    for line in islice(lines, header.line, None):
        if '"' in line:
            is_open = line.count('"') % 2 == 1 and header.delimiter != LONE
            ends_a_cell = is_open and re.fullmatch(r'\t[^\t"][^\t]*"\n?', line)  # indented code
            is_short = ends_a_cell or line.count("\t") + 1 < header.width
            if is_short or line.rstrip("\t\n").count("\t") >= len(header.names):
                return False
            is_plain |= is_open or bool(re.search(r'[^\t"]"[^\t"\n]', line))
    return is_plain


def column(
    path: Path, header: Row, lines: Iterator[str], field: str, plain: bool
) -> Iterator[str | None]:
    """Each row's cell under `field`, as it was saved. A row that ends before it gives None."""
    rows = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        skipinitialspace=header.spaced and header.delimiter == ",",
        strict=True,
    )
    top = [next(lines) for _ in range(header.line)]
    names = header.names
    try:
        if names.count(field) != 1:
            raise csv.Error(f'not exactly one column is named "{field}"')
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} names")
            # Joined files repeat the header. In a lone column, "Text" under "text" is a document.
            may_repeat = len(row) > 1 or "".join(row).strip('\ufeff"') == top[-1].strip('"\n')
            if may_repeat and sorted(as_names(row)) == sorted(names):
                names = as_names(row)
            elif "".join(row).strip():
                yield dict(zip(names, row, strict=False)).get(field)
    except csv.Error as error:
        where = f"{path}, line {header.line + rows.line_num}"
        raise Mistake(f"{where}: {error}; put cells in quotes, and double those inside") from None
    if len(top) > 1:
        notice(f"Leaving out the {len(top) - 1} line(s) above the header of {path}")
