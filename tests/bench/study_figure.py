"""Draws the figure of docs/relu-study.md from the table beside it.

python -m tests.bench.study_figure docs/relu-study.csv docs/relu-study.png

A column's number is the end of a stretch that begins at half of it. Under it stands the loss at
those positions or, for the keys, the percentage of right answers at those distances.
"""

import csv
import sys

from matplotlib.figure import Figure

BASELINE = "alibi with QK-norm"
TRAINED_LENGTH = {"books": 1024, "Python": 1024, "keys": 8192}


def read_curves(path):
    """For each kind of data and each attention, its value at the end of each stretch."""
    curves = {}
    with open(path, newline="") as table:
        for row in csv.DictReader(table):
            data, attention = row.pop("data"), row.pop("attention")
            curve = {int(end): float(value) for end, value in row.items() if value}
            curves.setdefault(data, {})[attention] = curve
    return curves


def draw(curves):
    figure = Figure(figsize=(10.5, 3.9), dpi=110, layout="constrained")
    lines = {}  # an attention has one colour in all panels
    for panel, (data, group) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        if data == "keys":
            panel.set(title="Reach", xlabel="distances up to", ylabel="answers right, %")
        else:
            panel.set(title=f"Loss by position: {data}", xlabel="positions up to")
            panel.set_ylabel(f"loss above {BASELINE}")
        for attention, curve in group.items():
            values = list(curve.values())
            if data != "keys":  # each stretch holds other text, so only differences can be compared
                values = [curve[end] - group[BASELINE][end] for end in curve]
            colour = lines[attention].get_color() if attention in lines else f"C{len(lines)}"
            style = "o-" if attention.startswith("relu") else "s--"
            (lines[attention],) = panel.plot(list(curve), values, style, color=colour, markersize=4)
        ticks = list(group[BASELINE])[::2]
        panel.set_xscale("log", base=2)
        panel.set_xticks(ticks, map(str, ticks))
        panel.axvspan(ticks[0], TRAINED_LENGTH[data], color="0.92", zorder=0)
        panel.grid(alpha=0.3)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    table_path, picture_path = sys.argv[1:]
    draw(read_curves(table_path)).savefig(picture_path)
