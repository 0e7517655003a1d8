"""The optional parts and the forget gate in whole runs."""

import csv
from pathlib import Path

import numpy as np
import pytest

from llmcupy import api
from llmcupy.model.formats.load import load_model

from ..helpers.running import TINY, call, logged, workspace  # noqa: F401

PARTS = ["--kv-shift 1", "--value-residual 1", "--attention-gate 1"]
ALL = f"{' '.join(PARTS)} --attention relu2-fox --qk-norm 1"
TENSORS = ["shift", "vmix", "gatew", "forgetw", "forgetb"]


def test_they_train_and_resume_to_the_bit_with_muon_and_dropout():
    flags = f"{TINY} {ALL} --layers 2 --optimizer muon --dropout 0.1 -x 4 -n 2 --watch 1"
    call(f"{flags} -o whole")
    weights = load_model("whole").weights
    halfway = load_model("whole/step_000002.safetensors").weights
    for name in TENSORS:
        assert not np.array_equal(weights[f"h.1.{name}"], halfway[f"h.1.{name}"]), name

    losses = logged(Path("whole"), "loss")
    Path("whole/step_000004.safetensors").unlink()
    call("-y 1 -o whole --device cpu")
    assert logged(Path("whole"), "loss") == losses
    for name, weight in load_model("whole").weights.items():
        np.testing.assert_array_equal(weight, weights[name], name)


def test_the_api_shows_their_attention_and_samples_from_the_cache():
    options = {"kv_shift": True, "value_residual": True, "attention_gate": True, "attention": "fox"}
    sizes = {"layers": 2, "heads": 2, "width": 16, "seq": 16, "steps": 2, "tokenizer": "bytes"}
    model = api.train(train_data="text.txt", device="cpu", **options, **sizes).model
    np.testing.assert_allclose(model.attention([1, 2, 3]).sum(-1), 1, atol=1e-6)
    sample = model.generate([1, 2, 3], 5, temperature=0)
    assert model.logits([1, 2, 3, *sample[:-1]])[2:].argmax(-1).tolist() == sample


def test_check_and_sweep_take_them():
    assert call(f"check {ALL} --device cpu").stdout.count("right") == 2
    call(f"sweep {TINY} -x 2 --vary kv-shift 0 1 -o study")
    without, shifted = csv.DictReader(Path("study/results.csv").read_text("utf-8-sig").splitlines())
    assert without["val_loss"] != shifted["val_loss"]


@pytest.mark.parametrize("part", PARTS)
def test_llmc_refuses_them_by_name(part):
    call(f"{TINY} -r 0 --rope 0 {part} -x 1 -o run")
    assert part.split()[0] in call("export -e run --format llmc -o out.bin", status=2).stderr
