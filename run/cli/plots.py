"""A run's loss.png and watch.png, and `compare`'s picture. Only drawing imports matplotlib."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llmcupy.files import whole_files
from llmcupy.run.folder import Row, not_ours

Curve = tuple[Sequence[float], Sequence[float]]
MAX_POINTS = 2000  # of a training curve: more than the picture has pixels across
CREATOR = "Drawn by llmcupy"  # in each picture's metadata, where it can be read as plain bytes


def is_foreign(path: Path) -> bool:
    """Whether something is there that we did not draw."""
    is_ours = path.is_file() and CREATOR.encode() in path.read_bytes()
    return os.path.lexists(path) and not is_ours


def redraw_file(figure: Any, path: Path) -> None:
    """A viewer never sees half of it. Releases up to 0.3.0 left no mark but the picture's size."""
    size = struct.pack(">II", *figure.canvas.get_width_height())
    if is_foreign(path) and path.read_bytes()[16:24] != size:
        raise not_ours(path)
    with whole_files(path) as [file]:
        figure.savefig(file, format="png", metadata={"Creator": CREATOR})


def curve(rows: list[Row], x: str, y: str) -> Curve:
    points = [row for row in rows if y in row]
    return [point[x] for point in points], [point[y] for point in points]


def thinned(values: Sequence[float]) -> list[float]:
    """The means of neighbours, in stretches so long that at most MAX_POINTS remain."""
    return [part.mean() for part in np.array_split(np.array(values), MAX_POINTS) if part.size]


def new_figure(x_labels: list[str], y_label: str) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 4.5 * len(x_labels), 4.5), dpi=120, layout="constrained")
    panels = list(figure.subplots(1, len(x_labels), sharey=True, squeeze=False)[0])
    for panel, label in zip(panels, x_labels, strict=True):
        panel.set_xlabel(label)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(y_label)
    return figure, panels


def draw_run(folder: Path, rows: list[Row], title: str) -> None:
    figure, (panel,) = new_figure(["step"], "loss (nats per token)")
    steps, losses = curve(rows, "step", "loss")
    panel.plot(thinned(steps), thinned(losses), linewidth=0.8, alpha=0.6, label="training")

    steps, losses = curve(rows, "step", "val_loss")
    if losses:
        panel.plot(
            steps, losses, "o-" if len(steps) < 60 else "-", markersize=4, label="validation"
        )
        loss, step = min(zip(losses, steps, strict=True))
        panel.plot(step, loss, "k*", markersize=11, label=f"best: {loss:.4f} at step {step}")

    steps, accuracies = curve(rows, "step", "hellaswag")
    if accuracies:
        right = panel.twinx()
        right.plot(steps, accuracies, "C2.--")
        right.set_ylabel("HellaSwag accuracy", color="C2")

    panel.set_title(title, fontsize=10)
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend()
    redraw_file(figure, folder / "loss.png")
    if watched := [row for row in rows if "layer" in row]:
        draw_watched(watched, folder)


def draw_watched(rows: list[Row], folder: Path) -> None:
    from matplotlib import colormaps, figure

    names = [name for name in rows[-1] if name not in ("step", "layer")]
    last = max(row["layer"] for row in rows)
    picture = figure.Figure(figsize=(14, 8), layout="constrained")
    picture.suptitle(f"from layer 0, in purple, to layer {last}, in yellow")
    for place, name in enumerate(names, 1):
        panel = picture.add_subplot((len(names) + 3) // 4, 4, place, title=name, xlabel="step")
        for layer, colour in enumerate(colormaps["viridis"](np.linspace(0, 1, last + 1))):
            own = [row for row in rows if row["layer"] == layer]
            panel.plot(*curve(own, "step", name), ".-", color=colour)
    redraw_file(picture, folder / "watch.png")


def draw_comparison(groups: dict[str, list[list[Row]]], path: Path) -> None:
    """Each group's mean and standard deviation, as wide as the text of a paper."""
    import matplotlib

    with matplotlib.rc_context({"font.size": 8, "pdf.fonttype": 42}):  # journals refuse Type 3
        figure, panels = new_figure(["tokens", "seconds of training"], "validation loss")
        figure.set_size_inches(6.5, 2.5)
        for index, (label, runs) in enumerate(groups.items()):
            dashes = ["-", "--", ":", "-.", (0, (6, 3))][index // 10 % 5]  # there are ten colours
            shared = set.intersection(*({point["tokens"] for point in run} for run in runs))
            shared -= {0} if len(shared) > 2 else set()  # that loss would flatten all the others
            runs = [[point for point in run if point["tokens"] in shared] for run in runs]
            for panel, name in zip(panels, ["tokens", "seconds"], strict=True):
                points = np.array([curve(run, name, "val_loss") for run in runs])
                x, y = points.mean(axis=0)
                band = points[:, 1].std(axis=0, ddof=int(len(runs) > 1))
                panel.plot(x, y, color=f"C{index}", linestyle=dashes, linewidth=1, label=label)
                panel.fill_between(x, y - band, y + band, facecolor=f"C{index}", alpha=0.2)

        # The legend hangs below the panels, and the picture grows to hold it.
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
        columns = max(1, 110 // (max(map(len, groups)) + 8))  # a line holds some 110 letters
        for text in figure.legend(handles=panels[0].lines, ncols=columns, **place).get_texts():
            text.set_parse_math(False)  # a $ in a file name is not TeX
        figure.savefig(path, bbox_inches="tight", dpi=300, metadata={"Creator": CREATOR})
