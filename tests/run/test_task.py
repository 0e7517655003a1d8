"""A task of the user's own: arrays in, the loss on the scored targets, the accuracy out."""

import csv
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from llmcupy import Mistake, api
from llmcupy.kernels.arrays import BF16
from llmcupy.model.config import Config
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer

from ..helpers import ROOT
from ..helpers.models import exact_model, model_on, random_batch, scorer_of, whole_logits
from ..helpers.running import (
    TINY,
    assert_close_runs,
    assert_same_run,
    call,
    contents,
    flags_in,
    logged,
    refusal,
    save_task,
    stored_flags,
    workspace,  # noqa: F401
)

SMALL = "--layers 1 --heads 1 --width 16 -b 4 -l 1e-2 -x 6 -v 3 --device cpu"
LINE = f"-i train.npz -j val.npz {SMALL}"


@pytest.fixture
def arrays(workspace):  # noqa: F811
    return {"train_data": save_task("train.npz", 40), "val_data": save_task("val.npz", 11)}


def stored(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def by_hand(model, inputs, targets):
    """The mean loss and the accuracy, from each row's logits."""
    scored = targets >= 0
    logits = np.array([model.logits(row) for row in inputs], float)[scored]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), targets[scored]]
    return losses.mean(), (logits.argmax(1) == targets[scored]).mean()


def test_validation_and_eval_score_all_the_scored_targets(arrays):
    shown = call(f"{LINE} -x 30 -v 30 -o run")
    loss, accuracy = by_hand(api.load("run", "cpu"), *arrays["val_data"])
    assert 0.2 < accuracy < 1
    assert logged("run", "val_loss")[-1][1] == pytest.approx(loss, rel=1e-5)
    assert logged("run", "val_accuracy")[-1] == (30, accuracy)
    assert f"accuracy {accuracy:.4f}" in shown.stdout
    assert stored("run")["config"]["vocab"] == 7 and stored_flags("run")["seq"] == 12
    for words in ("-e run", "-e run/best -j val.npz -b 3 --by-position 1"):
        shown = call(f"eval {words} --device cpu").stdout
        assert f"val_accuracy {accuracy:.4f}" in shown
        assert float(re.match(r"loss (\S+),", shown)[1]) == pytest.approx(loss, abs=2e-5)


def test_eval_takes_rows_of_another_length_with_few_positions_scored(arrays):
    call(f"{LINE} -o run")
    inputs, targets = save_task("long.npz", 3, seq=40)
    targets[:, :-1] = -1
    targets[:, -1] = 2
    np.savez("long.npz", inputs=inputs, targets=targets)
    shown = call("eval -e run -j long.npz --by-position 1 --device cpu").stdout
    assert re.findall(r"positions (.*):.*over (\d+)", shown) == [("32 to 39", "3")]
    assert "rows of 40" in refusal("eval -e run -j long.npz -t 12 --device cpu")


def test_the_loss_of_a_step_is_the_mean_of_its_scored_targets_whatever_the_batch(arrays):
    call(f"{LINE} -x 0 -o first")
    for batch in (1, 2, 8):
        call(f"{LINE} -d 96 -b {batch} --shuffle 0 --watch 1 -o b{batch}")
        assert_close_runs(f"b{batch}", "b1")
        np.testing.assert_allclose(logged(f"b{batch}", "norm"), logged("b1", "norm"), rtol=1e-4)
    loss, _ = by_hand(api.load("first", "cpu"), *(array[:8] for array in arrays["train_data"]))
    assert logged("b2")[0][1] == pytest.approx(loss, rel=1e-5)


def test_the_gradient_and_its_norm_are_those_of_that_mean():
    config = Config(1, 1, 8, vocab=7, context=5)
    inputs, targets = random_batch(config, 4, 5)
    targets = np.where(np.arange(20).reshape(4, 5) % 7 < 2, targets, -1)
    model = exact_model(config)
    trainer = Trainer(model, 2, 5, Recipe())
    trainer.start_step(inputs, targets, 0, 0.0, scored=6)
    _, norm = trainer.finish_step()

    # Along the gradient, the slope is its norm.
    direction = trainer.grads.flat / np.linalg.norm(trainer.grads.flat)
    means = []
    for change in (1e-6, -2e-6):
        model.master.flat[...] += change * direction
        means.append(scorer_of(model, 4, 5).losses(inputs, targets).sum() / 6)
    assert norm == pytest.approx((means[0] - means[1]) / 2e-6, rel=1e-6)


