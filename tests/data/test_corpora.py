"""Corpora as people get them: which files are read, in which formats, and with which tokenizer."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from llmcupy import Mistake
from llmcupy.data import dataset, records, tables, text
from llmcupy.data.dataset import open_data, open_validation
from llmcupy.data.loader import training_batch
from llmcupy.data.prepare import prepare
from llmcupy.data.records import Reading
from llmcupy.data.tokenizer import describe_tokenizer, load_tokenizer

from ..helpers.corpora import (
    BYTES,
    GPT2,
    PROSE,
    everything,
    header,
    read,
    saved,
    shard,
    spelled,
    splits,
    write,
    write_texts,
)

DOCUMENTS = ['One, "quoted"; and\ta tab', "two\nlines, naïve 日本語 🙂", " [3] {x} ", "NA"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def json_lines(field="text"):
    return "".join(json.dumps({"id": 1, field: document}) + "\n" for document in DOCUMENTS).encode()


def table(delimiter, field="text"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", field), *enumerate(DOCUMENTS)])
    return file.getvalue()


def parquet(cells=DOCUMENTS, field="text"):
    arrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    columns = arrow.table({"id": range(len(cells)), field: cells})
    pytest.importorskip("pyarrow.parquet").write_table(columns, file, row_group_size=3)
    return file.getvalue()


def zstd(content):
    return pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)


# Formats

FORMATS = {
    "a.jsonl": json_lines,
    "a.JSONL.gz": lambda field: gzip.compress(json_lines(field)),
    "a.json.xz": lambda field: lzma.compress(json_lines(field)),
    "a.jsonl.zst": lambda field: zstd(json_lines(field)[:9]) + zstd(json_lines(field)[9:]),
    "objects.json": lambda field: json.dumps([{field: one} for one in DOCUMENTS], indent=1),
    "strings.json": lambda field: "\ufeff " + json.dumps(DOCUMENTS, ensure_ascii=False) + "\n",
    "a.csv": lambda field: table(",", field),
    "a.csv.gz": lambda field: gzip.compress(table(",", field).encode()),
    "excel.csv": lambda field: "\ufeffsep=;\r\nMy texts;\r\n;\r\n" + table(";", field) + ";\r\n",
    "excel.tsv": lambda field: table("\t", field.upper()).encode("utf-16"),
    "a.parquet": lambda field: parquet(field=field),
}


@pytest.mark.parametrize("field", [None, "body"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_tokens(name, field, caplog):
    write(name, FORMATS[name](field or "text"))
    ids = spelled(*DOCUMENTS)
    assert read(name, field=field) == ids
    prepare(["."], "out", BYTES, Reading(field))
    assert splits("out") == (ids[len(ids) // 10 :], ids[: len(ids) // 10])
    title = ["Leaving out the 3 line(s) above the header of excel.csv"] * 2
    assert caplog.messages == (title if name == "excel.csv" else [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "objects.json"])
def test_a_missing_field_names_the_others_and_the_flag(name):
    with pytest.raises(Mistake, match=rf"{name}.*body.*--text-field"):
        read(write(name, FORMATS[name]("body")))


TABLES = {
    "title.csv": ("Saved by hand, in May\n\nno;text;year\n1;a;1850\n", ["a"]),
    "padded title.csv": ("Poems;;\n;;\nno;text;note\n1;a;\n2;b;c\n", ["a", "b"]),
    "sentence.csv": ("Saved by hand, in May\nno,text\n1,a\n", ["a"]),
    "kinds.csv": ("kind,text\ntext,a\nfilm,b\ntext,c\n", ["a", "b", "c"]),
    "speech.tsv": ('no\ttext\n1\t"Go\n2\ton\n3\thome"\n', ['"Go', "on", 'home"']),
    "groups.csv": ("Source,,Content\nno,year,text\n1,1850,a\n", ["a"]),
    "joined.csv": ('no,text\n1,a\n\n\ufeff"No","Text"\n2,b\ntext,no\nc,3\n', ["a", "b", "c"]),
    "joined lone.csv": ("text\na\n\ufefftext\nb\n", ["a", "b"]),
    "commas.tsv": ("a, b\ttext\tno\nx\tone, two\t1\n", ["one, two"]),
    "indented.csv": ('"year, month",text\n1,  a\n2,"  b"\n', ["  a", "  b"]),
    "typed.csv": ('no, "text"\n1, a\n2, "b, c"\n', ["a", "b, c"]),
    "ragged.csv": (",text,note\n0,a\n1,text\n2,b,c,\n3,d\n4,e,f\n5,g,h\n", [*"a", "text", *"bdeg"]),
    "short.csv": ("text,note\na\nb\n", ["a", "b"]),
    "said.tsv": ('text\tno\n"Go."\t1\n"No," I said\t2\n', ['"Go."', '"No," I said']),
    "lone.tsv": ('text\n"No," I said\n"Go."\n', ['"No," I said', '"Go."']),
    "quoted.tsv": ('no\ttext\n1\t"""No,"" I said"\n2\t"a"\n', ['"No," I said', "a"]),
    "code.tsv": ('no\ttext\n1\t"if a:\n\tb"\n', ["if a:\n\tb"]),
    "lone quoted.tsv": ('text\n"a\n""b"" c"\n', ['a\n"b" c']),
}
JSON = {
    "object.json": ('\n{\n "by": {"a": 1},\n "text": "a"\n}\n', ["a"]),
    "listed.json": ('{"text": ["a", null, "b"]}', ["a", "b"]),
    "nested.json": ('{\n"text": [\n{"text": "a"},\n{"text": "b"}]}', ["a", "b"]),
    "gaps.json": ('[{"no": 1}, {"text": NaN}, {"text": "a", "no": NaN}]', ["a"]),
    "by jq.json": ('{\n "text": "a"\n}\n{\n "text": "b"\n}\n', ["a", "b"]),
    "joined.jsonl": ('\ufeff{"text": "a"}\n\n\ufeff{"text": "b"}\n', ["a", "b"]),
}


