"""Checkpoints and other programs' models, in and out; and llm.c's published losses for GPT-2."""

import json
import subprocess
import sys
from dataclasses import asdict, make_dataclass, replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from llmcupy import Mistake
from llmcupy.data.dataset import SHAKESPEARE_SHA256, SHAKESPEARE_URL
from llmcupy.data.download import fetch
from llmcupy.data.loader import training_batch, validation_batches
from llmcupy.data.shards import Tokens, in_memory
from llmcupy.data.tokenizer import NAMED, load_tokenizer
from llmcupy.kernels.choice import open_backend
from llmcupy.model import parameters
from llmcupy.model.config import Config
from llmcupy.model.formats.checkpoint import (
    Checkpoint,
    checkpoints,
    latest_checkpoint,
    prune_checkpoints,
    save_checkpoint,
)
from llmcupy.model.formats.files import StoredModel
from llmcupy.model.formats.huggingface import export_huggingface
from llmcupy.model.formats.llmc import export_llmc
from llmcupy.model.formats.load import load_model
from llmcupy.model.model import Model, Scorer
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer
from llmcupy.model.tensors import Tensor

from ..helpers import ROOT
from ..helpers.stored import CLASSIC, assert_same, random_model

# Never write these files again.
FORMAT_1 = ROOT / "tests/fixtures/format1.safetensors"
FORMAT_2 = ROOT / "tests/fixtures/format2.safetensors"
FORMAT_3 = ROOT / "tests/fixtures/format3.safetensors"
IDS = np.array([[0, 1, 2, 1, 1, 0, 2]], np.int32)
BATCH = IDS[:, :-1], IDS[:, 1:]
RECIPE = Recipe(weight_decay=0.1)
EXPORTS = [export_llmc, lambda model, path: export_huggingface(model, path, {})]


def running(stored):
    return Model(stored.config, open_backend("cpu"), stored.weights)


def losses(stored):
    model = running(stored)
    return Scorer(model, model.stream(1, 6)).losses(*BATCH)


def train(trainer, step, batch=BATCH, lr=0.01):
    trainer.start_step(*batch, step, lr)
    return trainer.finish_step()[0]


def resume(path):
    checkpoint = Checkpoint(path)
    trainer = Trainer(running(checkpoint.model()), 1, 6, RECIPE)
    checkpoint.restore(**trainer.state())
    return checkpoint, trainer


def save(folder, step, trainer, tokenizer=None, state=None):
    model = trainer.model
    return save_checkpoint(
        folder, step, model.config, tokenizer, state, weights=model.master, **trainer.state()
    )


# Checkpoints


def test_a_checkpoint_goes_on_with_the_same_bits(tmp_path):
    config = replace(CLASSIC, attention="relu", temperature=3.0, alpha=0.25, rope=True)
    unbroken = Trainer(running(random_model(config)), 1, 6, RECIPE)
    train(unbroken, 0)
    path = save(tmp_path, 1, unbroken, NAMED["bytes"], {"best": [0, 1.5]})
    for name in (path, tmp_path):
        assert_same(
            load_model(str(name)), StoredModel(config, unbroken.model.master.read(), NAMED["bytes"])
        )
    checkpoint, resumed = resume(path)
    assert (checkpoint.step, checkpoint.state) == (1, {"best": [0, 1.5]})
    assert [train(resumed, step) for step in (1, 2, 3)] == [
        train(unbroken, step) for step in (1, 2, 3)
    ]


def test_a_group_is_saved_and_restored_with_just_its_own_tensors(tmp_path):
    model = running(random_model())
    scales = SimpleNamespace(ops=model.ops, unpadded={"head": np.float32([1, 2, 3])})
    path = save_checkpoint(tmp_path, 1, CLASSIC, None, {}, weights=model.master, scales=scales)
    assert {name for name in load_file(path) if not name.startswith("weights.")} == {"scales.head"}
    scales.unpadded["head"][:] = 0
    Checkpoint(path).restore(scales=scales)
    assert scales.unpadded["head"].tolist() == [1, 2, 3]


WITH_SCALARS = {"attention": "sigmoid(a * s) / (c + sum)", "learn": (("a", 1.0), ("c", 0.5))}
WITH_OPTIONS = {"attention": "softmax(where(same_doc, s, -inf), sink=layer)", "end_of_text": 2}
WITH_OPTIONS |= {"rope_fraction": 0.5, "rope_base": 100.0, "qk_norm": True, "mlp": "relu2"}


