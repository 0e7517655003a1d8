"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from . import Mistake
from .flags import CHANGEABLE, TRAINING, flag_name, with_defaults
from .folder import read_settings
from .plots import Record, draw_comparison, read_metrics
from .progress import note, result

# What sets a run's losses or its speed. Data and first weights count by their fingerprints.
IGNORED = {*CHANGEABLE.split(), "seed", "val_batches", "val_tokens"}
COMPARED = [name for name in TRAINING if name not in IGNORED] + [
    "steps",
    "batch",
    "kernels",
    "tokenizer",
]
DIVERGED = 1.1  # a run that ends above this many times its first loss


@dataclass
class Run:
    stored: dict[str, Any]
    validations: list[Record]
    tokens_per_s: float
    fault: str = ""  # why the run is set aside, if it is

    def losses(self) -> list[float]:
        return [record["val_loss"] for record in self.validations]

    def seconds_to(self, loss: float) -> float:
        """When the validation loss first fell to `loss`, on a straight line between validations."""
        if self.losses()[0] <= loss:
            return float(self.validations[0]["seconds"])
        pairs = pairwise(self.validations)
        before, after = next(pair for pair in pairs if pair[1]["val_loss"] <= loss)
        share = (before["val_loss"] - loss) / (before["val_loss"] - after["val_loss"])
        return float(before["seconds"] + share * (after["seconds"] - before["seconds"]))

    def settings(self) -> dict[str, Any]:
        flags = with_defaults(self.stored["flags"])
        settings = {flag_name(name): flags[name] for name in COMPARED}
        if flags["attention"]:  # whole, as it can be typed again
            settings["--attention"] = self.stored["typed"].removeprefix("--attention ")
            settings |= {"--temperature": None, "--learn": None}
        settings["weights"] = self.stored.get("weights")
        settings["data"] = self.stored["data"]["train"][:8]
        settings["on"] = self.stored["hardware"]
        return settings


def read_run(folder: Path) -> Run:
    stored = read_settings(folder)
    if "diverged" in stored:
        return Run(stored, [], 0, f"diverged at step {stored['diverged']}")
    records = read_metrics(folder)
    steps = [record for record in records if "loss" in record]
    validations = [record for record in records if "val_loss" in record]
    if not steps or not validations:
        missing = "validation" if steps else "steps"
        raise Mistake(f"{folder} has no {missing} to compare: train it with -j and -v")
    last_step = validations[-1]["step"]
    if last_step < stored["flags"]["steps"]:
        note(f"warning: {folder} is unfinished: its final loss is that of step {last_step}")

    # Time goes by the median step: the clock would charge one run for compiling the kernels of all.
    speed = statistics.median(record["tokens_per_s"] for record in steps)
    for record in validations:
        record["tokens"] = record["step"] * stored["flags"]["step_tokens"]
        record["seconds"] = record["tokens"] / speed

    # A run that overfits also ends above its first loss, but not on its training data.
    run = Run(stored, validations, speed)
    losses = run.losses()
    if min(losses[-1], steps[-1]["loss"]) > DIVERGED * losses[0]:
        run.fault = f"diverged, from a loss of {losses[0]:.4f} to {losses[-1]:.4f}"
    return run


def spread(values: list[float], form: str) -> str:
    mean = format(statistics.mean(values), form)
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values):{form}}"


def label(run: Run, runs: list[Run]) -> str:
    """The run's value for each setting in which the runs differ."""
    parts = []
    everyone = [other.settings() for other in runs]
    for name, value in run.settings().items():
        differs = any(theirs[name] != value for theirs in everyone)
        unused = name == "--relu-alpha" and run.stored["flags"]["relu"] != 1
        if differs and not unused and value is not None:
            parts.append(f"{name} {value}")
    return " ".join(parts) or "(all alike)"


def final_loss(group: list[Run]) -> float:
    return statistics.mean(run.losses()[-1] for run in group)


def print_table(groups: dict[str, list[Run]]) -> None:
    # The lowest loss that every run reached, but for those that never came below their first.
    runs = [run for group in groups.values() for run in group]
    improved = [run for run in runs if min(run.losses()) < run.losses()[0]]
    common = max(min(run.losses()) for run in improved or runs)
    table = [
        ["settings", "runs", "final loss", "best loss", "tokens/s", f"seconds to {common:.4f}"]
    ]
    for name, group in groups.items():
        if len({run.stored["flags"]["seed"] for run in group}) < len(group):
            note(f"warning: runs of {name} share a seed, so their spread is too small")
        final = spread([run.losses()[-1] for run in group], ".4f")
        best = spread([min(run.losses()) for run in group], ".4f")
        speed = spread([run.tokens_per_s for run in group], ",.0f")
        seconds = "never"
        if all(min(run.losses()) <= common for run in group):
            seconds = spread([run.seconds_to(common) for run in group], ".2f")
        table.append([name, str(len(group)), final, best, speed, seconds])

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        result("  ".join(cells))


def compare(paths: list[str], picture: str) -> None:
    if Path(picture).suffix not in (".png", ".svg", ".pdf") or not Path(picture).parent.is_dir():
        raise Mistake(f"-o {picture} must name a .png, .svg or .pdf file in a folder that exists")
    folders = {Path(path).resolve(): Path(path) for path in paths}.values()  # each once
    runs = [read_run(folder) for folder in folders]
    for key, what in [("train", "training data"), ("val", "validation tokens")]:
        if len({run.stored["data"][key] for run in runs}) > 1:
            note(f"warning: these runs saw different {what}, so their losses do not compare")

    groups: dict[str, list[Run]] = {}
    for run in runs:
        if not run.fault:
            groups.setdefault(label(run, runs), []).append(run)
    groups = dict(sorted(groups.items(), key=lambda item: final_loss(item[1])))
    if groups:
        print_table(groups)
        curves = {name: [run.validations for run in group] for name, group in groups.items()}
        draw_comparison(curves, Path(picture))
        note(f"± is the standard deviation over seeds; the curves are in {picture}")
    for folder, run in zip(folders, runs, strict=True):
        if run.fault:
            result(f"set aside: {folder}, with {label(run, runs)}, {run.fault}")
