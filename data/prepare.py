"""Any corpus to llm.c shards, in memory that does not grow with the input."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from . import Mistake, files
from .copies import Copies
from .records import USUAL, Reading, open_documents
from .shards import TOKENIZER_FILE, shard_header
from .text import tokenize
from .tokenizer import NAMED, Description, Ids, load_tokenizer

SHARD_TOKENS = 100_000_000  # as llm.c cuts FineWeb
VAL_TOKENS = 1 << 20
NOTHING_LEFT = "is empty, or only a copy of the validation data; give other text"
LOCK = ".llmcupy-preparing"
SCRATCH = ".llmcupy-partial-"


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
    total = 0
    for part in parts:
        while len(part):
            index, filled = divmod(total, SHARD_TOKENS)
            ids = part[: SHARD_TOKENS - filled]
            name = f"{split}_{index:06d}.bin"
            checksums[name] = zlib.crc32(ids.tobytes(), checksums.get(name, 0))
            try:
                with (folder / name).open("r+b" if filled else "wb") as file:
                    file.write(shard_header(filled + len(ids), wide=ids.itemsize == 4))
                    file.seek(0, os.SEEK_END)
                    file.write(ids.tobytes())
            except OSError as error:
                raise OSError(f"cannot write to {folder.parent} ({error}); make room") from None
            part = part[len(ids) :]
            total += len(ids)
    return total


def refuse_to_replace(folder: Path) -> None:
    if any(path.suffix.lower() in files.SHARDS for path in folder.iterdir()):
        raise FileExistsError(f"-o {folder} already holds shards; name a new folder")
    record = folder / TOKENIZER_FILE
    is_ours = record.is_file() and record.read_bytes().startswith(b'{"written_by": "llmcupy"')
    if os.path.lexists(record) and not is_ours:
        raise FileExistsError(f"-o {folder} would replace {record}; name a new folder")


def claim(folder: Path, stack: ExitStack) -> Path:
    """Lock the folder until `stack` closes, and give a hidden one in it for unfinished shards."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / LOCK, timeout=0))
        if os.name == "posix":  # on Windows, the lock removes its own file
            stack.callback((folder / LOCK).unlink, missing_ok=True)
        for remains in folder.glob(SCRATCH + "*"):  # of a `prepare` that was killed
            shutil.rmtree(remains)
        scratch = stack.enter_context(TemporaryDirectory(prefix=SCRATCH, dir=folder))
    except Timeout:
        raise Mistake(f"another `prepare` is writing to {folder}; choose another -o") from None
    except OSError as error:
        raise OSError(f"cannot write to {folder} ({error.strerror}); choose another -o") from None
    refuse_to_replace(folder)
    return Path(scratch)


def prepare(
    paths: list[str], output: str, tokenizer: Description | None = None, reading: Reading = USUAL
) -> tuple[int, int]:
    """Write train_*.bin and val_*.bin into `output`, and return how many tokens each split has."""
    from tqdm import tqdm

    roles = files.survey(paths, reading, shards=False)
    train_paths, val_paths = files.split(roles)
    files.report(roles, train_paths + val_paths)

    # Most bad files show at their start: find them before the long work. A pipe cannot go back.
    regular = [path for path in train_paths + val_paths if path.is_file()]
    for path in regular:
        if path.suffix.lower() in files.SHARDS:
            raise Mistake(f"{path} is named like a token shard, which is ready; give it to -i")
        with open_documents(path, reading):
            pass

    encoder = load_tokenizer(tokenizer)
    folder = Path(output).expanduser()
    size = sum(path.stat().st_size for path in regular)
    with ExitStack() as stack:
        scratch = claim(folder, stack)
        bar = stack.enter_context(tqdm(total=size or None, unit="B", unit_scale=True, disable=None))
        copies = Copies()
        train = tokenize(train_paths, encoder, bar.update, reading, copies.leave_out)
        val = tokenize(val_paths, encoder, bar.update, reading, copies.hold_out)
        if not val_paths:
            train, val = hold_out(train, ", ".join(paths))
        checksums: dict[str, int] = {}
        val_count = write_shards(scratch, "val", val, checksums)
        train_count = write_shards(scratch, "train", train, checksums)
        if not train_count:
            raise Mistake(f"{train_paths[0]} {NOTHING_LEFT}")

        # The shards appear under their names only now that all are whole.
        recorded = encoder.name if encoder.name in NAMED else encoder.describe()
        record = {"written_by": "llmcupy", "tokenizer": recorded, "checksums": checksums}
        (scratch / TOKENIZER_FILE).write_text(json.dumps(record) + "\n")
        refuse_to_replace(folder)  # something may have come meanwhile
        for shard in sorted(scratch.iterdir()):
            shard.replace(folder / shard.name)
    return train_count, val_count
