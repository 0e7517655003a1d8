"""`sweep`: a run for each point of a grid, all in one folder, and then their comparison."""

import csv
import io
import logging
import re
import shlex
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from llmcupy import VERSION, Mistake
from llmcupy.files import write_whole
from llmcupy.run import RESULT, folder, log, start
from llmcupy.run.cli import compare, flags, plots, terminal
from llmcupy.run.ranks import Ranks
from llmcupy.run.record import Record, read_record
from llmcupy.run.run import Loop, Run, carry_out
from llmcupy.run.settings import FLAGS, Given, keywords

Row = dict[str, Any]  # of results.csv
# How its header ends. Up to 0.3.0 it lacked the last two columns.
LAST_COLUMNS = re.compile(rb"seed,status,val_loss,seconds,folder(,val_accuracy,parameters)?\s*$")
# Where a value's own flags begin. In a formula, an operator would follow a word such as -b.
OWN_FLAGS = re.compile(r"\s+(?=--[a-z]|-[a-z]{1,2}\s+(?!(?:and|or|if|else)\b)[\w.])")
LIKE_A_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?$)[-+=@]", re.IGNORECASE)  # not a number


class Entry(NamedTuple):
    row: Row
    given: Given
    label: str  # the varied flags


def grid(axes: list[list[str]]) -> list[tuple[Row, Given]]:
    """Each point's values and its flags. One seed's runs come before the next one's."""
    points: list[tuple[Row, Given]] = [({}, Given())]
    for name, *values in sorted(axes, key=lambda axis: axis[0].lstrip("-") != "seed"):
        if not values:
            raise Mistake(f"--vary {name} needs values, as in --vary learning-rate 3e-3 1e-2")
        flag = name if name.startswith("-") else "--" + name.replace("_", "-")
        earlier = {name for _, given in points for name in given.flags}
        choices = []
        for value in map(str.strip, values):
            first, *own = OWN_FLAGS.split(value, maxsplit=1)
            try:
                words = [flag, first, *shlex.split("".join(own))]
            except ValueError as error:
                raise Mistake(f"{error} in {value}") from None
            _, choice = flags.parse(words)
            if twice := earlier.intersection(choice.flags):
                raise Mistake(f"{FLAGS[min(twice)].long} is varied twice: drop one")
            choices.append((dict.fromkeys(list(choice.flags)[:1], value), choice))
        points = [(row | cell, given | choice) for row, given in points for cell, choice in choices]
    return points


def identity(record: Record) -> dict[str, Any]:
    """Equal where one run can stand for the other: on any card, and however it was typed."""
    more = ["seed", "dtype", "val_every", "hellaswag", "score_hellaswag", "watch"]
    own = {name: getattr(record.settings, name) for name in more}
    return compare.experiment(record) | own | {"device": record.hardware.startswith("CPU")}


def check(entry: Entry, opened: start.Opened) -> tuple[Record, int]:
    """An entry's record, and the number of tokens that it asks to be scored on."""
    try:
        setup = start.set_up(entry.given, Ranks(), opened)
        with closing(setup.ops.device):
            s = setup.record.settings
            if not (setup.data.val and s.val_every and s.steps):
                raise Mistake("a sweep compares losses: it needs -j, and -v and -x above 0")
    except Mistake as error:
        raise Mistake(f"with {entry.label}: {error}") from None
    return setup.record, s.val_tokens or len(setup.data.val)