def test_right_answers_in_bf16(device, monkeypatch):
    monkeypatch.setattr("llmcupy.model.model.LOGIT_ROWS", 3)
    config = Config(1, 1, 64, vocab=37, context=16)
    model, exact = model_on(device, BF16, config)
    inputs, _ = random_batch(config, 2, 16)
    logits = np.array([whole_logits(exact, row) for row in inputs])
    ranked = np.sort(logits)
    targets = np.where(ranked[..., -1] - ranked[..., -2] > 0.2, logits.argmax(-1), -1)
    targets[0, :4] = logits[0, :4].argmin(-1)
    scorer = scorer_of(model, 2, 16)
    scorer.losses(inputs, targets)
    assert scorer.count_right(targets) == np.count_nonzero(targets >= 0) - 4 > 8


def test_arrays_give_the_run_of_their_file_and_resume(arrays):
    call(f"{LINE} -o file")
    flags = flags_in(f"{SMALL} -o run")
    api.train(**arrays, **flags, callback=lambda row: row["step"] == 1)
    kept = contents("run")
    other = save_task("other.npz", 41)
    with pytest.raises(Mistake, match="other tokens"):
        api.train(**arrays | {"train_data": other}, **flags, resume=1)
    assert contents("run") == kept

    api.train(**arrays, **flags, resume=1, callback=lambda row: row["step"] == 3)
    call("-y 1 -o run --device cpu")
    assert_same_run("run", "file")
    assert call("eval -e run --device cpu").stdout == call("eval -e file --device cpu").stdout


def test_other_targets_are_other_data(arrays):
    call(f"{LINE} -o run")
    inputs, targets = arrays["train_data"]
    np.savez("train.npz", inputs=inputs, targets=np.roll(targets, 1, axis=1))
    assert "other tokens" in refusal("-y 1 -o run -x 9 --device cpu")


def test_the_ways_of_saving_and_rows_with_no_target_change_nothing(arrays):
    call(f"{LINE} -o clean")
    inputs, targets = arrays["train_data"]
    inputs = np.asfortranarray(np.insert(inputs, 5, 0, axis=0), np.uint8)
    targets = np.insert(targets, 5, -1, axis=0).astype(">i2")
    np.savez_compressed("odd.npz", note="mine", targets=targets, inputs=inputs)
    Path("odd.npz").rename("my [é].NPZ")
    assert "Leaving out 1 row(s)" in call(f"{LINE} -o run -i", "my [é].NPZ").stderr
    assert_same_run("run", "clean")


def test_the_vocabulary_covers_both_sets_unless_the_flag_says_more(arrays):
    inputs, targets = arrays["val_data"]
    np.savez("val.npz", inputs=inputs, targets=np.where(targets == 2, 20, targets))
    call(f"{LINE} -o run")
    call(f"{LINE} --vocab 200 -o more")
    assert [stored(run)["config"]["vocab"] for run in ("run", "more")] == [21, 200]
    assert stored("more")["parameters"] - stored("run")["parameters"] == 179 * 16
    call("-y 1 -o more -x 7 --device cpu")
    assert "val.npz has id 20, outside the vocabulary of 20" in refusal(f"{LINE} --vocab 20")
    for line in (f"{TINY} --vocab 300", f"{LINE} -e run --vocab 30"):
        assert "--vocab sizes a new model" in refusal(line)


def test_what_a_task_leaves_to_the_defaults(arrays):
    shown = call("-i train.npz -x 2 --device cpu -o run")
    assert "480 tokens in 40 rows; no validation without -j" in shown.stderr
    assert (stored_flags("run")["val_batches"], stored_flags("run")["sample_every"]) == (-1, 0)
    assert "train.npz is both" in call(f"{LINE} -j train.npz").stderr


def test_a_copy_of_a_held_out_row_is_not_trained_on(arrays):
    pairs = zip(arrays["val_data"], arrays["train_data"], strict=True)
    inputs, targets = (np.concatenate([held[:5], own]) for held, own in pairs)
    np.savez("leaky.npz", inputs=inputs, targets=targets)
    call(f"{LINE} -o clean")
    assert "Leaving out 5 row(s)" in call(f"{LINE} -i leaky.npz -o leaky").stderr
    assert logged("leaky", "loss") == logged("clean", "loss")