@pytest.mark.parametrize(
    ("path", "config"),
    [
        (FORMAT_1, Config(1, 1, 4, 3, 6, "relu", 4.0, 0.5, True)),
        (FORMAT_2, Config(1, 2, 4, 3, 6, temperature=2.0, **WITH_SCALARS)),
        (FORMAT_3, Config(1, 1, 8, 3, 6, **WITH_OPTIONS)),
    ],
)
def test_each_format_still_opens_and_means_the_same(path, config):
    checkpoint, trainer = resume(path)
    assert checkpoint.config == config
    assert bool(checkpoint.file.checksums) == (path != FORMAT_1)
    assert (checkpoint.step, load_tokenizer(checkpoint.tokenizer).encode("cab")) == (2, [2, 0, 1])
    assert [train(trainer, step) for step in (2, 3)] == pytest.approx(
        checkpoint.state["next_losses"], abs=1e-6
    )


@pytest.mark.parametrize("change", [{}, WITH_SCALARS, WITH_OPTIONS | {"rope": True}])
def test_a_checkpoint_is_written_in_format_3(tmp_path, change):
    stored = random_model(replace(CLASSIC, **change))
    path = save_checkpoint(tmp_path, 1, stored.config, None, {}, weights=running(stored).master)
    assert Checkpoint(path).file.metadata["llmcupy_format"] == "3"
    assert_same(load_model(str(path)), stored)


def test_a_learned_scalar_called_layer_or_inf_keeps_its_meaning():
    named, plain = (
        random_model(replace(CLASSIC, attention=f"sigmoid({a} * s - {b})", learn=((a, 1), (b, 2))))
        for a, b in (("layer", "inf"), "ab")
    )
    np.testing.assert_array_equal(losses(named), losses(plain))


def test_a_formula_in_a_checkpoint_is_parsed_and_never_run(tmp_path):
    metadata = Checkpoint(FORMAT_1).file.metadata
    metadata["config"] = metadata["config"].replace('"relu"', '"exit(3)"')
    save_file(load_file(FORMAT_1), tmp_path / "odd.safetensors", metadata)
    with pytest.raises(Mistake, match=r"(?s)odd.safetensors.*exit"):
        load_model(str(tmp_path / "odd.safetensors"))


