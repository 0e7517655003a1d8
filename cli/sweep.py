"""`sweep`: a run for each point of a grid, all in one folder, and then their comparison."""
# ruff: noqa: I001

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

from . import Mistake, compare, compat, flags, folder, plots, progress, ranks, run, session
from . import plan as planning
from . import settings, start

Row = dict[str, Any]  # of results.csv
LAST_COLUMNS = b"seed,status,val_loss,seconds,folder"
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


def has_other_code(stored: settings.Flags) -> bool:
    """Whether the trainer was edited since that run. Another release is no edit."""
    ours = folder.code_checksum()
    return stored.get("version") == compat.VERSION and stored.get("code", ours) != ours


def check(line: list[str], label: str, report: session.Report) -> tuple[settings.Flags, int]:
    """What an entry's run would store, and the number of tokens that it asks to be scored on."""
    try:
        with session.Session(report), folder.RunFolder() as scratch:
            setup = start.set_up(flags.parse(line)[1], ranks.Ranks(), scratch)
        if not (setup.data.val and setup.settings.val_every and setup.settings.steps):
            raise Mistake("a sweep compares losses: it needs -j, and -v and -x above 0")
    except Mistake as error:
        raise Mistake(f"with {label}: {error}") from None
    return setup.stored, setup.settings.val_tokens or len(setup.data.val)


def plan(given: settings.Given, report: session.Report) -> list[tuple[Row, str, settings.Given]]:
    """Check every entry, and give it the folder of a run that is just like it, or a new one."""
    study = Path(given["output"])
    places = [path.parent for path in sorted(study.glob("*/settings.json"))]
    places = [place for place in places if not has_other_code(folder.read_settings(place))]
    fixed = shlex.split(" ".join(["-s 0 --save 1", *given.words.values()]))
    points = []
    for row, words in grid(given.get("paths", [])):
        label = shlex.join(words) or "these flags"
        line = [*fixed, *words, "-y", "1", "-o", str(study / ".check")]
        points.append((row, label, line, *check(line, label, report)))
    wanted_data = [stored for *_, stored, _ in points]
    records = [folder.read_settings(place) for place in places]
    known = [identity(planning.with_checksums(record, wanted_data)) for record in records]

    # -m counts batches, whose size may vary. So all are scored on the most tokens that any asks
    # for. Entries that have a run already decide that alone, and a wider grid keeps their runs.
    begun = [count for *_, stored, count in points if identity(stored) in known]
    shared = max(begun or [count for *_, count in points])

    entries: dict[Path, tuple[Row, str, settings.Given]] = {}
    for row, label, line, stored, count in points:
        if count != shared and not row.keys() & {"val_batches", "val_tokens"}:
            line += ["--val-tokens", str(shared)]
            stored, _ = check(line, label, report)
        own = flags.parse(line)[1]
        row["seed"] = int(row.pop("seed", stored["flags"]["seed"]))  # after the varied flags
        wanted = identity(stored)
        if wanted not in known:
            name = "_".join(re.sub(r"[^a-z0-9.]+", "-", str(x).lower()) for x in row.values())
            checksum = zlib.crc32(repr([stored, folder.code_checksum()]).encode())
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


def refuse_foreign_files(study: Path) -> None:
    table, picture = study / "results.csv", study / "compare.png"
    is_study = table.is_file() and table.read_bytes().split(b"\n")[0].strip().endswith(LAST_COLUMNS)
    if table.exists() and not is_study:
        raise folder.not_ours(table)
    # Releases up to 0.3.0 did not mark the picture, but a study whose runs are all theirs has it.
    runs = [folder.read_settings(path.parent) for path in study.glob("*/settings.json")]
    is_old = is_study and not any("code" in stored for stored in runs)
    if plots.is_foreign(picture) and not is_old:
        raise folder.not_ours(picture)


def sweep(given: settings.Given, loop: run.Loop) -> None:
    study = Path(given["output"])
    report: Any = progress.Terminal()
    report.note = cache(progress.note)  # what the runs have in common is said once
    with folder.RunFolder() as lock:
        refuse_foreign_files(study)
        lock.lock(given["output"])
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
