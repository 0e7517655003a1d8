"""What a file's path says that it is for: training, validation, a test, or nothing.

A name is made of words: `wikiTrain_set-01.txt` has wiki, train and set. Beside a file that says
train, every name is taken at its word. With no such file, a word counts only where it is a label,
as in `val.txt`, or in `wiki_val.txt` beside `wiki.txt`. In `the_test_of_time.txt` it is a title's.
"""

import os
import re
from collections import Counter
from pathlib import Path

TRAINING = "named as training data"
VALIDATION = "named as validation data"
TEST = "named as test data"
UNKNOWN = "other files are named as training data, and this is not"

# In the order in which they win, if one name has several.
ROLES = dict.fromkeys(["validation", "valid", "val", "dev", "evaluation", "eval"], VALIDATION)
ROLES |= {"testing": TEST, "test": TEST, "training": TRAINING, "train": TRAINING}
ROLE = re.compile(f"({'|'.join(ROLES)})")
FILLER = "(data)?(set|split)?"  # says nothing, alone or joined to a role as in trainset
Name = list[str]  # the words of a folder's or a file's name


def words_of(name: str) -> Name:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    words = [re.sub(f"^{ROLE.pattern}{FILLER}$", r"\1", word) for word in words]
    return [word for word in words if not re.fullmatch(FILLER, word)]


def title(name: Name) -> tuple[str, ...]:
    """The words that tell no role."""
    return tuple(word for word in name if word not in ROLES)


def below_shared_folder(paths: list[Path]) -> list[str]:
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath(whole)
    return [os.path.relpath(path, shared) for path in whole]


def names_of(paths: list[Path]) -> list[list[Name]]:
    """For each path, the names of its folders and its file, below the folder that all share."""
    below = below_shared_folder(paths)
    stems = [re.sub(r"(?i)(\.\w+)?(\.(gz|xz|zstd?|bz2))?$", "", path) for path in below]

    # Words that differ only in a role are parted, as wikitrain and wikival. Constraint is not.
    words = {word for stem in stems for word in words_of(stem)}
    frames = Counter(ROLE.sub("*", word) for word in words)

    def parted(word: str) -> str:
        return ROLE.sub(r" \1 ", word) if frames[ROLE.sub("*", word)] > 1 else word

    parts = [Path(stem).parts for stem in stems]
    return [[words_of(" ".join(map(parted, words_of(name)))) for name in path] for path in parts]


def said(path: list[Name], everywhere: set[str]) -> str | None:
    """The role in a path. `train/a_test.txt` is for training, and `training/val.txt` is not."""
    labels = [name for name in path if name and not title(name)]
    words = labels[-1] if labels else [word for name in path for word in name]

    # What every file says tells none apart, as "dev" in dev_train.txt and dev_val.txt.
    own = Counter(words) - Counter(everywhere)
    return next((role for word, role in ROLES.items() if word in own), None)


def assign(paths: list[Path]) -> dict[Path, str]:
    """Each file's role."""
    names = dict(zip(paths, names_of(paths), strict=True))
    everywhere = set.intersection(*({w for name in path for w in name} for path in names.values()))
    titles = Counter(title(name) for path in names.values() for name in path)
    roles = {path: said(names[path], everywhere) for path in paths}
    if TRAINING in roles.values():
        return {path: role or UNKNOWN for path, role in roles.items()}

    def is_label(name: Name) -> bool:
        rest = title(name)
        return len(rest) < len(name) and (not rest or titles[rest] > 1)

    all_say_train = TRAINING in map(ROLES.get, everywhere)  # as training.txt and training_val.txt
    return {
        path: role if role and (all_say_train or any(map(is_label, names[path]))) else TRAINING
        for path, role in roles.items()
    }


def assign_as_stored(paths: list[Path]) -> dict[Path, str]:
    """The roles in a run of format 3 or before: the first word that fits, else training."""
    roles = {}
    for path, name in zip(paths, below_shared_folder(paths), strict=True):
        words = re.findall("[a-z]+", name.lower())
        known = ["train", "training", "val", "valid", "validation", "dev", "test"]
        roles[path] = next((ROLES[word] for word in known if word in words), TRAINING)
    return roles
