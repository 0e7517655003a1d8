"""The flags that say how data is read reach training, `prepare` and `eval`."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ..helpers.corpora import header, saved, shard
from ..helpers.running import (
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


def stored(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def grow(name="text.txt"):
    with open(name, "a") as file:
        file.write(" and a bird sang" * 300)


def test_a_run_from_anothers_weights_keeps_its_cut():
    call(f"{TINY} -x 2 -m -1 -o first")
    grow()
    shutil.copy("text.txt", "moved.txt")
    for start, name in [("first", "text.txt"), ("first/best", "moved.txt"), ("then", "text.txt")]:
        folder = "then" if start == "first" else f"after-{name}"
        call(f"{TINY} -e {start} -i {name} -x 2 -m -1 -o {folder}")
        assert stored(folder)["data"]["val"] == stored("first")["data"]["val"]
    assert logged("then", "val_loss")[0][1] == logged("first", "val_loss")[-1][1]
    call("-y 1 -x 3 -o then --device cpu")
    assert "over 249 tokens" in call("eval -e first --device cpu").stdout

    Path("other.txt").write_text("quite another text " * 50)
    assert "validating on 94" in call(f"{TINY} -e first -i other.txt -m -1 -x 1").stderr
    Path("text.txt").write_bytes(Path("moved.txt").read_bytes().split(b"dog", 9)[-1])
    assert "has changed" in refusal(f"{TINY} -e first -x 1")


def test_a_text_that_was_all_trained_on_gives_no_validation():
    Path("other.txt").write_text("quite another text " * 50)
    call(f"{TINY} -j other.txt -x 1 -o first")
    shutil.copy("text.txt", "moved.txt")
    for name in ("text.txt", "moved.txt"):
        assert "trained on all of" in refusal(f"{TINY} -e first -i {name} -x 1")


def test_any_edit_of_a_long_text_stops_a_resume(monkeypatch):
    monkeypatch.setattr("llmcupy.data.shards.WINDOW", 2)
    call(f"{TINY} -x 1 -o run")
    text = Path("text.txt").read_bytes()
    for place in (7, 1010):  # in no window, of validation and of training
        Path("text.txt").write_bytes(text[:place] + b"#" + text[place + 1 :])
        assert "other tokens" in refusal("-y 1 -x 2 -o run --device cpu")


def test_a_fingerprint_that_was_stored_without_a_checksum_still_counts(monkeypatch):
    monkeypatch.setattr("llmcupy.data.shards.WINDOW", 2)
    with monkeypatch.context() as earlier:
        earlier.setattr("llmcupy.data.shards.Tokens.checksum", "")
        call(f"{TINY} -x 1 -o run")
    call("-y 1 -x 2 -o run --device cpu")
    assert "+" in stored("run")["data"]["train"]


def test_a_sweep_notices_any_edit_and_keeps_runs_without_a_checksum(monkeypatch):
    monkeypatch.setattr("llmcupy.data.shards.WINDOW", 2)
    monkeypatch.setattr("llmcupy.run.cli.compare.draw_comparison", lambda *_: None)
    line = f"sweep {TINY} -x 2 --vary seed 1 -o"
    with monkeypatch.context() as earlier:
        earlier.setattr("llmcupy.data.shards.Tokens.checksum", "")
        call(f"{line} old")
    assert "run 1 of 1" not in call(f"{line} old").stderr
    call(f"{line} new")
    assert "different" not in call("compare old new").stderr
    text = Path("text.txt").read_bytes()
    Path("text.txt").write_bytes(text[:1010] + b"#" + text[1011:])
    assert "run 1 of 1" in call(f"{line} new").stderr
    assert "different training data" in call("compare", *Path("new").glob("1_*")).stderr


def test_prepare_stays_out_of_source():
    Path("data").mkdir()
    Path("data/__init__.py").touch()
    assert "source files" in refusal("prepare text.txt --tokenizer bytes -o data")


MASKED = "--attention softmax(s+log(same_doc))"
SMALL = "--layers 1 --heads 2 --width 8 -b 1 -t 16 -x 1 -s 0 --save 0 --device cpu"


def test_same_doc_takes_the_token_that_the_shards_have():
    ids = np.array([128000, 5, 5, 5, 128000, 6, 6] * 9, "<u4")
    Path("a.bin").write_bytes(header(20240801, 7, len(ids)) + ids.tobytes())
    call(f"{SMALL} -i a.bin -o plain")
    call(f"{SMALL} -i a.bin {MASKED} -o masked")
    assert logged("masked") != logged("plain")


def test_same_doc_is_refused_where_it_would_do_nothing():
    Path("a.bin").write_bytes(shard([50256, *range(99)]))
    assert "would do nothing" in refusal(f"{SMALL} -i a.bin {MASKED}")
    assert "--separator" in refusal(f"{TINY} {MASKED}")
    call(f"{TINY} {MASKED} --separator dog -x 1 -o run")
    assert "would do nothing" in refusal(f"eval -e run -j text.txt {MASKED} --device cpu")
    assert "would do nothing" not in call(f"{TINY} -e run -j text.txt -x 1").stderr
