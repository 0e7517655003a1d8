"""`compare`."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from llmcupy.run.cli.plots import draw_comparison

from ..helpers.running import TINY, call, logged, refusal, workspace  # noqa: F401


def table(text):
    return [re.split(r"\s{2,}", line) for line in text.splitlines()]


def test_the_figures_of_runs_with_known_curves():
    runs = {
        "a": ("-r 0 --seed 1", 32, [5, 3, 2]),
        "b": ("-r 0 --seed 2", 32, [5, 2, 2.5]),
        "c": ("-r 1 --relu-alpha 0", 64, [5, 4, 3]),
    }
    for name, (flags, speed, losses) in runs.items():
        call(f"{TINY} -x 20 --temperature 1 {flags} -o {name}")
        records = [
            {"step": step, "loss": 1, "tokens_per_s": speed if step else 1} for step in range(20)
        ]
        records += [{"step": 10 * index, "val_loss": loss} for index, loss in enumerate(losses)]
        Path(name, "metrics.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records)
        )
    shown = call("compare a b c a/ -o curves.png", pictures=True)
    assert table(shown.stdout) == [
        [
            "settings",
            "runs",
            "final loss",
            "best loss",
            "tokens/s",
            "seconds to 3.0000",
            "difference",
        ],
        ["-r 0", "2", "2.2500 ± 0.3536", "2.0000 ± 0.0000", "32 ± 0", "8.33 ± 2.36", "(first)"],
        ["-r 1 --relu-alpha 0", "1", "3.0000", "3.0000", "64", "10.00", "no shared seed"],
    ]
    assert "warning" not in shown.stderr and Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_runs_that_do_not_compare():
    Path("other.txt").write_text("other words " * 50)
    for name, flags in {"a": "", "fewer": "-m 1", "other": "-i other.txt", "blind": "-v 0"}.items():
        call(f"{TINY} -x 2 {flags} -o {name}")
    assert "different validation tokens" in call("compare a fewer").stderr
    assert "different training data" in call("compare a other").stderr
    assert "blind has no validation" in refusal("compare a blind")
    assert "-o a.txt must" in refusal("compare a -o a.txt")
    assert "nowhere is not the folder" in refusal("compare a nowhere")


def test_diverged_runs_are_set_aside_and_rows_go_by_loss():
    for rate in ("1e-4", "1e-2", "10"):
        call(f"{TINY} -x 20 -v 5 -l {rate} -o {rate}")
    call(f"{TINY} -x 20 -v 5 -l 1e30 -o 1e30", status=1)
    _, fast, slow, high, infinite = table(call("compare 10 1e-4 1e30 1e-2").stdout)
    assert [fast[0], slow[0]] == ["-l 1e-2", "-l 1e-4"]
    assert slow[-2] != "0.00"
    assert high[0].startswith("set aside: 10, with -l 10, diverged, from a loss of 5.")
    assert infinite[0].startswith("set aside: 1e30, with -l 1e30, diverged at step")
    assert call("compare 1e30").stdout.startswith("set aside")


@pytest.mark.parametrize(
    ("lines", "fault"),
    [(0, "at step 0 of 6"), (5, "at step 3 of 6"), (8, "with no validation at step 6")],
)
def test_an_unfinished_run_is_set_aside(lines, fault):
    for seed in (1, 2):
        call(f"{TINY} -x 6 -v 3 --seed {seed} -o {seed}")
    log = Path("2/metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:lines]))
    _, row, (aside,) = table(call("compare 1 2").stdout)
    assert row[1:3] == ["1", f"{logged('1', 'val_loss')[-1][1]:.4f}"]
    assert aside.startswith("set aside: 2") and aside.endswith(f"unfinished, {fault}")


def labels(*lines, old=False):
    """Of a run for each line. `old` runs lack the typed words, as those of the releases do."""
    for index, line in enumerate(lines):
        call(f"{TINY} -x 1 -o {index}", *shlex.split(line))
        if old:
            stored = json.loads(Path(f"{index}/settings.json").read_text())
            del stored["words"]
            Path(f"{index}/settings.json").write_text(json.dumps(stored))
    rows = table(call("compare", *range(len(lines))).stdout)[1:]
    return {row[0] for row in rows}


@pytest.mark.parametrize(
    "lines",
    [
        ["--attention relu2", "--attention 'relu( s )**2/(sum+1.0)' --temperature 4"],
        ["--attention consmax", "--attention exp(s-b)/g --learn g=100,b=2"],
        ["-r 0", "--attention softmax(s) --relu-alpha 0 -e d6"],
    ],
)
def test_one_attention_in_two_spellings_is_one_row(lines):
    assert labels(*lines) == {"(all alike)"}


@pytest.mark.parametrize(
    "lines",
    [
        ["--attention softmax", "-r 1", "--attention 'relu(s) / n' --temperature 2"],
        ["--optimizer muon", "--weight-decay 3e-3", "--dtype fp8"],
        ["--layers 1", "--layers 3"],
    ],
)
def test_labels_are_what_was_typed(lines):
    assert labels(*lines) == set(lines)


def test_a_flag_that_one_run_left_out_is_labelled_with_its_value():
    assert labels("", "--optimizer muon") == {"--optimizer adamw", "--optimizer muon"}


def test_the_labels_of_older_runs_spell_out_what_differs():
    shown = labels("", "-r 1", "--attention relu2 --temperature 2 -e d6", old=True)
    assert shown == {
        "--attention softmax --temperature 1.0",
        "--attention relu --relu-alpha 0.5 --temperature 4.0",
        "--attention relu2 --temperature 2.0",
    }


def test_a_run_that_never_improves_sets_no_common_loss():
    call(f"{TINY} -x 20 -v 5 -o good")
    call(f"{TINY} -x 20 -v 5 -l 1e-30 -o idle")
    header, _, idle = table(call("compare idle good").stdout)
    assert header[-2] == f"seconds to {logged('good', 'val_loss')[-1][1]:.4f}"
    assert idle[-2] == "never"


def test_states_of_one_model_folder_are_told_apart():
    call(f"{TINY} -x 2 -o base")
    call(f"{TINY} -e base -x 2 --seed 1 -o early")
    call(f"{TINY} -e base -x 1 --seed 2 -o also")
    call(f"{TINY} -x 9 -y 1 -o base")
    call(f"{TINY} -e base -x 2 --seed 2 -y 1 -o also")  # keeps the fingerprint that it began with
    call(f"{TINY} -e base -x 2 --seed 3 -o late")
    _, late, early = table(call("compare early also late").stdout)
    assert (late[1], early[1]) == ("1", "2") and late[0].startswith("weights ")


def test_a_long_legend_leaves_the_curves_free(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **options: figures.append(figure))
    curve = [{"tokens": step, "seconds": step, "val_loss": 5 - step} for step in range(3)]
    draw_comparison({f"-l {rate}": [curve] for rate in range(50)}, Path("many.png"))
    (figure,) = figures
    figure.draw_without_rendering()
    legend = figure.legends[0]
    assert len(legend.get_texts()) == 50
    assert not any(legend.get_window_extent().overlaps(panel.bbox) for panel in figure.axes)


def with_log(name, flags, losses, speeds=(32,) * 4):
    """A run of four steps of 32 tokens, which validates at the start, the middle and the end."""
    call(f"{TINY} -x 4 {flags} -o {name}")
    steps = [{"step": step, "loss": 1, "tokens_per_s": x} for step, x in enumerate(speeds)]
    first, middle, last = ({"step": 2 * k, "val_loss": x} for k, x in enumerate(losses))
    records = [first, *steps[:2], middle, *steps[2:], last]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records))


def test_the_difference_is_from_the_first_group_and_paired_by_seed():
    finals = {"a1": 3, "a2": 4, "b2": 3.7, "b1": 2.9, "c2": 4.5, "c3": 1}
    for name, loss in finals.items():
        with_log(name, f"-u {'abc'.index(name[0])} --seed {name[1]}", [6, 5, loss])
    assert [(row[0], row[-1]) for row in table(call("compare", *finals).stdout)[1:]] == [
        ("-u 2", "+0.5000 (1 paired)"),
        ("-u 1", "-0.2000 ± 0.1414"),
        ("-u 0", "(first)"),
    ]


def test_seconds_are_the_sum_of_the_steps_but_for_those_that_compile():
    with_log("run", "", [6, 5, 4], speeds=[1, 32, 2, 16])  # the median step is 9 tokens/s
    assert table(call("compare run").stdout)[1][5] == f"{32 / 9 + 1 + 16 + 2:.2f}"

    call(f"{TINY} -x 2 -o resumed")
    with_log("resumed", "-y 1", [6, 5, 4], speeds=[1, 32, 2, 16])
    assert table(call("compare resumed").stdout)[1][5] == f"{32 / 9 + 1 + 32 / 9 + 2:.2f}"


def test_a_group_is_drawn_as_its_mean_in_a_band_at_the_width_of_a_page(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **options: figures.append(figure))
    names = ["tokens", "seconds", "val_loss"]
    one = [(0, 0, 9), (10, 1, 4), (20, 2, 3)]
    other = [(0, 0, 9), (5, 1, 8), (10, 3, 6), (20, 6, 3)]  # validated more often
    runs = [[dict(zip(names, point, strict=True)) for point in run] for run in (one, other)]
    draw_comparison({"both": runs}, Path("both.png"))
    tokens, seconds = figures[0].axes
    assert [line.get_xydata().tolist() for line in tokens.lines] == [[[10, 5], [20, 3]]]
    assert [line.get_xydata().tolist() for line in seconds.lines] == [[[2, 5], [4, 3]]]
    heights = tokens.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(heights), [3, 5 - 2**0.5, 5 + 2**0.5])
    assert figures[0].get_figwidth() == 6.5