def test_a_newer_format_is_refused(tmp_path):
    save_file(load_file(FORMAT_1), tmp_path / "new.safetensors", {"llmcupy_format": "4"})
    with pytest.raises(Mistake, match=r"format 4.* upgrade"):
        load_model(str(tmp_path / "new.safetensors"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_in_mid_write_leaves_the_last_checkpoint(tmp_path, killed):
    trainer = resume(FORMAT_1)[1]
    good = save(tmp_path, 1, trainer).read_bytes()
    code = f"""
import os, resource, signal
from pathlib import Path
import clone
from tests.model.test_formats import *
trainer = resume(FORMAT_1)[1]
if {killed}:
    trainer.ops.read = lambda array: os.kill(os.getpid(), signal.SIGKILL)
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(good) - 100},) * 2)
save(Path({str(tmp_path)!r}), 2, trainer)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (
        result.returncode == -9
        if killed
        else "step_000002.safetensors (File too large)" in result.stderr
    )
    assert (
        latest_checkpoint(tmp_path).read_bytes() == good
        and len(list(tmp_path.iterdir())) == 1 + killed
    )
    save(tmp_path, 3, trainer)
    assert sorted(tmp_path.iterdir()) == list(checkpoints(tmp_path).values())


@pytest.mark.parametrize(
    ("rule", "left"),
    [((0,), [2, 4, 7, 999_999, 10**6]), ((1,), [10**6]), ((2, 4), [4, 999_999, 10**6])],
)
def test_pruning(tmp_path, rule, left):
    for name in [*(f"step_{step:06d}" for step in (2, 4, 7, 999_999, 10**6)), "step_mine"]:
        (tmp_path / f"{name}.safetensors").touch()
    prune_checkpoints(tmp_path, *rule)
    assert list(checkpoints(tmp_path)) == left and (tmp_path / "step_mine.safetensors").exists()


def zero_the_middle(content):
    middle = len(content) * 4 // 5  # in the optimizer's state
    return content[:middle] + bytes(512) + content[middle + 512 :]


def flip_a_weight(content):
    first = 8 + int.from_bytes(content[:8], "little")
    return content[:first] + bytes([content[first] ^ 1]) + content[first + 1 :]


DAMAGES = {
    "zeros": zero_the_middle,
    "one bit": flip_a_weight,
    "a setting": lambda content: content.replace(b'"step": "', b'"step":"1'),
    "the checksums": lambda content: content.replace(b'"checksums": "{', b'"checksums": "['),
    "cut": lambda content: content[:-4],
    "empty": lambda content: b"",
}


def three_checkpoints(folder):
    trainer = Trainer(running(random_model(replace(CLASSIC, vocab=3))), 1, 6, RECIPE)
    train(trainer, 0)
    return [save(folder, step, trainer) for step in (1, 2, 3)]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_refused_and_points_to_an_earlier_one(tmp_path, damage):
    *_, earlier, last = three_checkpoints(tmp_path)
    last.write_bytes(DAMAGES[damage](last.read_bytes()))
    with pytest.raises(Mistake, match=r"step_000003.* damaged.*an earlier checkpoint"):
        resume(last)
    resume(earlier)


def test_the_weights_outlive_damage_to_the_optimizers_state(tmp_path):
    good, _, last = three_checkpoints(tmp_path)
    last.write_bytes(zero_the_middle(last.read_bytes()))
    assert_same(load_model(str(last)), load_model(str(good)))


def test_a_checkpoint_without_checksums_opens(tmp_path):
    path = three_checkpoints(tmp_path)[0]
    metadata = Checkpoint(path).file.metadata
    del metadata["checksums"]
    save_file(load_file(path), tmp_path / "bare.safetensors", metadata)
    assert_same(load_model(str(tmp_path / "bare.safetensors")), load_model(str(path)))

    metadata["config"] = json.dumps(asdict(CLASSIC) | {"layers": 10**9})
    save_file(load_file(path), tmp_path / "deep.safetensors", metadata)
    with pytest.raises(Mistake, match=r"layers.* 1000000000"):
        load_model(str(tmp_path / "deep.safetensors"))


# Other programs' models


@pytest.mark.parametrize(
    ("dtype", "version", "stored_as"), [("fp32", 3, np.float32), ("bf16", 5, bfloat16)]
)
def test_llmc_layout(tmp_path, dtype, version, stored_as):
    model, path = random_model(), tmp_path / "model.bin"
    w, kinds = model.weights, ["ln1", "qkv", "attproj", "ln2", "fc", "fcproj"]
    blocks = [w[f"h.{layer}.{kind}{part}"] for kind in kinds for part in "wb" for layer in (0, 1)]
    body = np.concatenate(
        [w["wte"], np.zeros((127, 8)), w["wpe"], *blocks, w["lnfw"], w["lnfb"]], axis=None
    )
    header = np.array([20240326, version, 6, 257, 2, 2, 8, 384] + [0] * 248, "<i4")
    export_llmc(model, path, dtype)
    assert path.read_bytes() == header.tobytes() + body.astype(stored_as).tobytes()
    rounded = {name: tensor.astype(stored_as).astype(np.float32) for name, tensor in w.items()}
    assert_same(load_model(str(path)), model._replace(weights=rounded))


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_folds_the_temperature_and_overwrites_nothing(tmp_path, export):
    model = random_model(replace(CLASSIC, temperature=3.0))
    export(model, tmp_path / "out")
    loaded = load_model(str(tmp_path / "out"))
    assert loaded.config == CLASSIC
    np.testing.assert_allclose(losses(loaded), losses(model), atol=1e-5)
    assert abs(losses(random_model()) - losses(model)).max() > 0.01
    with pytest.raises(FileExistsError):
        export(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("export", "change", "reason"),
    [
        (export_llmc, {"attention": "relu"}, "ReLU"),
        (export_llmc, {"attention": "softmax(s, sink=0)", "rope": True}, "sink=0.* rotary"),
        (export_llmc, {"attention": "softmax(2 * s)"}, "only softmax"),
        (export_llmc, {"rope": True}, "rotary"),
        (export_llmc, {"rope": True, "rope_fraction": 0.0}, "--positions none"),
        (export_llmc, {"qk_norm": True}, "--qk-norm 1"),
        (export_llmc, {"mlp": "relu2"}, "--mlp relu2"),
        *((export, {"temperature": 1e-40}, "temperature") for export in EXPORTS),
    ],
)
def test_a_model_that_would_run_wrong_is_not_exported(tmp_path, export, change, reason):
    with pytest.raises(Mistake, match=reason):
        export(random_model(replace(CLASSIC, **change)), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", ["h.1.gatew", "h.0.gate", "h.0.fc.scalew"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_new_tensor_is_not_left_out_of_an_export(
    tmp_path, monkeypatch, export, name, is_declared
):
    if is_declared:  # as when someone adds a part to the block
        table = parameters.tensors(CLASSIC) | {name: Tensor((8, 8))}
        monkeypatch.setattr(parameters, "tensors", lambda config: table)
    model = random_model()
    model.weights[name] = np.ones((8, 8), np.float32)
    with pytest.raises(Mistake, match=f"has no place for.* {name}$"):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["weights.h.0.gatew", "weights.wpe", "average.wte"])
def test_a_checkpoint_with_a_tensor_that_we_do_not_know_is_refused_by_name(tmp_path, name):
    path = tmp_path / "edited.safetensors"
    metadata = Checkpoint(FORMAT_1).file.metadata
    save_file(load_file(FORMAT_1) | {name: np.ones(4, np.float32)}, path, metadata)
    with pytest.raises(Mistake, match=f"does not know: {name}$"):
        load_model(str(path))


def test_saving_and_exporting_leave_the_users_hidden_files_alone(tmp_path):
    names = [".config.json.partial", ".model.bin.partial", ".step_000001.safetensors.partial"]
    for name in names:
        (tmp_path / name).write_text("mine")
    export_huggingface(random_model(), tmp_path, {})
    export_llmc(random_model(), tmp_path / "model.bin")
    save(tmp_path, 1, resume(FORMAT_1)[1])
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_does_not_replace_a_link_whose_file_is_away(tmp_path, export):
    (tmp_path / "out").symlink_to(tmp_path / "unmounted/model")
    with pytest.raises(OSError, match="-o"):
        export(random_model(), tmp_path / "out")
    assert (tmp_path / "out").is_symlink()


@pytest.mark.parametrize("export", EXPORTS)
def test_a_new_field_of_config_is_refused_by_its_flag_unless_it_is_off(tmp_path, export):
    Newer = make_dataclass("Newer", [("new_part", bool, False)], bases=(Config,), frozen=True)
    with pytest.raises(Mistake, match="--new-part 1"):
        export(random_model(Newer(**asdict(CLASSIC), new_part=True)), tmp_path / "out")
    assert not list(tmp_path.iterdir())
    export(random_model(Newer(**asdict(CLASSIC))), tmp_path / "out")
    assert_same(load_model(str(tmp_path / "out")), random_model())


def test_a_bad_model_file_is_refused_by_name(tmp_path):
    export_llmc(random_model(), path := tmp_path / "model.bin")
    good = path.read_bytes()
    for content, message in [
        (b"", "not a model"),
        (good[:-4], "cut short"),
        (good[:20], "cut short"),
        (good[:4] + b"\1" + good[5:], "version 1"),
        (FORMAT_1.read_bytes()[:-4], "cut short"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\3\4", "PyTorch"),
        (np.array([20240520, 1] + [0] * 254, "<i4").tobytes(), "shards and text go to -i"),
    ]:
        path.write_bytes(content)
        with pytest.raises(Mistake, match=rf"model\.bin .*{message}"):
            load_model(str(path))
    for name, message in [(tmp_path, "holds no checkpoint"), (tmp_path / "gone", "does not exist")]:
        with pytest.raises(FileNotFoundError, match=message):
            load_model(str(name))


def test_openais_weights_give_llmcs_published_losses():
    try:
        text = fetch("tinyshakespeare.txt", SHAKESPEARE_SHA256, SHAKESPEARE_URL)
        tokenizer, stored = load_tokenizer(NAMED["gpt2"]), load_model("gpt2")
    except ConnectionError as error:
        pytest.skip(str(error))
    assert (stored.config, stored.tokenizer) == (Config(12, 12, 768, rope=False), NAMED["gpt2"])
    # llm.c makes each paragraph a document, and the first 32,768 tokens validation.
    paragraphs = text.decode().split("\n\n")
    ids = np.array(
        [
            token
            for paragraph in paragraphs
            for token in [50256, *tokenizer.encode(paragraph + "\n\n")]
        ]
    )
    val, rest = (Tokens("", [in_memory("", part)], 50257) for part in np.split(ids, [32768]))
    trainer, batches = (
        Trainer(running(stored), 4, 64, Recipe(weight_decay=0.0)),
        list(islice(validation_batches(val, 4, 64), 10)),
    )
    scores = [
        trainer.losses(*batch).mean()
        for batch in [*batches, training_batch(rest, 0, 4, 64, 0, shuffle=False)]
    ]
    assert [scores[0], np.mean(scores[:10]), scores[10]] == pytest.approx(
        [5.27001, 5.25203, 5.35619], abs=2e-5
    )
    steps = [train(trainer, step, batches[0], lr=1e-4) for step in range(3)]
    assert steps == pytest.approx([5.2700, 4.0607, 3.3201], abs=1e-4)
