"""The records of a JSON file: an array's items, or objects one after the other, as in JSON Lines.

`json` decodes one at a time, so memory stays flat. (ijson would refuse the NaN that Python writes.)
"""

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
BETWEEN = re.compile(r"[\s,\ufeff]*")  # joined files repeat the byte-order mark
Records = Iterator[tuple[object, Any]]  # where each record is, and the record


def records(path: Path, file: TextIO) -> Records:
    decoder = json.JSONDecoder()
    text = file.read(CHUNK)
    in_array = text.lstrip().startswith("[")
    at = text.index("[") + 1 if in_array else 0  # all of `text` before this is done with
    lines_before = 0  # the line ends that stood before `text`
    count = 0
    while True:
        between = BETWEEN.match(text, at)
        at = between.end() if between else at
        if in_array and text.startswith("]", at):
            in_array = False
            at += 1
            continue
        try:
            record, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # More text may mend an open string, or a cut word, of which -Infinity is the longest.
            is_cut = error.msg.startswith("Unterminated string") or error.pos > len(text) - 10
            if is_cut and len(text) - at > LONGEST:
                cure = "cut it up, or if it holds a list, take that out: jq .KEY FILE"
                raise Damaged(f"{path} has a record over {LONGEST:,} characters; {cure}") from None
            if is_cut and (more := file.read(max(CHUNK, len(text) - at))):
                lines_before += text.count("\n", 0, at)
                text = text[at:] + more
                at = 0
            elif at == len(text) and not in_array:
                return
            else:
                cause = f"line {lines_before + error.lineno}: {error.msg}"
                raise Damaged(f"{path} is not JSON ({cause}); mend or download it again") from None
        else:
            count += 1
            yield f"{path}, record {count}", record
