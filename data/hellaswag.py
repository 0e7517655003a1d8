"""HellaSwag's examples. The prediction is the ending with the lowest mean loss over its own tokens."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import Mistake
from .loader import IGNORED, Batch
from .shards import HEADER_BYTES
from .text import first_bytes, json_records, open_text
from .tokenizer import NAMED, Description, Tokenizer, load_tokenizer

LLMC_START = struct.pack("<2i", 20240522, 1)


class Example(NamedTuple):
    context: list[int]
    endings: list[list[int]]
    label: int

    def rows(self, seq: int) -> Batch:
        """One row per ending, with targets on the ending alone. A row longer than `seq` loses its start."""
        inputs = np.zeros((len(self.endings), seq), np.int32)
        targets = np.full_like(inputs, IGNORED)
        for row, ending in enumerate(self.endings):
            ids = (self.context + ending)[-seq - 1 :]
            end, scored = len(ids) - 1, ending[-seq:]
            inputs[row, :end], targets[row, end - len(scored) : end] = ids[:-1], scored
        return inputs, targets


def read_hellaswag(name: str, tokenizer: Description | None) -> list[Example]:
    """From llm.c's .bin or the original JSON Lines, for a model with this tokenizer."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"--hellaswag {name} is not a file; give hellaswag_val.bin or hellaswag_val.jsonl"
        )
    if not tokenizer:
        raise Mistake(f"{path} needs a model with a known tokenizer; name it with --tokenizer")
    if first_bytes(path).startswith(LLMC_START):
        if tokenizer != NAMED["gpt2"]:
            raise Mistake(
                f"{path} holds GPT-2 tokens, not the model's ({tokenizer['name']}); give the JSON Lines"
            )
        examples = list(from_llmc(path))
    elif path.suffix.lower() == ".bin":
        raise Mistake(
            f"{path} is not llm.c's HellaSwag file; give hellaswag_val.bin or hellaswag_val.jsonl"
        )
    else:
        examples = list(from_json_lines(path, load_tokenizer(tokenizer)))
    if not examples:
        raise Mistake(f"{path} is empty; download it again")
    return examples


def from_llmc(path: Path) -> Iterator[Example]:
    content = path.read_bytes()
    words = (
        word for (word,) in struct.iter_unpack("<H", content[HEADER_BYTES : len(content) // 2 * 2])
    )

    def take(count: int) -> list[int]:
        return [next(words) for _ in range(count)]

    for index in range(int.from_bytes(content[8:12], "little")):
        try:
            marker, _size, _index, label, endings = take(5)
            lists = [take(next(words)) for _ in range(1 + endings)]
        except StopIteration:
            raise Mistake(f"{path} is cut short at example {index}; download it again") from None
        if (
            marker != 65535
            or label >= endings
            or not all(ids and max(ids) < NAMED["gpt2"]["vocab"] for ids in lists)
        ):
            raise Mistake(f"{path} is damaged at example {index}; download it again")
        yield Example(lists[0], lists[1:], label)


def from_json_lines(path: Path, tokenizer: Tokenizer) -> Iterator[Example]:
    with open_text(path) as file:
        for where, record in json_records(path, file):
            context, endings, label = (
                record.get("ctx"),
                record.get("endings"),
                str(record.get("label")).removesuffix(".0"),
            )
            if not isinstance(endings, list) or not all(
                isinstance(text, str) for text in [context, *endings]
            ):
                raise Mistake(
                    f'{where} needs a text under "ctx" and a list of texts under "endings"'
                )
            if label not in map(str, range(len(endings))):
                raise Mistake(
                    f'{where} has no "label" that counts an ending from 0; use the validation split'
                )
            context_ids = tokenizer.encode(record["ctx"]) or [tokenizer.start]
            yield Example(
                context_ids, [tokenizer.encode(" " + ending) for ending in endings], int(label)
            )
