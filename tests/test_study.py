"""The data of docs/relu-study.md."""

import json
import zlib

import numpy as np
import pytest

from llmcupy.data.task import read_npz

from .bench import study


def test_each_file_of_reach_asks_for_the_values_given_at_its_distances(tmp_path):
    study.write_reach(tmp_path, 2048, sequences=2)
    ends = []
    for path in sorted(tmp_path.iterdir()):
        end = int(path.stem.removeprefix("below_"))
        inputs, targets = read_npz(str(path))
        assert np.count_nonzero(inputs != study.BLANK) == 2 * 2 * study.KEYS
        for row, asked in np.argwhere(targets >= 0):
            key = inputs[row, asked] - study.QUESTIONS
            value = targets[row, asked] - study.ANSWERS
            [given] = np.flatnonzero(inputs[row] == key * study.VALUES + value)
            assert end // 2 <= asked - given < end
            ends.append(end)
    assert (len(ends), min(ends), max(ends)) == (2 * study.KEYS, 8, 2048)


def test_the_corpus_is_split_by_package_and_has_no_copies(tmp_path, monkeypatch):
    def source(word):
        return "".join(f"{word}_{n} = 'a line that is long enough to count'\n" for n in range(9))

    names = [f"package{n}" for n in range(99)]
    held_out = next(name for name in names if zlib.crc32(name.encode()) % study.HELD_OUT == 0)
    trained = next(name for name in names if zlib.crc32(name.encode()) % study.HELD_OUT)
    texts = {"first": source("a"), "edited": source("a") + "b = 1\n", "other": source("c")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    found = [(trained, [tmp_path / "first"]), (held_out, [tmp_path / "edited", tmp_path / "other"])]
    monkeypatch.setattr(study, "packages", lambda: found)
    study.write_python(tmp_path)
    assert json.loads((tmp_path / "train.jsonl").read_text()) == {"text": texts["first"]}
    assert json.loads((tmp_path / "val.jsonl").read_text()) == {"text": texts["other"]}


def test_keys_have_the_length_asked_for_unless_that_is_too_short(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "SEQUENCES", 3)
    monkeypatch.setattr("sys.argv", ["study", "keys", str(tmp_path / "long"), "-t", "1024"])
    study.main()
    assert read_npz(str(tmp_path / "long/train.npz"))[0].shape == (3, 1024)

    monkeypatch.setattr("sys.argv", ["study", "keys", str(tmp_path / "short"), "-t", "128"])
    with pytest.raises(SystemExit):
        study.main()
    assert "at least 1024" in capsys.readouterr().err
    assert not (tmp_path / "short").exists()
