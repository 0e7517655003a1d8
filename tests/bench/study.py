"""The data and the scoring that docs/relu-study.md needs beside the trainer's own commands.

python -m tests.bench.study python FOLDER    a corpus of this environment's Python source
python -m tests.bench.study keys FOLDER      the task of recalling a key's value
python -m tests.bench.study reach RUN        a model's share of right answers to it, by distance
"""

import argparse
import json
import math
import pickle
import sysconfig
import zlib
from pathlib import Path

import numpy as np

import api

PACKAGE_BYTES = 1_000_000  # of one package, at most, so that the large ones do not rule
FILE_BYTES = 200_000  # a larger file is mostly a generated table
LONG_LINE = 40  # characters. Shorter lines repeat by chance
HELD_OUT = 10  # one package in this many, with a fifth as much of each

KEYS = 64
VALUES = 8
LENGTH = 8192
SHORTEST = 1024  # in less, a key may find no free place
SEQUENCES = 4096
# The tokens: a key with its value in one, then a question for each key, the answers, and a blank.
QUESTIONS = KEYS * VALUES
ANSWERS = QUESTIONS + KEYS
BLANK = ANSWERS + VALUES


def packages():
    """Each package's source files. A package of the standard library counts as one too."""
    for root in dict.fromkeys(map(sysconfig.get_path, ("stdlib", "purelib"))):
        for top in sorted(Path(root).iterdir()):
            if top.is_dir() and not top.name.endswith("-packages"):
                yield top.name, sorted(top.rglob("*.py"))
            elif top.suffix == ".py":
                yield top.stem, [top]


def write_python(folder):
    """A file is a duplicate, and left out, if a third of its long lines stand in earlier ones."""
    seen = set()
    with open(folder / "train.jsonl", "w") as train, open(folder / "val.jsonl", "w") as val:
        for name, paths in packages():
            is_held_out = zlib.crc32(name.encode()) % HELD_OUT == 0
            room = PACKAGE_BYTES // 5 if is_held_out else PACKAGE_BYTES
            for path in paths:
                if path.stat().st_size > min(room, FILE_BYTES):
                    continue
                text = path.read_text("utf-8", errors="replace")
                lines = {line.strip() for line in text.splitlines()}
                lines = {line for line in lines if len(line) >= LONG_LINE}
                if 3 * len(lines & seen) >= len(lines):
                    continue
                seen |= lines
                room -= path.stat().st_size
                print(json.dumps({"text": text}), file=val if is_held_out else train)


def sequence_of_keys(rng, length):
    """Blanks, among which each key gets a value and is asked for it once. Also returns where each
    question stands, and how far behind its key: every doubling of that is as likely."""
    tokens = np.full(length, BLANK, np.uint16)
    questions = []
    for key in range(KEYS):
        distance = int(2 ** rng.uniform(2, math.log2(length - 16)))
        while True:
            given = rng.integers(length - distance - 1)
            places = [given, given + distance, given + distance + 1]
            if (tokens[places] == BLANK).all():
                break
        value = rng.integers(VALUES)
        tokens[places] = key * VALUES + value, QUESTIONS + key, ANSWERS + value
        questions.append((given + distance, distance))
    return tokens, questions


def write_keys(folder, length=LENGTH):
    """As nanoGPT stores its data. Training at this length cuts it between the sequences."""
    rng = np.random.default_rng(0)
    for name, count in ("train", SEQUENCES), ("val", 16):
        rows = [sequence_of_keys(rng, length)[0] for _ in range(count)]
        np.concatenate([*rows, [BLANK]]).astype("<u2").tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": BLANK + 1}))


def reach(run, length=LENGTH, sequences=32):
    """For each doubling of the distance: the share of the answers to which the model gives more
    than half its probability, and their number."""
    model = api.load(run, dtype="bf16")
    rng = np.random.default_rng(1)
    right = {}
    for _ in range(sequences):
        tokens, questions = sequence_of_keys(rng, length)
        losses = model.losses([*tokens.tolist(), BLANK])
        for place, distance in questions:
            right.setdefault(1 << distance.bit_length(), []).append(losses[place] < math.log(2))
    return {end: (float(np.mean(right[end])), len(right[end])) for end in sorted(right)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["python", "keys", "reach"])
    parser.add_argument("path", type=Path)
    parser.add_argument("-t", type=int, default=LENGTH, help="the length of a sequence of keys")
    args = parser.parse_args()
    if args.t < SHORTEST:
        parser.error(f"-t must be at least {SHORTEST}, to have room for the keys")
    if args.job == "reach":
        for end, (share, count) in reach(args.path, args.t).items():
            print(f"distances {end // 2} to {end - 1}: {share:.1%} of {count} right")
    elif args.job == "keys":
        args.path.mkdir(parents=True)
        write_keys(args.path, args.t)
    else:
        args.path.mkdir(parents=True)
        write_python(args.path)


if __name__ == "__main__":
    main()
