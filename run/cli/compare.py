"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median, stdev

import numpy as np

from llmcupy import Mistake
from llmcupy.run import log, models, result
from llmcupy.run.cli.plots import curve, draw_comparison, is_foreign
from llmcupy.run.folder import Row, not_ours, read_metrics
from llmcupy.run.record import Fact, Record, read_record
from llmcupy.run.settings import CHANGEABLE

# All other flags set a run's losses or its speed. The data counts by its fingerprints.
IGNORED = CHANGEABLE | {"seed", "val_batches", "val_tokens"}
IGNORED -= {"steps", "batch", "kernels", "tokenizer", "train_data", "val_data"}
DIVERGED = 1.1  # a run that ends above this many times its first loss


def experiment(record: Record) -> dict[str, Fact]:
    """Equal for runs that differ only by seed."""
    facts = {name: fact for name, fact in record.facts().items() if name not in IGNORED}
    config = record.config
    if record.settings.model in models.SIZES and config.rope:  # then the name says only the sizes
        facts["model"].value = (config.layers, config.heads, config.width)
    facts["device"] = facts["dtype"] = Fact(record.hardware, f"on {record.hardware}")
    return facts


@dataclass
class Run:
    record: Record
    validations: list[Row]
    tokens_per_s: float = 0
    fault: str = ""  # why the run is set aside, if it is
    seconds: float = 0  # of all its steps

    @property
    def seed(self) -> int:
        return self.record.settings.seed

    def losses(self) -> list[float]:
        return [row["val_loss"] for row in self.validations]

    def seconds_to(self, loss: float) -> float:
        """When the validation loss first fell to `loss`, on a straight line between validations."""
        index = next(k for k, value in enumerate(self.losses()) if value <= loss)
        pair = [self.validations[index], self.validations[max(index - 1, 0)]]
        return float(np.interp(loss, *curve(pair, "val_loss", "seconds")))


def read_run(folder: Path) -> Run:
    record = read_record(folder)
    s = record.settings
    run = Run(record, [])
    rows = read_metrics(folder)
    steps = [row for row in rows if "loss" in row]
    usual_speed = median([row["tokens_per_s"] for row in steps] or [0])
    for row in sorted(rows, key=lambda row: (row["step"], "loss" in row)):
        if "val_loss" in row:
            row |= {"tokens": row["step"] * s.step_tokens, "seconds": run.seconds}
            run.validations.append(row)
        elif "loss" in row:  # one run is not charged for compiling the kernels of all
            speed = usual_speed if row["step"] in record.starts else row["tokens_per_s"]
            run.seconds += s.step_tokens / max(speed, 0.1)  # the log rounds it to a tenth

    losses = run.losses()
    reached = rows[-1]["step"] + ("loss" in rows[-1]) if rows else 0
    if record.diverged is not None:
        run.fault = f"diverged at step {record.diverged}"
    elif reached < s.steps:
        run.fault = f"unfinished, at step {reached} of {s.steps}"
    elif not steps or not losses:
        raise Mistake(f"{folder} has no validation of any step to compare: train it with -j and -v")
    elif run.validations[-1]["step"] < s.steps:
        run.fault = f"unfinished, with no validation at step {s.steps}"
    elif min(losses[-1], steps[-1]["loss"]) > DIVERGED * losses[0]:  # overfitting raises only one
        run.fault = f"diverged, from a loss of {losses[0]:.4f} to {losses[-1]:.4f}"
    else:
        run.tokens_per_s = len(steps) * s.step_tokens / run.seconds
    return run


def runs_in(path: Path) -> list[Path]:
    """Those of a sweep's results.csv that have begun. Any other folder is itself a run."""
    with suppress(OSError, KeyError), open(path / "results.csv", errors="replace") as table:
        folders = [path / row["folder"] for row in csv.DictReader(table, restval="")]
        return [folder for folder in folders if (folder / "settings.json").exists()] or [path]
    return [path]


def spread(values: list[float], form: str) -> str:
    deviation = f" ± {stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return format(mean(values), form) + deviation


