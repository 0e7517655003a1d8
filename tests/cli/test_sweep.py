"""`sweep`, and `make compare`, which calls it."""

import csv
import json
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from llmcupy import VERSION
from llmcupy.data import dataset
from llmcupy.run.cli import compare
from llmcupy.run.cli.flags import parse
from llmcupy.run.cli.sweep import grid
from llmcupy.run.folder import RunFolder

from ..helpers.running import (
    ROOT,
    TINY,
    assert_same_run,
    before_each_call,
    call,
    contents,
    logged,
    refusal,
    saved_steps,
    workspace,  # noqa: F401
)

SWEEP = f"sweep {TINY} -x 4 -v 2 -o study"


def sweep(line="", status=0):
    return call(SWEEP, *shlex.split(line), status=status)


def results(*columns):
    with open("study/results.csv", encoding="utf-8", newline="") as table:
        rows = list(csv.DictReader(table))
    return [" ".join(row[name] for name in columns) for row in rows] if columns else rows


def trained(shown):
    """How many runs a sweep went into."""
    return sum(line.startswith("run ") for line in shown.stderr.splitlines())


def test_a_grid_gives_the_runs_of_the_command_and_their_table(monkeypatch):
    texts = []
    before_each_call(monkeypatch, dataset, "open_data", lambda *_: texts.append(1))
    shown = sweep("--vary attention softmax 'relu(s) / n' --seeds 1 2 --vary -l 3e-3 1e-2")
    assert texts == [1]
    rows = results()
    columns = "attention learning_rate seed status val_loss seconds folder val_accuracy parameters"
    assert " ".join(rows[0]) == columns
    assert results("seed", "attention", "learning_rate", "status") == [
        f"{seed} {attention} {rate} finished"
        for seed in (1, 2)
        for attention in ("softmax", "relu(s) / n")
        for rate in ("3e-3", "1e-2")
    ]
    last = Path("study", rows[6]["folder"])
    assert last.name.startswith("relu-s-n_3e-3_2_")
    call(f"{TINY} -x 4 -v 2 --attention relu(s)/n -l 3e-3 --seed 2 -o alone")
    assert_same_run(last, "alone")
    assert float(rows[6]["val_loss"]) == logged(last, "val_loss")[-1][1]
    assert float(rows[6]["seconds"]) == pytest.approx(compare.read_run(last).seconds, abs=1e-3)

    assert shown.stdout == call("compare study").stdout and Path("study/compare.png").exists()
    (first,) = (line for line in shown.stdout.splitlines() if line.endswith("(first)"))
    assert first.startswith("-l 3e-3 --attention softmax ")
    assert len(shown.stdout.splitlines()) == 5


@pytest.mark.parametrize(
    ("value", "first", "own"),
    [
        ("-abs(s)", "-abs(s)", ""),
        ("relu2 --temperature 2", "relu2", "--temperature 2"),
        ("relu2 -l 1e-3 -k linear", "relu2", "-l 1e-3 -k linear"),
        ("s -b * 2 --learn b=1 --mlp 'x * x'", "s -b * 2", "--learn b=1 --mlp 'x * x'"),
        ("s -b if j < i else 0", "s -b if j < i else 0", ""),
    ],
)
def test_a_value_may_start_with_a_dash_and_bring_flags(value, first, own):
    given = parse(["sweep", "--vary", "attention", "relu", value, "-x", "3", "-o", "study"])[1]
    assert given.flags["steps"] == 3
    _, (row, point) = grid(given.axes)
    assert (row, point) == (
        {"attention": value},
        parse(["--attention", first, *shlex.split(own)])[1],
    )


def test_formulas_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    shutil.copy("text.txt", "=1+1.txt")
    Path("@é.txt").write_text("other words " * 50)
    sweep("--vary attention -1*s/n +s/n --vary -m -1 --vary -i =1+1.txt @é.txt --vary -c +1e-1")
    assert results("attention", "val_batches", "train_data", "weight_decay")[::3] == [
        "'-1*s/n -1 '=1+1.txt +1e-1",
        "'+s/n -1 '@é.txt +1e-1",
    ]
    assert all(name.isascii() and name[0].isalnum() for name in results("folder"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--vary attention relu 'relu(s'", "with --attention 'relu(s': "),
        ("--vary heads 2 3", "with --heads 3: --width 16 must be a multiple"),
        ("--vary train-data text.txt gone.txt", "gone.txt"),
        ("--vary learning-rate 1e-3 fast", "must be a finite number above 0, not 'fast'"),
        ("--vary rate 1e-3", "unknown flag --rate"),
        ("--vary attention relu --rate 3", "unknown flag --rate"),
        ("--vary attention", "--vary attention needs values"),
        ("--vary -l 1e-3 --vary learning-rate 1e-2", "--learning-rate is varied twice"),
        ("--vary attention 'relu -l 1' --vary -l 1e-2", "--learning-rate is varied twice"),
        ('--vary attention "relu --mlp \'x"', "No closing quotation"),
        ("--vary dtype fp32 fp8 -t 15", "with --dtype fp8: --dtype fp8 needs multiples of 16"),
        ("--vary -h 0 1 --hellaswag text.txt", "with -h 1: text.txt"),
        ("--seeds 1 -v 0", "a sweep compares losses"),
    ],
)
def test_every_entry_is_checked_before_the_first_trains(line, message):
    assert message in sweep(line, status=2).stderr
    assert not Path("study").exists()