@pytest.mark.parametrize("name", TABLES | JSON)
def test_a_file_as_people_save_it(name):
    content, documents = (TABLES | JSON)[name]
    assert read(write(name, content)) == spelled(*documents)


@pytest.mark.parametrize(
    "content",
    [
        "kind,body\ntext,a\nfilm,b\n",
        "no;body\n1;a,text\n2;b,c\n",
        "word\nfilm\ntext\nsong\n",
        ",kind\n0,text\n1,film\n",
        'no,body\n1,"\ntext\n"',
        "Poems, text, 1850\nno,text,year\n1,a,1850\n",
        "Poems, text\nSaved in May\n\nno,body\n1,a\n",
        "text,Poems\nno,text\n1,a\n",
        "Poems, text\nno;text\n1;a\n",
        "Text\nno,text\n1,a\n",
        "text,text\na,b\n",
        "",
    ],
)
def test_a_cell_or_a_title_is_never_the_header(content):
    with pytest.raises(Mistake, match=r'a\.csv has no header with one column "text".*title'):
        read(write("a.csv", content))


def test_parquet_may_hold_bytes():
    assert read(write("a.parquet", parquet([one.encode() for one in DOCUMENTS]))) == spelled(
        *DOCUMENTS
    )


@pytest.mark.parametrize("field", [None, "turns"])
@pytest.mark.parametrize("turn", [{"role": "user", "content": "a"}, {"from": "gpt", "value": "a"}])
def test_conversations_are_called_so(turn, field):
    line = json.dumps({"turns": [turn]}) + "\n"
    contents = {"a.json": line, "a.jsonl": line * 2}
    if field:
        contents["a.parquet"] = parquet([[turn]], "turns")
    for name, content in contents.items():
        with pytest.raises(Mistake, match=f"{name} holds conversations.*join the turns"):
            read(write(name, content), field=field)


