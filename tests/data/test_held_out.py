"""What is held out is never trained on, and no document is lost on the way."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from llmcupy import Mistake
from llmcupy.data import json_files, prepare, shards, text
from llmcupy.data.dataset import open_data
from llmcupy.data.records import USUAL, documents
from llmcupy.data.tokenizer import describe_tokenizer, document_marks, with_end_of_text

from ..helpers.corpora import (
    BYTES,
    PROSE,
    everything,
    read,
    shard,
    spelled,
    splits,
    write,
    write_texts,
)

STORIES = [f"Story {n}: " + f"the fox ran {n} miles, and slept. " * 3 for n in range(30)]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(texts, key="text"):
    return "".join(json.dumps({key: one}) + "\n" for one in texts)


@pytest.mark.parametrize(
    "names",
    [
        ("training_data_train.txt", "training_data_valid.txt"),
        ("trainset.txt", "valset.txt"),
        ("TrainData.txt", "ValidationData.txt"),
        ("train.md", "eval.md"),
        ("wikitrain.txt", "wikival.txt"),
        ("traindocs.txt", "validdocs.txt"),
        ("dev_notes_train.txt", "dev_notes_val.txt"),
        ("training.txt", "training_a_val.txt"),
        ("train/the_test.txt", "evaluation/a.txt"),
        ("corpus.txt", "val.txt"),
        ("wiki.txt", "wiki_val.txt"),
    ],
)
def test_the_held_out_file_is_validation(names):
    train, val = write_texts("set", *names)
    assert splits("set") == (train, val)
    prepare.prepare(["set"], "out", BYTES)
    assert splits("out") == (train, val)


@pytest.mark.parametrize("name", ["heldout.txt", "probe/a.txt"])
def test_beside_train_a_file_of_no_known_role_is_never_trained_on(name):
    train, other = write_texts("set", "train.txt", name)
    with pytest.raises(Mistake, match="does not say what it is for"):
        splits("set")
    assert splits("set", f"set/{name}") == (train, other)
    write_texts("set", "val.txt")
    with pytest.raises(Mistake, match="does not say what it is for"):
        splits("set")


def test_a_word_in_a_title_is_no_role():
    names = ["chapter1.txt", "constraints.txt", "dev-setup.md", "the_test_of_time.txt"]
    texts = write_texts("set", *names)
    train, val = splits("set")
    assert val + train == [token for ids in texts for token in ids]
    write_texts("set", "the_train_robbery.txt")
    with pytest.raises(Mistake, match="the_train_robbery"):
        splits("set")


def test_a_stored_run_keeps_the_roles_that_its_files_had():
    texts = write_texts("set", "notes.txt", "train.txt", "valset.txt", "dev-setup.md")
    assert splits("set", earlier=True) == (texts[0] + texts[1] + texts[2], texts[3])
    val, train = write_texts("held", "val.txt", "test.txt")
    with pytest.raises(Mistake, match="-i and -j"):
        splits("held", earlier=True)
    assert splits("held/test.txt", "held/val.txt", earlier=True) == (train, val)


def test_only_held_out_files_are_refused():
    write_texts("set", "val.txt", "test.txt")
    with pytest.raises(Mistake, match="named as held out"):
        splits("set")


def test_a_damaged_file_in_a_folder_is_not_passed_over():
    write("set/a.json", json.dumps(STORIES))
    write("set/b.json", '[{"text": "cut sh')
    with pytest.raises(Mistake, match=r"b\.json is not JSON"):
        splits("set")
    write("set/b.json", lines(STORIES * 30, "body"))
    write("pair/train.csv", "text\na")
    write("pair/valid.csv", "body\nb")
    for folder in ("set", "pair"):
        with pytest.raises(Mistake, match="--text-field"):
            splits(folder)


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", PROSE), ("a.txt", "Tiny text"), ("a.jsonl", lines("abcdefg"))]
)
def test_a_copy_of_a_file_counts_once(name, content, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 1100)
    alone = splits(write(f"set/{name}", content))
    write(f"set/{name}.gz", gzip.compress(content.encode()))
    prepare.prepare(["set"], "out", BYTES)
    assert splits("set") == splits("out") == alone


def test_a_copy_of_a_held_out_document_is_not_trained_on():
    write("set/val.jsonl", lines([*STORIES[:3], "Yes."]))
    write("set/train.jsonl", lines([*STORIES[3:], "Yes.", STORIES[9], f"\n{STORIES[1]}\n"]))
    assert splits("set")[0] == spelled(*STORIES[3:], "Yes.", STORIES[9])
    train, val = splits(write("all.jsonl", lines(STORIES + STORIES[:2])))
    assert val + train == spelled(*STORIES)


def test_a_short_document_is_a_copy_only_with_those_before_it():
    sentences = [f"{n} is so." if n % 3 else "Yes." for n in range(1, 99)]
    train, val = splits(write("a.jsonl", lines(sentences)))
    assert val + train == spelled(*sentences)
    train, val = splits(write("twice.jsonl", lines(sentences * 2)))
    assert val + train == spelled(*sentences, *sentences[:7])  # under 64 characters


def test_documents_that_only_begin_alike_are_both_read():
    texts = [PROSE + "one", PROSE + "two", PROSE]
    train, val = splits(write("a.jsonl", lines(texts)))
    assert val + train == spelled(*texts)


def test_a_copy_of_a_validation_shard_is_not_trained_on():
    for name, ids in {"train_0": [1, 2, 3], "train_1": [4, 5, 6], "val": [1, 2, 3]}.items():
        write(f"set/{name}.bin", shard(ids))
    assert splits("set") == ([4, 5, 6], [1, 2, 3])
    os.remove("set/train_1.bin")
    with pytest.raises(Mistake, match="copy of the validation data"):
        splits("set")


@pytest.mark.parametrize("piece", [16, 23, 1000])
def test_end_of_text_ends_a_document_only_in_plain_text(piece, monkeypatch):
    monkeypatch.setattr(text, "PIECE", piece)
    content = "One day\n<|endoftext|>\nThe next;day<|endoftext|>\n"
    write("a.txt", content)
    assert read("a.txt") == spelled("One day\n", "\nThe next;day")
    assert read("a.txt", separator=";") == spelled("One day\n", "\nThe next", "day")
    assert read("a.txt", earlier=True) == spelled(content)
    assert read(write("a.jsonl", lines([content]))) == spelled(content)


def test_json_is_known_by_its_content():
    assert read(write("a.txt", lines(STORIES * 30))) == spelled(*STORIES * 30)
    assert read(write("a.md", json.dumps(STORIES * 30))) == spelled(*STORIES * 30)
    with pytest.raises(Mistake, match=r"have \['body'\]"):
        read(write("a.txt", lines(STORIES, "body")))
    for prose in ('["Hello," she said.] And so it began.', '["Hush"] was all that it said.'):
        assert read(write("a.txt", prose)) == spelled(prose)


@pytest.mark.parametrize("others", [95, 20])
def test_records_that_have_their_text_elsewhere_are_refused(others):
    write("a.jsonl", lines(["a"] * (100 - others)) + lines(["b"] * others, "content"))
    with pytest.raises(Mistake, match=rf"{others} of 100 records lack .*\['content'\]"):
        read("a.jsonl")


def tokenizer_with(*specials):
    pytest.importorskip("tokenizers")
    words = {word: token for token, word in enumerate(["a", "b", *specials])}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "a"}
    spec = {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return describe_tokenizer(write("tokenizer.json", json.dumps(spec)))


@pytest.mark.parametrize("mark", ["<|bos|>", "<s>", "[EOS]", "<|begin_of_text|>"])
def test_the_one_clear_token_stands_before_each_document(mark):
    data = open_data(write("a.jsonl", lines(["a b", "b b"])), None, tokenizer_with("<pad>", mark))
    assert everything(data.text) == [3, 0, 1, 3, 1, 1]
    assert with_end_of_text(data.tokenizer | {"end_of_text": None}) == data.tokenizer


def test_documents_are_never_glued_together():
    description = tokenizer_with("<red>", "<blue>")
    with pytest.raises(Mistake, match="eos_token"):
        open_data(write("a.jsonl", lines(["a b", "b b"])), None, description)
    assert everything(open_data(write("a.txt", "a b b b"), None, description).text) == [0, 1, 1, 1]
    assert document_marks(tokenizer_with("<|begin_of_text|>", "<|end_of_text|>"), 4)[:2] == [3, 2]


def test_large_prepared_shards_are_known_by_their_recorded_checksums(monkeypatch):
    monkeypatch.setattr(shards, "WINDOW", 2)
    monkeypatch.setattr(shards, "QUICK", 10)
    found = []
    for folder, content in [("one", PROSE), ("two", PROSE[:-5] + "E" + PROSE[-4:])]:
        prepare.prepare([write("a.txt", content)], folder, BYTES)
        found.append(open_data(folder, None).train)
    assert found[0].fingerprint == found[1].fingerprint and found[0].checksum != found[1].checksum


def test_prepare_replaces_only_what_it_wrote():
    write("a.txt", PROSE)
    write("mine/shards.json", "[1]")
    with pytest.raises(Mistake, match=r"would replace .*shards\.json"):
        prepare.prepare(["a.txt"], "mine", BYTES)
    assert os.listdir("mine") == ["shards.json"] and Path("mine/shards.json").read_text() == "[1]"

    own = [write("out/.partial-notes/a", "mine"), write("out/.preparing", "mine")]
    for _ in range(2):
        prepare.prepare(["a.txt"], "out", BYTES)
        for path in Path("out").glob("*.bin"):
            path.unlink()
    assert [Path(name).read_text() for name in own] == ["mine", "mine"]


def test_a_json_array_is_read_in_flat_memory(monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", 1 << 12)
    read(write("small.json", '["a"]'))  # so that the libraries are imported
    write("a.json", json.dumps([{"text": PROSE}] * 2000))
    tracemalloc.start()
    count = sum(document.read() == PROSE for document in documents(Path("a.json"), USUAL))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000 and peak < os.path.getsize("a.json") / 4


@pytest.mark.parametrize("chunk", [1, 3, 7, 16])
def test_json_may_be_cut_anywhere_as_it_is_read(chunk, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    records = [{"n": -1.5e-7, "x": float("-inf"), "text": f'🙂 "{n}"\\'} for n in range(5)]
    ids = spelled(*(record["text"] for record in records))
    assert read(write("a.json", json.dumps(records, indent=1))) == ids
    assert read(write("a.jsonl", "\n".join(map(json.dumps, records)))) == ids
    with pytest.raises(Mistake, match="line 6"):
        read(write("a.jsonl", lines(STORIES[:5]) + "oops\n" + lines(STORIES)))


@pytest.mark.parametrize("form", ["{0}", "[{0}]", '{{"text": "a"}}\n{0}\n'])
def test_a_record_past_the_limit_is_refused(form, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", 16)
    monkeypatch.setattr(json_files, "LONGEST", 100)
    with pytest.raises(Mistake, match="over 100 characters"):
        read(write("a.json", form.format(json.dumps({"text": "a" * 999}))))


@pytest.mark.parametrize("part", [slice(1, None), slice(None, -1)])
def test_a_cut_character_is_called_so(part):
    with pytest.raises(Mistake, match="a character is cut") as error:
        read(write("a.txt", "日本語の本".encode()[part]))
    assert "cp1252" not in str(error.value)


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(("who", "what"), [("from", "value"), ("role", "content")])
def test_the_jq_line_for_conversations_works(who, what, as_array):
    record = {"id": "c", "the turns": [{who: "a", what: "Hello"}, {who: "b", what: "Hi"}]}
    write("a.json", json.dumps([record] if as_array else record))
    with pytest.raises(Mistake) as error:
        read("a.json")
    program = re.search("jq -c '(.*)'", str(error.value))[1]
    write("b.jsonl", subprocess.check_output(["jq", "-c", program, "a.json"]))
    assert read("b.jsonl") == spelled("Hello\nHi")