def test_a_prompt_is_checked_before_the_first_entry_trains():
    Path("train.bin").write_bytes(bytes([1, 0, 2, 0] * 200))
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 8}))
    line = "sweep -i train.bin -j train.bin -x 2 --device cpu -o study --vary prompt 1 word"
    assert "with --prompt word: this model has no known tokenizer" in refusal(line)
    assert not Path("study").exists()


def test_a_repeated_entry_trains_once():
    shown = sweep("--vary attention relu2 'relu(s)**2/(1+sum) --temperature 4' --seeds 1 1")
    assert results("attention", "seed") == ["relu2 1"]
    assert "which repeats --seed 1 --attention relu2" in shown.stderr


def test_a_run_that_diverges_is_recorded_once_and_the_rest_go_on():
    line = "--vary learning-rate 1e30 10 1e-2"
    shown = sweep(line)
    assert results("status") == ["diverged", "diverged", "finished"]
    assert [bool(loss) for loss in results("val_loss")] == [False, False, True]
    assert shown.stdout.count("set aside") == 2 and "a lower -l" in shown.stderr
    assert trained(sweep(line)) == 0


@pytest.mark.parametrize("save", [0, 1])
@pytest.mark.parametrize(
    ("number", "record", "second"),
    [(signal.SIGTERM, (1, "loss"), "stopped"), (signal.SIGINT, (4, "val_loss"), "finished")],
)
def test_the_same_line_goes_on_after_a_signal(save, number, record, second, monkeypatch):
    add = RunFolder.add

    def interrupt(folder, **row):
        add(folder, **row)
        if folder.record.settings.seed == 2 and row["step"] == record[0] and record[1] in row:
            signal.raise_signal(number)

    line = f"--seeds 1 2 3 --save {save}"
    with monkeypatch.context() as patched:
        patched.setattr(RunFolder, "add", interrupt)
        sweep(line, status=128 + number)
    assert results("status") == ["finished", second, "stopped"]
    assert ("set aside" in call("compare study").stdout) == (second == "stopped")
    first, middle, _ = folders = [Path("study", name) for name in results("folder")]
    before = contents(first)

    assert trained(sweep(line)) == 1 + (second == "stopped")
    assert results("status") == ["finished"] * 3 and contents(first) == before
    assert sorted(log.parent for log in Path("study").glob("*/main.log")) == sorted(folders)
    call(f"{TINY} -x 4 -v 2 --seed 2 -o unbroken")
    assert logged(middle) == logged("unbroken") and bool(saved_steps(middle)) == save


def test_a_wider_grid_trains_only_what_is_new():
    sweep("--vary attention relu2 --seeds 1")
    old = results("folder", "val_loss", "seconds")
    Path("text.txt").rename("moved.txt")
    line = "-i moved.txt --seeds 1 --vary attention softmax relu2 --vary learning-rate 0.01 3e-3"
    assert trained(sweep(line)) == 3
    assert results("folder", "val_loss", "seconds")[2:3] == old


@pytest.mark.parametrize(
    "change", ["--optimizer muon", "-x 6", "-m 1", "-v 1", "-b 1 -d 32", "--watch 1", ""]
)
def test_changed_settings_or_data_never_pass_for_old_results(change):
    sweep()
    old, text = results(), Path("text.txt").read_bytes()
    if not change:
        Path("text.txt").write_bytes(text.replace(b"cat", b"rat"))
    shown = sweep(change)
    assert trained(shown) == 1 and len(shown.stdout.splitlines()) == 2
    assert results("folder") != [old[0]["folder"]]
    Path("text.txt").write_bytes(text)
    assert trained(sweep()) == 0 and results() == old


