"""Flags, bad input, and the subcommands that join the data and the model."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llmcupy.kernels.formula.names import NAMED
from llmcupy.run.cli.flags import COMMANDS, parse
from llmcupy.run.cli.terminal import write
from llmcupy.run.settings import FLAGS

from ..helpers.running import (
    ROOT,
    TINY,
    call,
    flags_in,
    launch,
    logged,
    refusal,
    stored_flags,
    workspace,  # noqa: F401
    write_shard,
)


def test_values_are_taken_as_they_are_and_the_last_flag_wins():
    assert flags_in("-b 2 --batch=3 -x -1 -nk 2") == {"batch": 3, "steps": -1, "keep": 2}
    for prompt in ["-h", "--", "-1 = x", "", " a\n"]:
        _, given = parse(["sample", "--prompt", prompt, "-e", "run"])
        assert given.flags == {"prompt": prompt, "model": "run"}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_has_every_flag_and_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([command, "-h"])
    shown = capsys.readouterr().out
    _, example, required, optional = COMMANDS[command]
    assert example in shown and parse([command, *example.split()])[0] == command
    names = set(f"{required} {optional}".split()) - {"paths"}
    assert all(f"{FLAGS[name].long} " in shown for name in names)
    assert "attention" not in names or all(name in shown for name in NAMED)


@pytest.mark.parametrize(("line", "missing"), [("sample", "-e"), ("prepare -o out", "a path")])
def test_a_subcommand_names_what_it_needs(line, missing):
    assert f"needs {missing}" in refusal(line)


def test_the_manual_has_every_flag():
    manual = (ROOT / "docs/command-line.md").read_text()
    assert [name for name in FLAGS if f"`{FLAGS[name]}`" not in manual] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-r 2", "recompute"),
        ("-pn 8", "drop -pn"),
        ("-z", "-z needs a value"),
        ("-b --", "not '--'"),
        ("-b4", "unknown flag -b4"),
        ("--temp 2", "unknown flag --temp"),
        ("-b", "-b"),
        ("-b 0", "-b"),
        ("-t -5", "-t"),
        ("-l nan", "-l"),
        ("-l -1e-3", "above 0"),
        ("-c inf", "-c"),
        ("-x -2", "-x"),
        ("-m 0", "-m"),
        ("-k step", "cosine or linear"),
        ("--temperature 0", "--temperature"),
        ("--layers 1000000000", "--layers"),
        ("--heads 3", "multiple of --heads"),
        ("-d 40", "use -d 32 or -d 64"),
        ("-d 48", "or -b 1"),
        ("-d 3200000000000", "-d is at most"),
        ("-b 200", "needs 3,201"),
        ("--dtype bf16", "bf16 needs a GPU"),
        ("-e d13", "-e d13"),
        ("-e text.txt", "-i"),
        ("-i missing*.bin", "no file matches missing*.bin"),
        ("-i empty.bin", "empty.bin is empty"),
        ("-i page.bin", "HTML"),
        ("-j pointer.bin", "Git LFS"),
        ("-i short.bin", "short.bin is cut short"),
        ("-i wide.bin", "wide.bin: token 257 has id 257"),
        ("-o text.txt/run", "cannot write to text.txt/run"),
        ("-o text.txt", "cannot write to text.txt"),
        ("-y 1", "needs -o"),
        ("--width 8192 --layers 1000", "not even -b 1 fits"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(flags, words):
    write_shard("wide.bin", range(300))
    Path("short.bin").write_bytes(Path("wide.bin").read_bytes()[:-10])
    Path("empty.bin").touch()
    Path("page.bin").write_text("<!DOCTYPE html><html>404 Not Found</html>")
    Path("pointer.bin").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    )
    assert words in refusal(f"{TINY} {flags}")
    assert not list(Path().glob("runs/*"))


def test_the_batch_that_a_memory_refusal_names_is_the_largest_that_runs(monkeypatch):
    monkeypatch.setattr("llmcupy.kernels.runtime.host.Host.memory", lambda ops: (3 << 20, 8 << 20))
    line = f"{TINY} -x 1 -d 1920"
    batch = int(
        re.search(r"of host memory and .* is free: -b (\d+) fits", refusal(f"{line} -b 120"))[1]
    )
    call(f"{line} -b {batch}")
    larger = next(size for size in range(batch + 1, 121) if 120 % size == 0)
    assert f"-b {batch} fits" in refusal(f"{line} -b {larger}")


def test_flags_that_do_not_suit_a_loaded_model():
    call(f"{TINY} -x 0 --rope 0 -o base")
    assert "-t 17 is beyond" in refusal(f"{TINY} -e base -t 17")
    assert "-t 17 is beyond" in refusal("eval -e base -j text.txt -t 17 --device cpu")
    assert "--layers" in refusal(f"{TINY} -e base --layers 3")
    assert "--tokenizer" in refusal(f"{TINY} -e base --tokenizer gpt2")
    assert "a model, not data" in refusal(f"{TINY} -i base/step_000000.safetensors")


def test_prepared_shards_train_like_the_text():
    assert "-i shards" in call("prepare text.txt --tokenizer bytes -o shards").stdout
    call(f"{TINY} -x 3 -o text")
    call(f"{TINY} -x 3 -o prepared -i shards")
    assert logged("text") == logged("prepared") and logged("text", "val_loss") == logged(
        "prepared", "val_loss"
    )


def score(model):
    shown = call(f"eval -e {model} -j text.txt --tokenizer bytes --device cpu").stdout
    loss, perplexity, count = re.fullmatch(
        r"loss (.*), perplexity (.*), over (.*) tokens\n", shown
    ).groups()
    assert float(perplexity) == pytest.approx(np.exp(float(loss)), abs=0.01) and count == "2,500"
    return float(loss)


@pytest.mark.parametrize("target", ["hf", "llmc"])
def test_an_export_scores_like_its_source_or_is_refused(target):
    call(f"{TINY} -x 20 --rope 0 --temperature 2 -o run")
    call(f"export -e run --format {target} -o out")
    assert score("out") == pytest.approx(score("run"), abs=2e-5)
    assert "-o" in refusal(f"export -e run --format {target} -o out")
    for flags, reason in [("-r 1 --rope 0", "ReLU"), ("-r 0", "rotary")]:
        call(f"{TINY} -x 3 {flags} -o {reason}")
        line = f"export -e {reason} --format {target} -o {reason}-out"
        if target == "hf":
            call(line)
            assert score(f"{reason}-out") == pytest.approx(score(reason), abs=2e-5)
        else:
            assert reason in refusal(line) and not Path(f"{reason}-out").exists()


def test_hellaswag_takes_the_lowest_mean_loss():
    call(f"{TINY} -x 60 -o run")
    endings = [
        "QZ",
        "XJ#@ Q",
        "the cat sat on a mat. the dog",
        "9",
    ]  # the likely one has the highest total loss
    examples = [{"ctx": "a cat sat on", "endings": endings, "label": label} for label in (2, 2, 0)]
    Path("swag.jsonl").write_text("\n".join(map(json.dumps, examples)))
    assert (
        "accuracy 0.6667 (2 of 3)" in call("eval -e run --hellaswag swag.jsonl --device cpu").stdout
    )


def test_a_folder_is_searched_once():
    Path("books").mkdir()
    Path("books/a.txt").write_text("some words " * 50)
    Path("books/cover.png").write_text("not text")
    assert call(f"{TINY} -i books -x 1 -o run").stderr.count("Leaving out") == 1


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    call(f"{TINY} -x 1 --rope 0 --output=~/run")
    call("export -e ~/run --format llmc --output=~/model.bin")
    assert Path("home/model.bin").exists() and not Path("~").exists()


def test_a_bug_of_ours_is_not_the_mistake_of_the_user(monkeypatch):
    monkeypatch.setattr("llmcupy.run.banner.show", lambda *arguments: int("a bug"))
    assert "LLMCUPY_TRACEBACK" in call(TINY, status=1).stderr
    monkeypatch.setenv("LLMCUPY_TRACEBACK", "1")
    assert "in set_up" in call(TINY, status=1).stderr


@pytest.mark.parametrize("module", ["numpy", "tqdm"])  # of the loop, and of the terminal
def test_ctrl_c_during_the_imports_prints_no_traceback(module):
    Path(f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    assert launch("-h", whole=True, status=130, env=os.environ | {"PYTHONPATH": "."}).stderr == ""


def test_a_sample_spells_out_control_codes(capsys):
    write(sys.stdout, "\x1b[2J\x07\x9b\ra\tb\n")
    assert capsys.readouterr().out == "\\x1b[2J\\x07\\x9b\\x0da\tb\n"


def test_several_samples_that_stop_at_the_end_of_a_document():
    Path("short.jsonl").write_text('{"text": "abc"}\n' * 200)
    call(f"{TINY} -i short.jsonl -x 60 -v 0 -o run")
    line = "sample -e run -g 7 --device cpu --sample-temperature"
    assert call(f"{line} 0").stdout == "abc<|endoftext|>abc\n"
    assert call(f"{line} 0 --samples 2 --stop-at-end 1").stdout == "abc\n---\nabc\n"
    assert len(set(call(f"{line} 9 --samples 3").stdout.split("\n---\n"))) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--relu-alpha 0.3", "--relu-alpha does nothing"),
        ("--relu-alpha 0.3 --attention relu2", "--relu-alpha does nothing"),
        ("-u 3", "-x 2 ends inside the warm-up"),
        ("--optimizer muon", "-x 2 ends inside the warm-up"),
        ("-k linear", "-k does nothing with -q 1"),
        ("-k constant -q 0", "-q does nothing"),
        ("--save 0 -n 1", "-n does nothing"),
        ("--prompt the", "--prompt does nothing"),
        ("-r 1 --relu-alpha 0.3 -u 2 -k linear -q 0 -n 1", None),
    ],
)
def test_a_flag_that_does_nothing_gets_a_warning(flags, words):
    shown = call(f"{TINY} -x 2 {flags}").stderr
    assert f"warning: {words}" in shown if words else "warning" not in shown


@pytest.mark.parametrize("command", ["eval", "sample", "export"])
def test_the_help_of_a_subcommand_offers_nothing_of_training(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "-h"])
    assert not re.search(r"d12|gpt3:|fp8|runs/|1024|part of -i", capsys.readouterr().out)


def test_the_help_shows_the_defaults_that_a_run_gets(capsys):
    with pytest.raises(SystemExit):
        parse(["-h"])
    shown = capsys.readouterr().out
    for index, (flags, case) in enumerate([("", "on a CPU"), ("--optimizer muon", "with Muon:")]):
        preset = flags_in(re.search(rf"{case}.*\n(.*)", shown)[1])
        call(f"-i text.txt --tokenizer bytes --device cpu -x 0 -s 0 {flags} -o {index}")
        for name in ("learning_rate", "warmup", "final_fraction"):
            assert stored_flags(str(index))[name] == preset[name]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("flags", "given"),
    [
        ("", {"relu": 1}),
        ("-r 0", {"relu": 0}),
        ("--attention relu2", {"attention": "relu2"}),
        ("--attention=a*s*b --learn a=1,b=2", {"attention": "a*s*b", "learn": "a=1,b=2"}),
    ],
)
def test_make_train_is_relu_unless_an_attention_is_named(flags, given):
    command = ["make", "-sn", "--assume-old=.venv/installed", "train", f"ARGS={flags}"]
    _, _, *words = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert parse(words)[1].flags == given
