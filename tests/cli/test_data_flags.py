"""The flags that say how data is read reach training, `prepare` and `eval`."""

import io
import json
import shutil
from pathlib import Path

import pytest

from ..helpers.corpora import saved
from ..helpers.running import (
    ROOT,
    TINY,
    assert_same_run,
    call,
    logged,
    refusal,
    workspace,  # noqa: F401
)

DOCUMENTS = [f"the cat sat on {number} mats" for number in range(30)]


def write_lines(name, key):
    Path(name).write_text("".join(json.dumps({key: text}) + "\n" for text in DOCUMENTS))


@pytest.mark.parametrize("source", ["body.jsonl --text-field body", "joined.txt --separator ;;"])
def test_the_same_documents_give_the_same_run(source):
    write_lines("plain.jsonl", "text")
    write_lines("body.jsonl", "body")
    Path("joined.txt").write_text(";;".join(DOCUMENTS))
    call(f"{TINY} -x 4 -v 2 -i plain.jsonl -o plain")
    call(f"{TINY} -x 2 -v 2 -i {source} -o run")
    call("-y 1 -x 4 -o run --device cpu")  # the run remembers how it reads
    assert_same_run("run", "plain")

    call(f"prepare {source} --tokenizer bytes -o shards")
    call(f"{TINY} -x 4 -v 2 -i shards -o prepared")
    assert_same_run("prepared", "plain")
    score = "eval -e run --device cpu -j"
    assert call(f"{score} {source}").stdout == call(f"{score} plain.jsonl").stdout


def test_standard_input(monkeypatch):
    def piped(line):
        text = io.BufferedReader(io.BytesIO(Path("text.txt").read_bytes()))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(text))
        call(line)

    call(f"{TINY} -x 4 -v 2 -o plain")
    piped(f"{TINY} -x 2 -v 2 -i - -o run")
    piped("-y 1 -x 4 -o run --device cpu")
    assert_same_run("run", "plain")
    piped("prepare - --tokenizer bytes -o shards")
    call(f"{TINY} -x 4 -v 2 -i shards -o prepared")
    assert_same_run("prepared", "plain")


@pytest.mark.parametrize("output", ["books/run", "books"])
def test_a_run_inside_its_data_goes_on(output):
    Path("books").mkdir()
    shutil.copy("text.txt", "books")
    call(f"{TINY} -x 4 -v 2 -o plain")
    call(f"{TINY} -x 2 -v 2 -i books -o {output}")
    call(f"{TINY} -x 4 -v 2 -i books -o {output} -y 1")
    assert_same_run(output, "plain")


def test_a_run_keeps_its_tokenizer_json():
    vocab = saved("bytes")
    Path("tokenizer.json").rename("words.json")
    line = f"{TINY} --tokenizer words.json -y 1 -o run"
    assert f"vocabulary {len(vocab)}:" in call(f"{line} -x 1").stderr
    call(f"{line} -x 2")

    Path("words.json").unlink()
    call("-y 1 -x 3 -o run --device cpu")
    assert len(logged("run")) == 3
    assert call("sample -e run --prompt cat -g 5 --device cpu").stdout.startswith("cat")
    assert "drop --tokenizer" in refusal("sample -e run --tokenizer bytes --device cpu")


def test_a_released_run_goes_on_with_the_tokens_that_it_had():
    """The release read a .csv as plain text."""
    shutil.copytree(ROOT / "tests/fixtures/run-05678d2", ".", dirs_exist_ok=True)
    Path("text.txt").rename("text.csv")
    for steps in (6, 8):  # the second time from a checkpoint of today's
        call(f"-y 1 -o run -i text.csv -x {steps} --device cpu")
    assert len(logged("run")) == 8
    assert "own validation data" in call("eval -e run --device cpu").stderr
    assert "text.csv" in refusal(f"{TINY} -i text.csv -o new")
