"""Which files a name stands for, and what each is for. Every file gets a role, or a reason why
it is left out."""

import glob
import os
from pathlib import Path

from llmcupy import Mistake
from llmcupy.data import Damaged, notice
from llmcupy.data import roles as naming
from llmcupy.data.records import JSON, STDIN, TABLES, Reading, documents, suffix
from llmcupy.data.roles import ROLES, TEST, TRAINING, UNKNOWN, VALIDATION, words_of

SHARDS = (".bin", ".npy")
TEXT = (".txt", ".md", ".jsonl", ".ndjson", ".parquet")
ABOUT = ("readme", "license")
METADATA = 1 << 16  # bytes. A larger table without documents may have them under another name.
BESIDE_SHARDS = ("shards.json", "meta.pkl")  # read with the shards, for their tokenizer
RUN_FILES = ("settings.json", "metrics.jsonl")  # those of a run that are named like data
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


def why_not_data(path: Path, folder: Path, reading: Reading) -> str | None:
    """Why a file that was found in a folder of texts is not read, if it is not."""
    if suffix(path) not in (*TEXT, *JSON, *TABLES):
        return "not named as text, JSON, CSV or Parquet"
    if path.parent == folder and path.stem.lower() in ABOUT:
        return "it describes the data"
    has_role = ROLES.keys() & words_of(path.name)
    if suffix(path) not in TEXT and not has_role and path.stat().st_size <= METADATA:
        try:
            next(documents(path, reading), None)
        except Damaged:
            raise
        except Mistake as error:  # such as dataset_info.json, which has no documents
            return str(error)
    return None


def shards_in(folder: Path, paths: list[Path]) -> list[Path]:
    """Beside train.bin a text is its source. Beside labels.npy it may well be the data."""
    shards = [path for path in paths if path.parent == folder and path.suffix.lower() in SHARDS]
    texts = [path for path in paths if suffix(path) in TEXT and path.stem.lower() not in ABOUT]
    texts = [path for path in texts if not is_of_a_run(path)]
    if shards and texts and not any("train" in path.name.lower() for path in shards):
        cure = f"name those to read, as in '{folder / '*'}{texts[0].suffix}'"
        raise Mistake(f"{folder} has both {shards[0].name} and {texts[0].name}; {cure}")
    return shards


def is_of_a_run(path: Path) -> bool:
    return path.name in RUN_FILES and all(path.with_name(name).exists() for name in RUN_FILES)


def survey(patterns: list[str], reading: Reading, shards: bool = True) -> Roles:
    """Every file that the patterns find, in order. Without `shards`, a folder means its texts."""
    reasons: dict[Path, str | None] = {}
    first_names: dict[Path, Path] = {}  # by the real path, so that links are seen through
    for pattern in patterns:
        named = Path(os.path.expanduser(pattern))
        paths = matches(pattern)
        found_shards = set(shards_in(named, paths) if shards else [])
        for path in paths:
            reason = None
            if path != named and not path.is_file():
                reason = "a broken link, a pipe or a device"
            elif is_of_a_run(path):
                reason = "the record of a run"
            elif found_shards and path not in found_shards:
                reason = "the folder has token shards, and only those are read"
            elif named.is_dir() and not found_shards:
                reason = why_not_data(path, named, reading)
            if not reason and first_names.setdefault(path.resolve(), path) != path:
                reason = "another name for a file that is read"
            reasons[path] = reasons.get(path, reason) and reason  # once wanted, it stays wanted

    assign = naming.assign_as_stored if reading.earlier else naming.assign
    roles = assign(list(first_names.values())) if first_names else {}
    return {path: why or roles[path] for path, why in reasons.items()}


def having(roles: Roles, role: str) -> list[Path]:
    return [path for path in roles if roles[path] == role]


def choose_validation(roles: Roles) -> list[Path]:
    """The files for -j. Where none is named for that, the nearest will do."""
    for wanted in (VALIDATION, TEST, UNKNOWN, TRAINING):
        if paths := having(roles, wanted):
            return paths
    report(roles, [])
    raise FileNotFoundError(f"found no data in {min(roles).parent}; name the files themselves")


def split(roles: Roles, given: list[Path] | None = None) -> Split:
    """The training files, and the validation files: those `given` by -j, else those beside them."""
    train = having(roles, TRAINING)
    if not train:
        names = ", ".join(map(str, choose_validation(roles)[:3]))
        raise Mistake(f"{names} and all beside it are named as held out; name files with -i and -j")
    settled = {path.resolve() for path in given or []}
    unknown = [path for path in having(roles, UNKNOWN) if path.resolve() not in settled]
    if unknown:
        raise Mistake(
            f"{train[0]} is named as training data, and {unknown[0]} does not say what it is for; "
            'put "train" or "val" in its name, or name the files to read'
        )
    return train, given or having(roles, VALIDATION)


def report(roles: Roles, used: list[Path]) -> None:
    """Name the files that are left out, and say why."""
    left_out: dict[str, list[str]] = {}
    for path in sorted(roles.keys() - set(used)):
        if path.name not in BESIDE_SHARDS:
            left_out.setdefault(roles[path], []).append(str(path))
    for reason, names in left_out.items():
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        notice(f"Leaving out {', '.join(names[:10])}{more}: {reason}")
