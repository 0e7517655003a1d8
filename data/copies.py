"""A document counts once, so that no copy of the validation text is trained on.

A document is known by its opening and a checksum, whatever white space stands around it. A short
sentence may well be written twice, so its opening takes in the documents before it.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from llmcupy.data import notice

Document = Iterable[str]  # its text, in pieces
Sieve = Callable[[Path, Iterable[Document]], Iterator[Document]]
SHORTEST = 64  # characters in an opening
LONGEST = 1000
REMEMBERED = 1 << 19  # training documents. No more than these fit in the part that is held out.


def with_openings(documents: Iterable[Document]) -> Iterator[tuple[bytes, Document]]:
    """Each document after a digest of its opening."""
    opening = ""
    for document in map(iter, documents):
        first = next(document)
        text = first.strip()
        opening = text[:LONGEST] if len(text) >= SHORTEST else f"{opening}\n{text}"[-SHORTEST:]
        yield (
            hashlib.sha256(opening.encode(errors="replace")).digest()[:8],
            chain([first], document),
        )


def remember(opening: bytes, document: Document, known: set[bytes]) -> Iterator[str]:
    """Passes the pieces on. At their end, `known` has the opening, alone and with the checksum."""
    checksum = 0
    for index, piece in enumerate(document):
        text = piece.rstrip() if index else piece.strip()
        checksum = zlib.crc32(text.encode(errors="replace"), checksum)
        yield piece
    known |= {opening, opening + checksum.to_bytes(4, "little")}


class Copies:
    def __init__(self) -> None:
        self.known: set[bytes] = set()
        self.room = REMEMBERED
        self.has_validation = False

    def hold_out(self, path: Path, documents: Iterable[Document]) -> Iterator[Document]:
        """All the documents of a validation file."""
        self.has_validation = True
        for opening, document in with_openings(documents):
            yield remember(opening, document, self.known)

    def leave_out(self, path: Path, documents: Iterable[Document]) -> Iterator[Document]:
        """The documents of a training file, less the copies."""
        # Where no part of this file is held out, what it repeats of itself is its author's choice.
        own = set() if self.has_validation else self.known
        copies = 0
        for opening, document in with_openings(documents):
            if opening in self.known:  # only such a document is held in memory
                marks: set[bytes] = set()
                document = list(remember(opening, document, marks))
                if marks <= self.known:
                    copies += 1
                    continue
            yield remember(opening, document, own) if self.room > 0 else document
            self.room -= 1
        self.known |= own
        if copies:
            notice(f"Leaving out {copies:,} document(s) of {path}: they are copies of others")
