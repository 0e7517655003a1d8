"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import shlex
import statistics
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from . import Mistake, formula
from .flags import CHANGEABLE, TRAINING, Settings, flag_name, with_defaults
from .folder import read_settings
from .models import ANY_SIZE, ATTENTIONS, tree, with_attention
from .plots import Record, draw_comparison, read_metrics
from .progress import note, result
from .sizes import SIZES

# What sets a run's losses or its speed. Data and first weights count by their fingerprints.
IGNORED = {*CHANGEABLE.split(), "seed", "val_batches", "val_tokens"}
COMPARED = [name for name in TRAINING if name not in IGNORED] + [
    "steps",
    "batch",
    "kernels",
    "tokenizer",
]
SIZE = ["layers", "heads", "width"]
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
        """Equal for runs that differ only by seed, however their flags were spelled."""
        flags = with_defaults(self.stored["flags"])
        settings = {name: flags[name] for name in COMPARED}
        config = with_attention(ANY_SIZE, Settings(**flags))
        attention = (tree(config), sorted(config.learn))
        settings |= dict.fromkeys(["relu", "relu_alpha", "attention", "learn"], attention)
        if flags["model"] in SIZES and flags["rope"]:  # then its name says no more than its sizes
            settings |= dict.fromkeys(["model", *SIZE], tuple(flags[name] for name in SIZE))
        settings["weights"] = self.stored.get("weights")
        settings["train_data"] = self.stored["data"]["train"][:8]
        settings["dtype"] = settings["device"] = self.stored["hardware"]
        return settings

    def spelled_out(self) -> dict[str, str]:
        """Each setting as it could be typed, but for those that another one implies."""
        flags = with_defaults(self.stored["flags"])
        attention = flags["attention"] or ATTENTIONS[flags["relu"]]
        implied = {"temperature": formula.default_temperature(attention), "relu_alpha": 0.5}
        if flags["model"] in SIZES:
            if SIZES[flags["model"]][:3] == tuple(flags[name] for name in SIZE):
                implied |= {name: flags[name] for name in SIZE}
            else:
                implied["model"] = flags["model"]
        words = {}
        for name in COMPARED:
            if flags[name] not in (None, implied.get(name)):
                words[name] = shlex.join([flag_name(name), str(flags[name])])
        if self.stored.get("weights"):
            words["weights"] = f"weights {self.stored['weights']}"
        words["train_data"] = f"data {self.stored['data']['train'][:8]}"
        words["device"] = f"on {self.stored['hardware']}"
        return words


def read_run(folder: Path) -> Run:
    stored = read_settings(folder)
    if "diverged" in stored:
        return Run(stored, [], 0, f"diverged at step {stored['diverged']}")
    records = read_metrics(folder)
    steps = [record for record in records if "loss" in record]
    validations = [record for record in records if "val_loss" in record]
    length = stored["flags"]["steps"]
    reached = records[-1]["step"] + ("loss" in records[-1]) if records else 0
    if reached < length:
        return Run(stored, [], 0, f"unfinished, at step {reached} of {length}")
    if not steps or not validations:
        missing = "validation" if steps else "steps"
        raise Mistake(f"{folder} has no {missing} to compare: train it with -j and -v")
    if validations[-1]["step"] < length:
        return Run(stored, [], 0, f"unfinished, with no validation at step {length}")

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


def labels(runs: list[Run]) -> list[str]:
    """What was typed for each run's settings that differ. Runs that are alike share a label."""
    settings = [run.settings() for run in runs]
    differing = [
        name for name in settings[0] if any(s[name] != settings[0][name] for s in settings)
    ]
    typed = [run.stored.get("words", {}) for run in runs]  # older runs have none
    chosen = [name for name in differing if len({words.get(name) for words in typed}) > 1]

    def join(words: dict[str, str], names: list[str]) -> str:
        return " ".join(words[name] for name in words if name in names)

    # A run that left those flags out shows their values. If that is not enough, all are shown.
    full = [join(run.spelled_out(), differing) for run in runs]
    short = []
    for run, words in zip(runs, typed, strict=True):
        label = join(words, chosen) or join(run.spelled_out(), chosen)
        short.append(label if words else "")
    firsts = [settings.index(own) for own in settings]
    taken = [short[first] for first in set(firsts)]
    shown = []
    for first in firsts:
        is_clear = short[first] and taken.count(short[first]) == 1
        shown.append(
            short[first]
            if is_clear
            else full[first] or ("(defaults)" if differing else "(all alike)")
        )
    return shown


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
    names = labels(runs)
    for run, name in zip(runs, names, strict=True):
        if not run.fault:
            groups.setdefault(name, []).append(run)
    groups = dict(sorted(groups.items(), key=lambda item: final_loss(item[1])))
    if groups:
        print_table(groups)
        curves = {name: [run.validations for run in group] for name, group in groups.items()}
        draw_comparison(curves, Path(picture))
        note(f"± is the standard deviation over seeds; the curves are in {picture}")
    for folder, run, name in zip(folders, runs, names, strict=True):
        if run.fault:
            result(f"set aside: {folder}, with {name}, {run.fault}")