def plan(given: Given, runs: dict[Path, Record], opened: start.Opened) -> list[Entry]:
    """Check every entry, and give it the folder of a run that is just like it, or a new one."""
    fixed = keywords(sample_every=0) | given
    entries = []
    for row, point in grid(given.axes):
        label = " ".join(point.words.values()) or "these flags"
        entries.append(Entry(row, fixed | point, label))
    checked = [check(entry, opened) for entry in entries]

    # A run does not count if the trainer was edited since. Another release is no edit.
    places = []
    known = []
    for place, record in runs.items():
        if record.version != VERSION or record.code in (None, start.code_checksum()):
            places.append(place)
            known.append(identity(record.with_checksums([wanted for wanted, _ in checked])))

    # -m counts batches, whose size may vary. So all are scored on the most tokens that any asks
    # for. Entries that have a run already decide that alone, and a wider grid keeps their runs.
    begun = [count for record, count in checked if identity(record) in known]
    shared = max(begun or [count for _, count in checked])

    placed: dict[Path, Entry] = {}
    for (row, own, label), (record, count) in zip(entries, checked, strict=True):
        if count != shared and not row.keys() & {"val_batches", "val_tokens"}:
            own |= keywords(val_tokens=shared)
            record, _ = check(Entry(row, own, label), opened)
        row.pop("seed", None)
        row["seed"] = record.settings.seed  # after the varied flags
        if identity(record) not in known:
            name = "_".join(re.sub(r"[^a-z0-9.]+", "-", str(x).lower()) for x in row.values())
            checksum = zlib.crc32(repr(record).encode())
            places.append(Path(given.flags["output"], f"{name[:80].strip('-._')}_{checksum:08x}"))
            known.append(identity(record))
        place = places[known.index(identity(record))]
        if place in placed:
            log.warning(f"leaving out {label}, which repeats {placed[place].label}")
            continue
        own |= keywords(output=place, resume=True, save=record.settings.save)
        placed[place] = Entry(row | outcome(own) | {"parameters": record.parameters}, own, label)
    return list(placed.values())


def outcome(given: Given) -> Row:
    """Only a finished run has a loss. One that was not saved, and now should be, starts again."""
    place = Path(given.flags["output"])
    row: Row = {"status": "stopped", "val_loss": "", "seconds": "", "folder": place.name}
    row["val_accuracy"] = ""
    if (place / "settings.json").exists():
        done = compare.read_run(place)
        row["seconds"] = round(done.seconds, 3)
        if done.fault.startswith("diverged"):
            row["status"] = "diverged"
        elif not done.fault and done.record.settings.save >= given.flags["save"]:
            row |= {"status": "finished", "val_loss": done.losses()[-1]}
            row["val_accuracy"] = done.validations[-1].get("val_accuracy", "")
    return row


def write_results(study: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    for cells in [rows[0].keys(), *(map(str, row.values()) for row in rows)]:
        csv.writer(text).writerow("'" + x if LIKE_A_FORMULA.match(x) else x for x in cells)
    write_whole(study / "results.csv", [text.getvalue().encode()])


def refuse_foreign_files(study: Path, runs: dict[Path, Record]) -> None:
    table, picture = study / "results.csv", study / "compare.png"
    is_study = table.is_file() and LAST_COLUMNS.search(table.read_bytes().split(b"\n")[0])
    if table.exists() and not is_study:
        raise folder.not_ours(table)
    # Releases up to 0.3.0 did not mark the picture, but a study whose runs are all theirs has it.
    is_old = is_study and not any(record.code for record in runs.values())
    if plots.is_foreign(picture) and not is_old:
        raise folder.not_ours(picture)


@contextmanager
def without_repeats() -> Iterator[None]:
    """What the runs have in common is said once."""
    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeated = record.getMessage() in said
        said.add(record.getMessage())
        return record.levelno == RESULT or not is_repeated

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def sweep(given: Given, loop: Loop) -> None:
    study = Path(given.flags["output"])
    opened: start.Opened = {}
    with folder.RunFolder() as lock, without_repeats():
        lock.lock(given.flags["output"])
        places = [path.parent for path in sorted(study.glob("*/settings.json"))]
        runs = {place: read_record(place) for place in places}
        refuse_foreign_files(study, runs)
        entries = plan(given, runs, opened)
        rows = [entry.row for entry in entries]
        (study / "compare.png").unlink(missing_ok=True)  # of an earlier line
        write_results(study, rows)

        # All runs share one list of signals, so that none is lost between two of them.
        with terminal.deferred_signals() as signals, redirect_stdout(sys.stderr):

            def train(run: Run) -> None:
                run.stops = signals
                terminal.follow(loop, run)

            for number, (row, own, label) in enumerate(entries, 1):
                if row["status"] == "stopped":
                    log.info(f"run {number} of {len(rows)}: {label}")
                    try:
                        carry_out(train, own, Ranks(), opened)
                    except FloatingPointError as error:
                        log.warning(error)
                    finally:
                        row |= outcome(own)
                        write_results(study, rows)
                if signals:
                    raise signals[0]
        compare.compare([str(study)], str(study / "compare.png"))
