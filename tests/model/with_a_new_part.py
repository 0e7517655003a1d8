"""What docs/new-part.md promises. test_new_part.py runs this where the page has been applied."""

from dataclasses import replace

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.model.formats.load import load_model

from ..helpers.devices import hopper_on_the_shim
from ..helpers.running import TINY, call, workspace  # noqa: F401
from . import test_parts as parts

WIDE = replace(parts.WIDE, mlp_shift=True, **dict.fromkeys(parts.PARTS, False))


def test_on_the_cpu():
    parts.test_gradients_by_finite_differences({"mlp_shift": True}, {})
    parts.test_a_prefix_and_the_cache_give_the_whole_sequences_logits({"mlp_shift": True})
    parts.test_added_to_a_trained_model_they_change_nothing({"mlp_shift": True})


@hopper_on_the_shim
def test_in_bf16_and_fp8(tensor_cores):
    parts.test_steps_and_the_cache_on_the_kernels(tensor_cores, WIDE, BF16, 2**-4)
    parts.test_fp8_is_as_near_the_exact_gradient_as_without_them(tensor_cores, WIDE)


def test_muon_trains_it_and_a_checkpoint_holds_it():
    assert "right" in call("check --mlp-shift 1 --device cpu").stdout
    call(f"{TINY} -r 1 --mlp-shift 1 --optimizer muon -x 3 -o run")
    model = load_model("run")
    assert model.config.mlp_shift
    assert not np.allclose(model.weights["h.0.mlpshift"], 0.25)


@pytest.mark.parametrize("target", ["--format hf -o out", "--format llmc -o out.bin"])
def test_an_export_refuses_it(target):
    call(f"{TINY} -r 0 --rope 0 --mlp-shift 1 -x 1 -o run")
    assert "--mlp-shift" in call(f"export -e run {target}", status=2).stderr