def test_a_model_of_text_goes_on_to_a_task_with_its_tokenizer(arrays):
    call(f"{TINY} -x 1 -o text")
    run = api.train(model="text", **arrays, steps=1, device="cpu")
    assert run.model.config.vocab == 257 and run.model.encode("a") == [97]
    assert "val_accuracy" in run.history[-1] and not logged("text", "val_accuracy")


GOOD = np.ones((4, 3), int)


@pytest.mark.parametrize(
    ("inputs", "targets", "cause"),
    [
        (GOOD / 1, GOOD, "inputs of type float64"),
        (GOOD, GOOD > 0, "targets of type bool"),
        (GOOD.astype(object), GOOD, "[Oo]bject"),
        (GOOD[0], GOOD[0], r"shape \(3,\)"),
        (GOOD, GOOD[:, 1:], r"targets of shape \(4, 2\)"),
        (-GOOD, GOOD, "-1 among its inputs"),
        (GOOD, -100 * GOOD, "-100 among its targets"),
        (GOOD << 32, GOOD, "4294967296 among its inputs"),
        (GOOD, -GOOD, "no scored target"),
        (GOOD[:0], GOOD[:0], "it is empty"),
    ],
)
def test_wrong_arrays_are_refused(inputs, targets, cause):
    np.savez("bad.npz", inputs=inputs, targets=targets)
    assert re.search(f"bad.npz.*{cause}", refusal("-i bad.npz"))
    with pytest.raises(Mistake, match=cause):
        api.train(train_data=(GOOD, GOOD), val_data=(inputs, targets))


def test_wrong_files_and_flags_are_refused(arrays):
    whole = Path("train.npz").read_bytes()
    np.save("one.npy", GOOD)
    flipped = whole[:400] + b"\x01\x01" + whole[402:]
    for content in (b"", whole[:-40], flipped, Path("one.npy").read_bytes()):
        Path("bad.npz").write_bytes(content)
        assert "cannot read integer arrays from bad.npz" in refusal(f"{LINE} -i bad.npz")
    np.savez("unnamed.npz", GOOD, GOOD)
    save_task("long.npz", 4, seq=13)
    for words, cause in [
        ("-i unnamed.npz", "inputs is not a file"),
        ("-i gone.npz", "no file matches"),
        ("-i *.npz", "name one .npz"),
        ("-t 8", "train.npz has rows of 12 tokens, and -t is 8"),
        ("-j long.npz", "long.npz has rows of 13"),
        ("-j text.txt", "only one of -i and -j"),
        ("-i text.txt", "only one of -i and -j"),
        ("-b 41", "lower -b"),
        ("--shuffle 2", "cannot be cut"),
        ("--val-tokens 11", "cannot be cut"),
    ]:
        assert cause in refusal(f"{LINE} {words}")
    for wrong in (GOOD, ([[1], [1, 2]], [[1], [1, 2]]), 5):
        with pytest.raises(Mistake, match="train_data must be a path, or arrays"):
            api.train(train_data=wrong)
    with pytest.raises(Mistake, match="rows of 12"):
        api.train(**arrays, seq=8, output="run")
    assert not Path("run").exists()


def test_a_sweep_gives_accuracy_and_size_and_keeps_the_runs_of_an_older_table(arrays):
    line = f"sweep {LINE} --vary width 16 32 -o study"
    shown = call(line).stdout
    table = Path("study/results.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    for row, width in zip(rows, (16, 32), strict=True):
        run = Path("study", row["folder"])
        size = 7 * width + 12 * width**2 + 15 * width
        assert int(row["parameters"]) == stored(run)["parameters"] == size
        assert float(row["val_accuracy"]) == logged(run, "val_accuracy")[-1][1]
        assert re.search(rf"--width {width} .* {float(row['val_accuracy']):.4f}\n", shown)

    new = table.read_text()
    table.write_text("".join(old.rsplit(",", 2)[0] + "\n" for old in new.splitlines()))
    assert "run 1 of" not in call(line).stderr and table.read_text() == new


def test_the_example_compares_three_attentions(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["recall.py", "--pairs", "2", "--steps", "2"])
    example = runpy.run_path(ROOT / "examples/recall.py")
    assert len(set(re.findall(r"(\S+) +accuracy.*% +\d+%", capsys.readouterr().out))) == 3
    for inputs, targets in zip(*example["recall_task"](5), strict=True):
        values = dict(inputs[:4].reshape(2, 2))
        assert list(targets) == [-1] * 4 + [values[key] for key in inputs[4:]]
