"""The wheel: what it holds, and that it works under the installed name."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from llmcupy import VERSION

from .helpers.running import ROOT, TINY, saved_steps, workspace  # noqa: F401

FOLDERS = ["data", "kernels", "model", "run"]
SOURCES = [
    path
    for name in FOLDERS
    for path in (ROOT / name).rglob("*")
    if path.suffix in (".py", ".cu", ".cuh")
]


def test_the_wheel_holds_just_the_sources_and_runs_from_any_folder():
    pytest.importorskip("build")
    pytest.importorskip("setuptools", "70.1")
    others = ".*", "build", "runs", "shared", "tests", "venv", "*.bin", "*.egg-info"
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(*others))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "clone"], check=True
    )
    with zipfile.ZipFile(next(Path().glob(f"llmcupy-{VERSION}-*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall("site")
    assert shipped == {
        f"llmcupy/{path.relative_to(ROOT).as_posix()}" for path in [*ROOT.glob("*.py"), *SOURCES]
    }

    # The command, three times in one process, which is quicker; then the API, by its example.
    script = """if True:
        import runpy, sys
        from importlib.metadata import entry_points
        main = entry_points(group="console_scripts")["llmcupy"].load()
        assert main.__code__.co_filename.startswith(sys.path[1])
        example, *lines = sys.argv[1:]
        for line in lines:
            assert main(line.split()) == 0
        sys.argv = [example, "exported", "softmax", "--text", "a $cat$"]
        runpy.run_path(example)
    """
    lines = [f"{TINY} -x 2 -s 1 -r 1 -o relu", f"{TINY} -x 2 -r 0 -o softmax"]
    lines.append("export -e relu --format hf -o exported")
    command = [sys.executable, "-c", script, ROOT / "examples/attention_maps.py", *lines]
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    shown = subprocess.check_output(command, env=environment, text=True)
    assert saved_steps("relu") == [2] and Path("relu/loss.png").exists()
    assert "torch.relu(s)" in Path("exported/modeling_llmcupy.py").read_text()

    relu_zeros, softmax_zeros = map(int, re.findall(r"(\d+)% of the weights are 0", shown))
    assert 10 < relu_zeros < 90 and softmax_zeros == 0
    assert Path("attention.png").read_bytes().startswith(b"\x89PNG")

    # The manual's example for a notebook, as it stands there.
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[1]
    Path("notes.txt").write_text(Path("text.txt").read_text(encoding="utf-8") * 4, encoding="utf-8")
    checks = """
assert [len(panel.lines) or len(panel.images) for panel in figure.axes] == [2, 1, 1]
softmax, relu = (panel.images[0].get_array() for panel in maps)
assert abs(softmax.sum(1) - 1).max() < 1e-5 and (relu != 0).sum() < (softmax != 0).sum()
assert all(line.get_ydata()[-1] < line.get_ydata()[0] - 1 for line in curves.lines)
"""
    environment["MPLBACKEND"] = "agg"
    subprocess.run([sys.executable, "-c", example + checks], env=environment, check=True)
    stored = json.loads(next(Path("runs").glob("*/settings.json")).read_text())
    assert stored["version"] == VERSION


def test_every_dependency_is_bounded_below_a_major_version():
    text = re.sub("#.*", "", (ROOT / "pyproject.toml").read_text())
    text = text[: text.index("[project.scripts]")].replace('dynamic = ["version"]', "")
    lists = re.findall(r"(?ms)^\w+ = \[(.*?)\]$", text)
    requirements = re.findall('"(.*?)"', "".join(lists))
    assert len(requirements) > 30
    assert [line for line in requirements if not re.search("<|==", line.split(";")[0])] == []
