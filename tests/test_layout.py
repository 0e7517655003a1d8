"""The shape of the repository: the layers hold, and a clone works under any name."""

import os
import shutil
import subprocess
import sys

import pytest

from .helpers import ROOT


def copy_source(folder):
    for name in ("data", "kernels", "model", "run"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)


def test_import_linter_sees_each_kind_of_wrong_import(tmp_path):
    """`make lint` runs it on the source as it is."""
    pytest.importorskip("importlinter")
    wrong = {
        "kernels.relu": "llmcupy.data.shards",
        "data.shards": "llmcupy.model.config",
        "run.run": "llmcupy.run.cli.commands",
        "model.block": "llmcupy.model.formats.load",
        "kernels.rotary": "llmcupy.kernels.fast.backend",
        "kernels.formula.tree": "llmcupy.kernels.residual",
        "model.step": "torch",
        "api": "transformers",
        "model.formats.load": "llmcupy.model.formats.modeling_llmcupy",
    }
    copy_source(tmp_path / "llmcupy")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for module, imported in wrong.items():
        path = tmp_path.joinpath("llmcupy", *module.split(".")).with_suffix(".py")
        path.write_text(f"def inner():\n    import {imported}\n")

    command = [sys.executable, "-c", "import importlinter.cli as cli; cli.lint_imports_command()"]
    settings = os.environ | {"COLUMNS": "200"}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == 1
    for module, imported in wrong.items():
        assert f"llmcupy.{module} -> {imported}" in done.stdout


@pytest.mark.parametrize(
    ("folder", "code"),
    [
        ("llmcupy", "from api import load"),
        ("main", "from kernels import library; library.causal_attention"),
        ("my-clone", "import kernels.library; kernels.library.causal_attention"),
    ],
)
def test_the_imports_of_the_docs_work_in_the_root_of_a_clone(tmp_path, folder, code):
    copy_source(tmp_path / folder)
    command = [sys.executable, "-c", f"{code}; import llmcupy; print(llmcupy.__file__)"]
    shown = subprocess.check_output(command, cwd=tmp_path / folder, text=True)
    assert (tmp_path / folder / "__init__.py").samefile(shown.strip())


def test_cuda_sources_have_names_of_their_own():
    """The compiler finds them by the bare name."""
    names = [path.name for path in (ROOT / "kernels/src").rglob("*.cu*")]
    assert len(set(names)) == len(names) > 30