def test_a_long_file_without_the_field_is_refused_before_its_end(monkeypatch):
    monkeypatch.setattr(records, "PATIENCE", 3)
    with pytest.raises(Mistake, match=r"have \['body'\]"):
        read(write("a.jsonl", '{"body": "a"}\n' * 5 + "never read"))


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstd])
def test_every_stream_of_a_joined_file_is_read(compress):
    parts = ["a", "", PROSE * 200]
    write("a.txt", b"".join(compress(part.encode()) for part in parts))
    assert read("a.txt") == spelled("".join(parts))


@pytest.mark.parametrize("between", [bytes(4), bytes(512), b"?" * 50])
@pytest.mark.parametrize("compress", [lzma.compress, bz2.compress, gzip.compress, zstd])
def test_the_last_stream_is_never_lost_in_silence(compress, between):
    write("a.txt", compress(b"head ") + between + compress(b"tail"))
    try:
        assert read("a.txt") == spelled("head tail")
    except Mistake as error:
        assert "damaged" in str(error)


def test_quotes_far_down_a_plain_tsv_never_merge_rows(monkeypatch):
    monkeypatch.setattr(tables, "CHUNK", 10)
    with pytest.raises(Mistake, match="line 12: a pair of quotes"):
        read(write("a.tsv", "no\ttext\n" + "1\ta\n" * 9 + '2\t"Go\n3\thome"\n'))


def test_a_lone_column_keeps_its_commas():
    assert read(write("a.csv", 'text\nyes, no; so\n  \n"a ""b"""\n')) == spelled(
        "yes, no; so", 'a "b"'
    )


def test_a_null_is_left_out_and_counted(caplog):
    write("a.jsonl", '{"id": 0}\n{"text": null}\n{"text": "a"}\n{"text": NaN}')
    write("a.parquet", parquet([None, None, "a", None]))
    for name in ("a.jsonl", "a.parquet"):
        assert read(name) == spelled("a")
        assert f'3 record(s) of {name}: their "text" is null' in caplog.text


