"""Which files a name stands for, and what each is for. Every file gets a role, or a reason why
it is left out."""

import glob
import os
import re
from pathlib import Path

from . import Mistake, notice
from .records import JSON_LINES, STDIN, TABLES, Reading, open_documents, suffix

SHARDS = (".bin", ".npy")
TEXT = (".txt", ".md", ".jsonl", ".ndjson")
BESIDE_SHARDS = ("shards.json", "meta.pkl")  # read with the shards, for their tokenizer
RUN_FILES = ("settings.json", "metrics.jsonl")  # those of a run that are named like data
TRAINING = "named as training data"
VALIDATION = "named as validation data"
TEST = "named as test data"
ROLE_WORDS = {TRAINING: "train|training", VALIDATION: "val|valid|validation|dev", TEST: "test"}
Split = tuple[list[Path], list[Path]]  # training files and validation files
Roles = dict[Path, str]  # each file's role, or why it has none


def matches(pattern: str) -> list[Path]:
    """A file, the files under a folder but for hidden ones, or a glob's matches."""
    path = Path(os.path.expanduser(pattern))
    if path.is_dir():
        names = glob.glob(os.path.join(glob.escape(str(path)), "**"), recursive=True)
    elif path.exists() or path == STDIN:  # a name that exists is never a glob
        return [path]
    else:
        # Brackets are part of the name if that finds anything, else a set of characters.
        names = glob.glob(str(path).replace("[", "[[]"), recursive=True)
        names = names or glob.glob(str(path), recursive=True)
    files = sorted(Path(name) for name in names if not os.path.isdir(name))
    if not files:
        raise FileNotFoundError(f"no file matches {pattern}; check the path")
    return files


def why_not_data(path: Path, folder: Path, has_shards: bool, reading: Reading) -> str | None:
    """Why a file that was found in a folder is not read, if it is not."""
    if has_shards:
        is_shard = path.parent == folder and path.suffix.lower() in SHARDS
        return None if is_shard else "the folder has token shards, and only those are read"
    if suffix(path) not in (*TEXT, *JSON_LINES, *TABLES, ".parquet"):
        return "not named as text, JSON, CSV or Parquet"
    if path.parent == folder and path.stem.lower() in ("readme", "license"):
        return "it describes the data"
    if suffix(path) in (".json", *TABLES) and path.is_file():  # often metadata, so try it
        try:
            with open_documents(path, reading) as documents:
                next(documents, None)
        except Mistake as error:
            return str(error)
    return None


def survey(patterns: list[str], reading: Reading, shards: bool = True) -> Roles:
    """Every file that the patterns find, in order. Without `shards`, a folder means its texts."""
    reasons: dict[Path, str | None] = {}
    first_names: dict[Path, Path] = {}  # by the real path, so that links are seen through
    for pattern in patterns:
        named = Path(os.path.expanduser(pattern))
        paths = matches(pattern)
        has_shards = shards and any(p.parent == named and p.suffix.lower() in SHARDS for p in paths)
        for path in paths:
            reason = None
            if path != named and not path.is_file():
                reason = "a broken link, a pipe or a device"
            elif path.name in RUN_FILES and all(path.with_name(n).exists() for n in RUN_FILES):
                reason = "the record of a run"
            elif named.is_dir():
                reason = why_not_data(path, named, has_shards, reading)
            if not reason and first_names.setdefault(path.resolve(), path) != path:
                reason = "another name for a file that is read"
            reasons[path] = reasons.get(path, reason) and reason  # once wanted, it stays wanted

    # Only the part of a path that tells the files apart says what each is for.
    wanted = [os.path.abspath(path) for path in first_names.values()]
    shared = len(os.path.commonpath(wanted or ["."]))
    return {path: why or role(os.path.abspath(path)[shared:]) for path, why in reasons.items()}


def role(name: str) -> str:
    """What a file is for, by the words in its name. With no such word, it is for training."""
    for found, words in ROLE_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()):
            return found
    return TRAINING


def choose(roles: Roles, validation: bool) -> list[Path]:
    """The files for -j, or those for -i. Where none is named for that, the nearest will do."""
    for wanted in [VALIDATION, TEST, TRAINING] if validation else [TRAINING, TEST, VALIDATION]:
        if paths := [path for path in roles if roles[path] == wanted]:
            return paths
    report(roles, [])
    raise FileNotFoundError(f"found no data in {min(roles).parent}; name the files themselves")


def split(roles: Roles) -> Split:
    """The training files, and the validation files beside them."""
    train = choose(roles, validation=False)
    val = [path for path in roles if roles[path] == VALIDATION]
    return train, [] if val == train else val


def report(roles: Roles, used: list[Path]) -> None:
    """Name the files that are left out, and say why."""
    left_out: dict[str, list[str]] = {}
    for path in sorted(roles.keys() - set(used)):
        if path.name not in BESIDE_SHARDS:
            left_out.setdefault(roles[path], []).append(str(path))
    for reason, names in left_out.items():
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        notice(f"Leaving out {', '.join(names[:10])}{more}: {reason}")


# The two functions below are how release 05678d2 chose files, for the runs that it began.


def find_files(pattern: str) -> list[Path]:
    """A file, a glob's matches, or the texts under a folder."""
    paths = matches(pattern)
    if Path(pattern).expanduser().is_dir():
        paths = [path for path in paths if path.suffix.lower() in TEXT]
    if not paths:
        raise FileNotFoundError(f"{pattern} holds no {', '.join(TEXT)} files; name the files")
    return [path for path in paths if path.exists()]


def folder_shards(pattern: str, validation: bool) -> list[Path]:
    """The shards directly in a folder, told apart by "train" and "val" in their names."""
    visible = sorted(Path(pattern).expanduser().glob("[!.]*"))
    paths = [path for path in visible if path.suffix.lower() in SHARDS]
    val = [p for p in paths if re.search(r"(?<![a-z])val(id|idation)?(?![a-z])", p.stem.lower())]
    rest = [path for path in paths if path not in val]
    return val if validation else [path for path in rest if "train" in path.stem.lower()] or rest
