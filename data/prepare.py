"""Any corpus to llm.c shards, in memory that does not grow with the input."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from llmcupy import Mistake
from llmcupy.data import files
from llmcupy.data.copies import Copies
from llmcupy.data.records import USUAL, Reading, documents
from llmcupy.data.shards import TOKENIZER_FILE, shard_header
from llmcupy.data.text import file_documents, tokenize
from llmcupy.data.tokenizer import NAMED, Description, Ids, load_tokenizer
from llmcupy.files import PARTIAL

SHARD_TOKENS = 100_000_000  # as llm.c cuts FineWeb
VAL_TOKENS = 1 << 20
NOTHING_LEFT = "is empty, or only a copy of the validation data; give other text"
LOCK = ".llmcupy-preparing"


def held_out(total: int, name: str) -> int:
    """How many tokens at the start of a text are validation: a tenth, up to VAL_TOKENS."""
    if total < 4:
        raise Mistake(f"{name} is empty or nearly so ({total} tokens); give more text")
    return min(max(total // 10, 2), VAL_TOKENS)


def hold_out(stream: Iterator[Ids], name: str) -> tuple[Iterator[Ids], Iterator[Ids]]:
    """Training and validation tokens from one stream, reading just enough to know where to cut."""
    head: list[Ids] = []
    for part in stream:
        head.append(part)
        if sum(map(len, head)) >= 10 * VAL_TOKENS:
            break
    cut = held_out(sum(map(len, head)), name)
    ids = np.concatenate(head)
    return chain([ids[cut:]], stream), iter([ids[:cut]])


def write_shards(folder: Path, split: str, parts: Iterable[Ids], checksums: dict[str, int]) -> int:
    """Append each part to the split's last shard, starting another when that one is full."""
    from tqdm import tqdm

    total = 0
    with tqdm(desc=split, unit=" tokens", unit_scale=True, disable=None) as bar:
        for part in parts:
            bar.update(len(part))
            while len(part):
                index, filled = divmod(total, SHARD_TOKENS)
                ids = part[: SHARD_TOKENS - filled]
                name = f"{split}_{index:06d}.bin"
                checksums[name] = zlib.crc32(ids.tobytes(), checksums.get(name, 0))
                with (folder / name).open("r+b" if filled else "wb") as file:
                    file.write(shard_header(filled + len(ids), wide=ids.itemsize == 4))
                    file.seek(0, os.SEEK_END)
                    file.write(ids.tobytes())
                part = part[len(ids) :]
                total += len(ids)
    return total


def refuse_to_replace(folder: Path) -> None:
    if any(path.suffix.lower() in files.SHARDS for path in folder.iterdir()):
        raise Mistake(f"-o {folder} already holds shards; name a new folder")
    record = folder / TOKENIZER_FILE
    is_ours = record.is_file() and record.read_bytes().startswith(b'{"written_by": "llmcupy"')
    if os.path.lexists(record) and not is_ours:
        raise Mistake(f"-o {folder} would replace {record}; name a new folder")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder to write in. Its files move into `folder` only once all are complete."""
    from filelock import FileLock, Timeout

    scratch = folder / f".shards.{PARTIAL}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK, timeout=0):
            try:
                refuse_to_replace(folder)
                shutil.rmtree(scratch, ignore_errors=True)  # of a `prepare` that was killed
                scratch.mkdir()
                yield scratch
                refuse_to_replace(folder)  # something may have come meanwhile
                for path in sorted(scratch.iterdir()):
                    path.replace(folder / path.name)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                if os.name == "posix":  # on Windows, the lock removes its own file
                    (folder / LOCK).unlink(missing_ok=True)
    except Timeout:
        raise Mistake(f"another `prepare` is writing to {folder}; choose another -o") from None
    except OSError as error:
        raise OSError(f"cannot write {folder} ({error}); make room, or choose another -o") from None


def prepare(
    paths: list[str], output: str, tokenizer: Description | None = None, reading: Reading = USUAL
) -> tuple[int, int]:
    """Write train_*.bin and val_*.bin into `output`, and return how many tokens each split has."""
    roles = files.survey(paths, reading, shards=False)
    train_paths, val_paths = files.split(roles)
    files.report(roles, train_paths + val_paths)

    # Most bad files show at their start: find them before the long work. A pipe cannot go back.
    for path in filter(Path.is_file, train_paths + val_paths):
        if path.suffix.lower() in files.SHARDS:
            raise Mistake(f"{path} is named like a token shard, which is ready; give it to -i")
        next(documents(path, reading), None)

    encoder = load_tokenizer(tokenizer)
    copies = Copies()
    train = tokenize(file_documents(train_paths, encoder, reading, copies.leave_out), encoder)
    val = tokenize(file_documents(val_paths, encoder, reading, copies.hold_out), encoder)
    with whole_folder(Path(output).expanduser()) as scratch:
        if not val_paths:
            train, val = hold_out(train, ", ".join(paths))
        checksums: dict[str, int] = {}
        val_count = write_shards(scratch, "val", val, checksums)
        train_count = write_shards(scratch, "train", train, checksums)
        if not train_count:
            raise Mistake(f"{train_paths[0]} {NOTHING_LEFT}")
        name = encoder.description["name"]
        recorded = name if name in NAMED else encoder.description
        record = {"written_by": "llmcupy", "tokenizer": recorded, "checksums": checksums}
        (scratch / TOKENIZER_FILE).write_text(json.dumps(record) + "\n")
    return train_count, val_count
