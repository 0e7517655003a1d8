"""HellaSwag: a context, four endings, and which is right. The model's answer is the ending with
the lowest mean loss over its own tokens."""

import struct
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.data import json_files
from llmcupy.data.loader import IGNORED, Batch
from llmcupy.data.records import open_text
from llmcupy.data.shards import HEADER_BYTES
from llmcupy.data.tokenizer import NAMED, Description, Tokenizer, can_read, load_tokenizer

LLMC_START = struct.pack("<2i", 20240522, 1)
CURE = "give hellaswag_val.bin or hellaswag_val.jsonl"
Losses = Callable[[NDArray[np.int32], NDArray[np.int32]], NDArray[Any]]  # one for each target


class Example(NamedTuple):
    context: list[int]
    endings: list[list[int]]
    label: int

    def rows(self, seq: int) -> Batch:
        """One row per ending, with targets on the ending alone. A long row loses its start."""
        inputs = np.zeros((len(self.endings), seq), np.int32)
        targets = np.full_like(inputs, IGNORED)
        for row, ending in enumerate(self.endings):
            ids = (self.context + ending)[-seq - 1 :]
            scored = ending[-seq:]
            end = len(ids) - 1
            inputs[row, :end] = ids[:-1]
            targets[row, end - len(scored) : end] = scored
        return inputs, targets


def count_correct(
    examples: list[Example], losses: Losses, tokens: int, seq: int, rank: int = 0, ranks: int = 1
) -> int:
    """How many of this rank's examples the model gets right, in batches of up to `tokens` tokens.

    Examples of like length go together, padded to a power of two and cut to `seq`. So `losses`
    sees a few shapes, one after the other."""

    def padded_length(example: Example) -> int:
        longest = len(example.context) + max(map(len, example.endings)) - 1
        return min(seq, max(32, 1 << (longest - 1).bit_length()))

    correct = 0
    for length, alike in groupby(sorted(examples[rank::ranks], key=padded_length), padded_length):
        group = list(alike)
        inputs, targets = np.concatenate([example.rows(length) for example in group], axis=1)

        # The last batch steps back over some rows, to keep the shape of the others.
        rows = min(max(tokens // length, 1), len(inputs))
        sums = np.empty(len(inputs))
        for start in range(0, len(inputs), rows):
            first = min(start, len(inputs) - rows)
            batch = slice(first, first + rows)
            sums[batch] = losses(inputs[batch], targets[batch]).sum(axis=1)

        means = sums / (targets != IGNORED).sum(axis=1)
        ends = np.cumsum([len(example.endings) for example in group])
        for example, own in zip(group, np.split(means, ends[:-1]), strict=True):
            correct += int(own.argmin() == example.label)
    return correct


def read_hellaswag(name: str, tokenizer: Description | None) -> list[Example]:
    """From llm.c's .bin or the original JSON Lines, for a model with this tokenizer."""
    path = Path(name).expanduser()
    if not path.is_file() or path.suffix.lower() == ".parquet":
        raise FileNotFoundError(f"--hellaswag {name} is not a .bin or JSON Lines file; {CURE}")
    if not tokenizer:
        raise Mistake(f"{path} needs a model with a known tokenizer; name it with --tokenizer")
    if path.suffix.lower() != ".bin":
        examples = list(from_json_lines(path, load_tokenizer(tokenizer)))
    elif can_read(tokenizer, NAMED["gpt2"]):
        examples = list(from_llmc(path))
    else:
        raise Mistake(f"{path} holds GPT-2 tokens, not the model's; give the JSON Lines")
    if not examples:
        raise Mistake(f"{path} is empty; download it again")
    return examples


def from_llmc(path: Path) -> Iterator[Example]:
    """Each example is five numbers, then the context and the endings, each after its length."""
    content = path.read_bytes()
    if not content.startswith(LLMC_START):
        raise Mistake(f"{path} is not llm.c's HellaSwag file; {CURE}")
    words = iter(np.frombuffer(content, "<u2", len(content) // 2)[HEADER_BYTES // 2 :].tolist())

    def take(count: int) -> list[int]:
        return [next(words) for _ in range(count)]

    for index in range(int.from_bytes(content[8:12], "little")):
        try:
            marker, _size, _index, label, endings = take(5)
            lists = [take(next(words)) for _ in range(1 + endings)]
        except StopIteration:
            raise Mistake(f"{path} is cut short at example {index}; download it again") from None
        in_vocabulary = all(ids and max(ids) < NAMED["gpt2"]["vocab"] for ids in lists)
        if marker != 65535 or label >= endings or not in_vocabulary:
            raise Mistake(f"{path} is damaged at example {index}; download it again")
        yield Example(lists[0], lists[1:], label)


def from_json_lines(path: Path, tokenizer: Tokenizer) -> Iterator[Example]:
    with open_text(path) as (file, _):
        for where, record in json_files.records(path, file):
            endings: Any = record.get("endings") if isinstance(record, dict) else None
            texts = [record.get("ctx"), *endings] if isinstance(endings, list) else [None]
            if not all(isinstance(text, str) for text in texts):
                raise Mistake(f'{where} needs a text under "ctx" and a list under "endings"')
            label = str(record.get("label")).removesuffix(".0")
            if label not in map(str, range(len(endings))):
                raise Mistake(f'{where} has no "label" counted from 0; use the validation split')
            context = tokenizer.encode(record["ctx"]) or [tokenizer.start]
            yield Example(context, [tokenizer.encode(" " + text) for text in endings], int(label))
