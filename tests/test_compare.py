"""`compare` and `make compare`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .running import ROOT, TINY, call, logged, refusal, workspace  # noqa: F401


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
    shown = call("compare a b c a/ -o curves.png")
    assert table(shown.stdout) == [
        ["settings", "runs", "final loss", "best loss", "tokens/s", "seconds to 3.0000"],
        ["-r 0", "2", "2.2500 ± 0.3536", "2.0000 ± 0.0000", "32 ± 0", "8.33 ± 2.36"],
        ["-r 1 --relu-alpha 0.0", "1", "3.0000", "3.0000", "64", "10.00"],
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


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_compare_picks_up_where_it_stopped(tmp_path):
    flags = f"{TINY} -i {tmp_path / 'text.txt'} -x 4"
    call(f"{flags} -r 0 --seed 1 -o out/softmax-1")
    before = logged("out/softmax-1", "tokens_per_s")
    variables = [f"PYTHON={sys.executable}", f"ARGS={flags}", f"OUT={tmp_path / 'out'}", "SEEDS=1"]
    command = ["make", "-s", "--assume-old=.venv/installed", "compare", *variables]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [row[0][:4] for row in table(shown)[-2:]] == ["-r 0", "-r 1"]
    assert logged("out/softmax-1", "tokens_per_s") == before and Path("out/compare.png").exists()
