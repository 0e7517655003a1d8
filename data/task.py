"""A task of the user's own: inputs and their targets, as two arrays of shape (examples, T).

- A row is one sequence. A target of -1 is not scored.
- A row with no scored target is left out, so that every step has a loss.
- Arrays from Python become an .npz, so all else knows only files.
"""

import hashlib
import io
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from llmcupy import Mistake
from llmcupy.data import files, notice
from llmcupy.data.loader import IGNORED, Batch
from llmcupy.data.shards import Tokens, in_memory
from llmcupy.data.tokenizer import Ids

MAX_VOCAB = 1 << 20


class Task(Tokens):
    """The inputs, row after row. As in a text, one more token follows the last input."""

    def __init__(self, name: str, arrays: Batch, vocab: int) -> None:
        if largest_id(arrays) >= vocab:
            raise Mistake(f"{name} has id {largest_id(arrays)}, outside the vocabulary of {vocab}")
        has_target = (arrays[1] != IGNORED).any(axis=1)
        if not has_target.all():
            notice(f"Leaving out {(~has_target).sum():,} row(s) of {name}: no target is scored")
        self.inputs, self.targets = (array[has_target] for array in arrays)
        self.seq = self.inputs.shape[1]
        super().__init__(name, [in_memory(name, np.append(self.inputs, np.int32(0)))], vocab)
        rows = np.hstack([self.inputs, self.targets])
        self.fingerprint = hashlib.sha256(rows.data).hexdigest()[:16]
        self.checksum = ""  # the fingerprint passes over nothing

    def pairs(self, start: int, count: int) -> tuple[Ids, Ids]:
        places = slice(start, start + count)
        return self.inputs.ravel()[places], self.targets.ravel()[places]


def is_task(pattern: str | None) -> bool:
    return str(pattern).lower().endswith(".npz")


def largest_id(arrays: Batch) -> int:
    return max(int(array.max()) for array in arrays)


def checked(name: str, pair: Any) -> Batch:
    try:
        inputs, targets = map(np.asarray, pair)
    except (TypeError, ValueError) as error:
        raise Mistake(f"{name} must be a path, or arrays (inputs, targets): {error}") from None
    if inputs.ndim != 2 or inputs.shape != targets.shape:
        found = f"inputs of shape {inputs.shape} and targets of shape {targets.shape}"
        raise Mistake(f"{name} has {found}: both must be (examples, T)")
    for role, ids, lowest in [("inputs", inputs, 0), ("targets", targets, IGNORED)]:
        if ids.dtype.kind not in "iu":
            raise Mistake(f"{name} has {role} of type {ids.dtype}: ids must be integers")
        wrong = ids[(ids < lowest) | (ids >= MAX_VOCAB)]
        if wrong.size:
            rule = f"ids are from 0 to {MAX_VOCAB - 1}, and a target that is not scored is -1"
            raise Mistake(f"{name} has {wrong[0]} among its {role}: {rule}")
    if (targets == IGNORED).all():
        raise Mistake(f"{name} has no scored target: it is empty, or all its targets are -1")
    return inputs.astype(np.int32, order="C"), targets.astype(np.int32, order="C")


def read_npz(pattern: str) -> Batch:
    path, *others = files.matches(pattern)
    if others:
        raise Mistake(f"{pattern} matches {path} and {others[0]}: name one .npz")
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            pair = archive["inputs"], archive["targets"]
    except Exception as error:  # a damaged archive can raise anything
        cure = "save it by numpy.savez(path, inputs=..., targets=...)"
        raise Mistake(f"cannot read integer arrays from {path} ({error}): {cure}") from None
    return checked(str(path), pair)


def as_npz(name: str, pair: Any) -> bytes:
    inputs, targets = arrays = checked(name, pair)
    smallest = np.min_scalar_type(-1 - largest_id(arrays))  # a type with a sign, for the -1
    file = io.BytesIO()
    np.savez(file, inputs=inputs.astype(smallest), targets=targets.astype(smallest))
    return file.getvalue()
