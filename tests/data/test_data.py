"""Text, shards, the loader, prepare and HellaSwag. Only the `gpt2` fixture needs the network."""

import gzip
import hashlib
import json
import os
import pickle
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llmcupy import Mistake
from llmcupy.data import dataset, download, prepare, text
from llmcupy.data.dataset import open_data, open_validation
from llmcupy.data.hellaswag import Example, count_correct, read_hellaswag
from llmcupy.data.loader import shuffled, training_batch, validation_batches
from llmcupy.data.records import Reading
from llmcupy.data.tokenizer import load_tokenizer

from ..helpers import ROOT
from ..helpers.corpora import BYTES, GPT2, PROSE, everything, header, shard, write


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def refuse(*address):
        raise OSError("no network")

    monkeypatch.setenv("LLMCUPY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "from_url", refuse)
    monkeypatch.setattr(download, "from_hub", refuse)


@pytest.fixture(scope="module")
def gpt2():
    try:
        return load_tokenizer(GPT2)
    except ConnectionError as error:
        pytest.skip(str(error))


def counting(count):
    return open_data(write("count.bin", shard(range(count))), None).train


def spelled(tokenizer, ids):
    return b"".join(tokenizer.pieces[token] for token in ids)


def all_of(name, tokenizer=BYTES):
    return everything(open_validation(name, tokenizer, tokenizer["vocab"]))


# Tokenizers


def test_gpt2_gives_openais_ids_and_keeps_text_as_text(gpt2):
    assert gpt2.encode("Hello, world!") == [15496, 11, 995, 0]
    assert gpt2.encode("<|endoftext|>") == [27, 91, 437, 1659, 5239, 91, 29]
    assert spelled(gpt2, gpt2.encode(PROSE)) == PROSE.encode()
    assert (gpt2.description, gpt2.end_of_text) == (GPT2, 50256)


@pytest.mark.parametrize("piece", [20, 23, 64])
def test_cutting_a_text_into_pieces_changes_no_token(gpt2, monkeypatch, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    assert all_of(write("a.txt", PROSE), GPT2) == [50256, *gpt2.encode(PROSE)]


@pytest.mark.parametrize("character", [" ", "a"])
def test_a_megabyte_without_a_word_boundary(gpt2, character):
    assert (
        spelled(gpt2, all_of(write("a.txt", character * 1_100_000), GPT2)[1:])
        == character.encode() * 1_100_000
    )


def test_offline_a_new_model_falls_back_and_says_so(offline, caplog):
    data = open_data(None, None)
    assert data.tokenizer == BYTES and len(data.train) > 100_000 and len(data.val) > 10_000
    notices = caplog.text
    assert "byte tokenizer" in notices and "Python's own documentation" in notices
    assert not data.train.has(256)
    assert open_data(None, None, reading=Reading(separator=r"\n\n")).train.has(256)
    with pytest.raises(ConnectionError, match=r"save it as .*vocab\.json"):
        load_tokenizer(GPT2)


def test_offline_the_users_own_text_never_gets_another_tokenizer(offline):
    write("notes.txt", PROSE)
    for attempt in (
        lambda: open_data("notes.txt", None),
        lambda: open_data(None, "notes.txt"),
        lambda: prepare.prepare(["notes.txt"], "out"),
    ):
        with pytest.raises(ConnectionError, match="--tokenizer bytes"):
            attempt()


def test_a_download_is_checked_and_kept(offline, monkeypatch):
    checksum = hashlib.sha256(b"right").hexdigest()
    monkeypatch.setattr(download, "from_url", lambda url: b"<html>Sign in to this network</html>")
    with pytest.raises(ConnectionError, match="another file came"):
        download.fetch("file", checksum, "mock://file")
    monkeypatch.setattr(download, "from_hub", lambda *_: Path(write("hub/file", "right")).parent)
    assert download.fetch("file", checksum, "owner/name") == b"right"
    assert download.fetch("file", checksum, "mock://file") == b"right"


def test_a_silent_host_times_out(monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 0.05)
    monkeypatch.setenv("no_proxy", "*")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(TimeoutError):
        download.from_url(f"http://127.0.0.1:{server.getsockname()[1]}/")


# Text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_as_people_save_it(encoding, mark, newline):
    lines = json.dumps({"text": PROSE}, ensure_ascii=False) + "\n\n"
    for name, content in [("my notes [1].txt", PROSE), ("a.jsonl", lines)]:
        assert all_of(write(name, (mark + content.replace("\n", newline)).encode(encoding))) == [
            256,
            *PROSE.encode(),
        ]


def test_a_text_alone_holds_out_its_first_tenth():
    data, ids = open_data(write("a.txt", PROSE), None, BYTES), [256, *PROSE.encode()]
    assert (everything(data.val), everything(data.train)) == (
        ids[: len(ids) // 10],
        ids[len(ids) // 10 :],
    )
    data = open_data("a.txt", write("b.txt", "other"), BYTES)
    assert (everything(data.val), everything(data.train)) == ([256, *b"other"], ids)


def test_a_folder_gives_its_texts_in_order_and_names_the_rest(caplog):
    for name in ["in [x]/b.TXT", "in [x]/a/c.md", "in [x]/.git/d.txt", "in [x]/e.png"]:
        write(name, Path(name).stem)
    write("in [x]/f.jsonl", '{"text": "f"}\n{"text": ""}\n{"id": 1, "text": "g"}')
    assert all_of("in [x]") == [256, *b"c", 256, *b"b", 256, *b"f", 256, *b"g"]
    assert "e.png" in caplog.text


def test_shards_keep_the_order_of_their_names_on_which_stored_runs_depend():
    for number in (2, 10):
        write(f"shard_{number}.bin", shard([number] * 50))
    assert all_of("shard_*.bin") == [10] * 50 + [2] * 50


def test_too_much_text_is_sent_to_prepare(monkeypatch):
    monkeypatch.setattr(dataset, "TEXT_LIMIT", 10)
    with pytest.raises(Mistake, match="run `prepare`"):
        open_data(write("a.txt", PROSE), None, BYTES)


BAD_FILES = [
    ("a.bin", b"", "empty"),
    ("a.bin", shard(range(100))[:-2], "cut short"),
    ("a.bin", shard(range(100))[:500], "cut short"),
    ("a.bin", shard(range(100)) + b"\0\0", "1,226 bytes, not 1,224"),
    ("a.bin", b"\1\0\2", "cut short"),
    ("a.bin", header(12345, 1, 2) + bytes(4), "magic 12345"),
    ("a.bin", header(20240520, 2, 2) + bytes(4), "version 2"),
    ("a.bin", header(20240522, 1, 0), "--hellaswag"),
    ("a.bin", header(20240326, 3), "no llm.c token shard"),
    (
        "a.bin",
        "<!DOCTYPE html>\n<html>Página no encontrada</html>".encode("cp1252").ljust(2000),
        "holds text",
    ),
    ("a.bin", "Entry not found", "holds text"),
    ("a.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ("a.bin", shard([1, 2, 3, 257, 5]), "token 3 has id 257"),
    ("a.npy", b"\x93NUMPY\1\0", "cut short"),
    ("a.safetensors", struct.pack("<Q", 8) + b'{"a": 1}', "a model, not data"),
    ("a.txt", b"", "empty"),
    ("a.txt", "\ufeff", "empty"),
    ("a.txt", b"x" * 200_000 + "café au lait".encode("cp1252"), "not utf-8 text at .*xcaf.xe9 au"),
    ("a.txt", b"\x7fELF\2\1\1" + bytes(20), "not text"),
    ("a.bin", gzip.compress(b"text", mtime=0), "outside the vocabulary"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', "not JSON .line 2"),
    ("a.jsonl", '{"content": "a"}', r"lack a \"text\", and have \['content'\]"),
    ("a.jsonl", '{"text": "a"}\n["b"]', "record 2 has .* no string"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES]
)
def test_a_bad_file_is_refused_by_name(name, content, message):
    with pytest.raises(Mistake, match=f"{name}.*{message}"):
        open_data(write(name, content), None, BYTES)


# Shards


def test_every_format_gives_the_same_tokens_and_fingerprint():
    ids = np.random.default_rng(0).integers(0, 50257, 3000)
    np.save("a.npy", ids.astype(np.uint16))
    np.save("wide.npy", ids.reshape(30, 100))
    for index, part in enumerate([ids[:7], [], ids[7:2000], ids[2000:]]):
        write(f"set [1]/part {index}.bin", shard(part))
    write("llama.bin", header(20240801, 7, 3000) + ids.astype("<u4").tobytes())
    names = [write("bare.bin", ids.astype("<u2").tobytes()), "a.npy", "wide.npy", "llama.bin"]
    opened = [
        open_data(name, None)
        for name in [*names, "set [1]/part *.bin", "set*/part [0-3].bin", "set [1]"]
    ]
    assert all(everything(data.train) == ids.tolist() and data.val is None for data in opened)
    assert [(data.tokenizer, data.vocab) for data in opened[2:4]] == [(GPT2, 50257), (None, 128256)]
    ids[1234] += 1
    opened.append(open_data(write("other.bin", shard(ids)), None))
    assert len({data.train.fingerprint for data in opened}) == 2


@pytest.mark.parametrize(
    ("array", "message"), [([0.5], "float64"), ([1, -1], "id -1"), ([{}], "no plain array")]
)
def test_a_numpy_file_of_something_else(array, message):
    np.save("a.npy", np.array(array))
    with pytest.raises(Mistake, match=message):
        open_data("a.npy", None)


def test_patterns_that_cannot_be_meant(caplog):
    with pytest.raises(FileNotFoundError, match=r"no file matches \*\.bin"):
        open_data("*.bin", None)
    write("a.txt", "text")
    open_data("*.bin", write("a.bin", shard(range(9))))
    assert "a.bin is both training and validation" in caplog.text
    with pytest.raises(Mistake, match=r"both token shards and a\.txt"):
        open_data("a.*", None)


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files and a limit on open files")
def test_a_thousand_shards_of_20_gb_need_few_descriptors_and_no_tokenizer():
    for index in range(1000):
        os.truncate(write(f"{index}.bin", header(20240520, 1, 10**7)), 1024 + 2 * 10**7)
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
import clone
from llmcupy.data.dataset import open_data
from llmcupy.data.loader import training_batch
tokens = open_data("*.bin", None).train
assert len(tokens) == 10**10
assert training_batch(tokens, 10**12, 200, 1024, seed=0)[0].shape == (200, 1024)
assert not {"tiktoken", "huggingface_hub", "urllib.request"} & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )


def test_a_bad_id_that_opening_missed_stops_its_batch():
    ids = np.zeros(6_400_000, np.uint16)
    ids[70_000] = 50257
    tokens = open_data(write("a.bin", shard(ids)), None).train
    with pytest.raises(Mistake, match=r"a\.bin: token 70,000 has id 50257"):
        training_batch(tokens, 699, 1, 100, seed=0, shuffle=False)


def test_nanogpt_characters():
    write(
        "char/meta.pkl",
        pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("a\né")), "stoi": {}}),
    )
    for name, ids in {"train": [0, 2, 1, 0], "val": [2, 2], "test": [1, 1]}.items():
        write(f"char/{name}.bin", np.array(ids, "<u2").tobytes())
    data = open_data("char", None)
    assert (everything(data.train), everything(data.val), data.vocab) == ([0, 2, 1, 0], [2, 2], 3)
    tokenizer = load_tokenizer(json.loads(json.dumps(data.tokenizer)))
    assert tokenizer.description == data.tokenizer
    assert (tokenizer.encode("éa"), spelled(tokenizer, [2, 1]), tokenizer.start) == (
        [2, 0],
        "é\n".encode(),
        1,
    )
    with pytest.raises(Mistake, match="has 'b', which the model's characters lack"):
        open_data("char", write("b.txt", "ab"))
    with pytest.raises(Mistake, match=r"train\.bin has another tokenizer \(characters"):
        open_data("char", None, GPT2, 50257)


def test_meta_pkl_runs_no_code():
    write("meta.pkl", b"cos\nmkdir\n(Vran\ntR.")
    with pytest.raises(Mistake, match=r"meta\.pkl .* os\.mkdir"):
        open_data(write("train.bin", bytes(8)), None)
    assert not Path("ran").exists()


def test_a_model_without_a_tokenizer_takes_shards_only():
    data = open_data(write("a.bin", shard(range(9))), None, None, 64)
    assert (data.tokenizer, data.vocab) == (None, 64)
    with pytest.raises(Mistake, match="text needs a tokenizer"):
        open_data(write("a.txt", PROSE), None, None, 64)
    with pytest.raises(Mistake, match="257 tokens and the model only 64"):
        open_data("a.txt", None, BYTES, 64)


# Loader


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_the_shuffle_mixes_and_never_changes():
    order = np.array([shuffled(index, 10_000, "1337 0") for index in range(10_000)])
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04  # four standard deviations
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04
    assert order[:4].tolist() == [819, 886, 2164, 8347]  # a checkpoint's position means this order


def test_each_epoch_is_a_new_order_of_every_sequence_however_it_is_cut():
    tokens = counting(403)
    inputs, targets = training_batch(tokens, 0, 200, 4, seed=1)
    assert inputs.dtype == np.int32 and (targets == inputs + 1).all()
    assert sorted(inputs[:100].flat) == sorted(inputs[100:].flat) == list(range(400))
    assert (inputs[:100] != inputs[100:]).any() and (
        inputs != training_batch(tokens, 0, 200, 4, seed=2)[0]
    ).any()
    assert (training_batch(tokens, 97, 7, 4, seed=1)[0] == inputs[97:104]).all()
    assert training_batch(tokens, 99, 2, 4, seed=1, shuffle=False)[0].ravel().tolist() == [
        *range(396, 400),
        *range(4),
    ]


@pytest.mark.parametrize("count", [41, 401, 439])
def test_shuffle_2_cuts_each_epoch_elsewhere(count):
    per_epoch = (count - 1) // 40
    inputs, targets = training_batch(counting(count), 0, 30 * per_epoch, 40, seed=1, shuffle=2)
    assert (targets == inputs + 1).all() and targets.max() < count
    for epoch in np.split(inputs, 30):
        assert len(set(epoch[:, 0])) == per_epoch and len(set(epoch.flat)) >= 40 * (per_epoch - 1)
    assert count == 41 or len(set(inputs[:, 0] % 40)) > 15


@pytest.mark.parametrize(
    ("count", "limit", "scored"), [(2, None, 1), (12, 99, 11), (37, None, 36), (99, 26, 26)]
)
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_validation_scores_each_token_once(count, limit, scored, ranks):
    tokens = counting(count)
    batches = [
        batch
        for rank in range(ranks)
        for batch in validation_batches(tokens, 3, 4, limit, rank, ranks)
    ]
    inputs, targets = np.concatenate(batches, axis=1)
    assert inputs.shape == (3 * -(-scored // 12), 4) and sorted(targets[targets != -1]) == list(
        range(1, scored + 1)
    )
    assert (inputs == np.maximum(targets - 1, 0)).all()


# prepare


def test_prepare_writes_llmc_shards_of_the_tokens_that_the_text_gives(monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_TOKENS", 700)
    monkeypatch.setattr(prepare, "VAL_TOKENS", 50)
    monkeypatch.setattr(text, "PIECE", 64)
    ids = [256, *PROSE.encode(), 256, *b"two"]
    files = [write("a.txt", PROSE), write("b.jsonl", '{"text": "two"}')]
    assert prepare.prepare(files, "out", BYTES) == (len(ids) - 50, 50)
    assert Path("out/val_000000.bin").read_bytes() == shard(ids[:50])
    assert Path("out/train_000001.bin").read_bytes() == shard(ids[750:1450])
    prepared, direct = open_data("out", None), open_data("[ab].*", None, BYTES)
    assert (prepared.tokenizer, everything(prepared.train)) == (BYTES, ids[50:])
    assert (prepared.train.fingerprint, prepared.val.fingerprint) == (
        direct.train.fingerprint,
        direct.val.fingerprint,
    )
    with pytest.raises(Mistake, match="already holds shards"):
        prepare.prepare(files, "out", BYTES)
    with pytest.raises(OSError, match="choose another -o"):
        prepare.prepare(files, "a.txt/out", BYTES)
    with pytest.raises(Mistake, match="give it to -i"):
        prepare.prepare(["out/*.bin"], "again", BYTES)


def test_prepare_leaves_nothing_when_a_late_line_is_bad(monkeypatch):
    monkeypatch.setattr(prepare, "VAL_TOKENS", 2)
    monkeypatch.setattr(text, "PIECE", 8)
    with pytest.raises(Mistake, match="line 2001"):
        prepare.prepare([write("a.jsonl", '{"text": "fine"}\n' * 2000 + "oops")], "out", BYTES)
    assert not list(Path("out").iterdir())


# HellaSwag


def test_hellaswag_in_parquet_is_refused():
    with pytest.raises(FileNotFoundError, match=r"h\.parquet is not a \.bin or JSON Lines"):
        read_hellaswag(write("h.parquet", b"PAR1\x15\x04"), BYTES)


def test_hellaswag_from_json_lines():
    record = {"ctx": "A", "endings": ["b", "cd"], "label": 1}
    name = write("h.jsonl", json.dumps(record) + "\n" + json.dumps(record | {"label": "1"}))
    assert read_hellaswag(name, BYTES) == [Example([*b"A"], [[*b" b"], [*b" cd"]], 1)] * 2
    for change, message in [
        ({"label": ""}, "validation split"),
        ({"label": 2}, "label"),
        ({"ctx": 1}, "ctx"),
    ]:
        with pytest.raises(Mistake, match=f"h.jsonl, record 1 .*{message}"):
            read_hellaswag(write("h.jsonl", json.dumps(record | change)), BYTES)


def test_hellaswag_from_llmc():
    content = (
        header(20240522, 1, 2, 26)
        + struct.pack("<13H", 65535, 26, 0, 1, 2, 2, 7, 8, 1, 9, 2, 10, 11) * 2
    )
    assert (
        read_hellaswag(write("h.bin", content), GPT2) == [Example([7, 8], [[9], [10, 11]], 1)] * 2
    )
    with pytest.raises(Mistake, match="GPT-2 tokens"):
        read_hellaswag("h.bin", BYTES)
    for bad, message in [
        (content[:-1], "cut short"),
        (content[:-2] + b"\xff\xff", "damaged"),
        (shard([1]), "not llm"),
    ]:
        with pytest.raises(Mistake, match=f"h.bin is {message}"):
            read_hellaswag(write("h.bin", bad), GPT2)


def test_hellaswag_rows_score_the_ending_alone():
    example = Example([7, 8], [[9], [10, 11]], 1)
    assert np.array(example.rows(3)).tolist() == [
        [[7, 8, 0], [7, 8, 10]],
        [[-1, 9, -1], [-1, 10, 11]],
    ]
    assert np.array(example.rows(1)).tolist() == [[[8], [10]], [[9], [11]]]


@pytest.mark.parametrize(("tokens", "seq", "ranks"), [(512, 1024, 1), (200, 48, 3), (1, 16, 50)])
def test_hellaswag_in_batches_answers_as_one_example_at_a_time_does(tokens, seq, ranks):
    random = np.random.default_rng(0)
    table = random.random((50, 50))  # the loss of each token after each other

    def ids(longest):
        return random.integers(0, 50, random.integers(1, longest)).tolist()

    def answer(context, endings):
        pairs = [np.array([context[-1], *ending])[-seq - 1 :] for ending in endings]
        return int(np.argmin([table[pair[:-1], pair[1:]].mean() for pair in pairs]))

    def losses(inputs, targets):
        shapes.append(inputs.shape)
        assert inputs.dtype == np.int32 and inputs.flags.c_contiguous
        return np.where(targets >= 0, table[inputs, targets], 0)

    examples = []
    for index in range(40):
        context = ids(100)
        endings = [ids(30) for _ in range(2 + index % 3)]
        wrong = index % 4 == 0
        examples.append(
            Example(context, endings, (answer(context, endings) + wrong) % len(endings))
        )
    correct = 0
    for rank in range(ranks):
        shapes = []
        correct += count_correct(examples, losses, tokens, seq, rank, ranks)
        assert len(set(shapes)) <= 3 and shapes == sorted(shapes, key=lambda shape: shape[1])
        assert all(rows * length <= max(tokens, length) for rows, length in shapes)
    assert correct == 30
