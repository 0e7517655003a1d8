"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import numpy as np

from . import Mistake, models, plan, settings
from . import folder as run_folder
from .plots import Record, curve, draw_comparison, is_foreign
from .progress import note, result

# What sets a run's losses or its speed. Data and first weights count by their fingerprints.
IGNORED = {*settings.CHANGEABLE, "seed", "val_batches", "val_tokens"}
IGNORED -= {"steps", "batch", "kernels", "tokenizer"}
COMPARED = [name for name in settings.TRAINING if name not in IGNORED]
SIZE = ["layers", "heads", "width"]
DIVERGED = 1.1  # a run that ends above this many times its first loss


@dataclass
class Run:
    stored: dict[str, Any]
    validations: list[Record]
    tokens_per_s: float
    fault: str = ""  # why the run is set aside, if it is
    seconds: float = 0  # of all its steps
    seed: int = 0

    def losses(self) -> list[float]:
        return [record["val_loss"] for record in self.validations]

    def seconds_to(self, loss: float) -> float:
        """When the validation loss first fell to `loss`, on a straight line between validations."""
        index = next(k for k, value in enumerate(self.losses()) if value <= loss)
        pair = [self.validations[index], self.validations[max(index - 1, 0)]]
        return float(np.interp(loss, *curve(pair, "val_loss", "seconds")))

    def settings(self) -> dict[str, Any]:
        """Equal for runs that differ only by seed, however their flags were spelled."""
        s = settings.from_stored(self.stored["flags"])
        values = {name: getattr(s, name) for name in COMPARED}
        config = models.with_attention(models.ANY_SIZE, s)
        attention = (models.tree(config), sorted(config.learn))
        values |= dict.fromkeys(["relu", "relu_alpha", "attention", "learn"], attention)
        if s.model in models.SIZES and s.rope != 0:  # then its name says only its sizes
            values |= dict.fromkeys(["model", *SIZE], (s.layers, s.heads, s.width))
        values |= dict.fromkeys(["device", "dtype"], self.stored["hardware"])
        values["weights"] = self.stored.get("weights")
        values["train_data"] = self.stored["data"]["train"]
        values["val_data"] = self.stored["data"]["val"]
        return values

    def spelled_out(self) -> dict[str, str]:
        """Each setting as it could be typed, but for those that another one implies."""
        s = settings.from_stored(self.stored["flags"])
        chosen = settings.Settings(relu=s.relu, attention=s.attention, learn=s.learn)
        usual = models.with_attention(models.ANY_SIZE, chosen)
        implied: dict[str, Any] = {"temperature": usual.temperature, "relu_alpha": usual.alpha}
        if s.model in models.SIZES:
            sizes = {name: getattr(s, name) for name in SIZE}
            is_named_size = models.SIZES[s.model][:3] == tuple(sizes.values())
            implied |= sizes if is_named_size else {"model": s.model}
        own = {name: getattr(s, name) for name in COMPARED if getattr(s, name) != implied.get(name)}
        words = settings.Given(own).words
        if self.stored.get("weights"):
            words["weights"] = f"weights {self.stored['weights']}"
        train = self.stored["data"]["train"]
        words["train_data"] = f"data {train[:8]}{train[16:]}"  # the fingerprint, and any checksum
        fingerprint, _, count = self.stored["data"]["val"].rpartition(":")
        words["val_data"] = f"scored on {count} of {fingerprint[:8]}"
        return words | {"device": f"on {self.stored['hardware']}"}


