"""llmcupy.api.train. test_packaging.py runs the manual's example from an installed wheel."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from llmcupy import api
from llmcupy.run.folder import read_metrics
from llmcupy.run.run import Run

from .helpers.running import (
    FOR_GPU,
    TINY,
    assert_same_run,
    call,
    flags_in,
    saved_steps,
    tensors,
    workspace,  # noqa: F401
)

SETTINGS = flags_in(f"{TINY} -x 6 -v 3")


def train(**settings):
    return api.train(**SETTINGS | settings)


def test_a_run_in_a_thread_is_that_of_the_command(capfd):
    rows = []
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(train, attention="relu2", callback=rows.append).result()
    assert capfd.readouterr() == ("", "")
    call(f"{TINY} -x 6 -v 3 --attention relu2 -o command")
    assert_same_run(run.folder, "command")
    assert rows == run.history == read_metrics(run.folder) and len(rows) == 9

    expected = api.load("command", "cpu").logits([1, 2, 3])
    os.chdir(run.folder)
    np.testing.assert_array_equal(run.model.logits([1, 2, 3]), expected)
    assert run.model is run.model and run.model.learned == {}


def test_a_callback_stops_a_run_which_can_go_on():
    run = train(output="run", callback=lambda row: row["step"] == 1)
    assert saved_steps(run.folder) == [3] and run.history[-1]["step"] == 2
    assert len(api.train(output="run", resume=True).history) == 9
    assert_same_run("run", train().folder)


def test_a_callbacks_error_is_raised_after_a_checkpoint():
    with pytest.raises(ZeroDivisionError):
        train(output="run", callback=lambda row: 1 / (row["step"] - 1) > 9)
    assert saved_steps("run") == [2]


@pytest.mark.parametrize("asked_to_stop", [False, True])
def test_an_error_during_the_last_step_is_not_lost(asked_to_stop, monkeypatch):
    """A GPU logs a step while it works on the next. These two rows stand in for that."""
    learning_rates = Run.learning_rates

    def with_late_rows(run, step):
        if step == 5:
            run.folder.add(step=5, val_loss=9)
            run.folder.add(step=5, val_loss=0)
        return learning_rates(run, step)

    def callback(row):
        return 9 / row.get("val_loss", 1) == 1 and asked_to_stop

    monkeypatch.setattr(Run, "learning_rates", with_late_rows)
    with pytest.raises(ZeroDivisionError):
        train(output="run", callback=callback)
    assert saved_steps("run") == [6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 1e-3}, "lr is no setting"),
        ({"profile": 1}, "profile is no setting"),
        ({"callback": 3}, "callback must be a function"),
        ({"steps": "6"}, "steps must be"),
        ({"attention": "relu(s"}, r"relu\(s"),
        ({"train_data": "gone.txt"}, r"gone\.txt"),
        ({"heads": 3}, "multiple"),
    ],
)
def test_a_mistake_is_a_value_error_and_leaves_nothing(settings, message):
    with pytest.raises(ValueError, match=message):
        train(output="run", **settings)
    assert not Path("run").exists()


def test_a_run_that_was_not_saved_has_a_history_and_no_model():
    run = train(save=False)
    assert len(run.history) == 9
    with pytest.raises(ValueError, match="save=0"):
        run.model  # noqa: B018


def test_warnings_are_logged(caplog):
    train(warmup=50)
    (record,) = caplog.records
    assert record.name == "llmcupy" and "inside the warm-up" in record.message


def test_the_notices_of_the_data_are_warnings(caplog):
    Path("books").mkdir()
    Path("text.txt").rename("books/text.txt")
    Path("books/cover.png").write_bytes(b"\x89PNG")
    train(train_data="books")
    assert any("cover.png" in r.message and r.levelname == "WARNING" for r in caplog.records)


def test_a_stop_by_the_callback_is_a_warning(caplog):
    train(callback=lambda row: None)
    assert not caplog.records
    train(callback=lambda row: True)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "callback" in record.message


def test_a_run_keeps_its_own_weights_when_its_folder_goes_on():
    early = train(output="run")
    expected = api.load("run", "cpu").logits([1, 2])
    later = train(output="run", resume=1, steps=9)
    np.testing.assert_array_equal(early.model.logits([1, 2]), expected)
    assert not np.allclose(later.model.logits([1, 2]), expected)


@pytest.mark.parametrize("replaced", [False, True])
def test_weights_that_are_gone_are_an_error(replaced):
    early = train(output="run")
    if replaced:
        Path("run").rename("moved")
        train(output="run", seed=2)
    else:
        train(output="run", resume=1, steps=9, keep=1)
    with pytest.raises(ValueError, match="are gone"):
        early.model  # noqa: B018


def test_learned_scalars_go_by_name_layer_and_head():
    run = train(attention="sigmoid(a * s + b)", learn="b=-2,a=1", layers=3)
    learned = run.model.learned
    assert set(learned) == {"a", "b"} and learned["a"].shape == (3, 2)
    assert 0 < abs(learned["a"] - 1).max() < 0.1 and 0 < abs(learned["b"] + 2).max() < 0.1
    stored = tensors(run.folder)["weights.h.2.learned"]
    np.testing.assert_array_equal([learned["b"][2], learned["a"][2]], stored)


@pytest.mark.gpu
def test_a_run_holds_no_memory_of_the_gpu_until_its_model_is_used():
    import cupy

    pool = cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    settings = flags_in(f"{FOR_GPU} -x 6")
    runs = [api.train(**settings), api.train(**settings, callback=lambda row: row["step"] > 1)]
    assert pool.used_bytes() == before
    assert np.isfinite(runs[1].model.logits([1, 2])).all() and pool.used_bytes() > before