def labels(records: list[Record]) -> list[str]:
    """What was typed for each run's settings that differ. Runs that are alike share a label."""
    facts = [experiment(record) for record in records]
    differing = {name for own in facts for name in own if own[name] != facts[0][name]}
    typed = [record.words for record in records]  # older runs have none
    chosen = {name for name in differing if len({words.get(name) for words in typed}) > 1}

    def join(words: dict[str, str], names: set[str]) -> str:
        return " ".join(dict.fromkeys(words[name] for name in words if name in names)).strip()

    # The first of each group speaks for it. If it left those flags out, it shows their values.
    spelled = [{name: fact.words for name, fact in own.items() if fact.words} for own in facts]
    firsts = [facts.index(own) for own in facts]
    short = {k: join(typed[k], chosen) or join(spelled[k], chosen) for k in firsts}
    shown = {}
    for k, label in short.items():
        is_clear = typed[k] and label and list(short.values()).count(label) == 1
        shown[k] = label if is_clear else join(spelled[k], differing)
    return [shown[k] or ("(defaults)" if differing else "(all alike)") for k in firsts]


def difference(group: list[Run], first: list[Run]) -> str:
    """Of the final losses. Runs with one seed share their luck, so each meets its like."""
    theirs = {run.seed: run.losses()[-1] for run in first}
    gaps = [run.losses()[-1] - theirs[run.seed] for run in group if run.seed in theirs]
    if group is first or not gaps:
        return "(first)" if gaps else "no shared seed"
    return spread(gaps, "+.4f") + (f" ({len(gaps)} paired)" if len(gaps) < len(group) else "")


def print_table(groups: dict[str, list[Run]]) -> None:
    # The lowest loss that every run reached, but for those that never came below their first.
    runs = [run for group in groups.values() for run in group]
    improved = [run for run in runs if min(run.losses()) < run.losses()[0]]
    common = max(min(run.losses()) for run in improved or runs)
    header = ["settings", "runs", "final loss", "best loss", "tokens/s", f"seconds to {common:.4f}"]
    is_task = "val_accuracy" in runs[0].validations[-1]
    table = [[*header, "difference", "val_accuracy"] if is_task else [*header, "difference"]]
    for name in sorted(groups, key=lambda name: mean(run.losses()[-1] for run in groups[name])):
        group = groups[name]
        if len({run.seed for run in group}) < len(group):
            log.warning(f"runs of {name} share a seed, so their spread is too small")
        final = spread([run.losses()[-1] for run in group], ".4f")
        best = spread([min(run.losses()) for run in group], ".4f")
        speed = spread([run.tokens_per_s for run in group], ",.0f")
        seconds = "never"
        if all(min(run.losses()) <= common for run in group):
            seconds = spread([run.seconds_to(common) for run in group], ".2f")
        gap = difference(group, first=next(iter(groups.values())))
        table.append([name, str(len(group)), final, best, speed, seconds, gap])
        if is_task:
            table[-1].append(spread([run.validations[-1]["val_accuracy"] for run in group], ".4f"))

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        result("  ".join(cells))


def compare(paths: list[str], picture: str) -> None:
    if Path(picture).suffix not in (".png", ".svg", ".pdf") or not Path(picture).parent.is_dir():
        raise Mistake(f"-o {picture} must name a .png, .svg or .pdf file in a folder that exists")
    if is_foreign(Path(picture)):
        raise not_ours(Path(picture))
    folders = {run.resolve(): run for path in paths for run in runs_in(Path(path))}.values()
    runs = [read_run(folder) for folder in folders]
    stored = [run.record for run in runs]
    for run in runs:
        run.record = run.record.with_checksums(stored)
    for key, what in [("train", "training data"), ("val", "validation tokens")]:
        if len({run.record.data[key] for run in runs}) > 1:
            log.warning(f"these runs saw different {what}, so their losses do not compare")

    groups: dict[str, list[Run]] = {}
    names = labels([run.record for run in runs])
    for run, name in zip(runs, names, strict=True):
        if not run.fault:
            groups.setdefault(name, []).append(run)

    # Losses on other tokens are never ranked together, nor subtracted.
    tables: dict[str, dict[str, list[Run]]] = {}
    for name, group in groups.items():
        tables.setdefault(group[0].record.data["val"], {})[name] = group
    for table in tables.values():
        print_table(table)
    if groups:
        curves = {name: [run.validations for run in group] for name, group in groups.items()}
        draw_comparison(curves, Path(picture))
        log.info(f"± and the bands of {picture} are one standard deviation over the seeds")
    for folder, run, name in zip(folders, runs, names, strict=True):
        if run.fault:
            result(f"set aside: {folder}, with {name}, {run.fault}")
