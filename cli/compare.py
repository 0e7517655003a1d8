"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from .flags import CHANGEABLE, TRAINING, flag_name, with_defaults
from .folder import read_settings
from .plots import Record, draw_comparison, read_metrics
from .progress import note, result

# What sets a run's losses or its speed. The data counts by its fingerprint, so the same tokens may lie anywhere.
COMPARED = [
    name
    for name in TRAINING
    if name not in {*CHANGEABLE.split(), "seed", "val_batches", "val_tokens"}
]
COMPARED += ["steps", "batch", "kernels"]


@dataclass
class Run:
    stored: dict[str, Any]
    validations: list[Record]
    tokens_per_s: float

    def losses(self) -> list[float]:
        return [record["val_loss"] for record in self.validations]

    def seconds_to(self, loss: float) -> float:
        """When the validation loss first fell to `loss`, on a straight line between validations."""
        if self.losses()[0] <= loss:
            return float(self.validations[0]["seconds"])
        before, after = next(
            pair for pair in pairwise(self.validations) if pair[1]["val_loss"] <= loss
        )
        share = (before["val_loss"] - loss) / (before["val_loss"] - after["val_loss"])
        return float(before["seconds"] + share * (after["seconds"] - before["seconds"]))

    def settings(self) -> dict[str, Any]:
        flags = {flag_name(name): with_defaults(self.stored["flags"])[name] for name in COMPARED}
        return flags | {"data": self.stored["data"]["train"][:8], "on": self.stored["hardware"]}


def read_run(folder: Path) -> Run:
    stored, records = read_settings(folder), read_metrics(folder)
    speeds = [record["tokens_per_s"] for record in records if "loss" in record]
    validations = [record for record in records if "val_loss" in record]
    if not speeds or not validations:
        raise ValueError(
            f"{folder} has no {'validation' if speeds else 'steps'} to compare: train it with -j and -v"
        )
    if validations[-1]["step"] < stored["flags"]["steps"]:
        note(
            f"warning: {folder} is unfinished: its final loss is that of step {validations[-1]['step']}"
        )
    speed = statistics.median(
        speeds
    )  # not the clock, which would charge one run for compiling the kernels of all
    for record in validations:
        record["tokens"] = record["step"] * stored["flags"]["step_tokens"]
        record["seconds"] = record["tokens"] / speed
    return Run(stored, validations, speed)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.mean(values):{form}}" + (
        f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    )


def compare(paths: list[str], picture: str) -> None:
    if Path(picture).suffix not in (".png", ".svg", ".pdf") or not Path(picture).parent.is_dir():
        raise ValueError(
            f"-o {picture} must name a .png, .svg or .pdf file in a folder that exists"
        )
    runs = [
        read_run(path) for path in {Path(path).resolve(): Path(path) for path in paths}.values()
    ]
    for key, what in [("train", "training data"), ("val", "validation tokens")]:
        if len({run.stored["data"][key] for run in runs}) > 1:
            note(f"warning: these runs saw different {what}, so their losses do not compare")
    differing = [
        name for name in runs[0].settings() if len({run.settings()[name] for run in runs}) > 1
    ]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        shown = run.settings() | ({} if run.stored["flags"]["relu"] else {"--relu-alpha": None})
        label = " ".join(f"{name} {shown[name]}" for name in differing if shown[name] is not None)
        groups.setdefault(label or "(all alike)", []).append(run)

    common = max(min(run.losses()) for run in runs)  # the lowest loss that every run reached
    table = [
        ["settings", "runs", "final loss", "best loss", "tokens/s", f"seconds to {common:.4f}"]
    ]
    for label, group in groups.items():
        if len({run.stored["flags"]["seed"] for run in group}) < len(group):
            note(f"warning: runs of {label} share a seed, so their spread is too small")
        measures = [
            (run.losses()[-1], min(run.losses()), run.tokens_per_s, run.seconds_to(common))
            for run in group
        ]
        columns = zip(zip(*measures, strict=True), [".4f", ".4f", ",.0f", ".2f"], strict=True)
        table.append(
            [label, str(len(group)), *(spread(list(values), form) for values, form in columns)]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        result("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]))
    draw_comparison(
        {label: [run.validations for run in group] for label, group in groups.items()},
        Path(picture),
    )
    note(f"± is the standard deviation over seeds; the curves are in {picture}")
