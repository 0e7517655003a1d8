"""A formula's export, in few enough questions to ask each version of transformers."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from llmcupy.model.formats.huggingface import export_huggingface

from ..helpers.stored import CLASSIC, on_cpu, random_model

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)

IDS = [5, 1, 2, 7, 3]
FORMULA = {"attention": "relu(a * s) * same_doc / n", "learn": (("a", 1.0),), "end_of_text": 2}
QUESTIONS = f"""
import importlib.metadata, runpy
import numpy as np, torch
from transformers import AutoModelForCausalLM

torch.set_grad_enabled(False)
ids = torch.tensor([{IDS}])
network = AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
answers = dict(logits=network(ids).logits[0])
for cache in (None, "static"):
    tokens = network.generate(ids, max_new_tokens=6, do_sample=False, cache_implementation=cache)
    answers[f"generated_{{cache}}"] = tokens[0, -6:]
network = AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True, dtype="bfloat16")
answers["bf16"] = network(ids).logits[0].float()
answers["learned"] = network.transformer.h[1].attn.learned.float().detach()

importlib.metadata.version = lambda package: "4.50.0"
try:
    runpy.run_path("model/modeling_llmcupy.py")
except ImportError as error:
    answers["refusal"] = str(error)
np.savez("answers.npz", **answers)
"""


def test_a_formula_export_runs_or_names_the_version_that_it_needs(tmp_path):
    stored = random_model(replace(CLASSIC, rope=True, context=12, **FORMULA))
    export_huggingface(stored, tmp_path / "model", {})
    settings = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-I", "-c", QUESTIONS], cwd=tmp_path, env=settings, check=True)

    theirs = np.load(tmp_path / "answers.npz")
    ours = on_cpu(stored)
    np.testing.assert_allclose(theirs["logits"], ours.logits(IDS), atol=2e-5)
    np.testing.assert_allclose(theirs["bf16"], ours.logits(IDS), atol=0.1)
    np.testing.assert_array_equal(theirs["learned"], stored.weights["h.1.learned"])
    sample = ours.generate(IDS, 6, temperature=0)
    assert theirs["generated_None"].tolist() == theirs["generated_static"].tolist() == sample
    assert "transformers>=4.57.1" in str(theirs["refusal"])
