"""A document counts once, so that no copy of the validation text is trained on."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from . import notice

Document = Iterable[str]  # its text, in pieces
Sieve = Callable[[Path, Iterable[Document]], Iterator[Document]]
OPENING = 1000  # characters that tell whether a long document may be a copy
COINCIDENCE = 64  # characters. A short sentence may well be written twice.
REMEMBERED = 1 << 19  # training documents. No more than these fit in the part that is held out.


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:8]


class Copies:
    """Knows each document by a checksum, whatever white space stands around it."""

    def __init__(self) -> None:
        self.known: set[bytes] = set()
        self.room = REMEMBERED
        self.has_validation = False

    def remember(self, document: Document, known: set[bytes]) -> Iterator[str]:
        """Passes the pieces on. At their end, `known` has their opening and their checksum."""
        whole = hashlib.sha256()
        opening = ""
        for piece in document:
            text = piece.rstrip() if opening else piece.strip()
            opening = opening or text[:OPENING]
            whole.update(text.encode(errors="replace"))
            yield piece
        known.add(whole.digest()[:8])
        if len(opening) == OPENING:
            known.add(digest("opening " + opening))

    def hold_out(self, path: Path, documents: Iterable[Document]) -> Iterator[Document]:
        """All the documents of a validation file."""
        self.has_validation = True
        for document in documents:
            yield self.remember(document, self.known)

    def leave_out(self, path: Path, documents: Iterable[Document]) -> Iterator[Document]:
        """The documents of a training file, less the copies."""
        # Where no part of this file is held out, what it repeats of itself is its author's choice.
        own = set() if self.has_validation else self.known
        repeats: list[Document] = []  # the latest, while they may be a coincidence
        length = 0  # of all the repeats in a row
        copies = 0
        has_new = False
        for document in documents:
            document, repeated = self.look_up(document)
            if document in repeats:  # a refrain, where a copy would go on to other text
                yield from repeats
                repeats = []
                length = 0
            if repeated:
                repeats.append(document)
                length += repeated
                if length >= COINCIDENCE:
                    copies += len(repeats)
                    repeats = []
                continue
            yield from repeats
            yield self.remember(document, own) if self.room > 0 else document
            self.room -= 1
            repeats = []
            length = 0
            has_new = True
        if has_new:
            yield from repeats
        else:  # the whole file is a copy, however short
            copies += len(repeats)
        self.known |= own
        if copies:
            notice(f"Leaving out {copies:,} document(s) of {path}: they are copies of others")

    def look_up(self, document: Document) -> tuple[Document, int]:
        """The document again, and its length if it is known, else 0."""
        pieces = iter(document)
        first = next(pieces)
        text = first.strip()
        key = text if len(text) < OPENING else "opening " + text[:OPENING]
        if not text or digest(key) not in self.known:
            return chain([first], pieces), 0

        # Only a document that begins like another is held in memory.
        sums: set[bytes] = set()
        whole = list(self.remember(chain([first], pieces), sums))
        return whole, sum(map(len, whole)) if sums <= self.known else 0
