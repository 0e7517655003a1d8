"""Loss curves. As a script it redraws one run's loss.png on demand, so that the trainer never waits for matplotlib."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Curve = tuple[Sequence[float], Sequence[float]]


def read_metrics(folder: Path) -> list[Record]:
    """The whole lines of metrics.jsonl: a crash can leave a torn one at the end."""
    path, records = folder / "metrics.jsonl", []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            records.append(json.loads(line))
            records[-1]["step"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path}, line {number}, is damaged: delete that line") from None
    return records


def curve(records: list[Record], x: str, y: str) -> Curve:
    return [record[x] for record in records if y in record], [
        record[y] for record in records if y in record
    ]


def new_figure(x_labels: list[str], y_label: str) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 4.5 * len(x_labels), 4.5), dpi=120, layout="constrained")
    panels = list(figure.subplots(1, len(x_labels), sharey=True, squeeze=False)[0])
    for panel, label in zip(panels, x_labels, strict=True):
        panel.set_xlabel(label)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(y_label)
    return figure, panels


def draw_run(folder: Path) -> None:
    records = read_metrics(folder)
    figure, (panel,) = new_figure(["step"], "loss (nats per token)")
    panel.plot(*curve(records, "step", "loss"), linewidth=0.8, alpha=0.6, label="training")
    steps, losses = curve(records, "step", "val_loss")
    if losses:
        loss, step = min(zip(losses, steps, strict=True))
        panel.plot(
            steps, losses, marker="o" if len(steps) < 60 else "", markersize=4, label="validation"
        )
        panel.plot(step, loss, "k*", markersize=11, label=f"best: {loss:.4f} at step {step}")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.set_title(json.loads((folder / "settings.json").read_bytes())["attention"], fontsize=10)
    panel.legend()
    figure.savefig(folder / ".loss.png")
    os.replace(folder / ".loss.png", folder / "loss.png")


def draw_comparison(groups: dict[str, list[list[Record]]], path: Path) -> None:
    figure, panels = new_figure(["tokens", "seconds of training"], "validation loss")
    trained = [record["val_loss"] for runs in groups.values() for run in runs for record in run[1:]]
    for index, (label, runs) in enumerate(groups.items()):
        style = {
            "color": f"C{index}",
            "linestyle": ["-", "--", ":"][index // 10 % 3],
            "marker": ".",
            "linewidth": 1.2,
        }
        for panel, x in zip(panels, ["tokens", "seconds"], strict=True):
            for run in runs:
                panel.plot(
                    *curve(run, x, "val_loss"), **style, label=label if run is runs[0] else None
                )
    if trained and (
        span := max(trained) - min(trained)
    ):  # the untrained loss would flatten all that follows
        panels[0].set_ylim(min(trained) - 0.05 * span, max(trained) + 0.05 * span)
    for text in panels[0].legend().get_texts():
        text.set_parse_math(False)  # a $ in a file name is not TeX
    figure.savefig(path)


@contextmanager
def live(folder: Path) -> Iterator[Callable[[], None]]:
    """A function that has loss.png redrawn. The process that draws ends with its input, even if this one is killed."""

    def redraw() -> None:
        assert process.stdin
        with suppress(OSError):  # a lost picture is no reason to lose the run
            process.stdin.write(b"\n")

    command = [sys.executable, __file__, str(folder)]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True
    ) as process:  # no Ctrl-C
        try:
            yield redraw
        finally:
            redraw()


if __name__ == "__main__":
    while os.read(0, 65536):  # requests that piled up make one drawing
        try:
            draw_run(Path(sys.argv[1]))
        except (OSError, ValueError) as error:
            print(f"warning: loss.png was not redrawn: {error}", file=sys.stderr)
