"""Loss curves. As a script it redraws a run's loss.png, so that training never waits for that."""

import json
import os
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

Record = dict[str, Any]
Curve = tuple[Sequence[float], Sequence[float]]
MAX_POINTS = 2000  # of a training curve: more than the picture has pixels across
REST = 20  # after a drawing, the script ignores requests for this many times as long
CREATOR = "Drawn by llmcupy"  # in each picture's metadata, where it can be read as plain bytes


def is_foreign(path: Path) -> bool:
    """Whether something is there that we did not draw."""
    is_ours = path.is_file() and CREATOR.encode() in path.read_bytes()
    return os.path.lexists(path) and not is_ours


def redraw_file(figure: Any, path: Path) -> None:
    """A viewer never sees half of it. Releases up to 0.3.0 left no mark but the picture's size."""
    size = struct.pack(">II", *figure.canvas.get_width_height())
    if is_foreign(path) and path.read_bytes()[16:24] != size:
        raise ValueError(f"{path} is not ours to replace")
    partial = path.with_name(f".{path.name}")
    figure.savefig(partial, metadata={"Creator": CREATOR})
    os.replace(partial, path)


def curve(records: list[Record], x: str, y: str) -> Curve:
    points = [record for record in records if y in record]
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


def draw_run(folder: Path) -> None:
    *lines, _ = (folder / "metrics.jsonl").read_bytes().split(b"\n")  # the last may be half written
    records = [json.loads(line) for line in lines]
    figure, (panel,) = new_figure(["step"], "loss (nats per token)")
    steps, losses = curve(records, "step", "loss")
    panel.plot(thinned(steps), thinned(losses), linewidth=0.8, alpha=0.6, label="training")

    steps, losses = curve(records, "step", "val_loss")
    if losses:
        panel.plot(
            steps, losses, "o-" if len(steps) < 60 else "-", markersize=4, label="validation"
        )
        loss, step = min(zip(losses, steps, strict=True))
        panel.plot(step, loss, "k*", markersize=11, label=f"best: {loss:.4f} at step {step}")

    steps, accuracies = curve(records, "step", "hellaswag")
    if accuracies:
        right = panel.twinx()
        right.plot(steps, accuracies, "C2.--")
        right.set_ylabel("HellaSwag accuracy", color="C2")

    panel.set_title(json.loads((folder / "settings.json").read_bytes())["attention"], fontsize=10)
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend()
    redraw_file(figure, folder / "loss.png")
    if watched := [record for record in records if "layer" in record]:
        draw_watched(watched, folder)


def draw_watched(records: list[Record], folder: Path) -> None:
    from matplotlib import colormaps, figure

    names = [name for name in records[-1] if name not in ("step", "layer")]
    last = max(record["layer"] for record in records)
    picture = figure.Figure(figsize=(14, 8), layout="constrained")
    picture.suptitle(f"from layer 0, in purple, to layer {last}, in yellow")
    for place, name in enumerate(names, 1):
        panel = picture.add_subplot((len(names) + 3) // 4, 4, place, title=name, xlabel="step")
        for layer, colour in enumerate(colormaps["viridis"](np.linspace(0, 1, last + 1))):
            own = [record for record in records if record["layer"] == layer]
            panel.plot(*curve(own, "step", name), ".-", color=colour)
    redraw_file(picture, folder / "watch.png")


def draw_comparison(groups: dict[str, list[list[Record]]], path: Path) -> None:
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


@contextmanager
def live(folder: Path) -> Iterator[Callable[[], None]]:
    """A function that has loss.png redrawn. The script ends when we do, even by a kill."""

    def redraw() -> None:
        assert process.stdin
        with suppress(OSError):  # a lost picture is no reason to lose the run
            process.stdin.write(b"\n")

    # Ctrl-C must not reach the script: it gets a session of its own, or on Windows a group.
    with subprocess.Popen(
        [sys.executable, __file__, str(folder)],
        bufsize=0,
        stdin=subprocess.PIPE,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    ) as process:
        yield redraw


def try_to_draw(folder: Path) -> None:
    try:
        draw_run(folder)
    except (OSError, ValueError) as error:
        with suppress(OSError):
            print(f"warning: a picture was not redrawn: {error}", file=sys.stderr)


def serve(folder: Path) -> None:
    """Draw on each request from standard input, unless resting, and once more at its end."""
    new_figure(["step"], "")  # loads matplotlib, which is no part of a drawing's time
    rested = 0.0
    while os.read(0, 65536):  # requests that piled up make one drawing
        began = time.monotonic()
        if began >= rested:
            try_to_draw(folder)
            rested = began + REST * (time.monotonic() - began)
    try_to_draw(folder)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
