"""The data that docs/relu-study.md needs beside the trainer's own commands.

python -m tests.bench.study python FOLDER    a corpus of this environment's Python source
python -m tests.bench.study keys FOLDER      the task of recalling a key's value
python -m tests.bench.study reach FOLDER     that task for `eval`, in files by distance
"""

import argparse
import json
import math
import sysconfig
import zlib
from pathlib import Path

import numpy as np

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
    """Blanks, among which each key gets a value and is asked for it once. Also returns the targets,
    and how far behind its key each question stands: every doubling of that is as likely."""
    tokens = np.full(length, BLANK, np.int16)
    targets = np.full(length, -1, np.int16)
    distances = np.zeros(length, int)
    for key in range(KEYS):
        distance = int(2 ** rng.uniform(2, math.log2(length - 16)))
        while True:
            given = rng.integers(length - distance - 1)
            asked = given + distance
            if tokens[given] == tokens[asked] == BLANK:
                break
        value = rng.integers(VALUES)
        tokens[given] = key * VALUES + value
        tokens[asked] = QUESTIONS + key
        targets[asked] = ANSWERS + value
        distances[asked] = distance
    return tokens, targets, distances


def write_keys(folder, length=LENGTH):
    rng = np.random.default_rng(0)
    for name, count in ("train", SEQUENCES), ("val", 16):
        rows = [sequence_of_keys(rng, length)[:2] for _ in range(count)]
        inputs, targets = zip(*rows, strict=True)
        np.savez_compressed(folder / f"{name}.npz", inputs=inputs, targets=targets)


def write_reach(folder, length=LENGTH, sequences=32):
    """The same sequences for each doubling of the distance, with only its questions scored."""
    rng = np.random.default_rng(1)
    rows = [sequence_of_keys(rng, length) for _ in range(sequences)]
    inputs, targets, distances = map(np.array, zip(*rows, strict=True))
    for power in range(3, int(distances.max()).bit_length() + 1):
        end = 2**power
        scored = np.where((end // 2 <= distances) & (distances < end), targets, -1)
        np.savez_compressed(folder / f"below_{end:06d}.npz", inputs=inputs, targets=scored)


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
    args.path.mkdir(parents=True)
    if args.job == "reach":
        write_reach(args.path, args.t)
    elif args.job == "keys":
        write_keys(args.path, args.t)
    else:
        write_python(args.path)


if __name__ == "__main__":
    main()