@pytest.mark.parametrize(
    ("content", "choices"),
    [
        (json_lines(), {}),
        (gzip.compress(json_lines()), {}),
        (json.dumps(DOCUMENTS).encode(), {}),
        (table(",").encode(), {"field": "text"}),
        ("==".join(DOCUMENTS).encode(), {"separator": "=="}),
    ],
    ids=["lines", "gzip", "array", "csv", "text"],
)
def test_standard_input(content, choices, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    prepare(["-"], "out", BYTES, Reading(**choices))
    train, val = splits("out")
    assert val + train == spelled(*DOCUMENTS)
    sys.stdin.seek(0)
    assert splits("-", **choices) == (train, val)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_a_pipe_by_its_name():
    out, into = os.pipe()
    os.write(into, json_lines())
    os.close(into)
    assert read(f"/dev/fd/{out}") == spelled(*DOCUMENTS)
    os.close(out)


@pytest.mark.parametrize("piece", [14, 15, 17, 23, 1000])
def test_a_separator_cuts_wherever_it_falls(piece, monkeypatch):
    monkeypatch.setattr(text, "PIECE", piece)
    write("a.txt", "<|endoftext|>".join(["", *DOCUMENTS, "\n"]))
    assert read("a.txt", separator="<|endoftext|>") == spelled(*DOCUMENTS)
    write("b.txt", "\n\n".join(DOCUMENTS).replace("\n", "\r\n"))
    assert read("b.txt", separator=r"\n\n") == spelled(*DOCUMENTS)
    assert read(write("c.txt", r"a\newpage b"), separator=r"\newpage ") == spelled("a", "b")


def test_a_separator_that_cuts_nothing_gets_a_notice(caplog):
    assert read(write("a.txt", "a b"), separator="==") == spelled("a b")
    assert "does not cut it" in caplog.text


def test_text_field_reads_json_lines_named_txt():
    assert read(write("a.txt", json_lines()), field="text") == spelled(*DOCUMENTS)


@pytest.mark.parametrize("order", ["le", "be"])
def test_utf16_without_a_mark_is_read_if_it_starts_in_ascii(order):
    assert read(write("a.txt", "1. Привет\n".encode(f"utf-16-{order}"))) == spelled("1. Привет\n")


def test_control_codes_are_text():
    content = "\x1b[\x02a\x03b\x02c\x03d \u0a00"
    assert read(write("a.txt", content)) == spelled(content)


def tar():
    return gzip.compress(tarfile.TarInfo("a.txt").tobuf())


def arrow_stream():
    arrow = pytest.importorskip("pyarrow")
    file = io.BytesIO()
    arrow.ipc.new_stream(file, arrow.schema({"text": arrow.string()})).close()
    return file.getvalue()


BAD_FILES = [
    ("a.jsonl.gz", lambda: gzip.compress(json_lines())[:-9], "cut short or damaged"),
    ("a.jsonl.xz", lambda: lzma.compress(json_lines())[:-30], "cut short or damaged"),
    ("a.jsonl.zst", lambda: zstd(json_lines())[:-9], "cut short or damaged"),
    ("a.parquet", lambda: parquet()[:-9], "cut short"),
    ("a.parquet", lambda: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.parquet", lambda: parquet([1, 2]), "has 1, no string"),
    ("a.parquet", lambda: parquet([b"a", b"\xff"]), "row 2 is not utf-8"),
    ("a.txt.xz", lambda: lzma.compress(b"a") + b"?" * 20_000, "damaged"),
    ("a.txt.gz", lambda: gzip.compress(b"a") + b"?" + gzip.compress(b"b"), "damaged"),
    ("a.txt.gz", lambda: "<html>Not found</html>", "damaged"),
    ("a.txt.zst", lambda: zstd(b"a") + b"?" + zstd(b"b"), "damaged"),
    ("a.jsonl", lambda: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.txt", parquet, "is not .*text"),
    ("a.arrow", arrow_stream, "is not .*text"),
    ("a.tar.gz", tar, "unpack an archive"),
    ("a.txt", lambda: r"{\rtf1\ansi a}", "rtf.*save it as plain text"),
    ("a.json", lambda: '["a", "b', "not JSON .*Unterminated"),
    ("a.json", lambda: "[" * 100_000, "damaged .*recursion"),
    ("a.json", lambda: '[{"text": "a"},\n', "not JSON .*line 2"),
    ("a.csv", lambda: "id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
    ("a.csv", lambda: 'id,text\n1,"a\n', "line 2: .*quotes"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES)
def test_a_bad_file_is_refused_by_name(name, content, message):
    with pytest.raises(Mistake, match=f"{name}.*{message}"):
        read(write(name, content()))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(Mistake, match=r"needs pyarrow.*\[parquet\]"):
        read(write("a.parquet", b"PAR1"))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(Mistake, match=r"needs tokenizers.*\[tokenizers\]"):
        load_tokenizer(describe_tokenizer(write("tokenizer.json", '{"model": {"vocab": {}}}')))


def test_compressed_text_counts_at_its_full_size(monkeypatch):
    monkeypatch.setattr(dataset, "TEXT_LIMIT", 1000)
    with pytest.raises(Mistake, match="run `prepare`"):
        read(write("a.txt.gz", gzip.compress(b"a " * 1000)))


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
@pytest.mark.parametrize("vocab", [4, 65, 50257])
def test_the_width_of_ids_with_no_header(dtype, vocab):
    ids = np.random.default_rng(0).integers(0, vocab, 516)
    assert everything(open_data(write("a.bin", ids.astype(dtype).tobytes()), None).train) == [*ids]


# Which files


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("latest.txt", "wiki.dev.md", "wiki-TEST-1.txt"),
        ("train/a_test.txt", "validation/a.txt", "test/a.txt"),
    ],
)
def test_validation_and_test_texts_are_not_trained_on(names, caplog):
    train, val, _ = write_texts("dev/set", *names)
    assert splits("dev/set") == (train, val)
    assert f"{Path('dev/set', names[2])}: named as test data" in caplog.text
    assert splits("dev/set", f"dev/set/{names[1]}") == (train, val)
    assert splits("dev/set", "dev/set") == splits("dev/set/**") == (train, val)
    assert prepare(["dev/set"], "a", BYTES) == (len(train), len(val))
    prepare([f"dev/set/{name}" for name in names], "b", BYTES)
    assert splits("a") == splits("b") == (train, val)


def test_shards_follow_the_same_rule(caplog):
    for number, name in enumerate(["cars", "planes", "trains", "dev", "test"]):
        write(f"set/{name}.bin", shard([number] * 2))
    assert splits("set") == splits("set/*.bin") == ([0, 0, 1, 1, 2, 2], [3, 3])
    assert "test.bin: named as test data" in caplog.text
    assert splits("set/test.bin") == ([4, 4], None)


def test_files_that_are_all_named_alike_are_all_for_training():
    first, second = write_texts("set", "dev_1.txt", "dev_2.txt")
    train, val = splits("set")
    assert val + train == first + second


def test_the_file_of_j_is_not_trained_on_unless_it_is_all_there_is(caplog):
    first, second = write_texts("set", "a.txt", "b.txt")
    assert splits("set", "./set/b.txt") == (first, second)
    assert not caplog.text
    assert splits("set/a.txt", "set/a.txt") == (first, first)
    assert "both training and validation" in caplog.text


def test_every_file_is_read_or_named(caplog):
    write("set/data/a.parquet", parquet())
    left_out = {
        "README.md": "About",
        "info.json": '{\n"rows": 4\n}',
        "ids.csv": "id\n1",
        "e.txt": "",
    }
    for name, content in left_out.items():
        write(f"set/{name}", content)
    assert read("set") == spelled(*DOCUMENTS)
    notices = caplog.text
    assert all(f"Leaving out {Path('set', name)}" in notices for name in left_out)

    write("both/a.txt", "text")
    np.save("both/labels.npy", [1, 2])
    with pytest.raises(Mistake, match=r"both labels\.npy and a\.txt"):
        read("both")
    os.rename("both/labels.npy", "both/train.npy")
    assert read("both") == [1, 2]
    assert "a.txt: the folder has token shards" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_file_is_read_once(caplog):
    (ids,) = write_texts("set/v1", "a.txt")
    Path("set/latest").symlink_to("v1")
    Path("set/gone.txt").symlink_to("nowhere")
    assert read("set") == ids
    notices = caplog.text
    assert "another name" in notices and "gone.txt: a broken link" in notices
    names = ["set/v1/a.txt", "set/v1/a.txt", os.path.abspath("set/v1/a.txt"), "set"]
    assert sum(prepare(names, "out", BYTES)) == len(ids)


def test_a_run_is_never_data(caplog):
    (ids,) = write_texts("books", "a.txt")
    write("books/run/settings.json", '{\n"flags": {}\n}')
    write("books/run/metrics.jsonl", '{"step": 0}\n')
    assert read("books") == read(".") == ids
    assert "settings.json: the record of a run" in caplog.text


# Mishaps


def test_a_shard_that_is_cut_or_moved_in_use_is_an_error_and_no_crash():
    tokens = open_data(write("a.bin", shard(range(9000))), None).train
    os.truncate("a.bin", 1024)
    with pytest.raises(Mistake, match=r"a\.bin was cut short"):
        training_batch(tokens, 0, 2, 8, seed=0)
    os.rename("a.bin", "b.bin")
    with pytest.raises(FileNotFoundError, match=r"a\.bin"):
        training_batch(tokens, 0, 2, 8, seed=0)


def test_prepare_refuses_a_folder_in_use_and_clears_what_a_killed_one_left():
    write("out/.shards.llmcupy.partial/train_000000.bin", shard([1]))
    with FileLock("out/.llmcupy-preparing"), pytest.raises(Mistake, match="another `prepare`"):
        prepare([write("a.txt", PROSE)], "out", BYTES)
    assert Path("out/.shards.llmcupy.partial").exists()
    prepare(["a.txt"], "out", BYTES)
    assert sorted(os.listdir("out")) == ["shards.json", "train_000000.bin", "val_000000.bin"]


# tokenizer.json


@pytest.mark.parametrize("kind", ["bytes", "spaces", "wordpiece"])
def test_a_tokenizer_json_gives_the_ids_of_the_whole_text(kind, monkeypatch):
    vocab = saved(kind)
    library = pytest.importorskip("tokenizers").Tokenizer.from_file("tokenizer.json")
    ids = getattr(library, "compile", lambda: library)().encode(PROSE).ids
    assert any(vocab[word] in ids for word in vocab if word.endswith("end"))  # whole words
    description = describe_tokenizer(".")
    monkeypatch.setattr(text, "PIECE", 64)
    tokens = open_validation(write("a.txt", PROSE), description, description["vocab"])
    assert everything(tokens) == [vocab["<|end|>"], *ids]


def test_added_tokens_are_found_but_end_of_text_stays_text():
    vocab = saved("bytes")
    cut = {"truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    write("tokenizer.json", json.dumps(json.loads(Path("tokenizer.json").read_bytes()) | cut))
    tokenizer = load_tokenizer(json.loads(json.dumps(describe_tokenizer("tokenizer.json"))))
    words = "<|user|>Ωμέγα, then <|end|>"
    ids = tokenizer.encode(words)
    assert ids[0] == vocab["<|user|>"] and tokenizer.end_of_text not in ids
    assert b"".join(tokenizer.pieces[token] for token in ids).decode() == words
    assert tokenizer.decode(ids) == words
    exported = tokenizer.huggingface_files()
    assert exported["tokenizer.json"] == Path("tokenizer.json").read_bytes()
    assert json.loads(exported["tokenizer_config.json"])["eos_token"] == "<|end|>"


def word_level(words):
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": words, "unk_token": "</s>"}
    spec = {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return describe_tokenizer(write("words.json", json.dumps(spec)))


def test_a_vocabulary_past_65535_goes_through_shards():
    description = word_level({"</s>": 0, "low": 1, "high": 70_000})
    prepare([write("a.txt", "high low " * 10)], "out", description)
    assert Path("out/val_000000.bin").read_bytes() == header(20240801, 7, 2) + struct.pack(
        "<2I", 0, 70_000
    )
    for data in open_data("out", None), open_data("a.txt", None, description):
        assert (data.tokenizer, data.vocab) == (description, 70_001)
        assert everything(data.train) == [1, *[70_000, 1] * 9]
    with pytest.raises(Mistake, match="another tokenizer"):
        open_data("out", None, word_level({"</s>": 0, "other": 1, "high": 70_000}))


def test_gpt2s_ids_never_stand_in_for_another_tokenizers():
    write("a.bin", shard(range(9)))
    unknown = {"name": None, "vocab": 50257}
    own = word_level({"</s>": 0, "wort": 50256})
    for description in (unknown, own):
        with pytest.raises(Mistake, match=r"another tokenizer \(gpt2"):
            open_data("a.bin", None, description, 50257)
    with pytest.raises(Mistake, match="--tokenizer"):
        open_data(write("a.txt", PROSE), None, unknown, 50257)
    with pytest.raises(Mistake, match="--tokenizer"):
        load_tokenizer(unknown)

    # A shard may say that its ids are the other's, and GPT-2's with added tokens is still GPT-2's.
    write("shards.json", '{"tokenizer": "words.json"}')
    assert open_data("a.bin", None, own, 50257).tokenizer == own
    write("shards.json", json.dumps({"tokenizer": GPT2["name"]}))
    extended = word_level({"Ġthe": 262, "Ġgazed": 50255, "</s>": 50257})
    assert open_data("a.bin", None, extended, 50258).tokenizer == extended


def test_a_file_that_is_no_tokenizer():
    pytest.importorskip("tokenizers")
    with pytest.raises(FileNotFoundError, match="give gpt2, bytes or"):
        describe_tokenizer("gtp2")
    with pytest.raises(Mistake, match=r"tokenizer\.json is damaged"):
        describe_tokenizer(write("vocab.json", '{"a": 0}'))
