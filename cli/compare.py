"""`compare`: a table and a plot of runs, grouped where they differ only by seed."""

import statistics
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from . import Mistake, models, settings
from . import folder as run_folder
from .plots import Record, draw_comparison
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
        s = settings.from_stored(self.stored["flags"])
        values = {name: getattr(s, name) for name in COMPARED}
        config = models.with_attention(models.ANY_SIZE, s)
        attention = (models.tree(config), sorted(config.learn))
        values |= dict.fromkeys(["relu", "relu_alpha", "attention", "learn"], attention)
        if s.model in models.SIZES and s.rope != 0:  # then its name says only its sizes
            values |= dict.fromkeys(["model", *SIZE], (s.layers, s.heads, s.width))
        values |= dict.fromkeys(["device", "dtype"], self.stored["hardware"])
        values["weights"] = self.stored.get("weights")
        values["train_data"] = self.stored["data"]["train"][:8]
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
        words["train_data"] = f"data {self.stored['data']['train'][:8]}"
        return words | {"device": f"on {self.stored['hardware']}"}


def read_run(folder: Path) -> Run:
    stored = run_folder.read_settings(folder)
    if "diverged" in stored:
        return Run(stored, [], 0, f"diverged at step {stored['diverged']}")
    records = run_folder.read_metrics(folder)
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


def final_loss(group: list[Run]) -> float:
    return statistics.mean(run.losses()[-1] for run in group)


def print_table(groups: dict[str, list[Run]]) -> None:
    # The lowest loss that every run reached, but for those that never came below their first.
    runs = [run for group in groups.values() for run in group]
    improved = [run for run in runs if min(run.losses()) < run.losses()[0]]
    common = max(min(run.losses()) for run in improved or runs)
    header = ["settings", "runs", "final loss", "best loss", "tokens/s", f"seconds to {common:.4f}"]
    table = [header]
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