def read_run(folder: Path) -> Run:
    stored = run_folder.read_settings(folder)
    s = settings.from_stored(stored["flags"])
    run = Run(stored, [], 0, seed=s.seed)
    records = run_folder.read_metrics(folder)
    steps = [record for record in records if "loss" in record]
    usual_speed = median([record["tokens_per_s"] for record in steps] or [0])
    for record in sorted(records, key=lambda record: (record["step"], "loss" in record)):
        if "val_loss" in record:
            record |= {"tokens": record["step"] * s.step_tokens, "seconds": run.seconds}
            run.validations.append(record)
        elif "loss" in record:  # one run is not charged for compiling the kernels of all
            compiles = record["step"] in stored.get("starts", [0])
            speed = usual_speed if compiles else record["tokens_per_s"]
            run.seconds += s.step_tokens / max(speed, 0.1)  # the log rounds it to a tenth

    losses = run.losses()
    reached = records[-1]["step"] + ("loss" in records[-1]) if records else 0
    if "diverged" in stored:
        run.fault = f"diverged at step {stored['diverged']}"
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


def labels(runs: list[Run]) -> list[str]:
    """What was typed for each run's settings that differ. Runs that are alike share a label."""
    values = [run.settings() for run in runs]
    differing = {name for own in values for name in own if own[name] != values[0][name]}
    typed = [run.stored.get("words", {}) for run in runs]  # older runs have none
    chosen = {name for name in differing if len({words.get(name) for words in typed}) > 1}

    def join(words: dict[str, str], names: set[str]) -> str:
        return " ".join(words[name] for name in words if name in names)

    # The first of each group speaks for it. If it left those flags out, it shows their values.
    firsts = [values.index(own) for own in values]
    short = {k: join(typed[k], chosen) or join(runs[k].spelled_out(), chosen) for k in firsts}
    shown = {}
    for k, label in short.items():
        is_clear = typed[k] and label and list(short.values()).count(label) == 1
        shown[k] = label if is_clear else join(runs[k].spelled_out(), differing)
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
    table = [[*header, "difference"]]
    for name in sorted(groups, key=lambda name: mean(run.losses()[-1] for run in groups[name])):
        group = groups[name]
        if len({run.seed for run in group}) < len(group):
            note(f"warning: runs of {name} share a seed, so their spread is too small")
        final = spread([run.losses()[-1] for run in group], ".4f")
        best = spread([min(run.losses()) for run in group], ".4f")
        speed = spread([run.tokens_per_s for run in group], ",.0f")
        seconds = "never"
        if all(min(run.losses()) <= common for run in group):
            seconds = spread([run.seconds_to(common) for run in group], ".2f")
        gap = difference(group, first=next(iter(groups.values())))
        table.append([name, str(len(group)), final, best, speed, seconds, gap])

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        result("  ".join(cells))


def compare(paths: list[str], picture: str) -> None:
    if Path(picture).suffix not in (".png", ".svg", ".pdf") or not Path(picture).parent.is_dir():
        raise Mistake(f"-o {picture} must name a .png, .svg or .pdf file in a folder that exists")
    if is_foreign(Path(picture)):
        raise run_folder.not_ours(Path(picture))
    folders = {run.resolve(): run for path in paths for run in runs_in(Path(path))}.values()
    runs = [read_run(folder) for folder in folders]
    for run in runs:
        run.stored = plan.with_checksums(run.stored, [other.stored for other in runs])
    for key, what in [("train", "training data"), ("val", "validation tokens")]:
        if len({run.stored["data"][key] for run in runs}) > 1:
            note(f"warning: these runs saw different {what}, so their losses do not compare")

    groups: dict[str, list[Run]] = {}
    names = labels(runs)
    for run, name in zip(runs, names, strict=True):
        if not run.fault:
            groups.setdefault(name, []).append(run)

    # Losses on other tokens are never ranked together, nor subtracted.
    tables: dict[str, dict[str, list[Run]]] = {}
    for name, group in groups.items():
        tables.setdefault(group[0].stored["data"]["val"], {})[name] = group
    for table in tables.values():
        print_table(table)
    if groups:
        curves = {name: [run.validations for run in group] for name, group in groups.items()}
        draw_comparison(curves, Path(picture))
        note(f"± and the bands are one standard deviation over seeds; the curves are in {picture}")
    for folder, run, name in zip(folders, runs, names, strict=True):
        if run.fault:
            result(f"set aside: {folder}, with {name}, {run.fault}")
