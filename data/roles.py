"""What a file's name says that it is for: training, validation, a test, or nothing.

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
WORDS = {VALIDATION: "validation|valid|val|dev|evaluation|eval", TEST: "testing|test"}
WORDS[TRAINING] = "training|train"
ANY_WORD = re.compile(f"({'|'.join(WORDS.values())})")
FILLER = "(data)?(set|split)?"  # says nothing, alone or joined to a word as in trainset


def words_of(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    return [word for word in words if not re.fullmatch(FILLER, word)]


def role_of(word: str) -> str | None:
    for role, spellings in WORDS.items():
        if re.fullmatch(f"({spellings}){FILLER}", word):
            return role
    return None


def title(words: list[str]) -> tuple[str, ...]:
    """The words of a name that tell no role."""
    return tuple(word for word in words if not role_of(word))


def is_label(name: str) -> bool:
    """Whether a name is a role and nothing else, as `valid` or `train-00`."""
    words = words_of(name)
    return bool(words) and not title(words)


def joined_words(words: set[str]) -> dict[str, list[str]]:
    """The parts of wikitrain and wikival, which differ only in a role. Not those of constraint."""
    splits = [parts for word in words if len(parts := ANY_WORD.split(word, maxsplit=1)) == 3]
    roles = Counter((before, after) for before, _, after in splits)
    return {"".join(p): words_of(" ".join(p)) for p in splits if roles[p[0], p[2]] > 1}


def names_of(paths: list[Path]) -> list[list[list[str]]]:
    """For each path, the words of its folders and its file, below the folder that all share."""
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath(whole)
    below = [os.path.relpath(path, shared) for path in whole]
    stems = [re.sub(r"(?i)(\.\w+)?(\.(gz|xz|zstd?))?$", "", path) for path in below]
    joined = joined_words({word for stem in stems for word in words_of(stem)})

    def parted(name: str) -> list[str]:
        return [part for word in words_of(name) for part in joined.get(word, [word])]

    return [[parted(name) for name in Path(stem).parts] for stem in stems]


def is_pair(one: Path, other: Path) -> bool:
    """Whether two paths differ only in their roles, and not as two titles do."""
    first, second = ([title(words) for words in parts] for parts in names_of([one, other]))
    return first[:1] == second[:1]


def said(parts: list[list[str]], everywhere: set[str]) -> str | None:
    """The role in a path. `train/a_test.txt` is for training, and `training/val.txt` is not."""
    bare = [words for words in parts if words and not title(words)]
    words = bare[-1] if bare else [word for words in parts for word in words]

    # What every file says tells none apart, as "dev" in dev_train.txt and dev_val.txt.
    for word in everywhere & set(words):
        words = [*words[: words.index(word)], *words[words.index(word) + 1 :]]
    found = {role_of(word) for word in words}
    return next((role for role in WORDS if role in found), None)


def assign(paths: list[Path], earlier: bool = False) -> dict[Path, str]:
    """Each file's role. A run of an `earlier` release took every name at its word, and trained on
    the files that said nothing."""
    if not paths:
        return {}
    names = names_of(paths)
    everywhere = set.intersection(*({word for words in parts for word in words} for parts in names))
    roles = [said(parts, everywhere) for parts in names]

    if TRAINING in roles and not earlier:
        return {path: role or UNKNOWN for path, role in zip(paths, roles, strict=True)}
    if TRAINING in map(role_of, everywhere) or earlier:  # as training.txt and training_a_val.txt
        return {path: role or TRAINING for path, role in zip(paths, roles, strict=True)}

    titles = Counter(title(words) for parts in names for words in parts)
    assigned = {}
    for path, parts, role in zip(paths, names, roles, strict=True):
        rests = [title(words) for words in parts if any(map(role_of, words))]
        counts = any(not rest or titles[rest] > 1 for rest in rests)
        assigned[path] = role if role and counts else TRAINING
    return assigned
