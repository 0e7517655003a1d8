"""The data and the figure of docs/relu-study.md."""

import json
import zlib

import numpy as np
import pytest

from .bench import study, study_figure
from .helpers import ROOT


def test_each_question_stands_at_its_distance_from_its_key_and_before_its_answer():
    tokens, questions = study.sequence_of_keys(np.random.default_rng(0), 2048)
    assert np.count_nonzero(tokens != study.BLANK) == 3 * study.KEYS
    for key, (place, distance) in enumerate(questions):
        assert tokens[place] == study.QUESTIONS + key
        assert tokens[place - distance] == key * study.VALUES + tokens[place + 1] - study.ANSWERS
    distances = [distance for _, distance in questions]
    assert min(distances) < 8 and max(distances) > 1024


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
    assert len(np.fromfile(tmp_path / "long/train.bin", "<u2")) == 3 * 1024 + 1

    monkeypatch.setattr("sys.argv", ["study", "keys", str(tmp_path / "short"), "-t", "128"])
    with pytest.raises(SystemExit):
        study.main()
    assert "at least 1024" in capsys.readouterr().err
    assert not (tmp_path / "short").exists()


def test_the_figure_shows_losses_above_the_baseline_and_reach_as_it_is():
    curves = study_figure.read_curves(ROOT / "docs/relu-study.csv")
    books, _, keys = study_figure.draw(curves).axes
    first, baseline, *_ = curves["books"].values()
    assert list(books.lines[0].get_ydata()) == [first[end] - baseline[end] for end in first]
    assert not any(books.lines[1].get_ydata())
    drawn = [dict(zip(*line.get_data(), strict=True)) for line in keys.lines]
    assert drawn == list(curves["keys"].values())
