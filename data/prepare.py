"""Text files, folders and JSON Lines to llm.c shards, in memory that does not grow with the input."""

import json
import os
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from . import Mistake
from .shards import SHARDS, TOKENIZER_FILE, shard_header
from .text import find_files, open_text, tokenize
from .tokenizer import Description, Ids, load_tokenizer

SHARD_TOKENS = 100_000_000  # as llm.c cuts FineWeb
VAL_TOKENS = 1 << 20


def held_out(total: int, name: str) -> int:
    """How many tokens at the start of a text are validation: a tenth, up to VAL_TOKENS."""
    if total < 4:
        raise Mistake(f"{name} is empty or nearly so ({total} tokens); give more text")
    return min(max(total // 10, 2), VAL_TOKENS)


def write_shards(folder: Path, split: str, parts: Iterable[Ids]) -> int:
    total = 0
    for part in parts:
        while len(part):
            index, filled = divmod(total, SHARD_TOKENS)
            ids, part = part[: SHARD_TOKENS - filled], part[SHARD_TOKENS - filled :]
            try:
                with (folder / f"{split}_{index:06d}.bin").open("r+b" if filled else "wb") as file:
                    file.write(shard_header(filled + len(ids)))
                    file.seek(0, os.SEEK_END)
                    file.write(ids.tobytes())
            except OSError as error:
                raise OSError(
                    f"cannot write to {folder.parent} ({error.strerror}); make room, or change -o"
                ) from None
            total += len(ids)
    return total


def prepare(paths: list[str], output: str, tokenizer: Description | None = None) -> tuple[int, int]:
    """Write train_*.bin and val_*.bin into `output`, and return how many tokens each split has."""
    from tqdm import tqdm

    files, folder = (
        list(dict.fromkeys(file for pattern in paths for file in find_files(pattern))),
        Path(output),
    )
    if folder.is_file() or any(folder.glob("*.bin")):
        raise FileExistsError(f"-o {output} is a file or already holds shards; name a new folder")
    for path in files:  # most bad files show at their start: find them before the long work
        if path.suffix.lower() in SHARDS:
            raise Mistake(
                f"{path} is named like a token shard, which needs no preparing; give it to -i"
            )
        with open_text(path) as file:
            file.read(1)
    encoder = load_tokenizer(tokenizer)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial = tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
    except OSError as error:
        raise OSError(f"cannot write to {output} ({error.strerror}); choose another -o") from None
    with (  # shards appear under their names only once all are whole
        partial as scratch,
        tqdm(
            total=sum(path.stat().st_size for path in files),
            unit="B",
            unit_scale=True,
            disable=None,
        ) as bar,
    ):
        stream, head = tokenize(files, encoder, bar.update), bytearray()
        for part in stream:  # just enough to know the size of the validation split
            head += part.tobytes()
            if len(head) >= 2 * 10 * VAL_TOKENS:
                break
        ids = np.frombuffer(head, "<u2")
        val = write_shards(Path(scratch), "val", [ids[: held_out(len(ids), ", ".join(paths))]])
        train = write_shards(Path(scratch), "train", chain([ids[val:]], stream))
        (folder / TOKENIZER_FILE).write_text(json.dumps({"tokenizer": encoder.name}) + "\n")
        for shard in sorted(Path(scratch).iterdir()):
            shard.rename(folder / shard.name)
    return train, val
