"""`sweep`: a run for each point of a grid, all in one folder, and then their comparison."""

import csv
import io
import re
import shlex
import sys
import zlib
from contextlib import nullcontext, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from . import Mistake, compare, flags, folder, progress, ranks, run, session, settings, start

Row = dict[str, Any]  # of results.csv
# Where a value's own flags begin. In a formula, an operator would follow a word such as -b.
OWN_FLAGS = re.compile(r"\s+(?=--[a-z]|-[a-z]{1,2}\s+(?!(?:and|or|if|else)\b)[\w.])")
LIKE_A_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?$)[-+=@]", re.IGNORECASE)  # not a number


def grid(axes: list[list[str]]) -> list[tuple[Row, list[str]]]:
    """Each point's values and its command line. One seed's runs come before the next one's."""
    points: list[tuple[Row, list[str]]] = [({}, [])]
    varied: set[str] = set()
    for name, *values in sorted(axes, key=lambda axis: axis[0].lstrip("-") != "seed"):
        if not values:
            raise Mistake(f"--vary {name} needs values, as in --vary learning-rate 3e-3 1e-2")
        flag = name if name.startswith("-") else settings.long_name(name)
        earlier = set(varied)
        choices = []
        for value in map(str.strip, values):
            first, *own = OWN_FLAGS.split(value, maxsplit=1)
            try:
                words = [flag, first, *shlex.split("".join(own))]
            except ValueError as error:
                raise Mistake(f"{error} in {value}") from None
            names = list(flags.parse(words)[1].words)
            if twice := earlier.intersection(names):
                raise Mistake(f"{settings.long_name(min(twice))} is varied twice: drop one")
            varied.update(names)
            choices.append(({names[0]: value}, words))
        points = [(row | cell, line + words) for row, line in points for cell, words in choices]
    return points


def identity(stored: settings.Flags) -> settings.Flags:
    """Equal where one run can stand for the other: on any card, and however it was typed."""
    more = ["seed", "dtype", "val_every", "hellaswag", "score_hellaswag", "watch"]
    s = settings.from_stored(stored["flags"])
    own = {"data": stored["data"], "device": stored["hardware"].startswith("CPU")}
    return compare.Run(stored, [], 0).settings() | own | {n: getattr(s, n) for n in more}


def plan(given: settings.Given, report: session.Report) -> list[tuple[Row, str, settings.Given]]:
    """Check every entry, and give it the folder of a run that is just like it, or a new one."""
    study = Path(given["output"])
    places = [path.parent for path in sorted(study.glob("*/settings.json"))]
    known = [identity(folder.read_settings(place)) for place in places]
    fixed = shlex.split(" ".join(["-s 0 --save 1", *given.words.values()]))
    entries: dict[Path, tuple[Row, str, settings.Given]] = {}
    for row, words in grid(given.get("paths", [])):
        label = shlex.join(words) or "these flags"
        own = flags.parse([*fixed, *words, "-y", "1", "-o", str(study / ".check")])[1]
        try:
            with session.Session(report), folder.RunFolder() as scratch:
                setup = start.set_up(own, ranks.Ranks(), scratch)
            if not (setup.data.val and setup.settings.val_every and setup.settings.steps):
                raise Mistake("a sweep compares losses: it needs -j, and -v and -x above 0")
        except Mistake as error:
            raise Mistake(f"with {label}: {error}") from None
        row["seed"] = int(row.pop("seed", setup.settings.seed))  # after the varied flags
        wanted = identity(setup.stored)
        if wanted not in known:
            name = "_".join(re.sub(r"[^a-z0-9.]+", "-", str(x).lower()) for x in row.values())
            checksum = zlib.crc32(repr(setup.stored).encode())
            places.append(study / f"{name[:80].strip('-._')}_{checksum:08x}")
            known.append(wanted)
        place = places[known.index(wanted)]
        if place in entries:
            report.note(f"warning: leaving out {label}, which repeats {entries[place][1]}")
        own["output"] = str(place)
        entries.setdefault(place, (row | outcome(place, own["save"]), label, own))
    return list(entries.values())


def outcome(place: Path, saves: int) -> Row:
    """Only a finished run has a loss. One that was not saved, and now should be, starts again."""
    row: Row = {"status": "stopped", "val_loss": "", "seconds": "", "folder": place.name}
    if (place / "settings.json").exists():
        done = compare.read_run(place)
        row["seconds"] = round(done.seconds, 3)
        if done.fault.startswith("diverged"):
            row["status"] = "diverged"
        elif not done.fault and done.stored["flags"]["save"] >= saves:
            row |= {"status": "finished", "val_loss": done.losses()[-1]}
    return row


def write_results(study: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    for cells in [rows[0].keys(), *(map(str, row.values()) for row in rows)]:
        csv.writer(text).writerow("'" + x if LIKE_A_FORMULA.match(x) else x for x in cells)
    folder.replace_text(study / "results.csv", text.getvalue())


def sweep(given: settings.Given, loop: run.Loop) -> None:
    study = Path(given["output"])
    report: Any = progress.Terminal()
    report.note = cache(progress.note)  # what the runs have in common is said once
    with folder.RunFolder() as lock:
        lock.claim(given["output"], resume=True)
        entries = plan(given, report)
        rows = [row for row, _, _ in entries]
        (study / "compare.png").unlink(missing_ok=True)  # of an earlier line
        write_results(study, rows)
        with progress.deferred_signals() as signals, redirect_stdout(sys.stderr):
            report.signals = lambda: nullcontext(signals)  # so none is lost between two runs
            for number, (row, label, own) in enumerate(entries, 1):
                if row["status"] == "stopped":
                    progress.note(f"run {number} of {len(rows)}: {label}")
                    try:
                        with session.Session(report):
                            run.carry_out(loop, own)
                    except FloatingPointError as error:
                        progress.note(f"warning: {error}")
                    finally:
                        row |= outcome(Path(own["output"]), own["save"])
                        write_results(study, rows)
                if signals:
                    raise signals[0]
        compare.compare([str(study)], str(study / "compare.png"))