@pytest.mark.parametrize("axis", ["batch 1 4", "seq 8 32", "attention relu 'relu2 -b 1'"])
def test_the_runs_of_a_sweep_are_scored_on_the_same_tokens(axis):
    shown = sweep(f"-d 64 -m 1 --vary {axis}")
    first, second = (compare.read_run(Path("study", name)) for name in results("folder"))
    assert first.record.data == second.record.data and "warning" not in shown.stderr
    if axis.startswith("batch"):  # which changes only the rounding
        assert first.losses() == pytest.approx(second.losses(), abs=1e-4)
    assert trained(sweep(f"-d 64 -m 1 --vary {axis}")) == 0


def test_a_larger_batch_joins_a_study_on_the_tokens_that_it_has():
    sweep("-d 64 -m 1 --vary batch 1 2")
    assert trained(sweep("-d 64 -m 1 --vary batch 4 1 2")) == 1
    losses = [float(loss) for loss in results("val_loss")]
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-4)


def test_losses_on_other_tokens_get_a_table_of_their_own():
    Path("other.txt").write_text("other words " * 90)
    lines = sweep("--vary -j text.txt other.txt --vary -l 1e-3 1e-2").stdout.splitlines()
    assert [line.startswith("settings") for line in lines] == [True, False, False] * 2
    assert all("text.txt" in line for line in lines[1:3])
    assert sum(line.endswith("(first)") for line in lines) == 2


def test_an_edit_to_the_trainer_never_passes_for_old_results(monkeypatch):
    sweep()
    old = results("folder")
    with monkeypatch.context() as edited:
        edited.setattr("llmcupy.run.start.code_checksum", lambda: "edited")
        assert trained(sweep()) == 1 and results("folder") != old
    assert trained(sweep()) == 0 and results("folder") == old


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("name", ["results.csv", "compare.png"])
def test_a_sweep_replaces_no_file_of_the_users(name, begun):
    Path("study").mkdir()
    if begun:
        sweep()
    Path("study", name).write_text("name,mark\nmine,1\n")
    before = contents("study")
    assert name in refusal(SWEEP) and contents("study") == before


def test_a_study_from_before_pictures_were_marked_goes_on():
    sweep()
    (path,) = Path("study").glob("*/settings.json")
    stored = json.loads(path.read_text())
    del stored["code"]
    path.write_text(json.dumps(stored))
    Path("study/compare.png").write_bytes(b"\x89PNG")
    assert trained(sweep()) == 0


def test_a_run_of_a_release_is_taken_up():
    shutil.copytree(ROOT / "tests/fixtures/run-6b7d3dc", ".", dirs_exist_ok=True)
    shutil.copytree("run", "study/old")
    words = json.loads(Path("run/settings.json").read_text())["words"].values()
    shown = call("sweep", *shlex.split(" ".join(words)), "-o", "study")
    assert trained(shown) == 0 and results("folder", "status") == ["old finished"]


def test_runs_that_were_not_saved_are_trained_again_only_to_be_saved():
    sweep("--save 0")
    assert trained(sweep()) == 1 and saved_steps(Path("study", *results("folder"))) == [4]
    assert trained(sweep("--save 0")) == 0


def test_a_folder_holds_one_sweep_at_a_time():
    with RunFolder() as other:
        other.claim("study", resume=True)
        assert "another run is using study" in refusal(SWEEP)


def test_the_help_has_a_sweeps_own_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["sweep", "-h"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "-1 last (default: 0)" in shown and "Presets" in shown and "runs/" not in shown


def test_the_version_is_shown_and_stored(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--version"])
    assert capsys.readouterr().out == f"llmcupy {VERSION}\n"
    call(f"{TINY} -x 1 -o run")
    assert json.loads(Path("run/settings.json").read_text())["version"] == VERSION


def make_compare(*variables):
    here = Path.cwd()
    flags = f"{TINY} -i {here / 'text.txt'} -x 4"
    variables += (f"PYTHON={sys.executable}", f"ARGS={flags}", f"OUT={here / 'study'}", "SEEDS=1")
    command = ["make", "-s", "--assume-old=.venv/installed", "compare", *variables]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_compare_passes_formulas_whole_and_takes_up_only_runs_of_its_settings():
    call(f"{TINY} -x 4 -r 0 --seed 1 -o study/softmax-1")
    call(f"{TINY} -x 4 -r 1 --temperature 3 --optimizer muon --seed 1 -o study/relu-1")
    wild = "sigmoid(a * s) --learn a=1 -l 1e30"
    shown = make_compare(f"ATTENTIONS=softmax relu '{wild}' s*1/n", "RELU_ARGS=--temperature 3")
    assert results("attention") == ["softmax", "relu --temperature 3", wild, "s*1/n"]
    assert results("status") == ["finished", "finished", "diverged", "finished"]
    softmax, relu, *_ = results("folder")
    assert softmax == "softmax-1" and relu != "relu-1" and trained(shown) == 3
    assert Path("study/compare.png").read_bytes().startswith(b"\x89PNG")
