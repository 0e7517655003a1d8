"""compat.py: old paths give today's objects, in a clone and installed, and old programs run."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from .helpers import ROOT
from .helpers.models import VARIANTS, exact_model, random_batch, step

# In a process of its own, so that the old name is the first to be imported.
EVERY_ROW = """
import importlib, importlib.util, operator, pkgutil, sys
root = sys.argv[1]
for old, new in importlib.import_module(root + "compat").MOVED.items():
    if "modeling_llmcupy" in old:  # which needs PyTorch
        assert importlib.util.find_spec(root + old) and importlib.util.find_spec(root + new)
    elif old in sys.argv[2:]:
        continue
    elif ":" not in old:
        module = importlib.import_module(root + old)
        assert module is importlib.import_module(root + new), old
        assert module.__spec__.name == module.__name__ == root + new, old
        package, _, name = (root + old).rpartition(".")
        assert getattr(sys.modules[package], name) is module, old
    elif "." in old.partition(":")[2]:
        assert isinstance(pkgutil.resolve_name(root + old), property), old
    else:
        assert pkgutil.resolve_name(root + old) is pkgutil.resolve_name(root + new), old
"""


def python(code, *words, path):
    environment = os.environ | {"PYTHONPATH": str(path)}
    subprocess.run([sys.executable, "-c", code, *words], env=environment, cwd=path, check=True)


@pytest.fixture
def site(tmp_path):
    """A folder that holds the project under its installed name."""
    (tmp_path / "llmcupy").symlink_to(ROOT, target_is_directory=True)
    return tmp_path


@pytest.mark.parametrize("root", ["", "llmcupy."])
def test_every_old_name_gives_the_new_object(root, site):
    lacking = [] if importlib.util.find_spec("cupy") else ["kernels.gpu", "kernels.profile"]
    python(EVERY_ROW, root, *lacking, path=site if root else ROOT)


def test_each_way_to_write_an_old_import():
    code = """if True:
        import kernels
        assert kernels.device.BF16
        import model.checkpoint
        from kernels.device import BF16
        from model import llmc
        from model.optimizer import Trainer
        assert model.checkpoint.Checkpoint and llmc.load_llmc
        assert not hasattr(model, "absent") and not hasattr(model.optimizer, "absent")
    """
    python(code, path=ROOT)


def test_another_projects_kernels_are_left_alone(site):
    (site / "kernels").mkdir()
    (site / "kernels/__init__.py").touch()
    (site / "kernels/device.py").write_text("THEIRS = True")
    python("import llmcupy.kernels.device; from kernels.device import THEIRS", path=site)


def test_a_program_that_runs_the_model_by_hand_and_reads_its_buffers():
    from model.activations import Activations
    from model.optimizer import Trainer
    from model.parameters import Parameters

    config = VARIANTS[0]
    model, batch = exact_model(config), random_batch(config, 2, 7)
    acts = Activations(config, model.ops, 2, 7, True)
    grads = Parameters(config, model.ops, model.ops.wide)
    model.ops.write(acts.tokens, np.stack(batch))
    model.forward(acts)
    for layer, (p, a) in enumerate(zip(model.params.layers, acts.layers, strict=True)):
        for x, stats, out, gain, bias in [
            (a.x, a.ln1_stats, a.ln1, p.ln1w, p.ln1b),
            (a.mid, a.ln2_stats, a.ln2, p.ln2w, p.ln2b),
        ]:
            np.testing.assert_allclose((x - stats[:, :1]) * stats[:, 1:] * gain + bias, out)
        np.testing.assert_allclose(a.qkv.reshape(14, -1), a.ln1 @ p.qkvw.T + p.qkvb)
        np.testing.assert_allclose(a.mid, a.x + a.att @ p.attprojw.T + p.attprojb)
        np.testing.assert_allclose(acts.after(layer), a.mid + a.gelu @ p.fcprojw.T + p.fcprojb)
        assert a.slope.shape == a.gelu.shape and a.lse.shape == (2, config.heads, 7)
    np.testing.assert_allclose(acts.lnf_stats[:, 0], acts.last.mean(1))

    model.head(acts, grads)
    model.backward(acts, grads, False, lambda bucket: None)
    trainer = Trainer(model, 2, 7, 0.0)
    step(trainer, *batch)
    np.testing.assert_array_equal(grads.flat, trainer.grads.flat)
    assert trainer.m is trainer.optimizer.m and trainer.v is trainer.optimizer.v
